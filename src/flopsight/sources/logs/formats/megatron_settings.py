"""The settings that Megatron-LM prints, as do its forks, Megatron-Bridge and NeMo."""

import re
from contextlib import suppress
from math import ceil

from flopsight.core.dtypes import known_dtype
from flopsight.core.errors import InputError
from flopsight.core.literals import Recompute
from flopsight.core.model import Model
from flopsight.core.quantities import short
from flopsight.counting.config import MAX_LAYERS
from flopsight.counting.shapes import LatentAttentionSizes, from_shapes
from flopsight.sources.logs import signs
from flopsight.sources.logs.formats.megatron_layout import read_setup
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings

_GPT2_VOCAB = 50257
# Settings that the shapes here cannot express.
_UNSUPPORTED_SETTINGS = (
    "hybrid_override_pattern",
    "hybrid_layer_pattern",
    "is_hybrid_model",
    "experimental_attention_variant",
    "linear_attention_type",
    "moe_latent_size",
    "attention_output_gate",
    "window_attn_skip_freq",
    "heterogeneous_layers_config_path",
    "retro_add_retriever",
    "compress_ratios",
    "csa_compress_ratios",
    "index_topk",
    "dsa_indexer_topk",
    "hc_mult",
    "enable_hyper_connections",
    "o_lora_rank",
    "attn_sliding_window",
    "attention_chunk_size",
    "chunk_attention_size",
    "decoder_num_layers",
)
# Each rank's count has its own copy of what is not split, such as norms and routers.
_SIZE_TOLERANCE = 0.03


def describe(header: LogHeader) -> LoggedSettings:
    devices = header.find_int(r"using world size: (\d+)", r" world_size \.{3,} (\d+)")
    sequences = header.size("global_batch_size", "train_batch_size")
    if not sequences and devices and (replica_batch := header.size("batch_size")):
        sequences = replica_batch * devices // (header.size("model_parallel_size") or 1)
    why_no_model = _why_unsupported(header)
    model = None
    if not why_no_model:
        with suppress(InputError):
            model = _model(header)
    if model and (why_no_model := _why_size_differs(model, header)):
        model = None
    return LoggedSettings(
        model=model,
        why_no_model=why_no_model,
        mtp=bool(header.size("mtp_num_layers")) or None,
        profiled_steps=_profiled_steps(header),
        recompute=_recompute(header),
        devices=devices,
        dtype=_dtype(header),
        bf16_layer_share=_bf16_layer_share(header),
        seq_len=header.size("seq_length", "encoder_seq_length"),
        sequences=sequences,
        micro_batch=header.size("micro_batch_size", "train_micro_batch_size_per_gpu"),
        pp=header.size("pipeline_model_parallel_size"),
        setup=read_setup(header),
    )


def _why_unsupported(header: LogHeader) -> str | None:
    if kind := header.find_text(r"building (BERT|T5|VIT|Mamba) model"):
        return f"it is a {kind} model"
    if signs.is_multimodal(header):
        return "it has a vision or audio tower"
    return next((f"it sets {key}" for key in _UNSUPPORTED_SETTINGS if header.flag(key)), None)


def _why_size_differs(model: Model, header: LogHeader) -> str | None:
    """Checks the shape against the parameters of each pipeline stage, where all are printed."""
    printed = re.findall(r"model parallel rank \(0, (\d{1,4})\): (\d{1,15})\b", header.text)
    by_stage = {stage: int(params) for stage, params in printed}
    is_sharded = (header.size("zero_stage") or 0) > 2 or any(
        (header.size(key) or 1) > 1
        for key in ("expert_model_parallel_size", "moe_expert_parallel_size")
    )
    stages = header.size("pipeline_model_parallel_size") or 1
    if is_sharded or len(by_stage) != stages or header.size("mtp_num_layers"):
        return None
    params = sum(by_stage.values()) * (header.size("tensor_model_parallel_size") or 1)
    # The last stage has a copy of a tied embedding.
    sizes = model.params, model.params + model.vocab * model.hidden
    if not params or any(abs(params / size - 1) < _SIZE_TOLERANCE for size in sizes):
        return None
    return f"it would have {short(model.params)} parameters, and the log counts {short(params)}"


def _profiled_steps(header: LogHeader) -> tuple[int, int] | None:
    """The profile is written in the step after the last that it holds."""
    first, last = header.size("profile_step_start"), header.size("profile_step_end")
    is_on = any(map(header.flag, ("profile", "use_pytorch_profiler", "use_nsys_profiler")))
    return (first, last + 1) if is_on and first and last else None


def _dtype(header: LogHeader) -> str | None:
    # Until 2023 each format had a switch. NeMo prints them beside its own `fp8`, which decides.
    if not header.mentions("fp8") and (header.flag("fp8_hybrid") or header.flag("fp8_e4m3")):
        return "fp8"
    for name in ("fp4", "fp8", "bf16", "fp16"):
        if header.flag(name):
            return name
    precision = (header.value("precision") or "").removesuffix("-mixed")
    precision = {"16": "fp16", "32": "fp32"}.get(precision, precision)
    return known_dtype(precision) or known_dtype(header.value("params_dtype"))


