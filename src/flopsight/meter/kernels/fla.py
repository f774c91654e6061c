"""flash-linear-attention (FLA), whose layers keep a state of key width × value width per head.

They are priced in recurrent form, as `flops` counts them. The further matmuls of the chunked form
buy speed, and are not work that the model needs.
"""

from functools import partial
from inspect import signature
from math import prod
from typing import Any

import torch

from flopsight.core.import_hooks import when_imported
from flopsight.meter import precision
from flopsight.meter.kernels.work import (
    Arguments,
    KernelListener,
    KernelWork,
    any_needs_gradient,
    listen_to_function,
)
from flopsight.meter.live.observation.matmuls import Matmul
from flopsight.pytorch.patching import Patches

# By the family's package under `fla.ops`. A token writes to the state and reads from it. Under a
# delta rule it first reads what its key holds. Retention and linear attention use these kernels.
_PASSES_OVER_THE_STATE = {
    "common": 2,
    "gla": 2,
    "simple_gla": 2,
    "delta_rule": 3,
    "gated_delta_rule": 3,
    "kda": 3,
}
_FORMS = ("chunk", "fused_chunk", "fused_recurrent", "parallel")


def listen(patches: Patches, listener: KernelListener) -> None:
    """Jobs import FLA's functions by name, so the autograd functions under them are hooked."""

    def hook(passes: int, module: Any) -> None:
        for member in list(vars(module).values()):
            if _is_sequence_mixer(member) and member.__module__ == module.__name__:
                listen_to_function(patches, member, "forward", partial(_scan, passes), listener)

    for family, passes in _PASSES_OVER_THE_STATE.items():
        for form in _FORMS:
            when_imported(f"fla.ops.{family}.{form}", partial(hook, passes))


def _is_sequence_mixer(member: Any) -> bool:
    if not (isinstance(member, type) and issubclass(member, torch.autograd.Function)):
        return False
    return {"q", "k", "v"} <= signature(member.forward).parameters.keys()


def _scan(passes: int, arguments: Arguments) -> KernelWork:
    """The inputs are [batch, length, heads, width], and several values may share a key."""
    query, key, value = arguments["q"], arguments["k"], arguments["v"]
    *positions, heads, value_width = value.shape
    state = heads * key.shape[-1] * value_width
    dtype = precision.operand_dtype(value, "attention")
    return KernelWork(
        name="FLA",
        matmul=Matmul("scan", 1, prod(positions), state, passes, dtype=dtype),
        needs_gradient=any_needs_gradient(query, key, value),
    )
