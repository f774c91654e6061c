"""The precision that a job's matmuls run in, which decides the peak."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from flopsight.core.dtypes import known_dtype
from flopsight.pytorch.patching import never_compiled

_FP8_LAYERS = ("Float8Linear", "MXLinear")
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
            if not torch.compiler.is_dynamo_compiling() and getattr(self, "_enabled", False):
                for seen in _watchers.values():
                    seen[:] = seen or [str(self.fast_dtype)]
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
    """FP8 layers, else autocast, else FSDP's policy, else the dtype of most of the weights."""
    modules = list(module.modules())
    if any(type(layer).__name__ in _FP8_LAYERS for layer in modules):
        return "fp8"
    weights: Counter[torch.dtype] = Counter()
    for weight in module.parameters():
        # Narrower weights are storage: they are widened before they are multiplied.
        if weight.is_floating_point() and weight.dtype.itemsize > 1:
            weights[weight.dtype] += weight.numel()
    policy = next(filter(None, map(_fsdp_dtype, modules)), None)
    dtype = autocast or known_dtype(policy or max(weights, key=weights.__getitem__, default=None))
    return "tf32" if dtype == "fp32" and device and _uses_tf32(device) else dtype


def _fsdp_dtype(module: Any) -> torch.dtype | None:
    if hasattr(type(module), "_get_fsdp_state"):
        policy = module._get_fsdp_state()._mp_policy
    else:
        policy = vars(module).get("mixed_precision")
    return getattr(policy, "param_dtype", None)


def _uses_tf32(device: torch.device) -> bool:
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return False
    matmul = torch.backends.cuda.matmul
    # Since torch 2.9 there are two switches, and reading the old one fails once the new is set.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(precision == "tf32" if precision in ("tf32", "ieee") else matmul.allow_tf32)
