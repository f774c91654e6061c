"""The Hugging Face Trainer's output, and TRL's. Its times and counts are totals since the start."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from math import ceil

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.finding_codes import Code
from flopsight.core.model import Model
from flopsight.counting.families import read_model
from flopsight.sources.logs.bar_counters import parse_bar_counters
from flopsight.sources.logs.formats import deepspeed
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings, TokenTotal, TrainerSummary
from flopsight.sources.logs.signs import objective
from flopsight.sources.logs.step_lines import (
    NUMBER,
    LineField,
    LogFormat,
    Rows,
    parse_clock,
)

# The bar is drawn again after a step's line. An evaluation's bar would begin at 0.
_BAR_AFTER = re.compile(r"\}\s{1,400}(?=\d{1,3}%\|[^|\n]{0,400}\| [1-9])")
_STEP_WITH_TOTALS = re.compile(r"'loss': [^\n]{0,2000}'train_runtime'")
# The Trainer's bars have no description, unlike `Map: 10%|`. A launcher's `[rank0]:` is none.
_DESCRIBED_BAR = re.compile(r": (?<!\]: )(?<!Training: ) {0,2}\d{1,3}%\|[^\n]*")
# The running totals of tokens, the truest first: TRL's, axolotl's and the Trainer's own.
_TOKEN_TOTALS = {
    "num_tokens": TokenTotal(0, survives_resume=False, has_padding=False),
    "tokens/total": TokenTotal(0, survives_resume=True, has_padding=True),
    "num_input_tokens_seen": TokenTotal(0, survives_resume=True, has_padding=True),
}
# The summary's figures have three decimals, and since transformers 5 only four digits.
_SUMMARY_ROUNDING = 0.0005
WHOLE_RUN = Code.WHOLE_RUN.warning(
    message="The log has only the Trainer's final summary, so MFU is over the whole run, with "
    "warm-up and evaluation. If the run was resumed and the log does not show it, an older "
    "Trainer's summary counts the earlier steps' work too.",
    action="For steady steps, train with include_num_input_tokens_seen, or give the progress bar, "
    "which is in standard error.",
)


def describe(header: LogHeader) -> LoggedSettings:
    global_batch = header.find_int(deepspeed.TRAINERS_BATCH)
    device_batch = header.find_int(r"Instantaneous batch size per device = ([\d,]+)")
    accumulation = header.find_int(r"Gradient Accumulation steps = ([\d,]+)")
    devices = None
    if global_batch and device_batch and accumulation:
        replicas = round(global_batch / device_batch / accumulation)
        shared_by = deepspeed.ranks_with_one_batch(header)
        devices = replicas * shared_by
        if replicas == header.size("global_world_size", "world_size", "total_size"):
            # A library has grouped the ranks behind the Trainer's back.
            devices, global_batch = replicas, max(1, global_batch // shared_by)
    total_steps = header.find_int(r"Total optimization steps = ([\d,]+)")
    settings = LoggedSettings(
        model=_model(header),
        devices=devices or None,
        dtype=_dtype(header),
        sequences=global_batch,
        micro_batch=device_batch,
        total_steps=total_steps,
        steps_per_epoch=_steps_per_epoch(header, total_steps, global_batch),
        resumed_step=header.find_int(r"(?:training from|epoch \d{1,9} and) global step (\d+)"),
    )
    if re.search(r"\[axolotl\.|axolotl_config_path", header.text):
        settings = _describe_axolotl(header).with_fallback(settings)
    return settings.with_fallback(deepspeed.describe(header))


def _describe_axolotl(header: LogHeader) -> LoggedSettings:
    """axolotl runs the Trainer, and prints a config of its own first."""
    micro_batch = header.size("micro_batch_size")
    accumulation = header.size("gradient_accumulation_steps") or 1
    shared_by = deepspeed.ranks_with_one_batch(header)
    return LoggedSettings(
        framework="axolotl",
        name=header.value("base_model"),
        devices=header.size("world_size"),
        seq_len=header.size("sequence_len"),
        micro_batch=micro_batch,
        device_sequences=micro_batch * accumulation / shared_by if micro_batch else None,
    )


def _dtype(header: LogHeader) -> str | None:
    for name in ("bf16", "fp16"):
        if header.value(name) == "True":
            return name
    has_no_autocast = header.value("bf16") == header.value("fp16") == "False"
    is_cast_elsewhere = re.search(r"bfloat16|float16|mixed.precision\W+(type: )?[bf]", header.text)
    if has_no_autocast and "dtype torch.float32" in header.text and not is_cast_elsewhere:
        return "tf32" if header.value("tf32") == "True" else "fp32"
    return None


def _steps_per_epoch(header: LogHeader, total: int | None, batch: int | None) -> float | None:
    if printed := header.find_int(r"Num update steps per epoch = ([\d,]+)"):
        return printed
    training = LogHeader(header.text.rpartition("***** Running training *****")[2])
    examples = training.find_int(r"Num examples = ([\d,]+)\n[^\n]*Num Epochs")
    if examples and batch:
        return ceil(examples / batch)
    epochs = training.find_int(r"Num Epochs = ([\d,]+)")
    return total / epochs if total and epochs else None


def _model(header: LogHeader) -> Model | None:
    for match in re.finditer(r"Model config (\w{1,80})Config (?=\{)", header.text):
        with suppress(ValueError, RecursionError):
            return read_model(json.JSONDecoder().raw_decode(header.text, match.end())[0], match[1])
    return None


def describe_metrics(metrics: LogHeader) -> LoggedSettings:
    """What the last line with a loss, and the final summary, say."""
    runtime_s = metrics.find_float(_metric("train_runtime") + "'?, 'train_samples")
    samples_per_s = metrics.find_float(_metric("train_samples_per_second"))
    steps_per_s = metrics.find_float(_metric("train_steps_per_second"))
    summary = None
    if runtime_s and samples_per_s:
        steps = runtime_s * (steps_per_s or 0)
        summary = TrainerSummary(runtime_s, runtime_s * samples_per_s, steps)
    token_total = None
    for key, kind in _TOKEN_TOTALS.items():
        totals = [float(text) for text in re.findall(_metric(key), metrics.text)]
        if token_total is None and any(totals):
            token_total = kind._replace(tokens=max(totals))
    return replace(objective.describe_metrics(metrics), summary=summary, token_total=token_total)


def _metric(name: str) -> str:
    """The pattern of a metric's value. Since transformers 5, a float is printed as a string."""
    return rf"'{name}': '?{NUMBER}"


