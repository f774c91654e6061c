"""The calls that a job has made in the step that is running, and the route that each took."""

from flopsight.meter.live.backward import BackwardTracker
from flopsight.meter.live.calls import CallKind, ModelCall, TrackedStep
from flopsight.pytorch.patching import next_node_number

STEP_CODE = CallKind(None)
_MOST_CALLS = 2**15
_FEWEST_CALLS_OF_A_REFILL = 5


class RunningStep:
    """Keeps a step's `calls`. The first stands for the code that ran before any model was called.

    A call is *running* until it returns. It is *open* until the next call or backward pass begins,
    since the code in between, such as its loss, belongs to it.
    """

    def __init__(self, calls: list[ModelCall], backward: BackwardTracker) -> None:
        self.calls = calls
        self.tracked = TrackedStep()
        self.open_call: ModelCall | None = None
        self.running_call: ModelCall | None = None
        # The open call, if it began in a routine that has ended since. Its outputs have no hook.
        self.left_by_routine: ModelCall | None = None
        self._backward = backward
        self._backward_passes_before = 0
        self._has_graph_call = False
        self._add_step_code()

    def add(self, call: ModelCall) -> None:
        self.close_open_call()
        if len(self.calls) >= _MOST_CALLS:
            self._drop_earliest_calls()
        self.calls.append(call)
        self.open_call = self.running_call = call

    def add_logged(self, calls: list[ModelCall], last_is_open: bool) -> None:
        """The calls that a routine had logged in this step, when it ended."""
        self.calls[0].first_node = calls[0].first_node if calls else next_node_number()
        self.calls += calls
        self._backward.passes += sum(call.backward_passes for call in calls)
        if last_is_open:
            self.open_call = self.left_by_routine = calls[-1]
        elif calls:
            self.open_call = None

    def close_open_call(self) -> None:
        """Work out its route. If that is a new one, the next backward pass walks its graph."""
        call, self.open_call = self.open_call, None
        if call is None:
            return
        call.nodes = max(0, next_node_number() - call.first_node - call.compiler_nodes)
        if call.kind.model and call.may_have_graph:
            self._has_graph_call = True
        elif call.kind.model and call.nodes and not self._has_graph_call:
            self._give_nodes_to_step_code(call)
        if call is self.left_by_routine:
            self.left_by_routine = None
            self._backward.watch_nodes(call)
        model = call.kind.model
        if model and call.route not in model.routes.familiar:
            self.tracked.is_as_expected = False
            if call.may_have_graph and model.routes.should_walk(call.route):
                self._backward.walk_graph_of(call)

    def _give_nodes_to_step_code(self, frozen_call: ModelCall) -> None:
        """A frozen call makes no nodes, so those after it are of weights that have no module.

        After a few calls, their work is likely to grow with those calls' inputs. Many calls refill
        a buffer, and the work after them is that of any other step.
        """
        step_code = self.calls[0]
        if len(self.calls) - 1 < _FEWEST_CALLS_OF_A_REFILL:
            step_code.kind = CallKind(None, frozen_call.kind.argument_names)
            step_code.sizes = frozen_call.sizes
        step_code.nodes += frozen_call.nodes
        frozen_call.nodes = 0

    def note_changed_route(self, call: ModelCall) -> None:
        if call.kind.model and call.route not in call.kind.model.routes.familiar:
            self.tracked.is_as_expected = False

    def end(self, call_count: int | None) -> TrackedStep:
        """Take the step's calls: all, or the first `call_count` if the next step has begun."""
        self.close_open_call()
        step, self.tracked = self.tracked, TrackedStep()
        step.calls = self.calls[:call_count]
        del self.calls[:call_count]
        if any(call.may_have_graph for call in step.calls[1:]):
            step.calls[0].nodes = 0
        self._has_graph_call = any(call.may_have_graph for call in self.calls)
        step.backward_passes = self._backward.passes - self._backward_passes_before
        self._backward_passes_before = self._backward.passes
        self._backward.end_step(self.calls)
        self._add_step_code()
        return step

    def _add_step_code(self) -> None:
        if self.calls:
            self.calls.insert(0, ModelCall(STEP_CODE, (), self.calls[0].first_node))
        else:
            self.open_call = ModelCall(STEP_CODE, (), next_node_number())
            self.calls.append(self.open_call)

    def _drop_earliest_calls(self) -> None:
        earliest = slice(1, _MOST_CALLS // 2)
        self.tracked.lost_calls = True
        for call in self.calls[earliest]:
            self.tracked.lost_training |= call.may_have_graph and call.kind.train_mode
        del self.calls[earliest]
