"""Reading a batch: its shape, and the real length of each sequence in it."""

import math
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from flopsight.core.errors import InputError

TOKEN_KEYS = ("input_ids", "inputs_embeds", "tokens", "input", "inputs", "idx", "x")
_MASK_KEYS = ("attention_mask", "segment_ids", "inputs_segmentation", "mask")
_OFFSET_KEYS = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q")
_PLAIN_KEYS = frozenset(("input_ids", "attention_mask", "labels", "token_type_ids"))
_IGNORED_LABEL = -100


class Batch(NamedTuple):
    """`rows` of `width` positions, or without a width, samples of the given `shape`.

    `lengths` are the real sequences, with zeros among them; None if every row is one full
    sequence. `targets` are the same for an encoder-decoder's other side. Either may be a tensor
    that is still being computed on a device.
    """

    rows: int
    width: int | None = None
    shape: tuple[int, ...] = ()
    lengths: Any = None
    target_width: int = 0
    targets: Any = None
    unread_mask: bool = False


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_remote(value: Any) -> bool:
    """Whether reading it could make the host wait."""
    return is_tensor(value) and (value.device.type != "cpu" or hasattr(value, "_local_tensor"))


def _shape(value: Any) -> tuple[int, ...] | None:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], int):
            return (len(value),)
        if isinstance(value[0], list) and value[0] and isinstance(value[0][0], int):
            return len(value), max(map(len, value))
    return None


def _holds_ids(value: Any) -> bool:
    """Bytes in more than two dimensions are an image."""
    dtype = str(getattr(value, "dtype", "int"))
    return "int" in dtype and ("int8" not in dtype or len(value.shape) <= 2)


def named(batch: Any) -> Mapping[str, Any]:
    """The batch's parts by name. Of a tuple, the first part is the input."""
    if isinstance(batch, Mapping):
        return batch
    if hasattr(batch, "_asdict"):
        return dict(batch._asdict())
    if is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in fields(batch)}
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], int):
        ragged = isinstance(batch, list) and isinstance(batch[0], list) and _shape(batch)
        return {"input": batch} if ragged else named(batch[0])
    return {"input": batch}


def _first(parts: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((value for key in keys if (value := parts.get(key)) is not None), None)


def _padded_on_host(parts: Mapping[str, Any]) -> Batch | None:
    """The commonest batch, by the shortest way: a step leaves every cache cold for the meter."""
    mask: Any = parts.get("attention_mask")
    if type(mask).__module__ != "torch" or not _PLAIN_KEYS.issuperset(parts):
        return None
    if mask.is_cpu and mask.ndim == 2 and not mask.is_floating_point():
        array = mask.numpy()
        if array.max(initial=0) <= 1:
            return Batch(len(array), array.shape[1], (), array.sum(1).tolist())
    return None


def read(batch: Any, has_decoder: bool) -> Batch:
    parts = batch if type(batch) is dict else named(batch)
    if not has_decoder and (plain := _padded_on_host(parts)):
        return plain
    main = _first(parts, (*TOKEN_KEYS, "pixel_values"))
    if main is None:
        main = next(
            (value for key, value in parts.items() if _shape(value) and key != "labels"), None
        )
    shape = _shape(main)
    if not shape:
        raise InputError(
            f"the batch, a {type(batch).__name__}, holds no array. Give a mapping with input_ids, "
            "a tensor, or tokens=."
        )
    mask = _first(parts, _MASK_KEYS)
    if main is parts.get("inputs_embeds"):
        shape = shape[:-1]
    elif main is not mask and not _holds_ids(main):
        return Batch(shape[0], shape=shape[1:])

    rows, width = math.prod(shape[:-1]), shape[-1]
    unread = mask is not None and math.prod(_shape(mask) or ()) != rows * width
    positions = parts.get("position_ids")
    if math.prod(_shape(positions) or (0,)) not in (width, rows * width) or has_decoder:
        positions = None
    if (offsets := _first(parts, _OFFSET_KEYS)) is not None:
        lengths = _differences(offsets)
    elif isinstance(main, list | tuple) and len(shape) == 2 and mask is None and positions is None:
        lengths = list(map(len, main))
    else:
        lengths = _lengths(None if unread else mask, positions, rows, width)
    read = Batch(rows, width, lengths=lengths, unread_mask=unread and lengths is None)
    return _with_targets(read, parts) if has_decoder else read


def _with_targets(batch: Batch, parts: Mapping[str, Any]) -> Batch:
    target = _shape(_first(parts, ("decoder_input_ids", "labels")))
    width = target[-1] if target else batch.width or 0
    mask, labels = parts.get("decoder_attention_mask"), parts.get("labels")
    if mask is None and _shape(labels) == (batch.rows, width):
        if hasattr(labels, "shape"):
            mask = labels != _IGNORED_LABEL
        else:
            mask = [[label != _IGNORED_LABEL for label in row] for row in labels or ()]
    return batch._replace(target_width=width, targets=_lengths(mask, None, batch.rows, width))


def _differences(offsets: Any) -> Any:
    if is_remote(offsets):
        return offsets.flatten().diff().clamp(min=0)[:, None]
    return [max(0, after - before) for before, after in pairwise(_on_host(offsets, None).tolist())]


def _on_host(array: Any, width: int | None) -> Any:
    """Rows in numpy, whose small operations wake no thread pool. Short lists are padded."""
    import numpy as np

    if is_tensor(array):
        array = array.detach()
        array = (array.float() if array.is_floating_point() else array).numpy()
    elif not hasattr(array, "shape") and isinstance(array[0], list | tuple):
        array = [[*row, *[0] * ((width or 0) - len(row))] for row in array]
    return np.asarray(array).reshape(-1, width) if width else np.asarray(array).ravel()


def _lengths(mask: Any, positions: Any, rows: int, width: int) -> Any:
    """A row's sequences part where the mask's segment number changes, or the positions restart."""
    if mask is None and positions is None:
        return None
    if is_remote(mask) or is_remote(positions):
        from flopsight.pytorch.lengths import sequence_lengths

        return sequence_lengths(mask, positions, rows, width)
    import numpy as np

    segments = np.ones((rows, width), bool) if mask is None else _on_host(mask, width)
    if positions is None and segments.max() <= 1:
        return segments.sum(1, dtype=int).tolist()
    real = segments != 0
    if positions is not None:
        places = _on_host(positions, width)
        segments = segments + (places <= np.roll(places, 1, 1)).cumsum(1)
    counted = (np.bincount(row[kept].astype(int)) for row, kept in zip(segments, real, strict=True))
    return [length for lengths in counted for length in lengths[lengths > 0].tolist() or [0]]
