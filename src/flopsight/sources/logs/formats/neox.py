"""GPT-NeoX's output: an early Megatron's lines, with its own settings and its own FLOP rate."""

import re
from contextlib import suppress

from flopsight.core.dtypes import known_dtype
from flopsight.core.errors import InputError
from flopsight.core.model import Model
from flopsight.counting.shapes import from_shapes
from flopsight.sources.logs.formats.megatron_layout import read_setup
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import NUMBER, TIMESTAMP, LineField, LogFormat

_FULL_ATTENTION = {"global", "flash"}


def describe(header: LogHeader) -> LoggedSettings:
    why_no_model = _why_unsupported(header)
    model = None
    if not why_no_model:
        with suppress(InputError):
            model = _model(header)
    is_recomputed = header.flag("checkpoint_activations")
    return LoggedSettings(
        model=model,
        why_no_model=why_no_model,
        recompute="full" if is_recomputed else None,
        devices=header.size("global_num_gpus"),
        dtype=known_dtype(header.value("precision")),
        seq_len=header.size("seq_length"),
        sequences=header.size("train_batch_size"),
        micro_batch=header.size("train_micro_batch_size_per_gpu"),
        pp=header.size("pipe_parallel_size"),
        setup=read_setup(header),
    )


def _why_unsupported(header: LogHeader) -> str | None:
    layers = set(re.findall(r"[a-z_]+", header.value("attention_config") or ""))
    if others := layers - _FULL_ATTENTION:
        return f"it has {min(others)} layers"
    # Releases differ in how wide a gated MLP of a given `intermediate_size` is.
    if "glu" in (header.value("activation") or "") or header.value("mlp_type") == "llama":
        return "its MLP is gated"
    if (header.size("moe_num_experts") or 1) > 1:
        return "it sets moe_num_experts"
    return "it sets sliding_window_width" if header.size("sliding_window_width") else None


def _model(header: LogHeader) -> Model | None:
    depth, hidden, heads = map(header.size, ("num_layers", "hidden_size", "num_attention_heads"))
    vocab = header.find_int(r"\(new size: (\d+)\)") or header.size("padded_vocab_size")
    if not (depth and hidden and heads and vocab):
        return None
    has_learned_positions = header.value("pos_emb") == "learned"
    return from_shapes(
        depth=depth,
        hidden=hidden,
        heads=heads,
        kv_heads=header.size("num_kv_heads"),
        ffn=header.size("intermediate_size") or (header.size("expansion_factor") or 4) * hidden,
        vocab=vocab,
        gated=False,
        tied=not header.flag("no_weight_tying"),
        positions=header.size("max_position_embeddings") if has_learned_positions else None,
        bias=True,
    )


STEPS = LogFormat(
    name="GPT-NeoX",
    rule="gpt-neox",
    marker="approx flops per GPU: ",
    fields=(
        LineField("step", r"iteration {1,20}(\d{1,15})/"),
        LineField("step_s", rf"\(ms\): {NUMBER} ", 1e-3),
        LineField("sequences_per_s", rf"samples/sec: {NUMBER} "),
        LineField("tflops", rf"per GPU: {NUMBER}TFLOPS"),
        LineField("tflops", rf"per GPU: {NUMBER}PFLOPS", 1e3),
        LineField("tflops", rf"per GPU: {NUMBER}GFLOPS", 1e-3),
        TIMESTAMP,
    ),
    requires=("step", "step_s"),
    describe=describe,
    start_texts=("building GPT2 model",),
    evaluation_texts=("validation results at ",),
    checkpoint_texts=("Saving model checkpoint",),
)
