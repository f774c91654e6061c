"""Kernels that are counted by what they compute, in place of how they do it.

A scan's reference code is a Python loop, or chunked products that are not needed work, and fused
attention from other packages bypasses the dispatcher. While a trace runs, functions by these names
are replaced in every file that has one, for the tracing thread alone.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from flopsight.core.measures import FULL
from flopsight.counting.tracer.graph import Graph
from flopsight.counting.tracer.masks import Mask, classify, window_mask
from flopsight.counting.tracer.values import tensors_in

SCAN = "flopsight::scan"
ATTENTION = "flopsight::attention"


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, like: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def _emit(graph: Graph, name: str, like: torch.Tensor, inputs: Any, **facts: Any) -> torch.Tensor:
    tensors = tensors_in(inputs)
    node = graph.node(name, None, tuple(tensors), {})
    node.kwargs = facts
    out: torch.Tensor = _Opaque.apply(like.detach(), *tensors)  # type: ignore[no-untyped-call]
    graph.bind(node, [out], replayable=False)
    return out


def _scan(graph: Graph, like: torch.Tensor, inputs: Any, depth: int, passes: int) -> torch.Tensor:
    """Each output number has `depth` numbers of state, which every token passes over."""
    return _emit(graph, SCAN, like, inputs, multiply_adds=passes * like.numel() * depth)


def _mamba(graph: Graph, x: Any, delta: Any, A: Any, *rest: Any, **options: Any) -> Any:
    out = _scan(graph, x, (x, delta, A, rest, options), A.shape[-1], 2)
    state = x.new_zeros((*x.shape[:2], A.shape[-1]), dtype=torch.float32)
    return (out, state) if options.get("return_last_state") else out


def _mamba2(graph: Graph, x: Any, dt: Any, A: Any, B: Any, *rest: Any, **options: Any) -> Any:
    out = _scan(graph, x, (x, dt, A, B, rest, options), B.shape[-1], 2)
    state = x.new_zeros((x.shape[0], *x.shape[2:], B.shape[-1]), dtype=torch.float32)
    return (out, state) if options.get("return_final_states") else out


def _delta_rule(graph: Graph, q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
    out = _scan(graph, v, (q, k, v, rest, options), k.shape[-1], 3)
    state = v.new_zeros((v.shape[0], v.shape[2], k.shape[-1], v.shape[-1]), dtype=torch.float32)
    return out, state if options.get("output_final_state") else None


def _attend(graph: Graph, q: Any, k: Any, v: Any, mask: Mask) -> torch.Tensor:
    like = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    return _emit(graph, ATTENTION, like, (q, k, v), mask=mask)


def _flash(
    graph: Graph,
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    **_: Any,
) -> Any:
    left, right = (-1 if side is None else side for side in window_size)
    mask = window_mask(q.shape[1], k.shape[1], left, 0 if causal else right)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return _attend(graph, q, k, v, mask).transpose(1, 2)


def _flex(
    graph: Graph,
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    **options: Any,
) -> Any:
    from torch.nn.attention.flex_attention import create_mask

    mask = Mask(FULL, unseen=score_mod is not None)
    if block_mask is not None:
        try:
            with _disable_current_modes():
                blocks = block_mask.kv_indices
                sizes = blocks.shape[0], blocks.shape[1], query.shape[2], key.shape[2]
                mask = classify([create_mask(block_mask.mask_mod, *sizes, blocks.device).cpu()])
        except Exception:
            mask = Mask(FULL, unseen=True)
    out = _attend(graph, query, key, value, mask)
    return (out, out.new_zeros(out.shape[:-1])) if options.get("return_lse") else out


def _block_mask(graph: Graph, mask_mod: Any, *sizes: Any, **options: Any) -> Any:
    """Only its rule is needed, and that is read when attention runs."""
    rows, heads = [*sizes, options.get("B"), options.get("H")][:2]
    with _disable_current_modes():
        blocks = torch.empty(rows or 1, heads or 1, device="cpu")
    return SimpleNamespace(mask_mod=mask_mod, kv_indices=blocks)


_STAND_INS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mamba_selective_scan", "selective_scan_fn"), _mamba),
    **dict.fromkeys(("mamba2_chunk_scan", "mamba_chunk_scan_combined"), _mamba2),
    **dict.fromkeys(
        (
            "torch_chunk_gated_delta_rule",
            "torch_recurrent_gated_delta_rule",
            "chunk_gated_delta_rule",
            "chunk_kimi_delta_attention",
            "recurrent_kimi_delta_attention",
            "chunk_kda",
        ),
        _delta_rule,
    ),
    "flash_attn_func": _flash,
    "flex_attention": _flex,
    "create_block_mask": _block_mask,
}
_FLEX_HOME = "torch.nn.attention.flex_attention"


def _stand_in(name: str, value: object) -> Callable[..., Any] | None:
    """By the name in the file, or by the function's own, which an alias or compiling keeps."""
    own = value.__name__ if isinstance(value, FunctionType) else name
    return (_STAND_INS.get(name) or _STAND_INS.get(own)) if callable(value) else None


@contextmanager
def standing_in(graph: Graph, module: torch.nn.Module) -> Iterator[None]:
    thread = threading.get_ident()

    def replacement(original: Any, stand_in: Callable[..., Any]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            return stand_in(graph, *args, **kwargs)

        return call

    files = {sys.modules.get(type(part).__module__) for part in module.modules()}
    files |= {
        file
        for name, file in list(sys.modules.items())
        if type(file) is ModuleType and (name == _FLEX_HOME or not name.startswith("torch."))
        if not vars(file).keys().isdisjoint(_STAND_INS)
    }
    with ExitStack() as stack:
        for names in map(vars, (*filter(None, files), *module.modules())):
            for name, original in list(names.items()):
                if stand_in := _stand_in(name, original):
                    names[name] = replacement(original, stand_in)
                    stack.callback(names.__setitem__, name, original)
        yield
