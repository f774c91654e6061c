"""Finding the rows of one call's input in another's, by the small samples that are kept of both."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from flopsight.pytorch.patching import reads_unrecorded

_FEWEST_DISTINCT_VALUES = 3
_MOST_SEARCHED_ROWS = 256
_FEWEST_VALUES_TO_RESCALE = 12
# No whole number, so that ratios of small whole numbers do not fall halfway between two levels.
_LEVELS = 1009.317


class RowMatches(NamedTuple):
    """The `rows` that were found in some samples, and the `share` of their rows that hold one."""

    rows: set[bytes]
    share: float


def distinctive_rows(sample: torch.Tensor, most_rows: int) -> list[bytes]:
    """The rows that have enough different values to be recognised.

    The repeated id at each end of a row is dropped: padding and the label shift change the ends.
    """
    rows, chosen = [], np.linspace(0, len(sample) - 1, min(len(sample), most_rows), dtype=int)
    for row in _on_host(sample)[chosen]:
        if not sample.is_floating_point():
            changes = np.flatnonzero(row[1:] != row[:-1])
            row = row[changes[0] + 1 : changes[-1] + 1] if len(changes) else row[:0]
        if len(set(row.tolist())) >= _FEWEST_DISTINCT_VALUES:
            rows.append(row.tobytes())
    return rows


def match_rows(rows: set[bytes], samples: Sequence[torch.Tensor]) -> RowMatches:
    """A row of ids may be a part of a sample's row, as a prompt is. Floats must be all of it."""
    found: set[bytes] = set()
    holding = searched = 0
    for sample in samples:
        own_rows = _rows_as_bytes(sample)
        if sample.is_floating_point():
            matches = rows.intersection(own_rows)
            holding += sum(each in matches for each in own_rows)
        else:
            # Each search of ids reads them all, so only some rows are searched.
            own_rows = own_rows[:: ceil(len(own_rows) / _MOST_SEARCHED_ROWS)]
            matches = _parts_of(b"".join(own_rows), rows)
            holding += sum(bool(_parts_of(each, matches)) for each in own_rows)
        found |= matches
        searched += len(own_rows)
    return RowMatches(found, holding / searched)


def are_known_to_differ(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return False
    return _rows_as_bytes(first) != _rows_as_bytes(second)


def _parts_of(whole: bytes, candidates: Iterable[bytes]) -> set[bytes]:
    return {candidate for candidate in candidates if candidate in whole}


def _rows_as_bytes(sample: torch.Tensor) -> list[bytes]:
    return [row.tobytes() for row in _on_host(sample)]


@reads_unrecorded
def _on_host(sample: torch.Tensor) -> np.ndarray:
    """Long rows of floats lose their scale and offset, since pixels may be rescaled in between."""
    rows: np.ndarray = sample.cpu().numpy()
    if not sample.is_floating_point() or rows.shape[1] < _FEWEST_VALUES_TO_RESCALE:
        return rows
    rows = np.nan_to_num(rows).astype(float)
    spans = np.ptp(rows, axis=1, keepdims=True)
    shares = (rows - rows.min(axis=1, keepdims=True)) / np.where(spans > 0, spans, 1)
    levels: np.ndarray = (shares * _LEVELS).round().astype(np.int16)
    return levels
