"""Telling the text model of a multimodal language model from its vision and audio towers."""

from typing import Any

from torch import nn

from flopsight.counting.media import tower_gaps
from flopsight.pytorch.wrappers import pretrained


def text_model_paths(module: nn.Module) -> tuple[str, ...]:
    """The names of the decoder, its embedding and its head. Empty if the model has no tower."""
    model: Any = pretrained(module)
    if model is None or not tower_gaps(vars(model.config)):
        return ()
    if is_dual_encoder(model) or getattr(model.config, "is_encoder_decoder", False):
        return ()
    try:
        parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    except (AttributeError, NotImplementedError):
        return ()
    if parts[0] is model or parts[0] is model.base_model:
        return ()
    return tuple(name for name, part in module.named_modules() if part in parts)


def is_dual_encoder(model: nn.Module) -> bool:
    """CLIP and its kin, which embed texts and images apart and compare them."""
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def is_within(name: str, paths: tuple[str, ...]) -> bool:
    return any(name == path or name.startswith(f"{path}.") for path in paths)
