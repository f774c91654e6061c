"""A usual transformer of a given size, and usual adapters, for what is not known of a model."""

from math import log2

from flopsight.core.errors import InputError
from flopsight.core.measures import CAUSAL, Span, measure_of
from flopsight.core.shape import Attention, LayerShape, Projection, TransformerShape

# Like Llama 3: heads of 128, 8 KV heads, and about 110 of width for each layer.
_HEAD_DIM, _KV_HEADS, _WIDTH_PER_LAYER = 128, 8, 110
# Under a billion parameters, like GPT-2.
_SMALL_WIDTH_PER_LAYER = 64
_LARGEST_VOCAB, _MOST_VOCAB_SHARE = 2**17, 0.15
_LORA_RANK = 16
_MOST_PARAMS = 10**14


def usual_shape(params: int, active_params: int) -> TransformerShape:
    """It has experts if a token visits only some of the parameters."""
    if params > _MOST_PARAMS:
        raise InputError("a plan takes up to 100T parameters. Lower --params.")
    # A layer has about 12 × width² weights.
    width_per_layer = _WIDTH_PER_LAYER if active_params > 1e9 else _SMALL_WIDTH_PER_LAYER
    ideal_hidden = (active_params * width_per_layer / 12) ** (1 / 3)
    unit = _HEAD_DIM * (_KV_HEADS if ideal_hidden > 1500 else 1)
    hidden = max(1, round(ideal_hidden / unit)) * unit
    heads = hidden // _HEAD_DIM
    kv_heads = min(heads, _KV_HEADS) if heads % _KV_HEADS == 0 else heads
    vocab = int(min(_LARGEST_VOCAB, _MOST_VOCAB_SHARE * active_params / hidden))
    in_layers = active_params - 2 * vocab * hidden
    layers = max(1, round(in_layers / (12 * hidden**2)))
    if layers > 16:
        layers = 8 * round(layers / 8)

    qkv_width = (heads + 2 * kv_heads) * _HEAD_DIM
    mlp_params = max(hidden**2, in_layers / layers - hidden * (qkv_width + hidden))
    idle_over_active = (params - active_params) / layers / mlp_params
    group, copies, visits = "mlp", 1, 1
    if idle_over_active > 0.5:
        group, visits = "experts", 8 if idle_over_active > 6 else 2
        copies = 2 ** round(log2(visits * (1 + idle_over_active)))
    width = round(mlp_params / visits / (3 * hidden))
    projections = [
        Projection("attention", hidden, qkv_width, "outputs", matrices=3),
        Projection("attention", hidden, hidden, "inputs"),
        Projection(group, hidden, 2 * width, "outputs", 2, copies, visits, is_gated=True),
        Projection(group, width, hidden, "inputs", 1, copies, visits),
    ]
    attention = Attention(heads, kv_heads, _HEAD_DIM, _HEAD_DIM, CAUSAL)
    return TransformerShape(
        hidden=hidden,
        kinds=(LayerShape(tuple(projections), attention),),
        order=(0,) * layers,
        embedding_params=vocab * hidden,
        logits=vocab,
        is_tied=False,
    )


def with_adapters(shape: TransformerShape, adapter_params: int | None) -> TransformerShape:
    """The shape with LoRA on every linear layer, of the rank that gives about that many weights."""

    def adapted(projection: Projection) -> Projection:
        if projection.group in ("experts", "router"):
            return projection
        return projection._replace(adapters=projection.matrices, adapted_outputs=projection.outputs)

    kinds = [k._replace(projections=tuple(map(adapted, k.projections))) for k in shape.kinds]
    rank_one_params = sum(
        each.adapters * each.inputs + each.adapted_outputs
        for kind in shape.order
        for each in kinds[kind].projections
    )
    rank = max(1, round(adapter_params / rank_one_params)) if adapter_params else _LORA_RANK
    return shape._replace(kinds=tuple(kinds), lora_rank=rank)


def flops_per_token(shape: TransformerShape, seq_len: int) -> float:
    """About the exact count of training a shape, to set a job's own count against."""
    weight_passes = 2 if shape.lora_rank else 3
    flops: float = weight_passes * 2 * shape.hidden * shape.logits * shape.head_passes
    for index, kind in enumerate(shape.kinds):
        weights = sum(each.visits * each.inputs * each.outputs for each in kind.projections)
        others: float = kind.scan_flops
        if attention := kind.attention:
            keys = measure_of(attention.mask, Span(seq_len)) / seq_len
            others += 2 * keys * attention.heads * (attention.qk_dim + attention.v_dim)
        layer_flops = weight_passes * 2 * weights + 3 * others
        if kind.is_frozen:
            layer_flops = 2 * weights + others
        flops += shape.order.count(index) * layer_flops
    return flops
