"""Translation models on `nn.Transformer`: their arguments, under the names that others use."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

_SOURCE_WORDS = {"src", "source"}
_TARGET_WORDS = {"tgt", "trg", "target"}


def is_translation_model(module: nn.Module | None, argument_names: Sequence[str]) -> bool:
    """Whether it is called with a source and a target, and holds a batch-first `nn.Transformer`."""
    if module is None or len(argument_names) < 2:
        return False
    source, target = map(_words, argument_names[:2])
    if not (source & _SOURCE_WORDS and target & _TARGET_WORDS):
        return False
    return any(isinstance(part, nn.Transformer) and part.batch_first for part in module.modules())


def batch_arguments(module: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """torch's padding masks are true, or minus infinity, for padding."""
    renamed: dict[str, str] = {}
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor) or value.ndim != 2:
            continue
        words = _words(name)
        is_mask = "mask" in words and not words.isdisjoint(("padding", "pad"))
        if not (is_mask or ("mask" not in words and value.dtype in (torch.long, torch.int))):
            continue
        if words & _SOURCE_WORDS:
            renamed.setdefault("is_padding" if is_mask else "input_ids", name)
        elif words & _TARGET_WORDS:
            renamed.setdefault("decoder_is_padding" if is_mask else "decoder_input_ids", name)
    if not {"input_ids", "decoder_input_ids"} <= renamed.keys():
        return arguments
    others = {name: value for name, value in arguments.items() if name not in renamed.values()}
    return {usual: arguments[name] for usual, name in renamed.items()} | others


def _words(name: str) -> set[str]:
    return set(name.lower().split("_"))
