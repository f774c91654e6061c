"""The Hugging Face Trainer's `trainer_state.json`."""

import re
from collections.abc import Iterable
from dataclasses import replace

import msgspec
import numpy as np

from flopsight.core.errors import InputError
from flopsight.sources.logs.formats import huggingface
from flopsight.sources.logs.lines import MARKS, Rows
from flopsight.sources.logs.log import EVALUATION, STEPS, Facts, Log, Start, Sums
from flopsight.sources.logs.starts import Starts

MAX_CHARACTERS = 64 * 2**20
_KEYS = {
    "step": "step",
    "clock": "train_runtime",
    "tokens_seen": "num_input_tokens_seen",
    "samples": "train_samples_per_second",
}


class _State(msgspec.Struct):
    log_history: list[dict[str, object]]
    global_step: int = 0
    total_flos: float = 0
    train_batch_size: int | None = None


def is_state(text: str) -> bool:
    return bool(re.match(r'\s*\{\s*"', text)) and '"log_history"' in text[:4096]


def read_state(blocks: Iterable[str], source: str) -> Log:
    text = ""
    for block in blocks:
        if len(text := text + block) > MAX_CHARACTERS:
            raise InputError(f"{source} is over the limit of 64 MiB. Give the Trainer's output.")
    try:
        # Python writes a loss that has diverged as NaN, which is no JSON.
        state = msgspec.json.decode(re.sub(r": (NaN|-?Infinity)", ": null", text), type=_State)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{source} is no whole trainer_state.json: {error}. Copy it again."
        ) from None
    if state.global_step < 1:
        raise InputError(f"{source} holds no training step. Give a later checkpoint's.")
    flops = state.total_flos / state.global_step
    facts = Facts(micro_batch=state.train_batch_size, step_flops=flops or None)
    form = huggingface.TOKENS
    untimed = Start(facts=facts, last_step=state.global_step)
    untimed.steady[MARKS[0]] = Sums(
        lines=1, **dict.fromkeys(("steps", "amount", "seconds"), state.global_step)
    )
    log = Log(
        source=source,
        framework=form.name,
        rule=form.rule,
        unit=STEPS,
        timed=False,
        numbered=True,
        per_step=True,
        clocked=False,
        starts=(untimed,),
        findings=form.findings,
    )
    for key, notes in (("loss", ()), ("train_samples_per_second", (huggingface.WHOLE_RUN,))):
        starts = Starts(source)
        starts.begin(facts, np.zeros(0))
        rows = _rows(state.log_history, key)
        if key != "loss":
            rows = {name: column[-1:] for name, column in huggingface.whole_run(rows).items()}
        # After a resume the steps go on, and the clock begins again.
        starts.add(rows)
        if (found := starts.finish(facts)) and (basis := starts.basis):
            found_log = replace(log, unit=basis.unit, timed=True, clocked=True, starts=found)
            return replace(found_log, findings=(*notes, *log.findings))
    return log


def _rows(history: list[dict[str, object]], key: str) -> Rows:
    rows: dict[str, list[float]] = {name: [] for name in (*_KEYS, "mark")}
    mark = 0
    for entry in history:
        if key in entry:
            for name, own in _KEYS.items():
                value = entry.get(own)
                rows[name].append(value if isinstance(value, int | float) else np.nan)
            rows["mark"].append(mark)
        mark = MARKS.index(EVALUATION) * any(name.startswith("eval_") for name in entry)
    return {name: np.array(column, float) for name, column in rows.items()}
