"""Whether a step trains on the inputs of earlier calls, as it does on rollouts.

One shared row proves little, since a job may evaluate on its training set. Calls feed a step if
they hold a good part of its rows, and do not hold the rows of earlier steps as well.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.pytorch.patching import reads_unrecorded

_MOST_ROWS_OF_A_CALL = 256
_FEWEST_DISTINCT_VALUES = 3
_REMEMBERED_STEPS = 8
_REMEMBERED_CALLS_OF_A_STEP = 4
# Of a step's rows. The rest may be other data, or rollouts that were not sampled.
_LEAST_SHARE_FROM_ROLLOUTS = 1 / 3
# Windows of one text overlap by chance, so ids that were not generated must match more.
_LEAST_SHARE_OF_TEXT = 3 / 4
# Calls on a dataset hold the rows of all steps alike. Rollouts hold far more of their own step's.
_LEAST_LEAD_OVER_EARLIER_STEPS = 4
# A job that selects its data scores at most so many times what it trains on.
_MOST_SCORED_FOR_EACH_TRAINED = 16
# 16 ids of 4 bytes. A prompt that long is in no training text by chance.
_BYTES_OF_A_TELLING_PROMPT = 64

# The samples of each model's inputs. A model's may be another's outputs, which match nothing.
_SamplesByModel = dict[LiveModel | None, list[torch.Tensor]]


class TrainedData:
    """Keeps samples of what some earlier steps trained on."""

    def __init__(self) -> None:
        self._earlier_steps: deque[_SamplesByModel] = deque(maxlen=_REMEMBERED_STEPS)

    def remember(self, trained: Sequence[ModelCall]) -> None:
        if trained and trained[0].data_sample is not None:
            self._earlier_steps.append(_samples_by_model(trained[:_REMEMBERED_CALLS_OF_A_STEP]))

    def calls_that_feed(
        self, calls: list[ModelCall], trained: list[ModelCall], follows_generation: bool
    ) -> list[ModelCall]:
        """Those of some like `calls` whose inputs the `trained` calls then train on."""
        # Prompts come round again, so for generation the earlier steps say nothing.
        may_be_a_dataset = not (calls[0].generates or follows_generation)
        if may_be_a_dataset and _sweeps_a_loader(calls, trained):
            return []
        rows_of = {call: _distinctive_rows(call) for call in calls if call.data_sample is not None}
        rows = {row for own in rows_of.values() for row in own}
        found, share = _search(rows, _samples_by_model(trained))
        if not found:
            return []
        matching = [call for call, own in rows_of.items() if not found.isdisjoint(own)]
        # Only a part of many calls is sampled, so only that part of the step's rows can be found.
        sampled_share = min(1.0, sum(map(len, rows_of.values())) / (total_rows(calls) or 1))
        if share < sampled_share * _least_share(matching[0], found, may_be_a_dataset):
            return []
        if may_be_a_dataset and self._earlier_steps:
            earlier_share = self._share_of_earlier_rows_in(rows)
            if _LEAST_LEAD_OVER_EARLIER_STEPS * earlier_share >= min(share, sampled_share):
                return []
        elif may_be_a_dataset and all(_scores_a_whole_dataset(each, trained) for each in matching):
            return []
        # Rollouts may take several batches. Those before the first that matches are a validation's.
        return [call for call in calls if call.batches_loaded >= matching[0].batches_loaded]

    def _share_of_earlier_rows_in(self, rows: set[bytes]) -> float:
        samples: _SamplesByModel = defaultdict(list)
        for step in self._earlier_steps:
            for model, own in step.items():
                samples[model] += own
        _, share = _search(rows, samples)
        return share


def total_rows(calls: Iterable[ModelCall]) -> int:
    """A call on one vector, such as an agent's observation, has one row."""
    batches = (call.batch for call in calls if call.batch)
    return sum(batch.rows if batch.width or batch.shape else 1 for batch in batches)


@reads_unrecorded
def has_same_data(first: ModelCall, second: ModelCall) -> bool:
    """True too if either has no sample, so that nothing is known."""
    if first.data_sample is None or second.data_sample is None:
        return True
    return _as_bytes(first.data_sample) == _as_bytes(second.data_sample)


def _least_share(call: ModelCall, found: set[bytes], may_be_a_dataset: bool) -> float:
    """The share of a step's rows that such calls must hold, if `found` are those that they do."""
    if call.generates and max(map(len, found)) >= _BYTES_OF_A_TELLING_PROMPT:
        return 0
    if may_be_a_dataset and not call.data_sample.is_floating_point():
        return _LEAST_SHARE_OF_TEXT
    return _LEAST_SHARE_FROM_ROLLOUTS


def _sweeps_a_loader(calls: list[ModelCall], trained: list[ModelCall]) -> bool:
    batches = {call.batches_loaded for call in calls}
    return len(batches) > _MOST_SCORED_FOR_EACH_TRAINED * len(trained)


def _scores_a_whole_dataset(call: ModelCall, trained: list[ModelCall]) -> bool:
    is_vast = total_rows([call]) > _MOST_SCORED_FOR_EACH_TRAINED * total_rows(trained)
    return is_vast and not call.kind.train_mode


def _samples_by_model(calls: Iterable[ModelCall]) -> _SamplesByModel:
    samples: _SamplesByModel = defaultdict(list)
    for call in calls:
        if call.data_sample is not None:
            samples[call.kind.model].append(call.data_sample)
    return samples


@reads_unrecorded
def _search(rows: set[bytes], samples: _SamplesByModel) -> tuple[set[bytes], float]:
    """The `rows` that occur in the samples, and the share of one model's rows that hold one."""
    found: set[bytes] = set()
    greatest_share = 0.0
    for own in samples.values():
        trained_rows = [row.tobytes() for sample in own for row in sample.cpu().numpy()]
        joined = b"".join(trained_rows)
        matches = {row for row in rows if row in joined}
        holding = sum(
            each in matches or any(row in each for row in matches) for each in trained_rows
        )
        found |= matches
        greatest_share = max(greatest_share, holding / len(trained_rows))
    return found, greatest_share


def _as_bytes(sample: torch.Tensor) -> bytes:
    return sample.cpu().numpy().tobytes()


@reads_unrecorded
def _distinctive_rows(call: ModelCall) -> list[bytes]:
    """Rows of ids lose the run at each end, which may be padding or fall to the labels' shift."""
    rows, sample = [], call.data_sample
    for row in sample[:_MOST_ROWS_OF_A_CALL].cpu().numpy():
        if not sample.is_floating_point():
            changes = np.flatnonzero(row[1:] != row[:-1])
            row = row[changes[0] + 1 : changes[-1] + 1] if len(changes) else row[:0]
        if len(set(row.tolist())) >= _FEWEST_DISTINCT_VALUES:
            rows.append(row.tobytes())
    return rows
