"""What is kept of a call's arguments: their sizes, and a few values. Never the batch itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from flopsight.core.errors import InputError
from flopsight.core.mappings import stored_items
from flopsight.meter import batch_inputs, batches
from flopsight.meter.batch_inputs import POSITIONAL
from flopsight.meter.batches import IGNORED_LABEL, Batch
from flopsight.pytorch.patching import is_tracing, is_without_data, reads_unrecorded

# A tensor's shape, or an argument that is a number or a word.
Size = tuple[int, ...] | int | float | str

# It ends the name of a tensor that requires a gradient.
WITH_GRADIENT = " with gradient"

_SECOND_ITEM = f"{POSITIONAL}1"
_MOST_DEPTH = 3
_MOST_LISTED = 8
_GREATEST_NUMBER = 2**40
_SAMPLED_TOKENS = 2**16
_SAMPLED_PER_ROW = 16


def describe(arguments: Mapping[str, Any]) -> tuple[tuple[str, ...], tuple[Size, ...]]:
    """The names of the arguments that may decide a call's work, and the size of each."""
    names: list[str] = []
    sizes: list[Size] = []
    if _SECOND_ITEM in arguments and (padded := _padded_images(arguments)):
        names.append("padded images")
        sizes.append(padded)
    for key, value in arguments.items():
        name = str(key)  # A model may take a dict whose keys are numbers.
        if type(value) is torch.Tensor and not value.is_nested:
            names.append(name + WITH_GRADIENT if value.requires_grad else name)
            sizes.append(value.shape)
        elif value is not None:
            _add(name, value, names, sizes, _MOST_DEPTH)
    return tuple(names), tuple(sizes)


def _padded_images(arguments: Mapping[str, Any]) -> tuple[int, ...] | None:
    """A detector takes a list of images, and its work follows their shape once they are padded."""
    items = [item for name, item in arguments.items() if str(name).startswith(POSITIONAL)]
    if not items or not all(is_plain(item) and item.ndim == 3 for item in items):
        return None
    return (len(items), *map(max, zip(*(item.shape for item in items), strict=True)))


def _add(name: str, value: Any, names: list[str], sizes: list[Size], depth: int) -> None:
    size = _size(value)
    if size is not None:
        names.append(name + WITH_GRADIENT if getattr(value, "requires_grad", False) else name)
        sizes.append(size)
    elif depth:
        for key, item in _items(value):
            _add(f"{name}.{key}", item, names, sizes, depth - 1)


def _size(value: Any) -> Size | None:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return (value.size(0), value.numel())
        if value.is_sparse:
            return (*value.shape, value._nnz())
        if is_without_data(value):
            return "without data"  # Its sizes may be symbols.
        return value.shape
    if isinstance(value, int | float):
        # Infinity, NaN and the like stand for "no limit", and no work is in proportion to them.
        return value if abs(value) <= _GREATEST_NUMBER else str(value)
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and len(value) > _MOST_LISTED:
        elements = sum(item.numel() for item in value if isinstance(item, torch.Tensor))
        return (len(value), elements)
    if isinstance(value, list | tuple) and _is_ragged(value):
        # With a name for each item, nearly every batch would be a new kind of call.
        return (len(value), sum(map(len, value)))
    if hasattr(type(value), "get_seq_length"):
        cached = value.get_seq_length()
        return cached if isinstance(cached, int) else 0  # A static cache keeps it on the device.
    return None


def _is_ragged(rows: Sequence[Any]) -> bool:
    """Whether it holds lists of words or numbers that differ in length, such as VQA's answers."""
    if not all(isinstance(row, list) for row in rows) or len(set(map(len, rows))) < 2:
        return False
    return not any(isinstance(row[0], torch.Tensor | Mapping) for row in rows if row)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        # An optimizer's state has weights for keys, and naming one would print its values.
        items = stored_items(value).items()
        return [(key, item) for key, item in items if not isinstance(key, torch.Tensor)]
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    if isinstance(value, torch.nn.Module):
        return []
    # A graph or a batch object holds its tensors as attributes, or in a mapping of its own.
    held = getattr(value, "__dict__", {}).items()
    return [(key, item) for key, item in held if isinstance(item, torch.Tensor | Mapping)]


