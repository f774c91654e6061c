"""`fp8`: whether FP8 is ready and worth it, for one model on one device."""

import json
import os
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple

from flopsight.api.given_model import GivenModel
from flopsight.api.memory_options import MemoryOptions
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
from flopsight.api.options.unused import given_options, refuse_options
from flopsight.bench.peak import LOCAL
from flopsight.core import quantities
from flopsight.core.device_bytes import DeviceBytes, StorageBits
from flopsight.core.errors import InputError, needs_extra, parse_choice
from flopsight.core.files import read_text
from flopsight.core.footprint import Footprint
from flopsight.core.measures import Span
from flopsight.core.quantities import Quantity, optional
from flopsight.core.workload import Workload
from flopsight.hardware import catalogue, detect
from flopsight.hardware.device import Device
from flopsight.planner import fp8 as answers
from flopsight.reports.progress import status_line
from flopsight.reports.results.inference import Fp8Accuracy, Fp8Report

_DEFAULT_SPEEDUP = 1.6
# FP8's peak over the 16-bit one, on a device that has no figure for it.
_DEFAULT_PEAK_RATIO = 2.0
_DEFAULT_EVAL_TOKENS = 8192
_MOST_EVAL_TOKENS = 2**20
# The model is counted for its weights alone, so any length will do.
_ANY_PREFILL = Workload(phase="prefill", spans={Span(128): 1})


@with_options
def fp8(
    model: ModelSource = None,
    *,
    device: Annotated[
        str | None, Option("NAME", "the device: h100, a100 (default: this machine's)", DEVICE)
    ] = None,
    eval: Annotated[
        File,
        Option(
            "FILE",
            "measure FP8's accuracy on this file of text, or of JSON Lines with a `text` field",
        ),
    ] = None,
    eval_tokens: Annotated[
        Number, Option("N", "the number of tokens of --eval to use (default: 8k)")
    ] = None,
    recipe: Annotated[
        str | None, Option("rowwise|tensorwise", "how FP8 values are scaled (default: rowwise)")
    ] = None,
    speedup: Annotated[
        Number, Option("X", "the speedup from FP8 that you expect or have measured (default: 1.6)")
    ] = None,
    devices_file: DevicesFile = None,
    **options: Unpack[ModelKeywords],
) -> Fp8Report:
    """Whether FP8 is ready and worth it: hardware, software, accuracy and memory.

    Bad input raises `InputError`.
    """
    speedup_text = None if speedup is None else str(speedup).strip().lower().removesuffix("x")
    fp8_speedup = optional(quantities.amount, speedup_text, "--speedup") or _DEFAULT_SPEEDUP
    if eval is None:
        of_evaluation = {"eval_tokens": eval_tokens, "recipe": recipe}
        message = "{option} is for an evaluation. Give --eval FILE."
        refuse_options(given_options(of_evaluation), of_evaluation, message)
    given_model = GivenModel(model, options)
    ledger = given_model.ledger(_ANY_PREFILL)
    footprint = given_model.with_bytes(ledger).footprint
    assert footprint

    target = _find_device(device, devices_file)
    obstacle = _try_fp8_matmul() if target.is_local_gpu else None
    evaluation = None if eval is None else _evaluate(model, Path(eval), eval_tokens, recipe)
    memory_bytes = target.entry.memory_bytes if target.entry else None
    fits = (
        answers.fit_on_devices(
            footprint, *_storage_without_fp8(given_model, footprint), memory_bytes
        ),
        answers.fit_on_devices(footprint, "fp8", StorageBits(matrix_bits=8), memory_bytes),
    )
    peak_ratio = _peak_ratio(target.entry)
    return Fp8Report(
        model=ledger.name,
        device=target.id,
        device_name=target.name,
        hardware=answers.hardware_answer(target.entry, target.name, obstacle),
        software=answers.software_answer(_installed_versions(), obstacle),
        accuracy=answers.accuracy_answer(evaluation),
        memory=answers.memory_answer(*fits, memory_bytes),
        evaluation=evaluation,
        fits=fits,
        speedup=fp8_speedup,
        peak_ratio=peak_ratio,
        mfu_ratio=fp8_speedup / peak_ratio,
    )


