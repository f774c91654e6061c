"""Telling the text model of a multimodal language model from its vision and audio towers."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from flopsight.counting.media import tower_gaps
from flopsight.pytorch.wrappers import find_transformers_model


def text_model_paths(module: nn.Module) -> tuple[str, ...]:
    """The names of the decoder, its embedding and its head. Empty if the model has no tower."""
    model: Any = find_transformers_model(module)
    if model is None or not tower_gaps(vars(model.config)):
        return ()
    if is_dual_encoder(model) or getattr(model.config, "is_encoder_decoder", False):
        return ()
    try:
        decoder = model.get_decoder()
        parts = (decoder, model.get_input_embeddings(), model.get_output_embeddings())
    except (AttributeError, NotImplementedError):
        return ()
    if decoder is model or decoder is model.base_model:
        return ()
    return tuple(name for name, part in module.named_modules() if part in parts)


def is_dual_encoder(model: nn.Module) -> bool:
    """Whether a model embeds texts and images apart and compares them, as CLIP does."""
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def is_within(name: str, paths: Iterable[str]) -> bool:
    return any(name == path or name.startswith(f"{path}.") for path in paths)
