"""Which calls have used a model's conditional weights, as each backward pass shows."""

from collections.abc import Sequence
from typing import Any

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation.observer import OperatorObserver
from flopsight.meter.live.routes.conditional_weights import GradientMarks, nodes_that_use


class ConditionalUse:
    """Compares gradients before and after a pass, and completes the routes of its calls."""

    def __init__(self, observer: OperatorObserver) -> None:
        self._observer = observer
        self._with_conditional_weights: set[LiveModel] = set()

    def gradient_marks(self, observed: Sequence[ModelCall]) -> dict[LiveModel, GradientMarks]:
        """Before a pass: of the models that have conditional weights, or may turn out to."""
        observed_paths: dict[LiveModel, set[str]] = {}
        for call in observed:
            model, awaits_pass = call.kind.model, call.may_have_graph and not call.backward_passes
            if model and awaits_pass and call.observation:
                paths = observed_paths.setdefault(model, set())
                paths.update(matmul.path for matmul in call.observation.forward)
        marks = {}
        for model in self._with_conditional_weights.union(observed_paths):
            called = None
            if model in observed_paths:
                called = {
                    part for part, path in model.paths.items() if path in observed_paths[model]
                }
            marks[model] = model.conditional_weights.marks_before_pass(called)
        return marks

    def add_to_calls(
        self, marks: dict[LiveModel, GradientMarks], reached: Sequence[ModelCall], losses: Any
    ) -> None:
        """After a pass: give each conditional weight that it reached to the calls that used it."""
        for model, marks_before in marks.items():
            calls = [call for call in reached if call.kind.model is model]
            if not (calls and marks_before):
                continue
            weights = model.conditional_weights
            used = weights.update_after_pass(marks_before)
            if weights.watched:
                self._with_conditional_weights.add(model)
            users = nodes_that_use(used, losses) if used and len(calls) > 1 else {}
            for slot in used:
                owners = set(map(self._observer.call_of_node, users.get(slot, ())))
                for call in [each for each in calls if each in owners] or calls:
                    call.conditional_weights += weights.size_of([slot])
