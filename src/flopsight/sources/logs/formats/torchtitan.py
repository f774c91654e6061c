"""torchtitan's output. Its rate is that of one device, since the last line."""

import re
from math import prod

from flopsight.core.layout import JobSetup
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import (
    NUMBER,
    TIMESTAMP,
    WITH_COMMAS,
    LineField,
    LogFormat,
    parse_with_commas,
)

_MULTIMODAL_NAME = re.compile(r"vlm?\b|_vl|flux|siglip|vision", re.IGNORECASE)


def describe(header: LogHeader) -> LoggedSettings:
    parallelism = header.find_text(r"parallelism: (pp=.*)") or ""
    degrees = dict(re.findall(r"(\w+)=(\d{1,7})", parallelism))
    mesh = header.find_text(r"-D device mesh with \[[^\]\n]*\], (.*)") or ""
    sizes = re.findall(r"\d{1,7}", mesh)
    # Experts are spread over ranks that the other degrees already count.
    sizes += [size for name, size in degrees.items() if name not in ("ep", "etp")]
    # Newer releases print the class of the model's config in place of its name and flavour.
    name = header.find_text(r"Model (\w+ \S+) size: ")
    name = name or header.find_text(r"Model (\w+?)(?:Model)?\.Config size: ")
    active_params = header.find_int(r", active parameters: ([\d,]+)")
    if header.find_int(r"dense [\d,]+, sparse ([\d,]+)"):
        active_params = header.find_int(r"sparse [\d,]+, active ([\d,]+)")
    return LoggedSettings(
        name=name,
        is_multimodal=bool(_MULTIMODAL_NAME.search(name or "")) or None,
        params=header.find_int(r"size: ([\d,]+) total parameters"),
        active_params=active_params,
        devices=prod(map(int, sizes)) if sizes else None,
        seq_len=header.find_int(r"sequence length (\d+)", r"maximum context length (\d+)"),
        sequences=header.find_int(r"global batch size (\d+)"),
        tokens=header.find_int(r"DP rank, (\d+) tokens per train step"),
        micro_batch=header.find_int(r"local batch size (\d+)"),
        pp=int(degrees.get("pp", 0)) or None,
        setup=_setup(header, degrees),
        peak=header.find_float(rf"Peak FLOPS used for computing MFU: {NUMBER}"),
    )


def _setup(header: LogHeader, printed: dict[str, str]) -> JobSetup | None:
    """Older releases print only the mesh, which has the dimensions that are over 1."""
    if not printed:
        mesh = header.find_text(r"-D device mesh with (\[.*)") or ""
        names, sizes = re.findall(r"'(\w+)'", mesh), re.findall(r"\b\d{1,7}\b", mesh)
        printed = dict(zip(names, sizes, strict=False))
    if not printed:
        return None
    tp, pp, cp, ep = (max(1, int(printed.get(name, 1))) for name in ("tp", "pp", "cp", "ep"))
    is_replicated = int(printed.get("dp_replicate", 1)) > 1 and int(printed.get("dp_shard", 1)) == 1
    is_compiled = bool(header.lines_with("Compiling each"))
    says_what_it_applies = bool(header.lines_with("activation checkpointing"))
    is_selective = re.search(r"Applied '?selective", header.text, re.IGNORECASE)
    return JobSetup(
        tp=tp,
        pp=pp,
        cp=cp,
        ep=ep,
        zero=0 if is_replicated else 3,
        # A pipeline cuts the local batch up, by default into single sequences.
        micro_batch=1 if pp > 1 else None,
        recompute="selective-op" if is_selective else None,
        fused_kernels=is_compiled if says_what_it_applies else None,
        tp_overlap=bool(header.lines_with("Async T")) or None,
    )


STEPS = LogFormat(
    name="torchtitan",
    rule="torchtitan",
    marker="%)  ",
    fields=(
        LineField("step", r"step:(?<!validate step:) {1,9}(\d{1,15})"),
        LineField("device_tokens_per_s", rf"tps: {WITH_COMMAS} ", parse=parse_with_commas),
        LineField("device_tokens_per_s", rf"wps: {WITH_COMMAS} ", parse=parse_with_commas),
        LineField("tflops", rf"tflops: {WITH_COMMAS} ", parse=parse_with_commas),
        LineField("mfu", rf"mfu: {NUMBER}%", 0.01),
        TIMESTAMP,
    ),
    requires=("step", "device_tokens_per_s"),
    describe=describe,
    start_texts=("Training starts at step",),
    evaluation_texts=("validate step:",),
    checkpoint_texts=("Saving the checkpoint", "Saving a full checkpoint"),
    profiler_texts=("Dumping profiler traces", "Dumping traces at", "Dumping memory snapshot"),
)
