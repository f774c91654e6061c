"""A model's footprint: from its parts, or estimated from a count that has none."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from flopsight.core.dtypes import BITS, known_dtype
from flopsight.core.errors import InputError
from flopsight.core.footprint import Cache, Footprint, Storage, Weights
from flopsight.core.ledger import FORWARD, Ledger
from flopsight.core.measures import CAUSAL, CROSS, TARGET
from flopsight.core.model import AttentionCore, Convolution, Lookup, Matmul, Model, Scan

_WHOLE_ON_EACH = ("_a_proj", "_latent_proj")
_STAYS_WIDE = ("head", "router")
_NO_CACHE = "The cache is not counted. Give --model, or --layers, --kv-heads and --head-dim."


def of_model(model: Model, decode: bool) -> Footprint:
    """An encoder-decoder's decode reads the decoder alone."""
    cores = [(part, n) for part, n in model.parts() if isinstance(part, AttentionCore)]
    caches = (
        Cache(
            measure=core.measure.removeprefix(TARGET),
            elements=core.cached * n,
            shards=core.kv_heads,
        )
        for core, n in cores
        if model.generates and (not model.has_decoder or _of_the_target(core.measure))
    )
    state = 0
    for part, n in model.parts():
        if isinstance(part, Scan):
            state += n * part.state
        elif isinstance(part, Convolution) and part.group == "mixer":
            state += n * (part.inputs - 1) * part.outputs
    kv_heads = min((core.kv_heads for core, _ in cores), default=1)
    return Footprint(
        weights=tuple(_weights(model, kv_heads, decode and model.has_decoder)),
        caches=tuple(caches),
        state=state,
        heads=min((core.heads for core, _ in cores), default=None),
    )


def _of_the_target(measure: str) -> bool:
    return measure == CROSS or measure.startswith(TARGET)


def _weights(model: Model, kv_heads: int, decoder_alone: bool) -> Iterator[Weights]:
    """A tied head reads the table of embeddings, of which a lookup reads next to nothing."""
    tied = 0
    for part, n in model.parts():
        if isinstance(part, Matmul):
            shared = part.inputs * part.outputs * part.tied
            tied += shared * n
            idle = decoder_alone and not _of_the_target(part.measure)
            sides: dict[str, Any] = {}
            if part.group == "router" or any(word in part.name for word in _WHOLE_ON_EACH):
                sides["shards"] = 1
            elif part.name.endswith((".k_proj", ".v_proj")):
                sides["shards"] = kv_heads
            yield Weights(
                group=part.group,
                elements=(part.params + shared) * n,
                visited=0 if idle else part.visits / part.copies,
                matrix=part.group not in _STAYS_WIDE and not isinstance(part, Convolution),
                **sides,
            )
    tables = sum(part.params * n for part, n in model.parts() if isinstance(part, Lookup))
    rest = sum(
        part.params * n for part, n in model.parts() if not isinstance(part, Lookup | Matmul)
    )
    yield Weights(group="embedding", elements=max(0, tables - tied), visited=0, matrix=False)
    yield Weights(group="other", elements=rest, shards=1, matrix=False)


def of_size(params: int, active: int, sizes: Mapping[str, int]) -> Footprint:
    """`sizes` are the options that describe attention."""
    heads = sizes.get("heads") or sizes.get("kv_heads") or 1
    width = sizes.get("head_dim") or sizes.get("hidden", 0) // heads
    kv_heads = sizes.get("kv_heads", heads)
    cached = 2 * sizes.get("layers", 0) * kv_heads * width
    said = [] if cached else [_NO_CACHE]
    said += ["Every head has keys of its own. Give --kv-heads."] * (
        cached > 0 and "kv_heads" not in sizes
    )
    said += ["All weights are taken for experts. Give --model."] * (active < params)
    return Footprint(
        weights=(Weights(group="other", elements=params, visited=active / params),),
        caches=(Cache(measure=CAUSAL, elements=cached, shards=kv_heads),) * bool(cached),
        heads=sizes.get("heads"),
        assumptions=tuple(said),
    )


