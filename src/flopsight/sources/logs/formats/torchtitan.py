"""torchtitan. Its rate is that of one device, since the last line."""

import re
from math import prod

from flopsight.sources.logs.header import Header
from flopsight.sources.logs.lines import NUMBER, STAMP, Field, Format, grouped
from flopsight.sources.logs.log import Facts

_GROUPED = r"(\d[\d,]{0,20}(?:\.\d{1,9})?)"


def describe(header: Header) -> Facts:
    degrees = dict(re.findall(r"(\w+)=(\d{1,7})", header.words(r"parallelism: (pp=.*)") or ""))
    sizes = re.findall(r"\d{1,7}", header.words(r"-D device mesh with \[[^\]\n]*\], (.*)") or "")
    # Experts are spread over ranks that the other degrees already count.
    sizes += [size for name, size in degrees.items() if name not in ("ep", "etp")]
    checkpoints = header.words(r"Applied (\w+) activation checkpointing")
    sparse = header.count(r"dense [\d,]+, sparse ([\d,]+)")
    low = re.search(r"Float8 \w*\s?training active|Swapped to (Float8|MX)Linear", header.text)
    return Facts(
        name=header.words(r"Model (\w+ \S+) size: "),
        params=header.count(r"size: ([\d,]+) total parameters"),
        active_params=header.count(r"sparse [\d,]+, active ([\d,]+)") if sparse else None,
        recompute=checkpoints and ("full" if checkpoints == "full" else "unknown"),
        devices=prod(map(int, sizes)) if sizes else None,
        dtype="fp8" if low else None,
        seq_len=header.count(r"sequence length (\d+)", r"maximum context length (\d+)"),
        sequences=header.count(r"global batch size (\d+)"),
        tokens=header.count(r"DP rank, (\d+) tokens per train step"),
        micro_batch=header.count(r"local batch size (\d+)"),
        pp=int(degrees.get("pp", 0)) or None,
        peak=header.number(rf"Peak FLOPS used for computing MFU: {NUMBER}"),
    )


STEPS = Format(
    name="torchtitan",
    rule="torchtitan",
    needle="%)  ",
    fields=(
        Field("step", r"step:(?<!validate step:) {1,9}(\d{1,15})"),
        Field("device_tokens_per_s", rf"tps: {_GROUPED} ", read=grouped),
        Field("device_tokens_per_s", rf"wps: {_GROUPED} ", read=grouped),
        Field("tflops", rf"tflops: {_GROUPED} ", read=grouped),
        Field("mfu", rf"mfu: {NUMBER}%", 0.01),
        STAMP,
    ),
    requires=("step", "device_tokens_per_s"),
    describe=describe,
    starts=("Training starts at step",),
    evaluates=("validate step:",),
    saves=("Saving the checkpoint", "Saving a full checkpoint"),
)
