"""The arguments of a call that may give the real length of each row, and how to read them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from flopsight.meter import batches
from flopsight.meter.live import inputs
from flopsight.pytorch.patching import reads_unrecorded

# [..., length], [length, rows], the last query of [..., queries, keys], the sum over the last axis
# of [rows, length, features], or one length for each row. Of a mask that is too large to copy, the
# number of each row's nonzero entries, and of [..., height, width], the area of each image.
Layout = Literal["rows", "length first", "last query", "features", "lengths", "nonzero", "area"]

_ONE_NUMBER_FOR_EACH_ROW = ("lengths", "nonzero", "area")
_MOST_COPIED_ELEMENTS = 2**18
_MOST_COPIES = 32
_MASK_WORD = re.compile(r"pad.*|.*(masks?|lens?|lengths?)|valid")
# A word of a name in snake case or in camel case.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class LengthSource(NamedTuple):
    """An argument that gives lengths. Unless it holds them, its rows are filled with `padding`.

    That is a padding id, or the value by which a mask marks padding. If a mask covers a text and
    then an image, only as much of it is read as the text, its `width_argument`, is long.
    """

    name: str
    layout: Layout
    padding: float | None = None
    width_argument: str | None = None


class RowLengths(NamedTuple):
    """The real `lengths` of rows of `width` positions. The width is 0 if the source has none.

    Until they reach the host, the lengths are a tensor of shape [rows, 1]. `is_content` is set in a
    search, if the source holds ids or features: unlike a mask, it has more than two values.
    """

    lengths: Any
    width: int
    is_content: bool = False


SourceLengths = dict[LengthSource, RowLengths]
# By an argument's name and layout.
ArgumentCopies = dict[tuple[str, Layout], torch.Tensor]


@reads_unrecorded
def read_lengths(sources: list[LengthSource], arguments: Mapping[str, Any]) -> SourceLengths:
    """Arithmetic alone, so that the host does not wait for a device."""
    values = dict(inputs.named_arrays(arguments))
    found = {}
    for source in sources:
        rows = _in_layout(values.get(source.name), source.layout)
        if rows is not None and source.width_argument:
            text_shape: Sequence[int] = getattr(values.get(source.width_argument), "shape", ())
            rows = rows[:, : text_shape[1]] if len(text_shape) > 1 else None
        if rows is not None:
            read = _lengths_on_device if batches.is_remote(rows) else _lengths_on_host
            found[source] = read(rows, source)
    return found


@reads_unrecorded
def copy_possible_sources(arguments: Mapping[str, Any]) -> ArgumentCopies:
    """For an observed call, whose masks are read only after the job has moved on."""
    named = sorted(inputs.named_arrays(arguments), key=_order_of_search)
    copies: ArgumentCopies = {}
    for name, value in named:
        for layout in _possible_layouts(name, value):
            rows = _in_layout(value, layout)
            if rows is not None and len(copies) < _MOST_COPIES:
                copies[name, layout] = rows.clone()
                if layout == "area":
                    copies[name, layout] *= _are_whole_rectangles(value, rows)
    return copies


def _are_whole_rectangles(masks: torch.Tensor, areas: torch.Tensor) -> torch.Tensor:
    """Not so if a mask has holes, as for inpainting. The areas then count as 0."""
    return (torch.count_nonzero(masks, dim=(-2, -1)).reshape(-1, 1) == areas).all()


@reads_unrecorded
def possible_lengths(copies: ArgumentCopies) -> SourceLengths:
    """Every way to read lengths from the copies. This waits for the device that they are on."""
    found = {}
    for (name, layout), copy in copies.items():
        rows = copy.cpu()
        if layout in _ONE_NUMBER_FOR_EACH_ROW:
            readings = [(LengthSource(name, layout), rows)]
        else:
            readings = [(LengthSource(name, layout, value), rows) for value in _end_values(rows)]
        if layout == "rows" and len(rows) > 1:
            columns = rows.T
            readings += [
                (LengthSource(name, "length first", value), columns)
                for value in _end_values(columns)
            ]
        is_content = rows.shape[1] > 1 and len(np.unique(rows.double().numpy())) > 2
        for source, values in readings:
            found[source] = _lengths_on_host(values, source)._replace(is_content=is_content)
    return found


@reads_unrecorded
def lengths_of_leading_text(copies: ArgumentCopies, text_name: str, width: int) -> SourceLengths:
    """From the first `width` positions of each longer mask. This waits for their device."""
    found = {}
    for (name, layout), copy in copies.items():
        if layout == "rows" and is_named_as_mask(name) and copy.shape[1] > width:
            rows = copy[:, :width].cpu()
            for value in _end_values(rows):
                source = LengthSource(name, layout, value, text_name)
                found[source] = _lengths_on_host(rows, source)
    return found


def words_of(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)}


def is_named_as_mask(name: str) -> bool:
    """Or as lengths."""
    return any(map(_MASK_WORD.fullmatch, words_of(name)))


def is_padded_as_labels(source: LengthSource) -> bool:
    """Whether its padding is -100. 3-D labels are summed over their last axis, to a multiple."""
    if source.layout == "features" and source.name == "labels" and source.padding:
        return source.padding < 0 and source.padding % batches.IGNORED_LABEL == 0
    return source.padding == batches.IGNORED_LABEL


def _order_of_search(argument: tuple[str, Any]) -> tuple[bool, bool]:
    """Masks and lengths say most, and features are the slowest to read."""
    name, value = argument
    return not is_named_as_mask(name), isinstance(value, torch.Tensor) and value.is_floating_point()


def _possible_layouts(name: str, value: Any) -> Iterator[Layout]:
    """Those that are small enough to copy. A copy of the rows also serves for "length first"."""
    if not isinstance(value, torch.Tensor):
        yield "lengths"
        return
    if not inputs.is_plain(value) or value.dtype not in (torch.bool, *_WHOLE_NUMBERS, *_FLOATS):
        return
    is_features = value.is_floating_point() and not is_named_as_mask(name)
    has_few_positions = value.ndim == 3 and value.shape[0] * value.shape[1] <= _MOST_COPIED_ELEMENTS
    if has_few_positions and (is_features or name == "labels"):
        yield "features"
    if is_features:
        return
    if value.ndim > 2 and {"pixel", "mask"} <= words_of(name):
        yield "area"
    if value.numel() <= _MOST_COPIED_ELEMENTS:
        yield "rows" if value.ndim > 1 else "lengths"
    elif value.ndim == 2 and is_named_as_mask(name):
        yield "nonzero"
    queries = value.shape[-2] if value.ndim > 2 else 1
    if queries > 1 and value.numel() <= queries * _MOST_COPIED_ELEMENTS:
        yield "last query"


def _in_layout(value: Any, layout: Layout) -> torch.Tensor | None:
    """The value as [rows, width], or its lengths as [rows, 1]. None if it has no such form."""
    if isinstance(value, list | tuple | np.ndarray):
        value = torch.tensor([int(length) for length in value], device="cpu")
    if not inputs.is_plain(value) or not value.numel():
        return None
    tensor: torch.Tensor = value.detach()
    if layout == "lengths":
        holds_lengths = tensor.ndim == 1 and tensor.dtype in _WHOLE_NUMBERS
        return tensor[:, None] if holds_lengths else None
    if tensor.ndim < 2:
        return None
    if layout == "features":
        return tensor.sum(-1) if tensor.ndim == 3 else None
    if layout == "nonzero":
        return torch.count_nonzero(tensor, dim=-1).reshape(-1, 1)
    if layout == "area":
        # An image is padded below and on its right.
        edges = tensor[..., :, 0], tensor[..., 0, :]
        heights, widths = (torch.count_nonzero(edge, dim=-1) for edge in edges)
        return (heights * widths).reshape(-1, 1)
    if layout == "last query":
        tensor = tensor[..., -1, :]
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows.T if layout == "length first" else rows


def _lengths_on_device(rows: torch.Tensor, source: LengthSource) -> RowLengths:
    if source.layout in _ONE_NUMBER_FOR_EACH_ROW:
        return RowLengths(rows.clone(), 0)
    return RowLengths(_between_padding(rows, source.padding).sum(1, keepdim=True), rows.shape[1])


def _lengths_on_host(rows: torch.Tensor, source: LengthSource) -> RowLengths:
    """In numpy, whose small operations wake no thread pool."""
    array = (rows.float() if rows.is_floating_point() else rows).numpy()
    if source.layout in _ONE_NUMBER_FOR_EACH_ROW:
        return RowLengths(array[:, 0].tolist(), 0)
    return RowLengths(_between_padding(array, source.padding).sum(1).tolist(), array.shape[1])


def _between_padding(rows: Any, padding: float | None) -> Any:
    """The real positions. Inside a row, the padding's id may stand for a real token."""
    is_other = rows != padding
    others_so_far = is_other.cumsum(-1)
    has_one_later = others_so_far < others_so_far[..., -1:]
    return is_other | ((others_so_far > 0) & has_one_later)


def _end_values(rows: torch.Tensor) -> list[float]:
    """The two commonest values at each end of the rows. One may be an end-of-text id."""
    values: list[float] = []
    for end in (rows[:, -1], rows[:, 0]):
        distinct, counts = np.unique(end.double().numpy(), return_counts=True)
        values += distinct[np.argsort(-counts, kind="stable")[:2]].tolist()
    return list(dict.fromkeys([0.0, *values]))
