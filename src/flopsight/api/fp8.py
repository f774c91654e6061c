"""Whether FP8 is ready and worth it."""

import json
import os
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.shared import (
    DEVICE,
    DevicesFile,
    File,
    ModelKeywords,
    ModelSource,
    Number,
    Unpack,
)
from flopsight.api.storage import ByteOptions
from flopsight.api.subject import Subject
from flopsight.bench.peak import LOCAL
from flopsight.core import quantities
from flopsight.core.errors import InputError, choice, needs_extra
from flopsight.core.files import read_text
from flopsight.core.footprint import Bytes, Storage
from flopsight.core.measures import Span
from flopsight.core.quantities import Quantity, optional
from flopsight.core.workload import Workload
from flopsight.hardware import catalogue, detect
from flopsight.planner import fp8 as answers
from flopsight.reports.progress import status
from flopsight.reports.results.inference import Accuracy, Fp8Report

_SPEEDUP, _TOKENS, _MOST_TOKENS, _LENGTH = 1.6, 8192, 2**20, 128


@with_options
def fp8(
    model: ModelSource = None,
    *,
    device: Annotated[
        str | None, Option("NAME", "the device: h100, a100 (default: this machine's)", DEVICE)
    ] = None,
    eval: Annotated[
        File, Option("FILE", "text, or JSON Lines with `text`, to run the real model on")
    ] = None,
    eval_tokens: Annotated[
        Number, Option("N", "how many tokens of that text to use (default: 8k)")
    ] = None,
    recipe: Annotated[
        str | None, Option("rowwise|tensorwise", "how FP8 values are scaled (default: rowwise)")
    ] = None,
    speedup: Annotated[
        Number, Option("X", "the speedup that you expect or have measured (default: 1.6)")
    ] = None,
    devices_file: DevicesFile = None,
    **options: Unpack[ModelKeywords],
) -> Fp8Report:
    """Whether FP8 is ready and worth it: hardware, software, accuracy and memory.

    Bad input raises `InputError`.
    """
    gain = None if speedup is None else str(speedup).strip().lower().removesuffix("x")
    faster = optional(quantities.amount, gain, "--speedup") or _SPEEDUP
    if eval is None and (eval_tokens or recipe):
        raise InputError("--eval-tokens and --recipe are for an evaluation. Give --eval FILE.")
    subject = Subject(model, options)
    ledger = subject.ledger(Workload(phase="prefill", spans={Span(_LENGTH): 1}))
    footprint = subject.with_bytes(ledger).footprint
    assert footprint

    known, word = catalogue.catalogue(devices_file), (device or "local").strip().lower()
    gpu = next(iter(detect.gpus()), None) if word != "cpu" else None
    own = catalogue.printed(gpu.name, known) if gpu else None
    entry = own if word in (*LOCAL, "cpu") else catalogue.find(word, known)
    name = entry.name if entry else (gpu or detect.cpu()).name
    tried = _tried() if gpu and entry is own else None
    versions = {}
    for package in answers.PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)

    found = None if eval is None else _evaluated(model, Path(eval), eval_tokens, recipe)
    size, rates = (entry.memory_bytes, entry.peak_flops_per_s) if entry else (None, {})
    # A model that comes in fewer bits than FP8 has gains nothing.
    shipped, narrow = ByteOptions().storage(subject, "bf16"), Storage(matrix_bits=8)
    bits = Bytes(footprint, shipped).mean_bits()
    before = (f"its own {bits:.1f} bits", shipped) if bits < 8 else ("bf16", Storage())
    fits = answers.fit(footprint, *before, size), answers.fit(footprint, "fp8", narrow, size)
    wide = rates.get("bf16") or rates.get("fp16")
    ratio = rates["fp8"] / wide if wide and "fp8" in rates else 2.0
    return Fp8Report(
        model=ledger.name,
        device=entry.id if entry else None if gpu else "cpu",
        device_name=name,
        hardware=answers.hardware(entry, name, tried),
        software=answers.software(versions, tried),
        accuracy=answers.accuracy(found),
        memory=answers.memory(*fits, size),
        evaluation=found,
        fits=fits,
        speedup=faster,
        peak_ratio=ratio,
        mfu_ratio=faster / ratio,
    )


def _tried() -> str | None:
    """Why an FP8 product does not run on this machine's GPU, or nothing if it does."""
    if not find_spec("torch"):
        return "torch is not installed"
    from flopsight.bench.device import chosen
    from flopsight.bench.matmul import unsupported

    rig = chosen(None)
    return (unsupported(rig, "fp8") or "") if rig.is_gpu else "this torch was built without GPUs"


def _evaluated(model: object, path: Path, tokens: Quantity | None, recipe: str | None) -> Accuracy:
    most = optional(quantities.length, tokens, "--eval-tokens") or _TOKENS
    if most > _MOST_TOKENS:
        raise InputError(f"--eval-tokens is over the limit of {_MOST_TOKENS:,}. Lower it.")
    if not isinstance(model, str | os.PathLike):
        raise InputError("--eval loads real weights. Give --model as a Hub id or a folder.")
    how = choice(recipe or "rowwise", ("rowwise", "tensorwise"), "--recipe")
    text = _text(path.expanduser())
    needs_extra("--eval", "torch", "transformers")
    from flopsight.bench.device import chosen
    from flopsight.bench.fp8_quality import evaluate

    place = Path(model).expanduser()
    name = str(place.parent if place.is_file() else place) if place.exists() else os.fspath(model)
    with status() as tell:
        return evaluate(name, text, most, how, chosen(None), tell)


def _text(path: Path) -> str:
    text = read_text(path)
    if path.suffix.lower() != ".jsonl":
        return text
    try:
        return "\n\n".join(json.loads(line)["text"] for line in text.split("\n") if line.strip())
    except (ValueError, KeyError, TypeError):
        raise InputError(f'each line of {path} must be like {{"text": "..."}}.') from None
