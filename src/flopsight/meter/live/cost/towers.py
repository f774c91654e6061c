"""Telling a tower, which works on images or audio, from the layers that work on the tokens.

Sizes alone cannot tell: an image may have as many patches as a text has tokens. The text's padding
would then be taken out of the tower's work.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import is_within

Shape = tuple[int, ...]

_TOWER_WORDS = {"vision", "visual", "image", "video", "audio"}
_TEXT_WORDS = {"language", "text", "llm", "lm"}
_PLAIN_VALUES = (type(None), bool, int, float, str)


def side_input_shapes(call: ModelCall) -> frozenset[Shape]:
    """The shapes of a call's inputs that have no entry for each token. Empty without tokens."""
    batch = call.batch
    if not (batch and batch.width):
        return frozenset()
    # Tokens come as [rows, length], as [length, rows], or flattened.
    token_axes: set[Shape] = set()
    for width in (batch.width, batch.target_width):
        token_axes |= {(batch.rows, width), (width, batch.rows), (batch.rows * width,)}
    shapes = [size for size in call.sizes if isinstance(size, tuple)]
    return frozenset(
        shape for shape in shapes if len(shape) > 3 or token_axes.isdisjoint([shape[:1], shape[:2]])
    )


def takes_only_side_inputs(arguments: Sequence[Any], side_shapes: Collection[Shape]) -> bool:
    """Whether a submodule is given an image or a sound of the call's, and nothing of its tokens."""
    tensors = [each for each in arguments if not isinstance(each, _PLAIN_VALUES)]
    for each in tensors:
        if not isinstance(each, torch.Tensor) or each.is_nested or each.shape not in side_shapes:
            return False
    return any(each.is_floating_point() and each.ndim > 1 for each in tensors)


def is_named_as_tower(path: str, token_embedding_path: str | None) -> bool:
    """For a tower that is several submodules, or that compiled code never calls.

    A name such as `vision_language_model` is no tower's, nor is one around the tokens' embedding.
    """
    names = path.split(".")
    for depth, name in enumerate(names, 1):
        words = set(name.lower().split("_"))
        holds_tokens = is_within(token_embedding_path or "", ".".join(names[:depth]))
        if words & _TOWER_WORDS and not (words & _TEXT_WORDS or holds_tokens):
            return True
    return False
