"""A step whose calls have their roles, and the model whose batches are the step's."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from flopsight.meter.live.calls import ModelCall, TrackedStep
from flopsight.meter.live.models import LiveModel

# An adapter has at most this share of the weights of the model that it adapts.
_LARGEST_ADAPTER = 0.1
# A call is taken to be cached if it runs under this share of the weights of one on as many ids.
_LARGEST_CACHED_CALL = 0.01


@dataclass(frozen=True, kw_only=True, slots=True)
class EndedStep:
    """A step whose calls have their roles. `main` is the trained model whose batches it has.

    Those of an `adapted` model take their place: a frozen language model that `main` only feeds,
    as a soft prompt or a projector does.
    """

    tracked: TrackedStep
    needed: list[ModelCall]
    main: LiveModel | None
    adapted: LiveModel | None = None

    @property
    def main_calls(self) -> list[ModelCall]:
        return [c for c in self.needed if c.kind.model is self.main and c.role == "trained"]

    @property
    def token_calls(self) -> list[ModelCall]:
        """The calls whose batches are the step's."""
        if self.adapted is None:
            return _without_cached(self.main_calls)
        return [
            call for call in self.needed if call.kind.model is self.adapted and call.is_training
        ]

    @property
    def trained_models(self) -> list[LiveModel]:
        models = (call.kind.model for call in self.needed if call.role == "trained")
        return list(dict.fromkeys(model.owner for model in models if model))

    @property
    def started(self) -> float:
        starts = [call.started for call in self.needed if call.started]
        starts += [request.started for request in self.tracked.engine_requests]
        return float(min(starts, default=0.0))

    def without_earlier_evaluation(self) -> "EndedStep":
        """What came before the first step is start-up."""
        for call in self.tracked.calls:
            call.ignored |= call.role is None and call.started < self.started
        return self


def _without_cached(calls: list[ModelCall]) -> list[ModelCall]:
    """A Matryoshka loss calls its model again for each width, and a cache answers those calls."""
    if len(calls) <= 1:
        return calls
    most_weights: Counter[int] = Counter()
    for call in calls:
        most_weights[call.positions] = max(most_weights[call.positions], call.layer_weights.total)

    def is_cached(call: ModelCall) -> bool:
        return call.layer_weights.total < _LARGEST_CACHED_CALL * most_weights[call.positions]

    return [call for call in calls if not (call.positions and is_cached(call))]


def main_model(calls: Sequence[ModelCall]) -> LiveModel | None:
    """One that takes tokens if any does, and the first of those that are called least."""
    trained = [call for call in calls if call.role == "trained" and call.kind.model]
    if len(trained) <= 1:
        return trained[0].kind.model if trained else None
    with_tokens = [call for call in trained if call.batch and call.batch.width]
    widths = {call.batch.width for call in with_tokens if call.batch and call.batch.rows > 1}
    with_tokens = [call for call in with_tokens if not _embeds_positions(call, widths)]
    # An embedding that is called apart sees the ids, and not their mask.
    with_lengths = [call for call in with_tokens if call.batch and call.batch.lengths is not None]
    times_called = Counter(call.kind.model for call in with_lengths or with_tokens or trained)
    return min(times_called, key=times_called.__getitem__)


def _embeds_positions(call: ModelCall, widths: Collection[int | None]) -> bool:
    """Whether it embeds one row that a batch shares. `widths` are those of the step's batches."""
    model, batch = call.kind.model, call.batch
    return bool(model and batch and batch.rows == 1 and batch.width in widths and model.only_embeds)


class Adapters:
    """Remembers which trained models are small beside the frozen ones that they feed."""

    def __init__(self) -> None:
        self._is_adapter: dict[tuple[LiveModel, LiveModel], bool] = {}

    def adapted_model(self, calls: Sequence[ModelCall], main: LiveModel | None) -> LiveModel | None:
        """The first frozen model on tokens that the loss goes through, if `main` is its adapter."""
        passed_through = (call for call in calls if call.role == "frozen" and call.is_training)
        frozen = next((call.kind.model for call in passed_through if call.positions), None)
        if frozen is None or main is None:
            return frozen
        if not any(call.positions for call in calls if call.kind.model is main):
            return frozen
        if (main, frozen) not in self._is_adapter:
            largest = _LARGEST_ADAPTER * frozen.parameter_counts()[0]
            self._is_adapter[main, frozen] = main.parameter_counts()[0] <= largest
        return frozen if self._is_adapter[main, frozen] else None
