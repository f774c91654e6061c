"""A made-up input of a given size, and what to tell the user about it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.media import Media
from flopsight.counting.tracer.inputs import ExampleCall
from flopsight.counting.tracer.values import map_tree

PASS_AN_EXAMPLE = "Pass the module and an example to flopsight.flops(module, inputs=...)."


@dataclass(frozen=True, kw_only=True)
class MediaSample:
    """A made-up input, whose `call` runs `repeats` times for each sample or sequence.

    `media` are the sizes as counted, and `finding` tells the user of them.
    `tower_gap` is set where the call runs a language model's tower, and is the gap that it fills.
    """

    call: ExampleCall
    media: Media
    finding: Finding
    repeats: int = 1
    tower_gap: str | None = None


def ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Ones that take no memory. Some models take an input of zeros for padding."""
    return torch.ones((), dtype=dtype).expand(shape)


def sample_call(**kwargs: Any) -> ExampleCall:
    """A call on one sample. Its count is never scaled to another size, so it is one element."""
    return ExampleCall((), kwargs, rows=1, elements=1)


def in_dtype_of(module: nn.Module, call: ExampleCall) -> ExampleCall:
    """The call, with its floating-point inputs in the precision of the module's weights."""
    dtypes = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    dtype = next(dtypes, torch.float32)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return ones(*tensor.shape, dtype=dtype) if tensor.is_floating_point() else tensor

    return call._replace(kwargs=map_tree(call.kwargs, torch.Tensor, cast))


def as_pair(size: Any) -> tuple[int, int]:
    return (size[-2], size[-1]) if isinstance(size, list | tuple) else (size, size)


def text_ids(media: Media, limit: int | None, name: str) -> torch.Tensor:
    """One text of the length that was given, or else as long as the model allows."""
    length = media.text_len or limit
    if length is None:
        raise InputError(f"{name} needs the length of its text. Give --seq-len.")
    if limit and length > limit:
        raise InputError(f"{name} takes up to {limit:,} tokens of text, not {length:,}.")
    return ones(1, length, dtype=torch.long)
