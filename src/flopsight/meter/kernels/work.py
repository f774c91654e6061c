"""What one call of a library's kernel computes, and how the meter is told of that call."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch

from flopsight.meter.live.observation.matmuls import Matmul
from flopsight.pytorch.patching import AfterHook, Patches

Arguments = Mapping[str, Any]


class DocumentOffsets(NamedTuple):
    """Where each document of a packed row begins, and where the last one ends: `cu_seqlens`."""

    queries: torch.Tensor
    keys: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class KernelWork:
    """The forward pass of the kernel `name`. `matmul` is None if it cannot be priced.

    Attention is limited by the matmul's flags, by `documents` or by a flex attention `block_mask`.
    It may be the joint work of several context-parallel `ranks`. A kernel that `is_in_graph` is
    called by compiled code, among other operators.
    """

    name: str
    matmul: Matmul | None
    needs_gradient: bool = True
    documents: DocumentOffsets | None = None
    block_mask: Any = None
    ranks: int = 1
    is_in_graph: bool = False


# Told of each call before it runs. It asks for the work only if the call is being observed.
KernelListener = Callable[[Callable[[], Iterable[KernelWork]]], AfterHook]


def listen_to_function(
    patches: Patches,
    owner: Any,
    name: str,
    read: Callable[[Arguments], KernelWork],
    listener: KernelListener,
) -> None:
    """`read` is given each argument of `owner.name` by its name, with the defaults filled in."""
    parameters = signature(getattr(owner, name))

    def work(args: Any, kwargs: Any) -> list[KernelWork]:
        try:
            arguments = parameters.bind(*args, **kwargs)
            arguments.apply_defaults()
            return [read(arguments.arguments)]
        except (AttributeError, KeyError, TypeError, ValueError):
            function = f"{getattr(owner, '__name__', '')}.{name}"
            unknown = f"{function}, whose arguments are not understood in this version"
            return [KernelWork(name=unknown, matmul=None)]

    patches.listen(owner, name, lambda args, kwargs: listener(partial(work, args, kwargs)))


def is_symmetric_or_causal(attention: Matmul, left: int, right: int) -> bool:
    """Whether a `Matmul` can describe a window of these reaches. It has one size for both sides."""
    return attention.is_causal or left == right


def any_needs_gradient(*tensors: torch.Tensor) -> bool:
    return any(tensor.requires_grad for tensor in tensors)