def _describe_whole_run(header: LogHeader) -> LoggedSettings:
    """The summary is the only step line, so the lines with a loss are in its header."""
    last_loss = header.text.rpartition("'loss': ")[2].partition("\n")[0]
    return objective.describe_metrics(LogHeader(last_loss)).with_fallback(describe(header))


def derive_sequences_seen(rows: Rows) -> Rows:
    """The summary's samples as a total. Its rate of tokens is wrong in some releases."""
    if "clock" in rows and "samples" in rows:
        rows["sequences_seen"] = rows["clock"] * rows.pop("samples")
    return rows


def _work_of_this_start(rows: Rows, settings: LoggedSettings) -> Rows:
    """The summary's steps, where its digits give them, and its totals without earlier starts'."""
    steps_per_s = rows.pop("steps_per_s", None)
    if steps_per_s is None:
        return rows
    steps = steps_per_s * rows["clock"]
    if settings.resumed_step:
        return _without_earlier_work(rows, steps, settings.resumed_step, settings.total_steps)
    if (_SUMMARY_ROUNDING * (rows["clock"] + 2 * steps) < 0.5).all():
        rows["step"] = np.rint(steps)
    return rows


def _without_earlier_work(rows: Rows, steps: Floats, resumed_step: int, total: int | None) -> Rows:
    """After a resume, the summary's time is of this start alone, and its totals may be of all.

    Its `steps` tell which: newer releases leave the earlier ones out, but not their tokens.
    """
    total_steps = total or np.where(steps > resumed_step, steps, steps + resumed_step)
    share = 1 - resumed_step / total_steps
    has_earlier_samples = steps > total_steps - resumed_step / 2
    rows["sequences_seen"] = rows["sequences_seen"] * np.where(has_earlier_samples, share, 1)
    if "tokens_seen" in rows:
        rows["tokens_seen"] = rows["tokens_seen"] * share
    return rows


def _summary_as_a_step_line(text: str) -> str:
    """The summary has the totals too, and so adds the steps after the last line with a loss."""
    if _STEP_WITH_TOTALS.search(text):
        text = text.replace("'train_loss': ", "'loss': ")
    return _BAR_AFTER.sub("} ", text)


_SEEN = LineField("tokens_seen", _metric("num_input_tokens_seen"))
_RUNTIME = LineField("clock", _metric("train_runtime"))

# Steps are timed by their own totals, or else by the progress bar, or else by the final summary.
TOKENS = LogFormat(
    name="Hugging Face Trainer",
    rule="hf-trainer",
    marker="'loss': ",
    fields=(LineField("step", r"\} \d{1,3}%\|[^|\n]{0,400}\| (\d{1,15})/"), _SEEN, _RUNTIME),
    requires=("tokens_seen", "clock"),
    describe=describe,
    start_texts=("***** Running training *****",),
    evaluation_texts=("{'eval_",),
    checkpoint_texts=("Saving model checkpoint",),
    prepare=_summary_as_a_step_line,
    reads_bars=True,
    findings=(deepspeed.COUNTS_PADDING,),
)
BAR = replace(
    TOKENS,
    marker="%|",
    fields=(LineField("remaining_s", r"<(\d[\d:]{4,10}),", parse=parse_clock),),
    parse_columns=parse_bar_counters,
    requires=("step", "total", "clock"),
    is_progress_bar=True,
    evaluation_texts=("{'eval_", "***** Running Evaluation", "***** Running Prediction"),
    metrics_texts=("'loss': ", "'objective/", "'train_samples_per_second'"),
    describe_metrics=describe_metrics,
    prepare=lambda text: _DESCRIBED_BAR.sub("", text),
)
SUMMARY = replace(
    TOKENS,
    marker="'train_samples_per_second'",
    fields=(
        _SEEN,
        _RUNTIME,
        LineField("samples", _metric("train_samples_per_second")),
        LineField("steps_per_s", _metric("train_steps_per_second")),
    ),
    requires=("clock", "sequences_seen"),
    describe=_describe_whole_run,
    prepare=lambda text: text,
    derive=derive_sequences_seen,
    apply_settings=_work_of_this_start,
    findings=(WHOLE_RUN, *TOKENS.findings),
)