def _bf16_layer_share(header: LogHeader) -> float | None:
    depth = header.size("num_layers")
    if not (depth and header.flag("first_last_layers_bf16")):
        return None
    layers = sum(header.size(f"num_layers_at_{end}_in_bf16") or 0 for end in ("start", "end"))
    return min(1.0, layers / depth)


def _recompute(header: LogHeader) -> Recompute | None:
    kind = header.value("recompute_granularity", "activations_checkpoint_granularity")
    if kind == "full" or header.flag("checkpoint_activations"):
        method = header.value("recompute_method", "activations_checkpoint_method")
        return "unknown" if method == "block" else "full"
    if kind == "selective":
        modules = header.value("recompute_modules") or "core_attn"
        return "selective" if re.findall(r"\w+", modules) == ["core_attn"] else "unknown"
    return "none" if re.search("_granularity|checkpoint_activations", header.text) else None


def _vocab(header: LogHeader) -> int | None:
    """The head is as wide as the vocabulary after padding."""
    vocab = header.size("override_vocab_size", "padded_vocab_size")
    vocab = vocab or header.find_int(r"\(new size: (\d+)\)", r"Padded vocab_size: (\d+)")
    if vocab:
        return vocab
    vocab = header.size("vocab_size")
    if not vocab and "GPT2BPETokenizer" in header.text:
        vocab = _GPT2_VOCAB
    if not vocab:
        return None
    multiple = header.size("make_vocab_size_divisible_by") or 1
    multiple *= header.size("tensor_model_parallel_size") or 1
    return ceil(vocab / multiple) * multiple


def _model(header: LogHeader) -> Model | None:
    size, flag = header.size, header.flag
    depth, hidden, heads = size("num_layers"), size("hidden_size"), size("num_attention_heads")
    if not (depth and hidden and heads and (vocab := _vocab(header))) or depth > MAX_LAYERS:
        return None
    activation = header.value("activation", "glu_activation") or ""
    gated = "glu" in activation or any(map(flag, ("swiglu", "quick_geglu", "gated_linear_unit")))
    ffn = size("ffn_hidden_size")
    if gated and not ffn:
        return None
    # Without the switch, Megatron prints one query group and uses as many as there are heads.
    groups = size("num_query_groups") if flag("group_query_attention") is not False else None
    positions = header.value("position_embedding_type") or "learned_absolute"
    has_learned_positions = "absolute" in positions and not flag("use_rotary_position_embeddings")
    experts = size("num_experts", "num_moe_experts") or 1
    window = re.match(r"[(\[](\d+), ?0", header.value("window_size") or "")
    return from_shapes(
        depth=depth,
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads") or groups,
        head_dim=size("kv_channels"),
        ffn=ffn or 4 * hidden,
        vocab=vocab,
        gated=gated,
        tied=_has_tied_embeddings(header),
        window=int(window[1]) + 1 if window else None,
        experts=experts if experts > 1 else None,
        top_k=(size("moe_router_topk", "topk") or 2) if experts > 1 else None,
        expert_ffn=size("moe_ffn_hidden_size"),
        shared_ffn=size("moe_shared_expert_intermediate_size"),
        sparse=_moe_layers(header, depth),
        positions=size("max_position_embeddings") if has_learned_positions else None,
        bias=flag("add_bias_linear", "bias") is not False,
        latent=_latent(header) if flag("multi_latent_attention") else None,
        mtp_depth=min(size("mtp_num_layers") or 0, MAX_LAYERS),
    )


def _has_tied_embeddings(header: LogHeader) -> bool:
    untied = header.flag("untie_embeddings_and_output_weights")
    if untied is not None:
        return not untied
    return header.flag("share_embeddings_and_output_weights") is not False


def _moe_layers(header: LogHeader, depth: int) -> list[bool]:
    """Which layers have experts: every so many, or as listed."""
    listed = header.value("moe_layer_freq") or ""
    pattern = re.findall(r"\d+", listed)
    if depth > 1 and len(pattern) == depth:
        return [entry != "0" for entry in pattern]
    if every := header.size("expert_interval"):
        return [(index + 1) % every == 0 for index in range(depth)]
    if listed and not listed.isdigit():
        raise InputError("the pattern of experts is not read")
    return [index % (header.size("moe_layer_freq") or 1) == 0 for index in range(depth)]


def _latent(header: LogHeader) -> LatentAttentionSizes:
    keys = "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"
    sizes = [header.size(key) for key in keys]
    if None in sizes:
        raise InputError("the latent attention's sizes are not printed")
    return LatentAttentionSizes(header.size("q_lora_rank"), *filter(None, sizes))
