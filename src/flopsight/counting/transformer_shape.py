"""Reducing a model's blocks to the `TransformerShape` from which the planner predicts."""

from collections.abc import Callable

from flopsight.core.measures import TOKENS
from flopsight.core.model import (
    AttentionCore,
    Block,
    Convolution,
    EmbeddingTable,
    Model,
    Scan,
    WeightMatmul,
)
from flopsight.core.shape import Attention, LayerShape, Projection, Split, TransformerShape
from flopsight.core.workload import Workload

# Every tensor-parallel rank holds these whole: routers, gates and projections to a low rank.
_UNSPLIT_NAMES = ("router.", "_a_proj", "latent_proj", "shared_expert_gate")


def transformer_shape(
    model: Model, workload: Workload, has_adapter: Callable[[WeightMatmul], bool]
) -> TransformerShape | None:
    """The shape of a model that is one stack of layers. An encoder-decoder has none."""
    layers = [block for block in model.blocks if block.layer]
    if model.has_decoder or not layers:
        return None
    kinds: dict[tuple[Block, bool], int] = {}
    order = [
        kinds.setdefault((block, depth < workload.frozen_layers), len(kinds))
        for depth, block in enumerate(layers)
    ]
    outer_parts = [part for block in model.blocks if not block.layer for part in block.parts]
    heads = [
        part
        for part in outer_parts
        if isinstance(part, WeightMatmul) and part.group == "head" and part.measure == TOKENS
    ]
    logits = max((head.outputs for head in heads), default=0)
    widest = [head for head in heads if head.outputs == logits]
    return TransformerShape(
        hidden=model.hidden,
        kinds=tuple(_layer_shape(block, frozen, has_adapter) for block, frozen in kinds),
        order=tuple(order),
        embedding_params=sum(p.params for p in outer_parts if isinstance(p, EmbeddingTable)),
        logits=logits,
        is_tied=bool(widest and widest[0].tied),
        head_passes=max(1, len(widest)),
        lora_rank=workload.lora_rank,
    )


def _layer_shape(
    block: Block, is_frozen: bool, has_adapter: Callable[[WeightMatmul], bool]
) -> LayerShape:
    # Matmuls of one group that read the same parts are one projection.
    together: dict[object, list[WeightMatmul]] = {}
    core = None
    scan_flops = matrix_params = 0
    for part in block.parts:
        if isinstance(part, WeightMatmul) and not isinstance(part, Convolution):
            key = part.group, _split(part), part.reads or part.name
            together.setdefault(key, []).append(part)
            matrix_params += part.copies * part.inputs * part.outputs
        elif isinstance(part, AttentionCore):
            core = part
        elif isinstance(part, Scan):
            scan_flops += 2 * part.state_passes * part.state

    last_inputs = {
        (first.group, first.inputs) for first, *_ in together.values() if _split(first) == "inputs"
    }
    projections = []
    for parts in together.values():
        first = parts[0]
        outputs = sum(part.outputs for part in parts)
        is_mlp = first.group in ("mlp", "experts") and _split(first) == "outputs"
        adapted = [] if is_frozen else [part for part in parts if has_adapter(part)]
        projections.append(
            Projection(
                group=first.group,
                inputs=first.inputs,
                outputs=outputs,
                split=_split(first),
                matrices=len(parts),
                copies=first.copies,
                visits=first.visits,
                adapters=len(adapted),
                adapted_outputs=sum(part.outputs for part in adapted),
                is_gated=is_mlp and (first.group, outputs / 2) in last_inputs,
            )
        )
    other_params = sum(part.params for part in block.parts) - matrix_params
    attention = _attention(core, block) if core else None
    return LayerShape(tuple(projections), attention, scan_flops, other_params, is_frozen)


def _attention(core: AttentionCore, block: Block) -> Attention:
    """Latent attention caches one vector, but trains with a key and a value for every head."""
    is_latent = core.cached != core.kv_heads * (core.qk_dim + core.v_dim)
    kv_heads = core.heads if is_latent else core.kv_heads
    has_qk_norm = any(
        part.name.endswith("attention.norm") and part.params >= 2 * core.qk_dim
        for part in block.parts
    )
    return Attention(core.heads, kv_heads, core.qk_dim, core.v_dim, core.measure, has_qk_norm)


def _split(matmul: WeightMatmul) -> Split:
    """A branch's first matmuls are cut by their outputs, and its last by its inputs."""
    if any(name in matmul.name for name in _UNSPLIT_NAMES):
        return "whole"
    reads_the_stream = any(name in ("norm", "mtp.norm") for name in matmul.reads)
    widens_a_low_rank = matmul.name.endswith(("_b_proj", "up_proj"))
    return "outputs" if reads_the_stream or widens_a_low_rank else "inputs"