def named_arrays(
    arguments: Mapping[str, Any], depth: int = _MOST_DEPTH
) -> Iterator[tuple[str, Any]]:
    """The tensors and the lists of whole numbers among the arguments, and inside them."""
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) or _is_list_of_counts(value):
            yield str(name), value
        elif depth and value is not None and _size(value) is None:
            inner = {f"{name}.{key}": item for key, item in _items(value)}
            yield from named_arrays(inner, depth - 1)


def _is_list_of_counts(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind == "i"
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(type(item) is int and 0 <= item <= _GREATEST_NUMBER for item in value)


def is_plain(value: Any) -> bool:
    """Whether operating on it is plain arithmetic: no collective, no tracing and no transform."""
    if type(value) is not torch.Tensor or value.is_meta or value.is_nested:
        return False
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
    return value.layout == torch.strided and not wrapped


def computes_nothing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call is only traced, or runs on meta or fake tensors, as to find its shapes."""
    values = [*args, *kwargs.values()]
    if args and isinstance(args[0], dict):
        values += dict.values(args[0])
    return is_tracing() or any(map(is_without_data, values))


def is_one_token(arguments: Mapping[str, Any]) -> bool:
    ids = batch_inputs.first_present(arguments, ("decoder_input_ids", "input_ids"))
    return getattr(ids, "shape", (0,))[-1] == 1


@reads_unrecorded
def read_batch(arguments: Mapping[str, Any], has_decoder: bool) -> Batch | None:
    """None for an input of no known form. Its operators are counted all the same."""
    try:
        return batches.read(arguments, has_decoder)
    except (InputError, RuntimeError, TypeError, ValueError, LookupError, AttributeError):
        return None


def batch_by_shape(arguments: Mapping[str, Any], has_decoder: bool) -> Batch | None:
    """The batch as if it had no padding, without any operation on a tensor."""
    name = (
        "inputs_embeds"
        if batch_inputs.first_present(arguments, ("input_ids",)) is None
        else "input_ids"
    )
    shapes = {
        name if arguments.get(name) is not None else "input": batch_inputs.main_input(arguments)
    }
    if has_decoder:
        shapes["decoder_input_ids"] = batch_inputs.first_present(
            arguments, ("decoder_input_ids", "labels")
        )
    return read_batch(shapes, has_decoder)


@reads_unrecorded
def labelled_positions(arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """How many positions have a label: of all, and of all but each row's first."""
    labels = batch_inputs.first_present(arguments, ("shift_labels", "labels", "targets"))
    if not is_plain(labels) or labels.dtype != torch.long or not labels.ndim:
        return None
    labelled = labels != IGNORED_LABEL
    return torch.stack([labelled.sum(), labelled[..., 1:].sum()])


@reads_unrecorded
def real_tokens(arguments: Mapping[str, Any], batch: Batch) -> torch.Tensor | None:
    """Flags of shape [rows, width] for the positions that are not padding, if a mask shows any."""
    if batch.lengths is None:
        return None
    mask = batches.token_mask(
        arguments, batch_inputs.main_input(arguments), batch.rows * (batch.width or 0)
    )
    return None if mask is None else torch.as_tensor(mask).detach().reshape(batch.rows, -1) != 0


@reads_unrecorded
def data_sample(arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """A small copy of the main input, by which its rows can be recognised in a later call."""
    data: torch.Tensor = batch_inputs.main_input(arguments)
    if not is_plain(data) or not data.numel() or not data.ndim:
        return None
    data = data.detach()
    if data.ndim == 1:
        data = data[None]
    if data.ndim == 2 and not data.is_floating_point():
        rows = max(1, _SAMPLED_TOKENS // data.shape[1])
        return data[:rows].to(torch.int32, copy=True)
    data = data[: _SAMPLED_TOKENS // _SAMPLED_PER_ROW]
    while data.ndim > 2 and data[0, 0].numel() >= _SAMPLED_PER_ROW:
        data = data[:, data.shape[1] // 2]
    data = data.flatten(1)
    stride = max(1, data.shape[1] // _SAMPLED_PER_ROW)
    sample: torch.Tensor = data[:, ::stride][:, :_SAMPLED_PER_ROW]
    return None if sample.is_complex() else sample.to(torch.float32, copy=True)
