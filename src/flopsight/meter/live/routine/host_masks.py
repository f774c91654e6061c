"""The commonest batch: ids and a padding mask on the host.

Copying the mask's bytes is far quicker than reading them, so a routine reads many masks at once.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from flopsight.meter import batch_inputs, batches
from flopsight.meter.batches import Batch

_MOST_COPIED_BYTES = 2**18
# `ctypes.string_at` does the same through a foreign call, which is slow when the caches are cold.
_MEMORY = ctypes.c_char * _MOST_COPIED_BYTES
_DTYPES = frozenset((torch.int64, torch.int32, torch.bool))


def index_of_mask(argument_names: Sequence[str], has_decoder: bool) -> int | None:
    """The mask's place among a call's arguments, if nothing else shows the sequences' lengths."""
    names = set(argument_names)
    if has_decoder or names.intersection(batches.PACKING_KEYS):
        return None
    has_both = {"input_ids", "attention_mask"} <= names
    return argument_names.index("attention_mask") if has_both else None


def copy_of_mask(arguments: batch_inputs.BatchParts) -> bytes | None:
    """None for a mask that is on a device, large, or not one integer for each token."""
    mask = arguments["attention_mask"]
    if type(mask) is not torch.Tensor or not mask.is_cpu or mask.dtype not in _DTYPES:
        return None
    shape, size = mask.shape, mask.nbytes
    if len(shape) != 2 or getattr(arguments["input_ids"], "shape", None) != shape:
        return None
    if not (0 < size <= _MOST_COPIED_BYTES and mask.is_contiguous()):
        return None
    try:
        address = mask.data_ptr()
    except RuntimeError:  # Under `vmap` a tensor has no memory of its own.
        return None
    copy: bytes | None = _MEMORY.from_address(address)[:size] if address else None  # type: ignore[assignment]
    return copy


def batch_of_masks(copies: Sequence[bytes], shape: Any) -> Batch:
    """Masks of one `shape` and one dtype, as the rows of one batch."""
    rows, width = shape
    item_bytes = len(copies[0]) // (rows * width)
    mask = np.frombuffer(b"".join(copies), f"int{8 * item_bytes}").reshape(-1, width)
    if mask.max() > 1:  # It numbers packed sequences.
        return batches.read({"input_ids": mask, "attention_mask": mask}, has_decoder=False)
    return Batch(len(mask), width, (), mask.sum(1).tolist())
