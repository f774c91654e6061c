"""The precision that a job's matmuls run in, which decides the peak."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any

import torch

from flopsight.core.dtypes import known_dtype
from flopsight.pytorch.patching import never_compiled

# torchao's and torchtitan's layers, such as `Float8Linear` and `NVFP4ColumnParallelLinear`.
_LAYER_NAMES = {
    "fp4": re.compile(r"(FSDP)?(NV|MX)FP4\w*(Linear|Experts)"),
    "fp8": re.compile(r"(FSDP)?(Float8|MX)\w*(Linear|LinearNoCompile|Experts)"),
}
# These only store their weights narrowly, or only simulate a narrow dtype.
_WIDE_LAYER_NAME = re.compile(r"WeightOnly|Observed|FakeQuant")
_known_dtype = lru_cache(maxsize=64)(known_dtype)
_watchers: dict[object, list[str]] = {}


def watch_autocast() -> Callable[[], str | None]:
    """Notice autocast until the returned function is called, which gives the dtype that it saw.

    Autocast has ended by the time that a meter is told of a step, and a hook on the model would
    make `torch.compile` compile it again, so its entry is wrapped for the first step alone.
    """
    autocast: Any = torch.amp.autocast
    if not hasattr(autocast.__enter__, "unwatched"):
        original = autocast.__enter__

        @wraps(original)
        @never_compiled
        def enter(self: Any) -> Any:
            is_on = not torch.compiler.is_dynamo_compiling() and getattr(self, "_enabled", False)
            # An autocast to fp32 guards a small part of a model, such as a router.
            if is_on and self.fast_dtype != torch.float32:
                for seen in _watchers.values():
                    if not seen:
                        seen.append(str(self.fast_dtype))
            return original(self)

        enter.unwatched = original  # type: ignore[attr-defined]
        autocast.__enter__ = enter
    seen = _watchers[key := object()] = []
    for kind in ("cuda", "cpu"):
        if torch.is_autocast_enabled(kind):
            seen.append(str(torch.get_autocast_dtype(kind)))

    def stop() -> str | None:
        _watchers.pop(key, None)
        if not _watchers:
            autocast.__enter__ = getattr(autocast.__enter__, "unwatched", autocast.__enter__)
        return known_dtype(seen[0]) if seen else None

    return stop


def matmul_dtype(
    module: torch.nn.Module, autocast: str | None, device: torch.device | None
) -> str | None:
    """The likely dtype of a module whose matmuls were not observed.

    It is that of FP8 or FP4 layers, else of autocast, else of FSDP's policy, else of most weights.
    With no `device`, TF32 is not considered.
    """
    modules = list(module.modules())
    if narrow := next(filter(None, map(layer_dtype, modules)), None):
        return narrow
    weights: Counter[torch.dtype] = Counter()
    for weight in module.parameters():
        # Narrower weights are storage: they are widened before they are multiplied.
        if weight.is_floating_point() and weight.dtype.itemsize > 1:
            weights[weight.dtype] += weight.numel()
    policy = next(filter(None, map(_fsdp_dtype, modules)), None)
    dtype = autocast or known_dtype(policy or max(weights, key=weights.__getitem__, default=None))
    return "tf32" if dtype == "fp32" and device and _allows_tf32("matmul") else dtype


def _fsdp_dtype(module: Any) -> torch.dtype | None:
    if hasattr(type(module), "_get_fsdp_state"):
        policy = module._get_fsdp_state()._mp_policy
    else:
        policy = vars(module).get("mixed_precision")
    return getattr(policy, "param_dtype", None)


def operator_dtype(kind: str, arguments: Mapping[str, Any]) -> str | None:
    """The precision of an operator, whose first argument is in the dtype that it multiplies in."""
    return operand_dtype(next(iter(arguments.values())), kind)


def operand_dtype(operand: torch.Tensor, kind: str = "matmul") -> str | None:
    """fp32 becomes TF32 where torch's switches allow it. A device with no TF32 peak undoes that."""
    dtype = _known_dtype(operand.dtype)
    if dtype == "fp32" and _allows_tf32(kind):
        return "tf32"
    return dtype


def autocast_kernel_dtype(operand: torch.Tensor) -> str | None:
    """The precision of a kernel that follows autocast, given an operand that is not yet cast."""
    if torch.is_autocast_enabled(operand.device.type):
        return known_dtype(torch.get_autocast_dtype(operand.device.type))
    return operand_dtype(operand)


def layer_dtype(module: Any) -> str | None:
    """The precision of a layer that quantises its operands inside kernels of its own."""
    own = vars(module)
    if own.get("fp8") is True and "fp8_meta" in own:
        # Transformer Engine sets both when a call begins, for NVFP4 too.
        return "fp4" if "FP4" in type(own["fp8_meta"].get("recipe")).__name__ else "fp8"
    name: str = type(module).__name__
    return _dtype_of_class(name)


@lru_cache(maxsize=256)
def _dtype_of_class(name: str) -> str | None:
    if _WIDE_LAYER_NAME.search(name):
        return None
    return next((dtype for dtype, names in _LAYER_NAMES.items() if names.fullmatch(name)), None)


def _allows_tf32(kind: str) -> bool:
    """cuDNN's convolutions and recurrent layers use it by default, and matmuls only if asked to."""
    if kind in ("attention", "sparse") or torch.version.hip:
        return False
    if kind in ("convolution", "recurrent"):
        old_switches: Any = torch.backends.cudnn
        new_switches = getattr(old_switches, "conv" if kind == "convolution" else "rnn", None)
    else:
        old_switches = new_switches = torch.backends.cuda.matmul
    # Since torch 2.9 there are two switches, and reading the old one fails once the new is set.
    precision = getattr(new_switches, "fp32_precision", None)
    return bool(precision == "tf32" if precision in ("tf32", "ieee") else old_switches.allow_tf32)
