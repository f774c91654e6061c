"""Whether a step trains on the inputs of earlier calls, as it does on rollouts.

One shared row proves little, since a job may evaluate on its training set. Calls feed a step if
they hold a good part of its rows, and do not hold the rows of earlier steps as well.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from flopsight.meter.live.calls import ModelCall, total_rows
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.roles.row_matching import (
    ID_BYTES,
    RowMatches,
    distinctive_rows,
    match_rows,
)
from flopsight.pytorch.patching import reads_unrecorded

_MOST_COMPARED_ROWS = 4096
_REMEMBERED_STEPS = 8
_REMEMBERED_ROWS_OF_A_CALL = 64
_REMEMBERED_CALLS_OF_A_STEP = 4
# Of a step's rows. The rest may be other data.
_LEAST_SHARE_FROM_ROLLOUTS = 1 / 3
# Windows of one text overlap by chance, so ids that were not generated must match more.
_LEAST_SHARE_OF_TEXT = 3 / 4
# A step must train on this share of the pseudo-labelled rows. Fewer may match by chance.
_LEAST_SHARE_OF_KEPT_ROWS = 1 / 16
_FEWEST_KEPT_ROWS = 2
# A pass over the training set holds the rows of all steps alike, and rollouts mostly of one.
_LEAST_LEAD_OVER_EARLIER_STEPS = 4
# A job that selects its data scores at most so many times what it trains on.
_MOST_SCORED_FOR_EACH_TRAINED = 16
# A prompt of 16 ids is in no training text by chance.
_BYTES_OF_A_TELLING_PROMPT = 16 * ID_BYTES

# A model and a sample of the input that it trained on.
_TrainedSample = tuple[LiveModel | None, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class _Overlap:
    """What some calls' inputs have in common with those that a step trained on.

    Only a `sampled_share` of the calls' rows is compared, so even rollouts match only about that
    share of the step's.
    """

    compared_rows: set[bytes]
    sampled_share: float
    matches: RowMatches
    matching_calls: list[ModelCall]


class TrainedData:
    """Keeps samples of what some earlier steps trained on."""

    def __init__(self) -> None:
        self._earlier_steps: deque[list[_TrainedSample]] = deque(maxlen=_REMEMBERED_STEPS)

    def remember(self, trained: Sequence[ModelCall]) -> None:
        if trained and trained[0].data_sample is not None:
            samples = _samples(trained[:_REMEMBERED_CALLS_OF_A_STEP])
            self._earlier_steps.append([(model, _first_rows(each)) for model, each in samples])

    def calls_that_feed(
        self, calls: list[ModelCall], trained: list[ModelCall], follows_generation: bool
    ) -> list[ModelCall]:
        """Those of some like `calls` whose inputs the `trained` calls then train on."""
        # Prompts come round again, so where there is generation the earlier steps say nothing.
        may_be_training_set = not (calls[0].generates or follows_generation)
        if may_be_training_set and _sweeps_a_loader(calls, trained):
            return []
        overlap = _overlap(calls, _samples(trained))
        if not overlap.matching_calls:
            return []
        # A sample has one row of each batch in a stack of them, so its share of matches is low.
        is_stacked = _axes(overlap.matching_calls[0]) > max(map(_axes, trained))
        if not (is_stacked or _is_beyond_chance(overlap, may_be_training_set)):
            return []
        if may_be_training_set and self._is_pass_over_training_set(overlap, trained):
            return []
        if calls[0].generates:
            return calls
        # Rollouts may take several batches. Those before the first that matches are a validation's.
        first_batch = overlap.matching_calls[0].batches_loaded
        return [call for call in calls if call.batches_loaded >= first_batch]

    def has_some_rows_of(self, calls: list[ModelCall], trained: list[ModelCall]) -> bool:
        """Whether the step trains on a part of the calls' rows, such as the confident ones."""
        overlap = _overlap(calls, _samples(trained))
        fewest = max(_FEWEST_KEPT_ROWS, _LEAST_SHARE_OF_KEPT_ROWS * len(overlap.compared_rows))
        is_enough = len(overlap.matches.rows) >= fewest
        return is_enough and not self._is_pass_over_training_set(overlap, trained)

    def holds_earlier_rows(self, calls: list[ModelCall]) -> bool:
        """Whether the calls run on much of what earlier steps trained on, so far as that shows."""
        if are_too_plain_to_compare(calls):
            return False
        overlap = _overlap(calls, chain(*self._earlier_steps))
        return overlap.matches.share > _LEAST_SHARE_FROM_ROLLOUTS * overlap.sampled_share

    def _is_pass_over_training_set(self, overlap: _Overlap, trained: list[ModelCall]) -> bool:
        if not self._earlier_steps:
            most_rows = _MOST_SCORED_FOR_EACH_TRAINED * total_rows(trained)
            calls = overlap.matching_calls
            return all(call.rows > most_rows and not call.kind.train_mode for call in calls)
        earlier = _best_matches(overlap.compared_rows, chain(*self._earlier_steps))
        own_share = min(overlap.matches.share, overlap.sampled_share)
        return _LEAST_LEAD_OVER_EARLIER_STEPS * earlier.share >= own_share


