"""nanotron's output. Its numbers have three digits and a suffix, as in `17.3K`."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.errors import InputError
from flopsight.core.layout import JobSetup
from flopsight.core.model import Model
from flopsight.counting.shapes import from_shapes
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import LineField, LogFormat, Rows
from flopsight.sources.table_cells import parse_floats

_SHORT_NUMBER = r"(\d{1,9}(?:\.\d{1,9})?[KMBGT]?)"
_EXPONENTS = str.maketrans({"K": "e3", "M": "e6", "B": "e9", "G": "e9", "T": "e12"})
# Above this, two rates of three digits do not give a whole number of devices.
_MOST_DEVICES_BY_RATES = 48


def describe(header: LogHeader) -> LoggedSettings:
    degrees = [header.size(key) for key in ("dp", "tp", "pp")]
    context_degree = header.size("context_parallel_size") or 1
    why_no_model = next(
        (f"it sets {key}" for key in ("moe_config", "sliding_window_size") if header.value(key)),
        None,
    )
    model = None
    if not why_no_model:
        with suppress(InputError):
            model = _model(header)
    return LoggedSettings(
        model=model,
        why_no_model=why_no_model,
        recompute="full" if header.flag("recompute_layer") else None,
        devices=prod(filter(None, degrees)) * context_degree if all(degrees) else None,
        seq_len=header.size("sequence_length"),
        micro_batch=header.size("micro_batch_size"),
        pp=degrees[2],
        setup=_setup(header),
    )


def _setup(header: LogHeader) -> JobSetup | None:
    if not (tp := header.size("tp")):
        return None
    return JobSetup(
        tp=tp,
        cp=header.size("context_parallel_size"),
        zero=header.size("zero_stage") or (0 if header.mentions("zero_stage") else None),
        sequence_parallel=False if header.lines_with("LinearMode.ALL_REDUCE") else None,
    )


def _model(header: LogHeader) -> Model | None:
    keys = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    depth, hidden, heads, ffn = map(header.size, keys)
    vocab = header.size("vocab_size")
    is_llama = header.flag("is_llama_config", "is_qwen2_config")
    if not (is_llama and depth and hidden and heads and ffn and vocab):
        return None
    return from_shapes(
        depth=depth,
        hidden=hidden,
        heads=heads,
        kv_heads=header.size("num_key_value_heads"),
        ffn=ffn,
        vocab=vocab,
        gated=True,
        tied=bool(header.flag("tie_word_embeddings")),
    )


def _parse_short(texts: Sequence[str]) -> Floats:
    return parse_floats(" ".join(texts).translate(_EXPONENTS).split(" "))


def _derive_devices(rows: Rows) -> Rows:
    """The rate of one device needs no world size, so that of all serves only to find one."""
    if rows.keys() >= {"tokens_per_s", "device_tokens_per_s"}:
        devices = rows.pop("tokens_per_s") / np.maximum(rows["device_tokens_per_s"], 1)
        rows["devices"] = np.where(devices < _MOST_DEVICES_BY_RATES + 0.5, devices, np.nan)
    return rows


STEPS = LogFormat(
    name="nanotron",
    rule="unmasked",
    marker="time_per_iteration_ms: ",
    fields=(
        LineField("step", r"iteration: (\d{1,15}) /"),
        LineField("step_s", f"time_per_iteration_ms: {_SHORT_NUMBER}", 1e-3, _parse_short),
        LineField("tokens_per_s", f"tokens_per_sec: {_SHORT_NUMBER}", parse=_parse_short),
        LineField("device_tokens_per_s", f"sec_per_gpu: {_SHORT_NUMBER}", parse=_parse_short),
        LineField("tflops", f"model_tflops_per_gpu: {_SHORT_NUMBER}", parse=_parse_short),
    ),
    requires=("step", "step_s"),
    describe=describe,
    start_texts=("[Start training]",),
    checkpoint_texts=("Saving checkpoint at",),
    derive=_derive_devices,
)
