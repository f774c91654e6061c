"""The calls of a JAX job that take no gradient: a teacher's, an optimizer's or an evaluation's.

A function is an optimizer if it returns arrays like its own arguments and like the gradients. It is
a frozen model if it ran in the last step too, and returns an array like one that training takes.
Any other evaluates.
"""

from collections import Counter
from dataclasses import dataclass, field

from flopsight.meter.jax.jax_meter import JaxMeter
from flopsight.meter.jax.program import JittedProgram


@dataclass
class _Calls:
    """One function's calls. `free_since` is when the devices had last been given other work."""

    free_since: float
    start: float
    end: float = 0.0
    programs: Counter[JittedProgram] = field(default_factory=Counter)


class ForwardCalls:
    """Holds such calls until the next one with a gradient shows what they were."""

    def __init__(self) -> None:
        self._pending: dict[str, _Calls] = {}
        self._in_this_step: set[str] = set()
        self._in_last_step: set[str] = set()

    def note_before_training(self, program: JittedProgram) -> None:
        self._in_this_step.add(program.name)

    def add(self, program: JittedProgram, free_since: float, start: float, end: float) -> None:
        calls = self._pending.setdefault(program.name, _Calls(free_since, start))
        calls.programs[program] += 1
        calls.end = end

    def end_step(self) -> None:
        self._in_last_step, self._in_this_step = self._in_this_step, set()

    def settle(
        self, meter: JaxMeter, training: JittedProgram, *, has_job_ended: bool = False
    ) -> None:
        if not self._pending:
            return
        pending, self._pending = self._pending, {}
        evaluations = []
        for name, calls in pending.items():
            self._in_this_step.add(name)
            is_regular = name in self._in_last_step and not has_job_ended
            if all(_updates_weights(program, training) for program in calls.programs):
                for program, times in calls.programs.items():
                    meter.add_optimizer_call(training.name, program.count, times)
            elif is_regular and any(_feeds(program, training) for program in calls.programs):
                for program, times in calls.programs.items():
                    key = meter.add_call(name, program.count, "frozen", times)
                meter.recorder.window.work.timed.append((key, calls.start, calls.end))
            else:
                evaluations.append(calls)
        if evaluations:
            end = max(calls.end for calls in evaluations)
            meter.recorder.set_aside("evaluation", evaluations[0].free_since, end)


def _updates_weights(program: JittedProgram, training: JittedProgram) -> bool:
    weights = program.output_types & training.input_types & training.output_types
    return bool(weights) and program.output_types.keys() <= program.input_types.keys()


def _feeds(program: JittedProgram, training: JittedProgram) -> bool:
    """Training takes its result beside what both take. Predicted labels only look like such."""
    fed = program.output_types & (training.input_types - program.input_types)
    return any(
        "float" in dtype or (shape, dtype) not in program.input_types for shape, dtype in fed
    )
