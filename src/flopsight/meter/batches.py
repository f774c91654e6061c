"""Reading a batch: its shape, and the real length of each sequence in it."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

from flopsight.core.errors import InputError
from flopsight.meter import batch_inputs
from flopsight.meter.batch_inputs import BatchParts, first_present, is_tensor, shape_of

_OFFSET_KEYS = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q")
_POSITION_KEYS = ("position_ids", "positions")
PACKING_KEYS = (*_OFFSET_KEYS, *_POSITION_KEYS)
PLAIN_KEYS = frozenset(("input_ids", "attention_mask", "labels", "token_type_ids"))
IGNORED_LABEL = -100
PADDING = -1
# Parts that an encoder-decoder's config adds to its arguments, under the config's own names.
PADDING_ID, END_OF_TEXT_ID = "pad_token_id", "eos_token_id"
# The largest share of a packed batch's positions that may be out of order. A context-parallel rank
# has some pieces of only one token.
_MOST_OUT_OF_ORDER = 0.05
# Words in the names of parts that a model does no work on.
_ANNOTATIONS = ("label", "target", "mask", "indices")


class Batch(NamedTuple):
    """The size of a batch: `rows` of `width` positions, or without a width, samples of `shape`.

    `lengths` are the real sequences, with zeros among them; None if every row is one full
    sequence. `targets` are the same for an encoder-decoder's other side. Either may be a tensor
    that is still being computed on a device. So may `positions`, a flat copy of the position ids
    with `PADDING` for padding, from which a context-parallel rank's share is worked out.

    A signal with a padding mask, such as sound, has `lengths` too, out of so many `frames`.
    """

    rows: int
    width: int | None = None
    shape: tuple[int, ...] = ()
    lengths: Any = None
    target_width: int = 0
    targets: Any = None
    unread_mask: bool = False
    positions: Any = None
    frames: int = 0


def as_tokens(batch: Batch) -> Batch:
    """A later pipeline stage is given one vector for each token."""
    return Batch(batch.rows, batch.shape[0]) if len(batch.shape) == 2 else batch


def is_remote(value: Any) -> bool:
    """Whether reading it could make the host wait."""
    return is_tensor(value) and (value.device.type != "cpu" or hasattr(value, "_local_tensor"))


def _holds_ids(value: Any) -> bool:
    """Bytes in more than two dimensions are an image."""
    dtype = str(getattr(value, "dtype", "int"))
    return "int" in dtype and ("int8" not in dtype or len(value.shape) <= 2)


def _padded_on_host(parts: BatchParts) -> Batch | None:
    """The commonest batch, by the shortest way: a step leaves every cache cold for the meter."""
    mask: Any = parts.get("attention_mask")
    if type(mask).__module__ != "torch" or not PLAIN_KEYS.issuperset(parts):
        return None
    if mask.is_cpu and mask.ndim == 2 and not mask.is_floating_point():
        array = mask.numpy()
        if array.max(initial=0) <= 1:
            return Batch(len(array), array.shape[1], (), array.sum(1).tolist())
    return None


def may_show_lengths(name: str) -> bool:
    """Whether `read` may take the sequences' lengths from a part of this name."""
    is_named = name in (*PACKING_KEYS, *batch_inputs.MASKS, "is_padding")
    return is_named or "mask" in name or name.startswith(batch_inputs.POSITIONAL)


def read_all(batch: Any, has_decoder: bool) -> list[Batch]:
    """One `Batch` for each pass that the model makes over what the loader gave."""
    if type(batch) is dict and "input_ids" in batch:
        return [read(batch, has_decoder)]
    return [read(parts, has_decoder) for parts in batch_inputs.split_passes(batch)]