class _TargetDevice(NamedTuple):
    """The device that is asked about. `entry` is the catalogue's, if that has it."""

    id: str | None
    name: str
    entry: Device | None
    is_local_gpu: bool


def _find_device(given: str | None, devices_file: File) -> _TargetDevice:
    known = catalogue.catalogue(devices_file)
    name = (given or "local").strip().lower()
    gpu = None if name == "cpu" else next(iter(detect.gpus()), None)
    local_entry = catalogue.find_printed_name(gpu.name, known) if gpu else None
    entry = local_entry if name in (*LOCAL, "cpu") else catalogue.find(name, known)
    if entry:
        return _TargetDevice(entry.id, entry.name, entry, is_local_gpu=entry is local_entry)
    if gpu:
        return _TargetDevice(None, gpu.name, None, is_local_gpu=True)
    return _TargetDevice("cpu", detect.cpu().name, None, is_local_gpu=False)


def _peak_ratio(entry: Device | None) -> float:
    rates = entry.peak_flops_per_s if entry else {}
    rate_16bit = rates.get("bf16") or rates.get("fp16")
    return rates["fp8"] / rate_16bit if rate_16bit and "fp8" in rates else _DEFAULT_PEAK_RATIO


def _storage_without_fp8(model: GivenModel, footprint: Footprint) -> tuple[str, StorageBits]:
    """bf16, with its label. A model that comes in fewer bits than FP8 has gains nothing."""
    shipped = MemoryOptions().storage(model, "bf16")
    bits = DeviceBytes(footprint, shipped).mean_bits()
    if bits < 8:
        return f"its own {bits:.1f} bits", shipped
    return "bf16", StorageBits()


def _installed_versions() -> dict[str, str]:
    versions = {}
    for package in answers.PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _try_fp8_matmul() -> str:
    """Why an FP8 matmul does not run on this machine's GPU, or an empty string if it does."""
    if not find_spec("torch"):
        return "torch is not installed"
    from flopsight.bench.device import select_device
    from flopsight.bench.matmul import unsupported

    rig = select_device(None)
    if not rig.is_gpu:
        return "this torch was built without GPUs"
    return unsupported(rig, "fp8") or ""


def _evaluate(
    model: object, path: Path, tokens: Quantity | None, recipe: str | None
) -> Fp8Accuracy:
    """Run the real model on the text at `path`, with FP8 and without."""
    most_tokens = optional(quantities.length, tokens, "--eval-tokens") or _DEFAULT_EVAL_TOKENS
    if most_tokens > _MOST_EVAL_TOKENS:
        raise InputError(f"--eval-tokens is over the limit of {_MOST_EVAL_TOKENS:,}. Lower it.")
    if not isinstance(model, str | os.PathLike):
        raise InputError("--eval loads real weights. Give --model as a Hub id or a folder.")
    recipe = parse_choice(recipe or "rowwise", ("rowwise", "tensorwise"), "--recipe")
    text = _read_eval_text(path.expanduser())
    needs_extra("--eval", "torch", "transformers")
    from flopsight.bench.device import select_device
    from flopsight.bench.fp8_quality import evaluate

    with status_line() as tell:
        return evaluate(
            _folder_or_hub_id(model), text, most_tokens, recipe, select_device(None), tell
        )


def _folder_or_hub_id(model: str | os.PathLike[str]) -> str:
    path = Path(model).expanduser()
    if not path.exists():
        return os.fspath(model)
    return str(path.parent if path.is_file() else path)


def _read_eval_text(path: Path) -> str:
    text = read_text(path)
    if ".jsonl" not in map(str.lower, path.suffixes):
        return text
    try:
        return "\n\n".join(json.loads(line)["text"] for line in text.split("\n") if line.strip())
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f'each line of {path} must be like {{"text": "..."}}.') from None
