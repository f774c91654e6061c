"""Megatron-LM, with Megatron-DeepSpeed and Megatron-Bridge. NeMo prints the same settings."""

import re
from contextlib import suppress

from flopsight.core.dtypes import known_dtype
from flopsight.core.errors import InputError
from flopsight.core.model import Model
from flopsight.counting.config import MAX_LAYERS
from flopsight.counting.shapes import Latent, from_shapes
from flopsight.sources.logs.header import Header
from flopsight.sources.logs.lines import NUMBER, STAMP, Field, Format
from flopsight.sources.logs.log import Facts

_GPT2_VOCAB = 50257
# Settings that the shapes here cannot express.
_UNREAD = (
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


def describe(header: Header) -> Facts:
    devices = header.count(r"using world size: (\d+)")
    sequences = header.size("global_batch_size", "train_batch_size")
    if not sequences and devices and (each := header.size("batch_size")):
        sequences = each * devices // (header.size("model_parallel_size") or 1)
    other = header.words(r"building (BERT|T5|VIT|Mamba) model")
    unread = f"it is a {other} model" if other else None
    unread = unread or next((f"it sets {key}" for key in _UNREAD if header.flag(key)), None)
    model = None
    with suppress(InputError):
        model = None if unread else _model(header)
    return Facts(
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


def _dtype(header: Header) -> str | None:
    if low := next((name for name in ("fp4", "fp8") if header.flag(name)), None):
        return low
    precision = (header.value("precision") or "").removesuffix("-mixed")
    weights = known_dtype(header.value("params_dtype"))
    found = {"16": "fp16", "32": "fp32"}.get(precision) or known_dtype(precision) or weights
    return next((name for name in ("bf16", "fp16") if header.flag(name)), found)


def _recompute(header: Header) -> str | None:
    kind = header.value("recompute_granularity", "activations_checkpoint_granularity")
    if kind == "full" or header.flag("checkpoint_activations"):
        method = header.value("recompute_method", "activations_checkpoint_method")
        return "unknown" if method == "block" else "full"
    if kind == "selective":
        modules = header.value("recompute_modules") or "core_attn"
        return kind if re.findall(r"\w+", modules) == ["core_attn"] else "unknown"
    return "none" if re.search("_granularity|checkpoint_activations", header.text) else None


def _vocab(header: Header) -> int | None:
    """The head is as wide as the vocabulary after padding."""
    vocab = header.size("override_vocab_size", "padded_vocab_size")
    vocab = vocab or header.count(r"\(new size: (\d+)\)", r"Padded vocab_size: (\d+)")
    if vocab:
        return vocab
    vocab = header.size("vocab_size") or _GPT2_VOCAB * ("GPT2BPETokenizer" in header.text)
    unit = header.size("make_vocab_size_divisible_by") or 1
    unit *= header.size("tensor_model_parallel_size") or 1
    return -(-vocab // unit) * unit or None


def _model(header: Header) -> Model | None:
    size, flag = header.size, header.flag
    depth, hidden, heads = size("num_layers"), size("hidden_size"), size("num_attention_heads")
    if not (depth and hidden and heads and (vocab := _vocab(header))) or depth > MAX_LAYERS:
        return None
    activation = header.value("activation", "glu_activation") or ""
    gated = "glu" in activation or any(map(flag, ("swiglu", "quick_geglu", "gated_linear_unit")))
    if not (ffn := size("ffn_hidden_size") or 4 * hidden * (not gated)):
        return None
    # Without the switch, Megatron prints one query group and uses as many as there are heads.
    groups = size("num_query_groups") if flag("group_query_attention") is not False else None
    untied, shared = (
        flag("untie_embeddings_and_output_weights"),
        "share_embeddings_and_output_weights",
    )
    positions = header.value("position_embedding_type") or "learned_absolute"
    learned = "absolute" in positions and not flag("use_rotary_position_embeddings")
    experts = size("num_experts", "num_moe_experts") or 1
    window = re.match(r"[(\[](\d+), ?0", header.value("window_size") or "")
    return from_shapes(
        depth=depth,
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads") or groups,
        head_dim=size("kv_channels"),
        ffn=ffn,
        vocab=vocab,
        gated=gated,
        tied=flag(shared) is not False if untied is None else not untied,
        window=int(window[1]) + 1 if window else None,
        experts=experts if experts > 1 else None,
        top_k=(size("moe_router_topk", "topk") or 2) if experts > 1 else None,
        expert_ffn=size("moe_ffn_hidden_size"),
        shared_ffn=size("moe_shared_expert_intermediate_size"),
        sparse=_sparse(header, depth),
        positions=size("max_position_embeddings") if learned else None,
        bias=flag("add_bias_linear", "bias") is not False,
        latent=_latent(header) if flag("multi_latent_attention") else None,
        mtp_depth=min(size("mtp_num_layers") or 0, MAX_LAYERS),
    )


def _sparse(header: Header, depth: int) -> list[bool]:
    """Which layers have experts: every so many, or as listed."""
    listed = header.value("moe_layer_freq") or ""
    if len(pattern := re.findall(r"\d+", listed)) == depth > 1:
        return [entry != "0" for entry in pattern]
    if every := header.size("expert_interval"):
        return [(index + 1) % every == 0 for index in range(depth)]
    if listed and not listed.isdigit():
        raise InputError("the pattern of experts is not read")
    return [index % (header.size("moe_layer_freq") or 1) == 0 for index in range(depth)]


def _latent(header: Header) -> Latent:
    sizes = [header.size(key) for key in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim")]
    sizes.append(header.size("v_head_dim"))
    if None in sizes:
        raise InputError("the latent attention's sizes are not printed")
    return Latent(header.size("q_lora_rank"), *filter(None, sizes))


_UTILIZATION = Field("tflops", rf"GPU utilization: {NUMBER} ?(?:MODEL_)?TFLOP")

STEPS = Format(
    name="Megatron-LM",
    rule="megatron",
    needle="elapsed time per iteration",
    fields=(
        Field("step", r"iteration {1,20}(\d{1,15}) ?/"),
        Field("step_s", rf"\(ms\): {{1,9}}{NUMBER}[ /]", 1e-3),
        Field("step_s", rf"\(s\): {{1,9}}{NUMBER}[ /]"),
        Field("sequences", rf"l batch size: {{1,9}}{NUMBER} "),
        Field("tflops", rf"TFLOP(?:/s/GPU\)|s): {{1,9}}{NUMBER}[ /]"),
        Field("seq_len", rf"seqlen: {{1,9}}{NUMBER} "),
        STAMP,
    ),
    requires=("step", "step_s"),
    describe=describe,
    starts=("using world size: ", "[before the start of training step]"),
    evaluates=("validation loss at ",),
    saves=("saving checkpoint at ",),
    companions={
        "Effective Tera Flops": Field("tflops", rf"Flops per GPU: {NUMBER} "),
        "GPU utilization: ": _UTILIZATION,
    },
)
# What Bridge's first rank prints. The last rank prints Megatron's own line.
BRIDGE = Format(
    name="Megatron-Bridge",
    rule="megatron",
    needle="Step Time : ",
    fields=(Field("step_s", rf"Step Time : {NUMBER}s"), _UTILIZATION),
    requires=("step_s",),
    describe=describe,
)
