"""The output of Megatron-LM, Megatron-DeepSpeed and Megatron-Bridge. NeMo has the same settings."""

import re
from contextlib import suppress
from math import ceil

from flopsight.core.dtypes import known_dtype
from flopsight.core.errors import InputError
from flopsight.core.literals import Recompute
from flopsight.core.model import Model
from flopsight.counting.config import MAX_LAYERS
from flopsight.counting.shapes import LatentAttentionSizes, from_shapes
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import NUMBER, TIMESTAMP, LineField, LogFormat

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
    "vision_model_type",
)


def describe(header: LogHeader) -> LoggedSettings:
    devices = header.find_int(r"using world size: (\d+)")
    sequences = header.size("global_batch_size", "train_batch_size")
    if not sequences and devices and (replica_batch := header.size("batch_size")):
        sequences = replica_batch * devices // (header.size("model_parallel_size") or 1)
    unread = _why_unsupported(header)
    model = None
    if not unread:
        with suppress(InputError):
            model = _model(header)
    return LoggedSettings(
        model=model,
        unread=unread,
        recompute=_recompute(header),
        devices=devices,
        dtype=_dtype(header),
        seq_len=header.size("seq_length", "encoder_seq_length"),
        sequences=sequences,
        micro_batch=header.size("micro_batch_size", "train_micro_batch_size_per_gpu"),
        pp=header.size("pipeline_model_parallel_size"),
    )


def _why_unsupported(header: LogHeader) -> str | None:
    if kind := header.find_text(r"building (BERT|T5|VIT|Mamba) model"):
        return f"it is a {kind} model"
    return next((f"it sets {key}" for key in _UNSUPPORTED_SETTINGS if header.flag(key)), None)


def _dtype(header: LogHeader) -> str | None:
    for name in ("fp4", "fp8", "bf16", "fp16"):
        if header.flag(name):
            return name
    precision = (header.value("precision") or "").removesuffix("-mixed")
    precision = {"16": "fp16", "32": "fp32"}.get(precision, precision)
    return known_dtype(precision) or known_dtype(header.value("params_dtype"))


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


_UTILIZATION = LineField("tflops", rf"GPU utilization: {NUMBER} ?(?:MODEL_)?TFLOP")

STEPS = LogFormat(
    name="Megatron-LM",
    rule="megatron",
    marker="elapsed time per iteration",
    fields=(
        LineField("step", r"iteration {1,20}(\d{1,15}) ?/"),
        LineField("step_s", rf"\(ms\): {{1,9}}{NUMBER}[ /]", 1e-3),
        LineField("step_s", rf"\(s\): {{1,9}}{NUMBER}[ /]"),
        LineField("sequences", rf"l batch size: {{1,9}}{NUMBER} "),
        LineField("tflops", rf"TFLOP(?:/s/GPU\)|s): {{1,9}}{NUMBER}[ /]"),
        LineField("seq_len", rf"seqlen: {{1,9}}{NUMBER} "),
        TIMESTAMP,
    ),
    requires=("step", "step_s"),
    describe=describe,
    start_texts=("using world size: ", "[before the start of training step]"),
    evaluation_texts=("validation loss at ",),
    checkpoint_texts=("saving checkpoint at ",),
    trailing_fields={
        "Effective Tera Flops": LineField("tflops", rf"Flops per GPU: {NUMBER} "),
        "GPU utilization: ": _UTILIZATION,
    },
)
# What Bridge's first rank prints. The last rank prints Megatron's own line.
BRIDGE = LogFormat(
    name="Megatron-Bridge",
    rule="megatron",
    marker="Step Time : ",
    fields=(LineField("step_s", rf"Step Time : {NUMBER}s"), _UTILIZATION),
    requires=("step_s",),
    describe=describe,
)