def calls_with_trained_rows(calls: list[ModelCall], trained: list[ModelCall]) -> list[ModelCall]:
    return _overlap(calls, _samples(trained)).matching_calls


def are_too_plain_to_compare(calls: list[ModelCall]) -> bool:
    """Whether most of their rows repeat or have few values, as a board's or a game's frames do."""
    rows_of, most_rows = _compared_rows(calls)
    distinct = set(chain(*rows_of.values()))
    return 2 * len(distinct) < sum(min(len(call.data_sample), most_rows) for call in rows_of)


def _compared_rows(calls: list[ModelCall]) -> tuple[dict[ModelCall, list[bytes]], int]:
    """The distinctive rows of each call that has a sample, and the most that were read of one."""
    sampled = [call for call in calls if call.data_sample is not None]
    most_rows = max(1, _MOST_COMPARED_ROWS // (len(sampled) or 1))
    return {call: distinctive_rows(call.data_sample, most_rows) for call in sampled}, most_rows


def _axes(call: ModelCall) -> int:
    """Of one row of a float input. 0 for ids."""
    return len(call.batch.shape) if call.batch else 0


def _sweeps_a_loader(calls: list[ModelCall], trained: list[ModelCall]) -> bool:
    batches = {call.batches_loaded for call in calls}
    return len(batches) > _MOST_SCORED_FOR_EACH_TRAINED * len(trained)


def _overlap(calls: list[ModelCall], trained: Iterable[_TrainedSample]) -> _Overlap:
    rows_of, _ = _compared_rows(calls)
    rows = set(chain(*rows_of.values()))
    matches = _best_matches(rows, trained)
    return _Overlap(
        compared_rows=rows,
        sampled_share=min(1.0, sum(map(len, rows_of.values())) / (total_rows(calls) or 1)),
        matches=matches,
        matching_calls=[call for call, own in rows_of.items() if not matches.rows.isdisjoint(own)],
    )


def _is_beyond_chance(overlap: _Overlap, may_be_training_set: bool) -> bool:
    call, matches = overlap.matching_calls[0], overlap.matches
    if call.generates and max(map(len, matches.rows)) >= _BYTES_OF_A_TELLING_PROMPT:
        return True
    least_share = _LEAST_SHARE_FROM_ROLLOUTS
    if may_be_training_set and not call.data_sample.is_floating_point():
        least_share = _LEAST_SHARE_OF_TEXT
    return matches.share >= least_share * overlap.sampled_share


@reads_unrecorded
def _first_rows(sample: torch.Tensor) -> torch.Tensor:
    return sample[:_REMEMBERED_ROWS_OF_A_CALL]


def _samples(calls: Iterable[ModelCall]) -> list[_TrainedSample]:
    return [(call.kind.model, call.data_sample) for call in calls if call.data_sample is not None]


def _best_matches(rows: set[bytes], samples: Iterable[_TrainedSample]) -> RowMatches:
    """In the samples of one model. Another's inputs may be its outputs, which match nothing."""
    by_model: dict[LiveModel | None, list[torch.Tensor]] = defaultdict(list)
    for model, sample in samples:
        by_model[model].append(sample)
    matches = [match_rows(rows, own) for own in by_model.values()]
    return max(matches, key=lambda each: each.share, default=RowMatches(set(), 0))
