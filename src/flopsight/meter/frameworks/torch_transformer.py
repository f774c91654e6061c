"""Translation models on `nn.Transformer`: their arguments, under the names that others use."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

_SOURCE_WORDS = {"src", "source"}
_TARGET_WORDS = {"tgt", "trg", "target"}
_PADDING_WORDS = {"pad", "padding"}


def is_translation_model(module: nn.Module | None, argument_names: Sequence[str]) -> bool:
    """Whether it is called with a source and a target, and holds a batch-first `nn.Transformer`."""
    if module is None or len(argument_names) < 2:
        return False
    source, target = map(_words, argument_names[:2])
    if not (source & _SOURCE_WORDS and target & _TARGET_WORDS):
        return False
    return any(isinstance(part, nn.Transformer) and part.batch_first for part in module.modules())


def batch_arguments(module: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Unchanged unless the source and the target are ids with as many rows."""
    source, target = (_name_of_ids(arguments, words) for words in (_SOURCE_WORDS, _TARGET_WORDS))
    if source is None or target is None or len(arguments[source]) != len(arguments[target]):
        return arguments
    new_names = {source: "input_ids", target: "decoder_input_ids"}
    for name, value in arguments.items():
        shape, words = getattr(value, "shape", None), _words(name)
        # torch's own masks are true for padding. One of another name may be the other way round.
        if name == "src_key_padding_mask" and shape == arguments[source].shape:
            new_names[name] = "is_padding"
        elif "mask" in words and words & _TARGET_WORDS and shape == arguments[target].shape:
            if name == "tgt_key_padding_mask":
                new_names[name] = "decoder_is_padding"
            elif words & _PADDING_WORDS:
                new_names[name] = "decoder_flags"
    return {new_names.get(name, name): value for name, value in arguments.items()}


def _name_of_ids(arguments: Mapping[str, Any], side_words: set[str]) -> str | None:
    for name, value in arguments.items():
        words = _words(name)
        is_ids = isinstance(value, torch.Tensor) and value.dtype in (torch.long, torch.int)
        if is_ids and value.ndim == 2 and words & side_words and "mask" not in words:
            return name
    return None


def _words(name: str) -> set[str]:
    return set(name.lower().split("_"))
