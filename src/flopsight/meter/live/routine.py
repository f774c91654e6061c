"""The short way for the usual job: one model, each call of which one backward pass follows.

A step leaves the processor's caches cold, so each line that the meter runs between steps is slow.
While a job keeps to its routine, only a few numbers are logged for each call, and many steps are
counted as one. Anything else ends the routine, and the tracker takes over from the log.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flopsight.meter import parts
from flopsight.meter.batches import Batch
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import CallKind, ModelCall
from flopsight.meter.live.inputs import MaskCopy
from flopsight.meter.live.size_range import Sizes
from flopsight.pytorch.patching import next_node_number

_MOST_SIZES = 1024
# Past so many calls in one step, its end may have been missed.
_MOST_CALLS = 1024


class _LoggedCall(NamedTuple):
    sizes: Sizes
    batch: Batch | MaskCopy | None
    first_node: int


class Routine:
    """The log of calls of one `kind`. `is_priced` says which sizes need no observing."""

    def __init__(self, kind: CallKind, is_priced: Callable[[Sizes], bool]) -> None:
        assert kind.model is not None
        self.kind, self.model = kind, kind.model
        self.steps = 0
        self.last_step_ended = 0.0
        # The call whose backward pass has not begun.
        self.open_call: _LoggedCall | None = None
        self._is_priced = is_priced
        self._thread = threading.get_ident()
        # With each, its number of nodes. The first `_calls_in_steps` are of steps that have ended.
        self._calls: list[tuple[_LoggedCall, int]] = []
        self._calls_in_steps = 0
        # Where the sizes alone give the batch, that batch.
        self._priced_sizes: dict[Sizes, Batch | None] = {}

    @property
    def calls_in_open_step(self) -> int:
        """Those whose backward pass has begun."""
        return len(self._calls) - self._calls_in_steps

    def begin_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Log the call, or return False if it is no part of the routine."""
        model = self.model
        if self.open_call or not (module.training and torch.is_grad_enabled()):
            return False
        if threading.get_ident() != self._thread or len(self._calls) > _MOST_CALLS:
            return False
        arguments = parts.arguments_by_name(model.argument_names, args, kwargs)
        names, sizes = inputs.describe(arguments)
        if (
            names != self.kind.argument_names
            or model.trainable_flags() != self.kind.trainable_flags
        ):
            return False
        if sizes not in self._priced_sizes:
            if not self._is_priced(sizes):
                return False
            if len(self._priced_sizes) >= _MOST_SIZES:
                self._priced_sizes.clear()
            self._priced_sizes[sizes] = None
        batch = self._priced_sizes[sizes] or inputs.copy_of_host_mask(arguments, model.has_decoder)
        if batch is None:
            batch = inputs.read_batch(arguments, model.has_decoder)
            if batch and batch.lengths is None and batch.targets is None:
                self._priced_sizes[sizes] = batch
        self.open_call = _LoggedCall(sizes, batch, next_node_number())
        return True

    def begin_backward(self) -> bool:
        """False unless it follows a call that made as many nodes as an observed one has."""
        call = self.open_call
        if call is None:
            return False
        nodes = next_node_number() - call.first_node
        if nodes not in self.model.graphs.familiar:
            return False
        self._calls.append((call, nodes))
        self.open_call = None
        return True

    def end_step(self, ended: float) -> bool:
        if self.open_call or not self.calls_in_open_step:
            return False
        self._calls_in_steps = len(self._calls)
        self.steps += 1
        self.last_step_ended = ended
        return True

    def take_steps(self, may_join: bool) -> list[ModelCall]:
        """The calls of the steps that have ended. If they `may_join`, like ones become one."""
        logged = self._calls[: self._calls_in_steps]
        del self._calls[: self._calls_in_steps]
        self.steps = self._calls_in_steps = 0
        calls = []
        alike: dict[tuple[Sizes, int], list[_LoggedCall]] = {}
        for call, nodes in logged:
            is_plain = call.batch is None or call.batch is self._priced_sizes.get(call.sizes)
            if isinstance(call.batch, MaskCopy) or (is_plain and may_join):
                alike.setdefault((call.sizes, nodes), []).append(call)
            else:
                calls.append(self._as_call([call], nodes))
        return calls + [self._as_call(group, nodes) for (_, nodes), group in alike.items()]

    def take_unfinished_step(self) -> list[ModelCall]:
        """After `take_steps`: the calls since the last step. The last may await its backward."""
        calls = [self._as_call([call], nodes) for call, nodes in self._calls]
        if self.open_call:
            calls.append(self._as_call([self.open_call], 0))
            calls[-1].backward_passes = 0
        return calls

    def _as_call(self, alike: list[_LoggedCall], nodes: int) -> ModelCall:
        sizes, batch, first_node = alike[0]
        masks = [call.batch for call in alike if isinstance(call.batch, MaskCopy)]
        if isinstance(batch, MaskCopy):
            batch = inputs.batch_of_masks(masks)
        elif batch:
            batch = batch._replace(rows=batch.rows * len(alike))
        return ModelCall(
            self.kind,
            sizes,
            first_node,
            nodes=nodes,
            backward_passes=1,
            batch=batch,
            repeats=len(alike),
        )
