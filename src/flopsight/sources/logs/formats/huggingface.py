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
from flopsight.counting.families import read
from flopsight.sources.logs.formats import deepspeed
from flopsight.sources.logs.header import Header
from flopsight.sources.logs.lines import NUMBER, Field, Format, Rows
from flopsight.sources.logs.log import Facts

# The bar that is drawn again after a step's line is that of training, and not of an evaluation.
_BAR_AFTER = re.compile(r"\}\s{1,400}(?=\d{1,3}%\|)")
WHOLE_RUN = Code.WHOLE_RUN.warning(
    message="The log has only the Trainer's final summary, so MFU is over the whole run, with "
    "warm-up and evaluation. After a resume, that summary counts earlier steps' work too.",
    action="For steady steps, train with include_num_input_tokens_seen, or keep the progress bar.",
)


def describe(header: Header) -> Facts:
    sequences: float | None = header.count(r"distributed & accumulation\) = ([\d,]+)")
    each = header.count(r"Instantaneous batch size per device = ([\d,]+)")
    passes = header.count(r"Gradient Accumulation steps = ([\d,]+)")
    devices = round(sequences / each / passes) if sequences and each and passes else None
    runtime_s, rate = (header.number(_key(key)) for key in ("runtime", "samples_per_second"))
    steps = header.count(r"100%\|[^|\n]{0,400}\| (\d+)/\d+ \[")
    if not sequences and runtime_s and rate and steps:
        sequences = runtime_s * rate / steps
    facts = Facts(
        model=_model(header),
        devices=devices or None,
        dtype=next((name for name in ("bf16", "fp16") if header.value(name) == "True"), None),
        sequences=sequences,
        micro_batch=each,
    )
    return facts.filled(deepspeed.describe(header))


def _model(header: Header) -> Model | None:
    for match in re.finditer(r"Model config (\w{1,80})Config (?=\{)", header.text):
        with suppress(ValueError, RecursionError):
            return read(json.JSONDecoder().raw_decode(header.text, match.end())[0], match[1])
    return None


def _key(name: str) -> str:
    """Since transformers 5, a float is printed as a string."""
    return rf"'train_{name}': '?{NUMBER}"


def _clock(texts: Sequence[str]) -> Floats:
    parts = (reversed(text.split(":")) for text in texts)
    return np.array([sum(float(n or "nan") * 60**k for k, n in enumerate(p)) for p in parts])


def whole_run(rows: Rows) -> Rows:
    """The summary's rate of tokens is wrong in some releases, so only totals are taken."""
    if "clock" in rows and "samples" in rows:
        rows["sequences_seen"] = rows["clock"] * rows.pop("samples")
    return rows


_SEEN = Field("tokens_seen", rf"'num_input_tokens_seen': '?{NUMBER}")
_RUNTIME = Field("clock", _key("runtime"))
_STEP = Field("step", r"\| (\d{1,15})/\d{1,15} \[")

TOKENS = Format(
    name="Hugging Face Trainer",
    rule="hf-trainer",
    needle="'loss': ",
    fields=(_STEP, _SEEN, _RUNTIME),
    requires=("tokens_seen", "clock"),
    describe=describe,
    starts=("***** Running training *****",),
    evaluates=("{'eval_",),
    saves=("Saving model checkpoint",),
    prepare=lambda text: _BAR_AFTER.sub("} ", text),
    findings=(deepspeed.COUNTS_PADDING,),
)
BAR = replace(
    TOKENS,
    fields=(_STEP, _SEEN, Field("clock", r"\d \[((?:\d{1,5}:)?\d\d:\d\d)<", read=_clock)),
    requires=("step", "clock"),
)
SUMMARY = replace(
    TOKENS,
    needle="'train_samples_per_second'",
    fields=(_SEEN, _RUNTIME, Field("samples", _key("samples_per_second"))),
    requires=("clock", "sequences_seen"),
    derive=whole_run,
    findings=(WHOLE_RUN, *TOKENS.findings),
)
