"""The Hugging Face Trainer's output. Its times and counts are totals since the start."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.finding_codes import Code
from flopsight.core.model import Model
from flopsight.counting.families import read_model
from flopsight.sources.logs.formats import deepspeed
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import NUMBER, LineField, LogFormat, Rows

# The bar that is drawn again after a step's line is that of training, and not of an evaluation.
_BAR_AFTER = re.compile(r"\}\s{1,400}(?=\d{1,3}%\|)")
WHOLE_RUN = Code.WHOLE_RUN.warning(
    message="The log has only the Trainer's final summary, so MFU is over the whole run, with "
    "warm-up and evaluation. After a resume, that summary counts earlier steps' work too.",
    action="For steady steps, train with include_num_input_tokens_seen, or keep the progress bar.",
)


def describe(header: LogHeader) -> LoggedSettings:
    global_batch = header.find_int(r"distributed & accumulation\) = ([\d,]+)")
    device_batch = header.find_int(r"Instantaneous batch size per device = ([\d,]+)")
    accumulation = header.find_int(r"Gradient Accumulation steps = ([\d,]+)")
    devices = None
    if global_batch and device_batch and accumulation:
        devices = round(global_batch / device_batch / accumulation)
    facts = LoggedSettings(
        model=_model(header),
        devices=devices or None,
        dtype=next((name for name in ("bf16", "fp16") if header.value(name) == "True"), None),
        sequences=global_batch or _batch_from_summary(header),
        micro_batch=device_batch,
    )
    return facts.with_fallback(deepspeed.describe(header))


def _batch_from_summary(header: LogHeader) -> float | None:
    runtime_s = header.find_float(_train_metric("runtime"))
    samples_per_s = header.find_float(_train_metric("samples_per_second"))
    steps = header.find_int(r"100%\|[^|\n]{0,400}\| (\d+)/\d+ \[")
    return runtime_s * samples_per_s / steps if runtime_s and samples_per_s and steps else None


def _model(header: LogHeader) -> Model | None:
    for match in re.finditer(r"Model config (\w{1,80})Config (?=\{)", header.text):
        with suppress(ValueError, RecursionError):
            return read_model(json.JSONDecoder().raw_decode(header.text, match.end())[0], match[1])
    return None


def _train_metric(name: str) -> str:
    """The pattern of a `train_` metric. Since transformers 5, a float is printed as a string."""
    return rf"'train_{name}': '?{NUMBER}"


def _parse_durations(texts: Sequence[str]) -> Floats:
    """A progress bar's 01:23 or 1:01:23 as seconds."""
    parts = (reversed(text.split(":")) for text in texts)
    return np.array([sum(float(n or "nan") * 60**k for k, n in enumerate(p)) for p in parts])


def derive_sequences_seen(rows: Rows) -> Rows:
    """The summary's samples as a total. Its rate of tokens is wrong in some releases."""
    if "clock" in rows and "samples" in rows:
        rows["sequences_seen"] = rows["clock"] * rows.pop("samples")
    return rows


_SEEN = LineField("tokens_seen", rf"'num_input_tokens_seen': '?{NUMBER}")
_RUNTIME = LineField("clock", _train_metric("runtime"))
_STEP = LineField("step", r"\| (\d{1,15})/\d{1,15} \[")

# Steps are timed by their own totals, or else by the progress bar, or else by the final summary.
TOKENS = LogFormat(
    name="Hugging Face Trainer",
    rule="hf-trainer",
    marker="'loss': ",
    fields=(_STEP, _SEEN, _RUNTIME),
    requires=("tokens_seen", "clock"),
    describe=describe,
    start_texts=("***** Running training *****",),
    evaluation_texts=("{'eval_",),
    checkpoint_texts=("Saving model checkpoint",),
    prepare=lambda text: _BAR_AFTER.sub("} ", text),
    findings=(deepspeed.COUNTS_PADDING,),
)
BAR = replace(
    TOKENS,
    fields=(
        _STEP,
        _SEEN,
        LineField("clock", r"\d \[((?:\d{1,5}:)?\d\d:\d\d)<", parse=_parse_durations),
    ),
    requires=("step", "clock"),
)
SUMMARY = replace(
    TOKENS,
    marker="'train_samples_per_second'",
    fields=(_SEEN, _RUNTIME, LineField("samples", _train_metric("samples_per_second"))),
    requires=("clock", "sequences_seen"),
    derive=derive_sequences_seen,
    findings=(WHOLE_RUN, *TOKENS.findings),
)
