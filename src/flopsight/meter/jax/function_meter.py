"""The `Meter` of a JAX function, which is told of each call by the user's own loop."""

from collections import Counter
from functools import wraps
from typing import Any, NamedTuple

import jax
from jax._src import core, pjit

from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.counting.jaxpr.program import ProgramCount
from flopsight.meter.jax.device_clock import newest_arrays, running_array
from flopsight.meter.jax.jax_meter import JaxMeter
from flopsight.meter.jax.program import count_once
from flopsight.meter.meter import checked_amount


class _Trace(NamedTuple):
    """A program that the job has traced, with the shapes of its arguments."""

    name: str
    work: ProgramCount
    shapes: Counter[tuple[int, ...]]


class FunctionMeter(JaxMeter):
    """Counts one call of the function for each batch, by the trace that the job itself makes.

    Flax, Equinox and `pmap` hide the function that they jit. For theirs, the programs that take a
    gradient are taken to be its own.
    """

    def __init__(self, model: Any = None, *args: Any, **options: Any) -> None:
        super().__init__(None, *args, **options)
        is_library_wrapper = hasattr(model, "lower") and not hasattr(model, "_fun")
        self._inner_function = None if is_library_wrapper else getattr(model, "_fun", model)
        self._new_jaxprs: dict[Any, str] = {}
        self._traces: list[_Trace] = []
        self._has_call = False
        try:
            self._watch_traces()
            # This sends its next call through Python, where the trace shows. Nothing is compiled.
            getattr(model, "_clear_cache", lambda: None)()
        except Exception as error:
            self._switch_off(error)

    def _watch_traces(self) -> None:
        infer = pjit._infer_params

        @wraps(infer)
        def infer_and_note(function: Any, *args: Any, **kwargs: Any) -> Any:
            inferred = infer(function, *args, **kwargs)
            is_wanted = self._inner_function in (None, function)
            if self._on and is_wanted and core.trace_state_clean():
                params = getattr(inferred[0], "params", {})
                self._new_jaxprs[params.get("jaxpr")] = params.get("name", "")
            return inferred

        pjit._infer_params = infer_and_note
        self._stop_watching = lambda: _restore(infer_and_note, infer)

    def add(self, batch: Any = None, *, tokens: Any = None, flops: Any = None) -> None:
        if not self._on or self._in_phase:
            self._left_out()
            return
        try:
            if flops is not None:
                raise InputError("flops= is for a meter with no function.")
            arrays = newest_arrays()
            if (running := running_array(arrays)) is not None:
                self.clock.follow(running)
            trace = self._trace_of(batch)
            if not self._begun:
                devices = max((array.sharding.device_set for array in arrays), key=len)
                self.begin(trace.name, trace.work, devices)
            self.add_call(trace.name, trace.work)
            self.add_tokens(trace.work, checked_amount(tokens, "tokens"))
        except Exception as error:
            action = (
                "Give the meter the jitted function before its first call, and each batch. For a "
                "step that is compiled ahead of time, use `flopsight run`."
            )
            self._faults.warn(Code.WORK_UNREAD, "A step's work is not counted", error, action)
        self._has_call = True

    def step(self, batch: Any = None, *, tokens: Any = None, flops: Any = None) -> None:
        if not (self._has_call and batch is tokens is flops is None):
            self.add(batch, tokens=tokens, flops=flops)
        try:
            if self._on and not self._in_phase:
                self._has_call = False
                self.recorder.step(self.clock.now())
        except Exception as error:
            self._switch_off(error)

    def _trace_of(self, batch: Any) -> _Trace:
        """The latest program that takes arrays of the batch's shapes."""
        while self._new_jaxprs:
            jaxpr = next(iter(self._new_jaxprs))
            name, count = self._new_jaxprs.pop(jaxpr), count_once(jaxpr)
            if self._inner_function or count.trains:
                trace = _Trace(name, count, Counter(each.shape for each in jaxpr.in_avals))
                self._traces = [trace, *(each for each in self._traces if each != trace)]
        if not self._traces:
            raise InputError("no call of the function has been seen.")
        traces = [trace for trace in self._traces if trace.work.trains] or self._traces
        if len(traces) > 1:
            leaves = jax.tree_util.tree_leaves(batch)
            shapes = {leaf.shape for leaf in leaves if hasattr(leaf, "shape")}
            traces = [trace for trace in traces if shapes <= trace.shapes.keys()]
            # A weight may have the batch's shape, and then one trace has it once more.
            matches = [sum(trace.shapes[shape] for shape in shapes) for trace in traces]
            traces = [t for t, n in zip(traces, matches, strict=True) if n == max(matches)]
        if len({trace.work for trace in traces}) != 1:
            raise InputError("the function has several shapes, and the batch does not show which.")
        return traces[0]

    def _stop(self) -> None:
        super()._stop()
        getattr(self, "_stop_watching", lambda: None)()


def _restore(ours: Any, original: Any) -> None:
    """A later meter's hook may lie over ours, which then stays and does nothing."""
    if pjit._infer_params is ours:
        pjit._infer_params = original
