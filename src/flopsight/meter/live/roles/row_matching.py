"""Finding the rows of one call's input in another's, by the small samples that are kept of both."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from flopsight.pytorch.patching import reads_unrecorded

# A sample holds its ids as 32-bit integers.
ID_BYTES = 4

_FEWEST_DISTINCT_VALUES = 3
_MOST_SEARCHED_ROWS = 256
_FEWEST_IDS_OF_A_PACKED_MATCH = 5
_LEAST_LIKENESS = 0.6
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
            if len(sample) == 1 and not matches:
                matches = _packed_around(sample, rows)
                holding += bool(matches)
        found |= matches
        searched += len(own_rows)
    return RowMatches(found, holding / searched)


@reads_unrecorded
def share_with_added_ids(
    prompts: torch.Tensor | None, extended: torch.Tensor | None, searched: torch.Tensor | None
) -> float:
    """The share of the `searched` rows that hold what a row of `extended` adds to its prompt."""
    if prompts is None or extended is None or searched is None:
        return 0.0
    added = distinctive_rows(extended[:, prompts.shape[1] :], _MOST_SEARCHED_ROWS)
    return match_rows(set(added), [searched]).share


def are_known_to_differ(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return False
    return _rows_as_bytes(first) != _rows_as_bytes(second)


def are_known_to_be_equal(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    return first is not None and second is not None and not are_known_to_differ(first, second)


@reads_unrecorded
def resemble(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Whether one sample's rows are noisy copies of the other's first or last rows."""
    if first is None or second is None or first.dtype != second.dtype:
        return False
    rows = min(len(first), len(second))
    if first.shape[1] != second.shape[1] or rows < 2:
        return False
    ours, theirs = first.cpu().numpy(), second.cpu().numpy()
    ends = (slice(rows), slice(-rows, None))
    return any(_likeness(ours[end], theirs[end]) > _LEAST_LIKENESS for end in ends)


def _likeness(first: np.ndarray, second: np.ndarray) -> float:
    """1 for equal rows, and about 0 for other rows of the same dataset."""
    if first.dtype.kind != "f":
        # Ids that equal the next row's too, such as padding or a template, say nothing.
        own = first != np.roll(first, 1, axis=0)
        return float((first == second)[own].sum() / max(1, own.sum()))
    first, second = (np.nan_to_num(each).astype(float) for each in (first, second))
    first, second = first - first.mean(0), second - second.mean(0)
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float((first * second).sum() / scale) if scale else 0.0


def _packed_around(sample: torch.Tensor, rows: set[bytes]) -> set[bytes]:
    """The `rows` that hold the middle half of a packed row, as one of more sequences would."""
    own = b"".join(distinctive_rows(sample, 1))
    quarter = len(own) // ID_BYTES // 4 * ID_BYTES
    middle = own[quarter : len(own) - quarter]
    if len(middle) < _FEWEST_IDS_OF_A_PACKED_MATCH * ID_BYTES:
        return set()
    return {row for row in rows if middle in row}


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
