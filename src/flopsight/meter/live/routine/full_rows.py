"""A batch with no padding and no packing, which the shape of one argument gives.

A routine reads one such batch in full. It works out the others later, from the sizes in its log.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from flopsight.meter import batch_inputs, batches
from flopsight.meter.batch_inputs import BatchParts
from flopsight.meter.batches import Batch
from flopsight.meter.live.prediction.size_range import Sizes


class FullRows(NamedTuple):
    """The argument that gives a call's batch: its `name`, and its `place` among the sizes."""

    name: str
    place: int
    dtype: torch.dtype
    ndim: int
    holds_ids: bool

    @classmethod
    def of(cls, arguments: BatchParts, names: Sequence[str], batch: Batch) -> "FullRows | None":
        """From a call whose `batch` has been read. None if the next one's may need its values."""
        main = batch_inputs.main_input(arguments)
        if type(main) is not torch.Tensor or main.is_nested or main.is_sparse:
            return None
        given = [name for name, value in arguments.items() if value is not None]
        if any(batches.may_show_lengths(str(name)) for name in given):
            return None
        # A tensor that is given twice, as ids and as labels, does not show which name counts.
        own_names = [name for name in given if arguments[name] is main]
        name = "input_ids" if "input_ids" in own_names else own_names[0]
        if name not in names or (name != "input_ids" and len(own_names) > 1):
            return None
        rows = cls(name, names.index(name), main.dtype, main.ndim, batch.width is not None)
        return rows if rows._batch_of_shape(main.shape) == batch else None

    def fits(self, arguments: BatchParts) -> bool:
        main = arguments.get(self.name)
        return type(main) is torch.Tensor and main.dtype is self.dtype and main.ndim == self.ndim

    def batch(self, sizes: Sizes) -> Batch:
        shape = sizes[self.place]
        assert isinstance(shape, tuple)
        return self._batch_of_shape(shape)

    def _batch_of_shape(self, shape: Sequence[int]) -> Batch:
        if self.holds_ids:
            return Batch(prod(shape[:-1]), shape[-1])
        return Batch(shape[0], shape=tuple(shape[1:]))