def of_trace(ledger: Ledger, config: Mapping[str, Any]) -> Footprint:
    """A weight that a token visits is two FLOPs, and so is each number of a key or a value."""
    if not ledger.params:
        raise InputError(f"the size of {ledger.name} is not known. Give --params in its place.")
    heads, kv_heads = _heads(config)
    grouped = kv_heads / heads if heads and kv_heads else 1
    visited: dict[str, float] = {}
    caches = []
    for term in (each for each in ledger.terms if each.stage == FORWARD):
        elements = term.rate.flops / term.rate.per / 2
        if term.group == "attention_core":
            measure, cached = term.rate.measure.removeprefix(TARGET), round(elements * grouped)
            caches.append(Cache(measure=measure, elements=cached, shards=kv_heads or 1))
        elif term.group != "scan":
            visited[term.group] = visited.get(term.group, 0) + elements
    spare = {"experts": ledger.params - (ledger.active_params or ledger.params)}
    weights = [
        Weights(
            group=group,
            elements=round(own + spare.get(group, 0)),
            visited=own / (own + spare.get(group, 0)),
            matrix=group not in _STAYS_WIDE,
        )
        for group, own in visited.items()
        if own
    ]
    rest = max(0, ledger.params - sum(each.elements for each in weights))
    return Footprint(
        weights=(*weights, Weights(group="embedding", elements=rest, visited=0, matrix=False)),
        caches=tuple(caches),
        heads=heads,
        assumptions=(
            f"Bytes are estimated from the traced FLOPs, with keys for {grouped:.0%} of the heads, "
            "and no latent cache or recurrent state.",
        ),
    )


def _heads(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Those of queries and those of keys, by the names that families give them."""
    inner = (config.get(name) for name in ("text_config", "attn_config"))
    sizes = ChainMap(*(each for each in inner if isinstance(each, dict)), dict(config))

    def first(names: str) -> int | None:
        return next((n for name in names.split() if type(n := sizes.get(name)) is int), None)

    heads = first("num_attention_heads n_head n_heads num_heads attention_heads")
    one = sizes.get("multi_query", sizes.get("model_type") in ("falcon", "gpt_bigcode"))
    if one and not sizes.get("new_decoder_architecture"):
        return heads, 1
    return heads, first("num_key_value_heads num_kv_heads n_head_kv kv_n_heads n_kv_heads") or heads


def storage(
    config: Mapping[str, Any],
    dtype: str,
    weight_dtype: object = None,
    kv_dtype: object = None,
    by_group: Mapping[str, str] | None = None,
) -> Storage:
    """Weights are as the config quantises them, or else in `dtype`. A cache has 16 bits or more."""
    wide = max(16, BITS[dtype])
    own: dict[str, float] = {group: BITS[name] for group, name in (by_group or {}).items()}
    cache = wide if kv_dtype is None else _bits(kv_dtype, "--kv-dtype")
    if weight_dtype is not None:
        bits = _bits(weight_dtype, "--weight-dtype")
        # A bare number is the mean over all weights, as a GGUF's is given.
        other = bits if str(weight_dtype).strip()[0].isdigit() else max(16, bits)
        return Storage(matrix_bits=bits, other_bits=other, cache_bits=cache, by_group=own)
    said = config.get("quantization_config")
    said = said if isinstance(said, dict) else {}
    if said.get("quant_method") == "mxfp4":
        # Four bits, and a byte of scale for 32 of them. Only experts are stored so.
        own = {"experts": 4.25, **own}
    bits = _quantised(said) or BITS[dtype]
    return Storage(matrix_bits=bits, other_bits=wide, cache_bits=cache, by_group=own)


def _quantised(said: Mapping[str, Any]) -> float | None:
    groups = said.get("config_groups")
    first = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    weights = first.get("weights") if isinstance(first, dict) else None
    found = [said.get("bits"), weights.get("num_bits") if isinstance(weights, dict) else None]
    found += [4 * bool(said.get("load_in_4bit")), 8 * bool(said.get("load_in_8bit"))]
    found += [8 * ("fp8" in str(said.get("quant_method")))]
    return next((bits for bits in found if isinstance(bits, int | float) and bits > 0), None)


def _bits(given: object, what: str) -> float:
    text = str(given).strip().lower()
    text = "fp8" if text.startswith("fp8") else "fp4" if text in ("int4", "nf4") else text
    if dtype := known_dtype(text):
        return BITS[dtype]
    if text.isascii() and text.replace(".", "", 1).isdigit() and 1 <= float(text) <= 64:
        return float(text)
    raise InputError(f"{what} cannot be {text[:40]!r}. Give bf16, fp8, int4, or bits, such as 4.8.")
