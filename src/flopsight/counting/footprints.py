"""Working out a model's memory footprint: from its parts, from its sizes, or from its trace."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from flopsight.core.device_bytes import StorageBits
from flopsight.core.dtypes import BITS, known_dtype
from flopsight.core.errors import InputError
from flopsight.core.footprint import ANY_SHARDS, Footprint, KvCache, WeightGroup
from flopsight.core.ledger import FORWARD, Ledger
from flopsight.core.measures import CAUSAL, TARGET
from flopsight.core.model import (
    AttentionCore,
    Convolution,
    EmbeddingTable,
    Model,
    Scan,
    WeightMatmul,
)
from flopsight.counting.phases import runs_in_decoder

# Tensor parallelism keeps a whole copy of these projections on each device.
_REPLICATED_NAMES = ("_a_proj", "_latent_proj")
_UNQUANTIZED_GROUPS = ("head", "router")
_NO_CACHE = "The KV cache is not counted. Give --model, or --layers, --kv-heads and --head-dim."
_HEADS_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_KV_HEADS_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "n_kv_heads")


def of_model(model: Model, decode: bool) -> Footprint:
    """The footprint of a described model. An encoder-decoder's decode reads the decoder alone."""
    cores = [(part, n) for part, n in model.parts() if isinstance(part, AttentionCore)]
    caches = (
        KvCache(
            measure=core.measure.removeprefix(TARGET),
            elements=core.cached * repeats,
            shards=core.kv_heads,
        )
        for core, repeats in cores
        if model.generates and (not model.has_decoder or runs_in_decoder(core.measure))
    )
    state = 0
    for part, repeats in model.parts():
        if isinstance(part, Scan):
            state += repeats * part.state
        elif isinstance(part, Convolution) and part.group == "mixer":
            state += repeats * (part.inputs - 1) * part.outputs
    kv_heads = min((core.kv_heads for core, _ in cores), default=1)
    return Footprint(
        weights=tuple(_weight_groups(model, kv_heads, decode and model.has_decoder)),
        caches=tuple(caches),
        state=state,
        heads=min((core.heads for core, _ in cores), default=None),
    )


def _weight_groups(model: Model, kv_heads: int, decoder_only: bool) -> Iterator[WeightGroup]:
    """A tied table is listed with the head, which reads it whole. A lookup reads almost nothing."""
    embeddings = other = 0
    for part, repeats in model.parts():
        if isinstance(part, WeightMatmul):
            tied = part.inputs * part.outputs if part.tied else 0
            embeddings -= tied * repeats
            is_unused = decoder_only and not runs_in_decoder(part.measure)
            yield WeightGroup(
                group=part.group,
                elements=(part.params + tied) * repeats,
                visited=0 if is_unused else part.visits / part.copies,
                shards=_most_shards(part, kv_heads),
                matrix=part.group not in _UNQUANTIZED_GROUPS and not isinstance(part, Convolution),
            )
        elif isinstance(part, EmbeddingTable):
            embeddings += part.params * repeats
        else:
            other += part.params * repeats
    yield WeightGroup(group="embedding", elements=max(0, embeddings), visited=0, matrix=False)
    yield WeightGroup(group="other", elements=other, shards=1, matrix=False)


def _most_shards(part: WeightMatmul, kv_heads: int) -> int:
    if part.group == "router" or any(name in part.name for name in _REPLICATED_NAMES):
        return 1
    return kv_heads if part.name.endswith((".k_proj", ".v_proj")) else ANY_SHARDS


def of_size(params: int, active: int, sizes: Mapping[str, int]) -> Footprint:
    """An estimate from parameter counts, and the options in `sizes` that describe attention."""
    heads = sizes.get("heads") or sizes.get("kv_heads") or 1
    head_dim = sizes.get("head_dim") or sizes.get("hidden", 0) // heads
    kv_heads = sizes.get("kv_heads", heads)
    cached = 2 * sizes.get("layers", 0) * kv_heads * head_dim
    assumptions = []
    if not cached:
        assumptions.append(_NO_CACHE)
    elif "kv_heads" not in sizes:
        assumptions.append(
            "Every attention head has its own keys and values. If not, give --kv-heads."
        )
    if active < params:
        assumptions.append("All weights are expert weights. For the real split, give --model.")
    return Footprint(
        weights=(WeightGroup(group="other", elements=params, visited=active / params),),
        caches=(KvCache(measure=CAUSAL, elements=cached, shards=kv_heads),) if cached else (),
        heads=sizes.get("heads"),
        assumptions=tuple(assumptions),
    )


