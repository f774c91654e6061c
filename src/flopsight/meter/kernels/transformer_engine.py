"""Transformer Engine, whose layers call cuBLAS and cuDNN themselves."""

from typing import Any

import torch
import torch.distributed as dist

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
from flopsight.pytorch.patching import Patches

_NAME = "Transformer Engine's attention"


def listen(patches: Patches, listener: KernelListener) -> None:
    """Megatron's subclass has other arguments, and passes them on to this `forward`."""

    def hook(module: Any) -> None:
        listen_to_function(patches, module.DotProductAttention, "forward", _attention, listener)

    when_imported("transformer_engine.pytorch", hook)


def gathered_ranks(layer: Any) -> int:
    """With sequence parallelism, a layer first gathers the tokens of so many ranks."""
    settings = vars(layer)
    splits_columns = settings.get("parallel_mode") == "column" or settings.get("set_parallel_mode")
    if splits_columns and settings.get("sequence_parallel") and "num_gemms" not in settings:
        return int(settings.get("tp_size", 1))
    return 1


def begins_with_trained_norm(layer: Any) -> bool:
    """The norm's gradient needs that of the matmul's input, even if the layer's input has none."""
    return bool(getattr(layer._parameters.get("layer_norm_weight"), "requires_grad", False))


def mlp_weights(layer: Any) -> list[torch.Tensor]:
    """The two matrices of a `LayerNormMLP`, which has no linear submodules. Else none."""
    weights = [layer._parameters.get(name) for name in ("fc1_weight", "fc2_weight")]
    return weights if all(getattr(weight, "ndim", 0) == 2 for weight in weights) else []


def _attention(arguments: Arguments) -> KernelWork:
    layer = arguments["self"]

    def setting(name: str) -> Any:
        return getattr(layer, name) if arguments[name] is None else arguments[name]

    query, key, value = (arguments[f"{name}_layer"] for name in ("query", "key", "value"))
    mask_type = setting("attn_mask_type")
    if query is None or key is None or mask_type == "arbitrary":
        return KernelWork(name=f"{_NAME} with joined inputs or an arbitrary mask", matmul=None)
    if arguments["inference_params"] is not None:
        return KernelWork(name=f"{_NAME} over a cache", matmul=None)

    layout, ranks = setting("qkv_format"), _context_parallel_ranks(layer)
    queries, keys, values = (_heads_first(t.shape, layout, ranks) for t in (query, key, value))
    left, right = setting("window_size") or (-1, -1)
    is_causal = "causal" in mask_type or (right == 0 and left >= 0)
    matmul = matmuls.attention(queries, keys, values, is_causal, left)._replace(
        is_packed=layout == "thd",
        ends_are_aligned="bottom_right" in mask_type,
        dtype=precision.operand_dtype(query, "attention"),
    )
    if not is_symmetric_or_causal(matmul, left, right):
        return KernelWork(name=f"{_NAME} with an asymmetric window", matmul=None)
    documents = None
    if matmul.is_packed:
        documents = DocumentOffsets(arguments["cu_seqlens_q"], arguments["cu_seqlens_kv"])
    return KernelWork(
        name=_NAME,
        matmul=matmuls.with_needed_gradients(matmul, query, key, value),
        needs_gradient=any_needs_gradient(query, key, value),
        documents=documents,
        ranks=ranks,
    )


def _context_parallel_ranks(layer: Any) -> int:
    groups = layer.cp_group or []
    ranks = 1
    for group in groups if isinstance(groups, list) else [groups]:
        ranks *= dist.get_world_size(group)
    return ranks


def _heads_first(shape: torch.Size, layout: str, ranks: int) -> torch.Size:
    """The shape that all the `ranks` have together. `layout` has a letter for each dimension."""
    sizes = dict(zip(layout.replace("t", "s"), shape, strict=True))
    return torch.Size((sizes.get("b", 1), sizes["h"], sizes["s"] * ranks, sizes["d"]))
