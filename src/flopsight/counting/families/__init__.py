"""A reader for each model family, which turns its config into a model. `model_type` picks it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.model import Model
from flopsight.counting.config import Config
from flopsight.counting.families import dense, encoders, hybrid, moe
from flopsight.counting.foreign_keys import MAJOR_SIZES, refuse_defaults_beside_unread_sizes
from flopsight.counting.media import VISION_GAP

READERS: dict[str, Callable[[Config], Model]] = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "phi3": dense.phi3,
    "gemma2": dense.gemma2,
    "gemma3_text": dense.gemma3,
    "gpt2": dense.gpt2,
    "gpt_neox": dense.gpt_neox,
    "olmo2": dense.olmo2,
    "mixtral": moe.mixtral,
    "qwen2_moe": moe.qwen2_moe,
    "qwen3_moe": moe.qwen3_moe,
    "deepseek_v2": moe.deepseek_v2,
    "deepseek_v3": moe.deepseek_v3,
    "kimi_k2": moe.deepseek_v3,
    "gpt_oss": moe.gpt_oss,
    "glm4_moe": moe.glm4_moe,
    "llama4_text": moe.llama4,
    "mamba2": hybrid.mamba2,
    "nemotron_h": hybrid.nemotron_h,
    "qwen3_next": hybrid.qwen3_next,
    "bert": encoders.bert,
    "distilbert": encoders.distilbert,
    "t5": encoders.t5,
    "vit": encoders.vit,
}

# Multimodal types, with the type that their `text_config` has when it names none.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "llava": "llama",
    "mistral3": "mistral",
}


def read_model(data: Mapping[str, Any], name: str) -> Model | None:
    """The model that a config describes, or None if no reader covers its type."""
    config = Config(data, name)
    model_type = config.text("model_type", "")
    if not model_type:
        raise config.error("it has no model_type, which says how its sizes are to be read")
    gaps: tuple[str, ...] = ()
    if model_type in MULTIMODAL:
        text = data.get("text_config") or {}
        if not isinstance(text, dict):
            raise config.error("text_config must be an object")
        if not text and MAJOR_SIZES.intersection(data) - {"vocab_size"}:
            raise config.error("its sizes are outside text_config", "Move them into text_config")
        config = Config({**text, "architectures": None}, name)
        gaps = (VISION_GAP,)
        model_type = config.text("model_type", MULTIMODAL[model_type])
    # With this switch, transformers lifts a decoder's causal mask. A trace sees what is left.
    if model_type not in READERS or config.data.get("is_causal") is False:
        return None
    model = READERS[model_type](config)
    refuse_defaults_beside_unread_sizes(name, config.data, config.keys_read, config.defaulted)
    findings = _default_size_findings(config, model_type)
    return replace(model, gaps=(*model.gaps, *gaps), findings=findings)


def as_transformers(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config, adjusted so that transformers builds the same model as its reader describes."""
    if data["model_type"] in MULTIMODAL:
        text = {"model_type": MULTIMODAL[data["model_type"]], **(data.get("text_config") or {})}
        if text["model_type"] in READERS:
            data = {**text, "architectures": None}
    if data["model_type"] == "kimi_k2":
        return {**data, "model_type": "deepseek_v3"}
    if data["model_type"] == "mamba2" and not data.get("num_heads"):
        inner = data.get("hidden_size", 4096) * data.get("expand", 2)
        return {**data, "num_heads": inner // data.get("head_dim", 64)}
    return data


def _default_size_findings(config: Config, model_type: str) -> tuple[Finding, ...]:
    if MAJOR_SIZES.isdisjoint(config.defaulted):
        return ()
    taken = ", ".join(f"{key}={value}" for key, value in config.defaulted.items())
    return (
        Code.CONFIG_DEFAULTS.warning(
            message=f"The config omits sizes that matter, so {model_type}'s defaults were used: "
            f"{taken}.",
            action="If the model has other sizes, add them to the config.",
        ),
    )