def read(parts: BatchParts, has_decoder: bool) -> Batch:
    """The size of one pass. `has_decoder` says that the model is an encoder-decoder."""
    if not has_decoder and (plain := _padded_on_host(parts)):
        return plain
    main = batch_inputs.main_input(parts)
    shape = shape_of(main)
    if not shape:
        raise InputError(
            "the batch holds no array. Give a mapping with input_ids, a tensor, or tokens=."
        )
    if getattr(main, "is_nested", False):
        return _jagged(main)
    mask = batch_inputs.mask(parts)
    if main is parts.get("inputs_embeds"):
        shape = shape[:-1]
    elif main is not mask and not _holds_ids(main):
        special = _decoder_tokens(parts) if has_decoder else _padded_signal(parts, main)
        return special or Batch(shape[0], shape=shape[1:])

    rows, width = math.prod(shape[:-1]), shape[-1]
    unread = mask is not None and math.prod(shape_of(mask) or ()) != rows * width
    mask = token_mask(parts, main, rows * width)
    positions = first_present(parts, _POSITION_KEYS)
    if has_decoder or not shape_of(positions) or not _holds_ids(positions):
        positions = None
    kept_positions = _copy_of_positions(positions, mask, rows, width)
    if math.prod(shape_of(positions) or (0,)) not in (width, rows * width):
        positions = None
    if (offsets := first_present(parts, _OFFSET_KEYS)) is not None:
        if (slices := parts.get("context_slices", 1)) > 1:
            offsets = offsets // slices  # They are those of the whole row, and the ids are not.
        lengths = _differences(offsets)
    elif isinstance(main, list | tuple) and len(shape) == 2 and mask is None and positions is None:
        lengths = list(map(len, main))
    else:
        lengths = _lengths(mask, positions, rows, width)
    unread = unread and lengths is None
    batch = Batch(rows, width, lengths=lengths, unread_mask=unread, positions=kept_positions)
    return _with_targets(batch, parts) if has_decoder else batch


def _jagged(tensor: Any) -> Batch:
    """A jagged tensor's length is a symbol, and no number. Its ids are read as one packed row."""
    if _holds_ids(tensor):
        return Batch(1, tensor.numel(), lengths=_differences(tensor.offsets()))
    return Batch(tensor.size(0))


def token_mask(parts: BatchParts, ids: Any, positions: int) -> Any:
    """One value for each of the batch's `positions`, which is 0 for padding. None without one."""
    if (is_padding := parts.get("is_padding")) is not None:
        return is_padding == 0
    mask = batch_inputs.mask(parts)
    if mask is None or math.prod(shape_of(mask) or ()) != positions:
        return _proven_mask(ids, batch_inputs.possible_masks(parts, ids))
    if "float" in str(getattr(mask, "dtype", "")):
        # An additive mask has 0 for a real token, and no positive value.
        return mask.clip(min=0) + ((mask == 0) & (mask.max() <= 0))
    return mask


def _copy_of_positions(positions: Any, mask: Any, rows: int, width: int) -> Any:
    """A flat copy of the batch's position ids, or of the longer rows that it is a slice of."""
    *leading, length = shape_of(positions) or (0,)
    if not length or not width or length % width or math.prod(leading) not in (1, rows):
        return None
    if length != width:
        mask = None
    if is_remote(positions) or is_remote(mask):
        from flopsight.meter.device_lengths import flat_positions

        return flat_positions(positions, mask, rows, PADDING)
    import numpy as np

    places = np.broadcast_to(_on_host(positions, length), (rows, length)).astype(int)
    if mask is not None:
        places[_on_host(mask, width) == 0] = PADDING
    return places.ravel()


def _padded_signal(parts: BatchParts, signal: Any) -> Batch | None:
    """Samples of sound or vectors of features, with a mask along their time. None without one."""
    mask: Any = parts.get("attention_mask")
    if not (is_tensor(signal) and is_tensor(mask) and mask.numel()) or mask.is_floating_point():
        return None
    if mask.ndim != 2 or signal.ndim not in (2, 3) or mask.shape != signal.shape[:2]:
        return None
    for name, part in parts.items():
        is_annotation = any(word in str(name) for word in _ANNOTATIONS)
        if part is not signal and len(shape_of(part) or ()) > 1 and not is_annotation:
            return None  # The work on another input, such as a text, would lose padding too.
    rows, frames = mask.shape
    real = mask != 0 if is_remote(mask) else _on_host(mask, frames) != 0
    # A row with gaps inside it is masked for the task's sake, as in imputation, and is all work.
    ends_of_runs = (real[:, 1:] != real[:, :-1]).sum(1) + real[:, 0] + real[:, -1]
    has_gaps = ends_of_runs > 2
    lengths = _lengths(real | has_gaps[:, None], None, rows, frames)
    return Batch(rows, shape=tuple(signal.shape[1:]), lengths=lengths, frames=frames)


def _decoder_tokens(parts: BatchParts) -> Batch | None:
    """Where the encoder takes sound or an image, the tokens are the decoder's."""
    target = shape_of(first_present(parts, ("decoder_input_ids", "labels")))
    if not target or len(target) != 2:
        return None
    batch = _with_targets(Batch(*target), parts)
    return Batch(batch.rows, batch.target_width, lengths=batch.targets)