def of_trace(ledger: Ledger, config: Mapping[str, Any]) -> Footprint:
    """An estimate from traced FLOPs: two for each weight, key or value that a token reads."""
    if not ledger.params:
        raise InputError(f"the size of {ledger.name} is not known. Give --params in its place.")
    heads, kv_heads = _head_counts(config)
    kv_share = kv_heads / heads if heads and kv_heads else 1
    active_by_group: dict[str, float] = defaultdict(float)
    caches = []
    for term in (term for term in ledger.terms if term.stage == FORWARD):
        elements = term.rate.flops / term.rate.per / 2
        if term.group == "attention_core":
            measure = term.rate.measure.removeprefix(TARGET)
            cached = round(elements * kv_share)
            caches.append(KvCache(measure=measure, elements=cached, shards=kv_heads or 1))
        elif term.group != "scan":
            active_by_group[term.group] += elements
    inactive = {"experts": ledger.params - (ledger.active_params or ledger.params)}
    weights = [
        WeightGroup(
            group=group,
            elements=round(active + inactive.get(group, 0)),
            visited=active / (active + inactive.get(group, 0)),
            matrix=group not in _UNQUANTIZED_GROUPS,
        )
        for group, active in active_by_group.items()
        if active
    ]
    rest = max(0, ledger.params - sum(group.elements for group in weights))
    return Footprint(
        weights=(*weights, WeightGroup(group="embedding", elements=rest, visited=0, matrix=False)),
        caches=tuple(caches),
        heads=heads,
        assumptions=(
            f"Bytes are estimated from the traced FLOPs, with keys for {kv_share:.0%} of the "
            "heads, and no latent cache or recurrent state.",
        ),
    )


def _head_counts(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The numbers of query heads and of KV heads, under any of the names that families use."""
    nested = (config.get(key) for key in ("text_config", "attn_config"))
    sizes = ChainMap(*(each for each in nested if isinstance(each, dict)), dict(config))

    def first_size(keys: tuple[str, ...]) -> int | None:
        return next((sizes[key] for key in keys if type(sizes.get(key)) is int), None)

    heads = first_size(_HEADS_KEYS)
    is_multi_query = sizes.get("multi_query", sizes.get("model_type") in ("falcon", "gpt_bigcode"))
    if is_multi_query and not sizes.get("new_decoder_architecture"):
        return heads, 1
    return heads, first_size(_KV_HEADS_KEYS) or heads


def storage(
    config: Mapping[str, Any],
    dtype: str,
    weight_dtype: object = None,
    kv_dtype: object = None,
    by_group: Mapping[str, str] | None = None,
) -> StorageBits:
    """The bits in which weights and the cache are stored.

    Unless the user says otherwise, weights are as the config quantises them or else in `dtype`,
    and the cache has 16 bits or more.
    """
    unquantized = max(16, BITS[dtype])
    group_bits: dict[str, float] = {group: BITS[name] for group, name in (by_group or {}).items()}
    cache = unquantized if kv_dtype is None else _parse_bits(kv_dtype, "--kv-dtype")
    if weight_dtype is not None:
        bits = _parse_bits(weight_dtype, "--weight-dtype")
        # A bare number is the mean over all weights, as a GGUF's is given.
        other = bits if str(weight_dtype).strip()[0].isdigit() else max(16, bits)
        return StorageBits(
            matrix_bits=bits, other_bits=other, cache_bits=cache, by_group=group_bits
        )
    quantization = _dict_or_empty(config.get("quantization_config"))
    if quantization.get("quant_method") == "mxfp4":
        # Four bits, and a byte of scale for 32 of them. Only experts are stored so.
        group_bits = {"experts": 4.25, **group_bits}
    bits = _quantized_bits(quantization) or BITS[dtype]
    return StorageBits(
        matrix_bits=bits, other_bits=unquantized, cache_bits=cache, by_group=group_bits
    )


def _quantized_bits(quantization: Mapping[str, Any]) -> float | None:
    """The bits of a weight, in any of the ways that a `quantization_config` gives them."""
    groups = _dict_or_empty(quantization.get("config_groups"))
    first_group = _dict_or_empty(next(iter(groups.values()), None))
    weights = _dict_or_empty(first_group.get("weights"))
    for bits in (quantization.get("bits"), weights.get("num_bits")):
        if isinstance(bits, int | float) and bits > 0:
            return bits
    if quantization.get("load_in_4bit"):
        return 4
    if quantization.get("load_in_8bit") or "fp8" in str(quantization.get("quant_method")):
        return 8
    return None


def _dict_or_empty(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _parse_bits(value: object, flag: str) -> float:
    text = str(value).strip().lower()
    if text.startswith("fp8"):
        return 8
    if text in ("int4", "nf4"):
        return 4
    if dtype := known_dtype(text):
        return BITS[dtype]
    if text.isascii() and text.replace(".", "", 1).isdigit() and 1 <= float(text) <= 64:
        return float(text)
    raise InputError(f"{flag} cannot be {text[:40]!r}. Give bf16, fp8, int4, or bits, such as 4.8.")
