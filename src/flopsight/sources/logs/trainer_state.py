"""Reading the Hugging Face Trainer's `trainer_state.json` as a log."""

import re
from collections.abc import Iterable
from dataclasses import replace

import msgspec
import numpy as np

from flopsight.core.errors import InputError
from flopsight.sources.logs.formats.huggingface import TOKENS as TRAINER
from flopsight.sources.logs.formats.huggingface import WHOLE_RUN, derive_sequences_seen
from flopsight.sources.logs.log import (
    BETWEEN,
    EVALUATION,
    STEPS,
    JobStart,
    LineSums,
    LoggedSettings,
    TrainingLog,
)
from flopsight.sources.logs.signs import objective
from flopsight.sources.logs.starts import StartSplitter
from flopsight.sources.logs.step_lines import LINE_KINDS, Rows, select_rows

MAX_CHARACTERS = 64 * 2**20
_KEYS_BY_COLUMN = {
    "step": "step",
    "clock": "train_runtime",
    "tokens_seen": "num_input_tokens_seen",
    "samples": "train_samples_per_second",
}


class _TrainerState(msgspec.Struct):
    log_history: list[dict[str, object]]
    global_step: int = 0
    total_flos: float = 0
    train_batch_size: int | None = None


def is_trainer_state(text: str) -> bool:
    return bool(re.match(r'\s*\{\s*"', text)) and '"log_history"' in text[:4096]


def read_trainer_state(blocks: Iterable[str], source: str) -> TrainingLog:
    """The log of the steps if they are timed, or else of the final summary, or else untimed."""
    state = _decode_state(blocks, source)
    steps = state.global_step
    settings = LoggedSettings(
        micro_batch=state.train_batch_size, step_flops=state.total_flos / steps or None
    )
    names = {name: None for entry in state.log_history for name in entry}
    settings = settings.with_fallback(objective.describe_metric_names(names))
    start = JobStart(settings=settings, last_step=steps)
    start.steady[BETWEEN] = LineSums(lines=1, steps=steps, amount=steps, seconds=steps)
    untimed = TrainingLog(
        source=source,
        framework=TRAINER.name,
        rule=TRAINER.rule,
        unit=STEPS,
        timed=False,
        numbered=True,
        per_step=True,
        clocked=False,
        starts=(start,),
        findings=TRAINER.findings,
    )
    timed = _read_rows(_entries_with("loss", state), settings, source)
    findings = TRAINER.findings
    if timed is None:
        summaries = derive_sequences_seen(_entries_with("train_samples_per_second", state))
        timed = _read_rows(select_rows(summaries, slice(-1, None)), settings, source)
        findings = (WHOLE_RUN, *findings)
    if timed is None:
        return untimed
    return replace(
        untimed, unit=timed.unit, timed=True, clocked=True, starts=timed.starts, findings=findings
    )


def _decode_state(blocks: Iterable[str], source: str) -> _TrainerState:
    text = ""
    for block in blocks:
        text += block
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{source} is over the limit of 64 MiB. Give the Trainer's output.")
    # Python writes a loss that has diverged as NaN, which is no JSON.
    text = re.sub(r": (NaN|-?Infinity)", ": null", text)
    try:
        state = msgspec.json.decode(text, type=_TrainerState)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{source} is not a complete trainer_state.json: {error}. Copy it again."
        ) from None
    if state.global_step < 1:
        raise InputError(f"{source} holds no training step. Give the file from a later checkpoint.")
    return state


def _entries_with(key: str, state: _TrainerState) -> Rows:
    """The entries of the history that have `key`, marked if they follow an evaluation."""
    rows: dict[str, list[float]] = {name: [] for name in (*_KEYS_BY_COLUMN, "mark")}
    kind = BETWEEN
    for entry in state.log_history:
        if key in entry:
            for column, entry_key in _KEYS_BY_COLUMN.items():
                value = entry.get(entry_key)
                rows[column].append(value if isinstance(value, int | float) else np.nan)
            rows["mark"].append(LINE_KINDS.index(kind))
        kind = EVALUATION if any(name.startswith("eval_") for name in entry) else BETWEEN
    return {name: np.array(column, float) for name, column in rows.items()}


def _read_rows(rows: Rows, settings: LoggedSettings, source: str) -> TrainingLog | None:
    splitter = StartSplitter(source)
    splitter.begin(settings)
    # After a resume the steps go on, and the clock begins again.
    splitter.add(rows)
    return splitter.finish(TRAINER.name)
