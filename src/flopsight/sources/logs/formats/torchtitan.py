"""torchtitan's output. Its rate is that of one device, since the last line."""

import re
from math import prod

from flopsight.core.literals import Recompute
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import (
    NUMBER,
    TIMESTAMP,
    LineField,
    LogFormat,
    parse_with_commas,
)

_WITH_COMMAS = r"(\d[\d,]{0,20}(?:\.\d{1,9})?)"


def describe(header: LogHeader) -> LoggedSettings:
    parallelism = header.find_text(r"parallelism: (pp=.*)") or ""
    degrees = dict(re.findall(r"(\w+)=(\d{1,7})", parallelism))
    mesh = header.find_text(r"-D device mesh with \[[^\]\n]*\], (.*)") or ""
    sizes = re.findall(r"\d{1,7}", mesh)
    # Experts are spread over ranks that the other degrees already count.
    sizes += [size for name, size in degrees.items() if name not in ("ep", "etp")]
    recompute: Recompute | None = None
    if checkpointing := header.find_text(r"Applied (\w+) activation checkpointing"):
        recompute = "full" if checkpointing == "full" else "unknown"
    has_experts = header.find_int(r"dense [\d,]+, sparse ([\d,]+)")
    is_fp8 = re.search(r"Float8 \w*\s?training active|Swapped to (Float8|MX)Linear", header.text)
    return LoggedSettings(
        name=header.find_text(r"Model (\w+ \S+) size: "),
        params=header.find_int(r"size: ([\d,]+) total parameters"),
        active_params=header.find_int(r"sparse [\d,]+, active ([\d,]+)") if has_experts else None,
        recompute=recompute,
        devices=prod(map(int, sizes)) if sizes else None,
        dtype="fp8" if is_fp8 else None,
        seq_len=header.find_int(r"sequence length (\d+)", r"maximum context length (\d+)"),
        sequences=header.find_int(r"global batch size (\d+)"),
        tokens=header.find_int(r"DP rank, (\d+) tokens per train step"),
        micro_batch=header.find_int(r"local batch size (\d+)"),
        pp=int(degrees.get("pp", 0)) or None,
        peak=header.find_float(rf"Peak FLOPS used for computing MFU: {NUMBER}"),
    )


STEPS = LogFormat(
    name="torchtitan",
    rule="torchtitan",
    marker="%)  ",
    fields=(
        LineField("step", r"step:(?<!validate step:) {1,9}(\d{1,15})"),
        LineField("device_tokens_per_s", rf"tps: {_WITH_COMMAS} ", parse=parse_with_commas),
        LineField("device_tokens_per_s", rf"wps: {_WITH_COMMAS} ", parse=parse_with_commas),
        LineField("tflops", rf"tflops: {_WITH_COMMAS} ", parse=parse_with_commas),
        LineField("mfu", rf"mfu: {NUMBER}%", 0.01),
        TIMESTAMP,
    ),
    requires=("step", "device_tokens_per_s"),
    describe=describe,
    start_texts=("Training starts at step",),
    evaluation_texts=("validate step:",),
    checkpoint_texts=("Saving the checkpoint", "Saving a full checkpoint"),
)