def _proven_mask(ids: Any, candidates: list[Any]) -> Any:
    """The real tokens. Flags mark padding, by 0 or by 1, if all that they mark is one id.

    The test is arithmetic alone, so that on a device the host does not wait for its outcome.
    """
    real = None
    for flags in candidates:
        if is_remote(ids) and is_remote(flags):
            tokens = ids.long()
        elif is_remote(ids) or is_remote(flags) or (flags := _on_host(flags, None)).max() > 1:
            continue
        else:
            tokens = _on_host(ids, None).astype(int)
        binary = ((flags == 0) | (flags == 1)).all()
        padding = None
        for marked in (flags == 0, flags == 1):
            one_id = (((tokens == (tokens * marked).max()) | ~marked).all()) & ~marked.all()
            proven = marked & one_id & binary
            padding = proven if padding is None else padding | (proven & ~padding.any())
        assert padding is not None
        real = ~padding if real is None else real & ~padding
    return real


def _with_targets(batch: Batch, parts: BatchParts) -> Batch:
    """Add the target's lengths, unless it has other rows than the batch, as a spectrogram has."""
    target = shape_of(first_present(parts, ("decoder_input_ids", "labels")))
    if target and len(target) > 1 and math.prod(target[:-1]) != batch.rows:
        return batch
    width = target[-1] if target else batch.width or 0
    mask, labels = parts.get("decoder_attention_mask"), parts.get("labels")
    if math.prod(shape_of(mask) or ()) != batch.rows * width:
        mask = None
    if mask is None and shape_of(labels) == (batch.rows, width):
        if hasattr(labels, "shape"):
            mask = labels != IGNORED_LABEL
        else:
            mask = [[label != IGNORED_LABEL for label in row] for row in labels or ()]
    elif mask is None and target == (batch.rows, width):
        mask = _mask_of_decoder_ids(parts)
    return batch._replace(target_width=width, targets=_lengths(mask, None, batch.rows, width))


def _mask_of_decoder_ids(parts: BatchParts) -> Any:
    """For a job that keeps the labels for a loss of its own, as label smoothing does.

    The ids are the labels after a start token, which may have the padding's id. So a short row has
    its end-of-text id too, at a position that has no label.
    """
    ids: Any = parts.get("decoder_input_ids")
    if not (is_tensor(ids) and ids.numel()) or (padding_id := parts.get(PADDING_ID)) is None:
        return None
    is_text = (ids != padding_id) & (ids != parts.get(END_OF_TEXT_ID, padding_id))
    is_text[:, 0] = True
    text_so_far = is_text.cumsum(1)
    return is_text | (text_so_far < text_so_far[:, -1:])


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


def are_ascending(places: Any, real: Any) -> Any:
    """Whether position ids rise along each sequence, and so show where one ends.

    Shuffled ones do not, nor do distances to a word. Where packed ones fall, they begin again at 0,
    count on by one, or stay as padding does. This is arithmetic alone, on tensors or numpy arrays.
    """
    steps = places[:, 1:] - places[:, :-1]
    falls, next_steps = steps[:, :-1] < 0, steps[:, 1:]
    begins_sequence = (places[:, 1:-1] == 0) | (next_steps == 1) | (next_steps == 0)
    inner = real[:, 1:-1]
    return (inner & falls & ~begins_sequence).sum() <= _MOST_OUT_OF_ORDER * inner.sum()


def _lengths(mask: Any, positions: Any, rows: int, width: int) -> Any:
    """The sequences' lengths. One ends where the mask's number changes or positions restart."""
    if mask is None and positions is None:
        return None
    if is_remote(mask) or is_remote(positions):
        from flopsight.meter.device_lengths import sequence_lengths

        return sequence_lengths(mask, positions, rows, width)
    import numpy as np

    segments = np.ones((rows, width), bool) if mask is None else _on_host(mask, width)
    if positions is None and segments.max() <= 1:
        return segments.sum(1, dtype=int).tolist()
    real = segments != 0
    if positions is not None:
        places = _on_host(positions, width).astype(int)
        restarts = (places <= np.roll(places, 1, 1)) & are_ascending(places, real)
        segments = segments + restarts.cumsum(1)
    counted = (np.bincount(row[kept].astype(int)) for row, kept in zip(segments, real, strict=True))
    return [length for lengths in counted for length in lengths[lengths > 0].tolist() or [0]]
