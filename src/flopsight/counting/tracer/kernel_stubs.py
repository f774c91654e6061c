"""Stubs for the kernels that must not run in a trace.

Scans and fused attention are counted by what they compute, in place of how they do it. A scan's
reference code is a Python loop, or chunked matmuls that are not needed work, and fused attention
from other packages bypasses the dispatcher. Triton kernels are skipped, and become gaps. Every stub
acts for the tracing thread alone.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from flopsight.core.measures import FULL
from flopsight.counting.tracer.graph import TraceGraph
from flopsight.counting.tracer.masks import MaskPattern, classify, window_mask
from flopsight.counting.tracer.values import tensors_in

SCAN = "flopsight::scan"
ATTENTION = "flopsight::attention"


class _StubResult(torch.autograd.Function):
    """Zeros, which need a gradient if any of the inputs does."""

    @staticmethod
    def forward(context: Any, like: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def _record(graph: TraceGraph, name: str, like: torch.Tensor, inputs: Any, **facts: Any) -> Any:
    """Add one node for a whole kernel, with `facts` as its kwargs, and return its result."""
    tensors = tensors_in(inputs)
    node = graph.new_node(name, None, tuple(tensors), {})
    node.kwargs = facts
    out = _StubResult.apply(like.detach(), *tensors)  # type: ignore[no-untyped-call]
    graph.add_node(node, [out], is_replayable=False)
    return out


def _scan(graph: TraceGraph, like: torch.Tensor, inputs: Any, state_size: int, passes: int) -> Any:
    """Each output element has `state_size` elements of state, which every token passes over."""
    return _record(graph, SCAN, like, inputs, multiply_adds=passes * like.numel() * state_size)


def _mamba(graph: TraceGraph, x: Any, delta: Any, A: Any, *rest: Any, **options: Any) -> Any:
    out = _scan(graph, x, (x, delta, A, rest, options), A.shape[-1], passes=2)
    state = x.new_zeros((*x.shape[:2], A.shape[-1]), dtype=torch.float32)
    return (out, state) if options.get("return_last_state") else out


def _mamba2(graph: TraceGraph, x: Any, dt: Any, A: Any, B: Any, *rest: Any, **options: Any) -> Any:
    out = _scan(graph, x, (x, dt, A, B, rest, options), B.shape[-1], passes=2)
    state = x.new_zeros((x.shape[0], *x.shape[2:], B.shape[-1]), dtype=torch.float32)
    return (out, state) if options.get("return_final_states") else out


def _delta_rule(graph: TraceGraph, q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
    out = _scan(graph, v, (q, k, v, rest, options), k.shape[-1], passes=3)
    state = v.new_zeros((v.shape[0], v.shape[2], k.shape[-1], v.shape[-1]), dtype=torch.float32)
    return out, state if options.get("output_final_state") else None


def _attention(graph: TraceGraph, q: Any, k: Any, v: Any, mask: MaskPattern) -> Any:
    like = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    return _record(graph, ATTENTION, like, (q, k, v), mask=mask)


def _flash_attention(
    graph: TraceGraph,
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
    return _attention(graph, q, k, v, mask).transpose(1, 2)


def _flex_attention(
    graph: TraceGraph,
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    **options: Any,
) -> Any:
    from torch.nn.attention.flex_attention import create_mask

    mask = MaskPattern(FULL, has_unseen_part=score_mod is not None)
    if block_mask is not None:
        try:
            with _disable_current_modes():
                blocks = block_mask.kv_indices
                sizes = blocks.shape[0], blocks.shape[1], query.shape[2], key.shape[2]
                mask = classify([create_mask(block_mask.mask_mod, *sizes, blocks.device).cpu()])
        except Exception:
            mask = MaskPattern(FULL, has_unseen_part=True)
    out = _attention(graph, query, key, value, mask)
    return (out, out.new_zeros(out.shape[:-1])) if options.get("return_lse") else out


def _block_mask(graph: TraceGraph, mask_mod: Any, *sizes: Any, **options: Any) -> Any:
    """A block mask that holds only its rule, which is read when attention runs."""
    rows, heads = [*sizes, options.get("B"), options.get("H")][:2]
    with _disable_current_modes():
        blocks = torch.empty(rows or 1, heads or 1, device="cpu")
    return SimpleNamespace(mask_mod=mask_mod, kv_indices=blocks)


_STUBS: dict[str, Callable[..., Any]] = {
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
    "flash_attn_func": _flash_attention,
    "flex_attention": _flex_attention,
    "create_block_mask": _block_mask,
}
_FLEX_MODULE = "torch.nn.attention.flex_attention"


def _stub_for(name: str, value: object) -> Callable[..., Any] | None:
    """By the name in the file, or by the function's own, which an alias or compiling keeps."""
    function_name = value.__name__ if isinstance(value, FunctionType) else name
    return (_STUBS.get(name) or _STUBS.get(function_name)) if callable(value) else None


def _in_this_thread(stub: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `stub` in the calling thread, and `original` in any other."""
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        function = stub if threading.get_ident() == thread else original
        return function(*args, **kwargs)

    return call


@contextmanager
def install_stubs(graph: TraceGraph, module: torch.nn.Module) -> Iterator[None]:
    """Replace the functions in `_STUBS` in every file that has one, and on the model's modules."""
    files = {sys.modules.get(type(part).__module__) for part in module.modules()}
    files |= {
        file
        for name, file in list(sys.modules.items())
        if type(file) is ModuleType and (name == _FLEX_MODULE or not name.startswith("torch."))
        if not vars(file).keys().isdisjoint(_STUBS)
    }
    with ExitStack() as stack:
        for namespace in map(vars, (*filter(None, files), *module.modules())):
            for name, original in list(namespace.items()):
                if stub := _stub_for(name, original):
                    namespace[name] = _in_this_thread(partial(stub, graph), original)
                    stack.callback(namespace.__setitem__, name, original)
        yield


@contextmanager
def skip_triton_launches(graph: TraceGraph) -> Iterator[None]:
    """On the meta device, list Triton kernels in `graph.skipped_kernels` instead of running them.

    A meta tensor's address is 0. Triton takes that for a valid pointer, and the illegal memory
    access that follows ruins the process's CUDA context for good.
    """

    def skip(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        while hasattr(kernel, "fn"):  # Each of Triton's decorators keeps what it wraps as `fn`.
            kernel = kernel.fn
        graph.skipped_kernels.append(str(getattr(kernel, "__name__", type(kernel).__name__)))

    with ExitStack() as stack:
        if graph.on_meta:
            for kind in _triton_kernel_classes():
                stack.enter_context(patch.object(kind, "run", _in_this_thread(skip, kind.run)))
        yield


def _triton_kernel_classes() -> list[Any]:
    """Plain, autotuned and heuristic kernels. For each, `kernel[grid](...)` calls `run`."""
    try:
        # A model may import Triton only inside its forward pass, which would be too late.
        jit = import_module("triton.runtime.jit")
    except ImportError:
        return []
    classes = [jit.KernelInterface]
    for kind in classes:
        classes.extend(kind.__subclasses__())
    return [kind for kind in dict.fromkeys(classes) if "run" in vars(kind)]
