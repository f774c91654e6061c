"""flash-attn 2, 3 and 4, and torch's `varlen_attn`, which wraps one of them.

All take [batch, length, heads, width], or packed documents as [tokens, heads, width] with their
offsets. Where a version registers an operator, that is watched. Otherwise its function is.
"""

from functools import partial
from types import FunctionType
from typing import Any

import torch

from flopsight.core.import_hooks import when_imported
from flopsight.meter import precision
from flopsight.meter.kernels.work import (
    Arguments,
    DocumentOffsets,
    KernelListener,
    KernelWork,
    any_needs_gradient,
    is_symmetric_or_causal,
    listen_to_function,
)
from flopsight.meter.live.observation import matmuls
from flopsight.meter.live.observation.matmuls import Matmul
from flopsight.pytorch.patching import Patches, in_function_forward

FORWARD_OPERATORS = (
    "flash_attn::_flash_attn_forward",
    "flash_attn::_flash_attn_varlen_forward",
    "flash_attn_3::_flash_attn_forward",
    "torch_attn::_varlen_attn",
)
BACKWARD_OPERATORS = (
    "flash_attn::_flash_attn_backward",
    "flash_attn::_flash_attn_varlen_backward",
    "flash_attn_3::_flash_attn_backward",
    "torch_attn::_varlen_attn_backward",
)
_FORWARD_FUNCTIONS = {
    "flash_attn.flash_attn_interface": ("_flash_attn_forward", "_flash_attn_varlen_forward"),
    "flash_attn_interface": ("_flash_attn_forward",),
    "flash_attn_3.flash_attn_interface": ("_flash_attn_forward",),
    "flash_attn.cute.interface": ("_flash_attn_fwd",),
}
MODULES = (*_FORWARD_FUNCTIONS, "torch.nn.attention.varlen")
# With any of these, shapes and offsets do not say which pairs are computed.
_UNREAD_ARGUMENTS = (
    "block_sparse_tensors",
    "block_table",
    "gather_kv_indices",
    "mask_mod",
    "page_table",
    "qv",
    "seqused_k",
    "seqused_q",
)


def listen(patches: Patches, listener: KernelListener) -> None:
    def hook(names: tuple[str, ...], module: Any) -> None:
        for name in names:
            if isinstance(getattr(module, name, None), FunctionType):
                listen_to_function(patches, module, name, forward_work, listener)

    for home, names in _FORWARD_FUNCTIONS.items():
        when_imported(home, partial(hook, names))


def forward_work(arguments: Arguments) -> KernelWork:
    if unread := [name for name in _UNREAD_ARGUMENTS if arguments.get(name) is not None]:
        return KernelWork(name=f"flash attention with {unread[0]}", matmul=None)
    query, key, value = _inputs(arguments)
    matmul = _matmul(arguments)
    if not is_symmetric_or_causal(matmul, *_window(arguments)):
        return KernelWork(name="flash attention with an asymmetric window", matmul=None)
    documents = None
    if matmul.is_packed:
        queries = _first(arguments, "cu_seqlens_q", "cu_seq_q")
        keys = _first(arguments, "cu_seqlens_k", "cu_seq_k")
        if queries is None or key.ndim != query.ndim:
            return KernelWork(name="flash attention on keys that are not packed", matmul=None)
        documents = DocumentOffsets(queries, queries if keys is None else keys)
    if not _are_detached_slices(key, value):
        matmul = matmuls.with_needed_gradients(matmul, query, key, value)
    return KernelWork(
        name="flash attention",
        matmul=matmul,
        needs_gradient=any_needs_gradient(query, key, value),
        documents=documents,
    )


def read_forward(arguments: Arguments, result: Any) -> Matmul | None:
    return forward_work(arguments).matmul


def read_backward(arguments: Arguments, result: Any) -> Matmul | None:
    """The kernel also makes the scores again, which is not needed work."""
    if any(arguments.get(name) is not None for name in (*_UNREAD_ARGUMENTS, "sequed_k")):
        return None
    matmul = _matmul(arguments)._replace(gradients=2)
    return matmul if is_symmetric_or_causal(matmul, *_window(arguments)) else None


def _matmul(arguments: Arguments) -> Matmul:
    query, key, value = _inputs(arguments)
    queries, keys, values = (matmuls.heads_first(tensor.shape) for tensor in (query, key, value))
    left, right = _window(arguments)
    is_causal = bool(arguments.get("causal") or arguments.get("is_causal")) or right == 0
    return matmuls.attention(queries, keys, values, is_causal, left)._replace(
        is_packed=query.ndim == 3,
        ends_are_aligned=True,
        dtype=precision.operand_dtype(query, "attention"),
    )


def _are_detached_slices(key: torch.Tensor, value: torch.Tensor) -> bool:
    """The functions for packed keys and values pass such slices, and do make their gradients."""
    share_memory: bool = torch._C._is_alias_of(key, value)  # type: ignore[attr-defined]
    return share_memory and not key.requires_grad and in_function_forward()


def _window(arguments: Arguments) -> tuple[int, int]:
    """How many keys a query reaches on its left and on its right. -1 is no limit."""
    sides = arguments.get("window_size_left"), arguments.get("window_size_right")
    left, right = (-1 if side is None else side for side in arguments.get("window_size") or sides)
    return left, right


def _inputs(arguments: Arguments) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if "query" in arguments:
        return arguments["query"], arguments["key"], arguments["value"]
    return arguments["q"], arguments["k"], arguments["v"]


def _first(arguments: Arguments, *names: str) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)
