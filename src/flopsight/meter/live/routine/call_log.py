"""The short way for the usual job: one model, each call of which one backward pass follows.

A step leaves the processor's caches cold, so each line that the meter runs between steps is slow.
While a job keeps to its routine, only a few numbers are logged for each call, and many steps are
counted as one. Anything else ends the routine, and the tracker takes over from the log.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from flopsight.meter.batch_inputs import BatchParts
from flopsight.meter.batches import Batch
from flopsight.meter.hooks.layer_weights import WeightCount
from flopsight.meter.live import inputs
from flopsight.meter.live.calls import CallKind, ModelCall
from flopsight.meter.live.padding.sources import SourceLengths, read_lengths
from flopsight.meter.live.prediction.size_range import Sizes
from flopsight.meter.live.routes.route import Route
from flopsight.meter.live.routine import host_masks
from flopsight.meter.live.routine.full_rows import FullRows
from flopsight.pytorch.patching import next_node_number

_MOST_SIZES = 1024
# Past so many calls in one step, its end may have been missed.
_MOST_CALLS = 1024
# Reading whether each weight is frozen is the slowest part of logging a call, and most changes show
# in the route too. So for every 256 calls without a change, one more reading in a row is skipped.
_CALLS_FOR_EACH_SKIP = 256
_MOST_SKIPS = 16


@dataclass(slots=True)
class _LoggedCall:
    """Without a `batch`, one is read later: from a padding `mask`'s bytes, or from the sizes."""

    sizes: Sizes
    batch: Batch | None
    mask: bytes | None
    full_rows: FullRows | None
    first_node: int
    layer_weights: WeightCount
    conditional_weights: int = 0
    nodes: int = 0
    source_lengths: SourceLengths | None = None

    @property
    def route(self) -> Route:
        return Route(self.layer_weights.total + self.conditional_weights, self.nodes)


class Routine:
    """The log of calls of one `kind`. `is_priced` says which sizes need no observing."""

    def __init__(self, kind: CallKind, is_priced: Callable[[Sizes], bool]) -> None:
        assert kind.model is not None
        self.kind, self.model = kind, kind.model
        self.thread = threading.get_ident()
        self.steps = 0
        self.last_step_ended = 0.0
        # The call whose backward pass has not begun, and how many more the running step has made.
        self.open_call: _LoggedCall | None = None
        self.calls_in_open_step = 0
        self._is_priced = is_priced
        self._calls: list[_LoggedCall] = []
        # Where the sizes alone give the batch, that batch.
        self._priced_sizes: dict[Sizes, Batch | None] = {}
        self._mask_index = host_masks.index_of_mask(kind.argument_names, self.model.has_decoder)
        self._full_rows: FullRows | None = None
        self._padding = self.model.padding[kind.argument_names]
        self._skips_left, self._flags_were_read = 0, True

    def begin_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], weights: WeightCount
    ) -> bool:
        """Log the call, or return False if it is no part of the routine."""
        model, kind = self.model, self.kind
        if self.open_call or not (module.training and torch.is_grad_enabled()):
            return False
        if threading.get_ident() != self.thread or self.calls_in_open_step > _MOST_CALLS:
            return False
        arguments = model.arguments_by_name(args, kwargs)
        names, sizes = inputs.describe(arguments)
        if names != kind.argument_names:
            return False
        self._flags_were_read = not self._skips_left
        if self._skips_left:
            self._skips_left -= 1
        elif not self._has_same_frozen_weights():
            return False
        if sizes not in self._priced_sizes:
            if not self._is_priced(sizes):
                return False
            if len(self._priced_sizes) >= _MOST_SIZES:
                self._priced_sizes.clear()
            self._priced_sizes[sizes] = None
        batch, mask, full_rows = self._priced_sizes[sizes], None, None
        if self._mask_index is not None:
            mask = host_masks.copy_of_mask(arguments)
        elif batch is None and self._full_rows and self._full_rows.fits(arguments):
            full_rows = self._full_rows
        if batch is None and mask is None and full_rows is None:
            batch = self._read_batch(arguments, sizes)
        self.open_call = _LoggedCall(sizes, batch, mask, full_rows, next_node_number(), weights)
        if self._padding.sources:
            self.open_call.source_lengths = read_lengths(self._padding.sources, arguments)
        return True

    def _has_same_frozen_weights(self) -> bool:
        model = self.model
        if model.trainable_flags() != self.kind.trainable_flags:
            return False
        self._skips_left = min(model.calls_since_freezing // _CALLS_FOR_EACH_SKIP, _MOST_SKIPS)
        model.calls_since_freezing += self._skips_left
        return True

    def _read_batch(self, arguments: BatchParts, sizes: Sizes) -> Batch | None:
        batch = inputs.read_batch(arguments, self.model.has_decoder)
        if batch and batch.lengths is None and batch.targets is None:
            self._priced_sizes[sizes] = batch
            if not self.model.has_decoder:
                self._full_rows = FullRows.of(arguments, self.kind.argument_names, batch)
        return batch

    def begin_backward(self) -> bool:
        """False unless it follows a call that took a familiar route."""
        call = self.open_call
        if call is None:
            return False
        nodes = next_node_number() - call.first_node
        if (call.layer_weights.total, nodes) not in self.model.routes.familiar:
            return False
        call.nodes, self.open_call = nodes, None
        self._calls.append(call)
        self.calls_in_open_step += 1
        return True

    def add_conditional_weights(self, size: int) -> bool:
        """After a backward pass, if the model has any. False if they make the route a new one."""
        call = self._calls[-1]
        call.conditional_weights = size
        return call.route in self.model.routes.familiar

    def end_step(self, ended: float) -> bool:
        if self.open_call or not self.calls_in_open_step:
            return False
        self.calls_in_open_step = 0
        self.steps += 1
        self.last_step_ended = ended
        return True

    def take_steps(self, may_join: bool) -> list[ModelCall]:
        """The calls of the steps that have ended. If they `may_join`, like ones become one."""
        ended = len(self._calls) - self.calls_in_open_step
        logged = self._calls[:ended]
        del self._calls[:ended]
        self.steps = 0
        calls = []
        alike: dict[tuple[Sizes, Route, int | FullRows], list[_LoggedCall]] = {}
        for call in logged:
            if call.source_lengths is not None:
                calls.append(self._as_call([call]))
            elif call.mask:
                alike.setdefault((call.sizes, call.route, len(call.mask)), []).append(call)
            elif may_join and call.full_rows:
                alike.setdefault((call.sizes, call.route, call.full_rows), []).append(call)
            elif may_join and call.batch is self._priced_sizes.get(call.sizes):
                alike.setdefault((call.sizes, call.route, 0), []).append(call)
            else:
                calls.append(self._as_call([call]))
        return calls + [self._as_call(group) for group in alike.values()]

    def take_unfinished_step(self) -> list[ModelCall]:
        """After `take_steps`: the calls since the last step. The last may await its backward."""
        calls = [self._as_call([call]) for call in self._calls]
        if self.open_call:
            calls.append(self._as_call([self.open_call]))
            calls[-1].backward_passes = 0
            if not self._flags_were_read:
                calls[-1].kind = self.kind._replace(trainable_flags=self.model.trainable_flags())
        return calls

    def _as_call(self, alike: list[_LoggedCall]) -> ModelCall:
        first = alike[0]
        batch = first.full_rows.batch(first.sizes) if first.full_rows else first.batch
        if first.mask and self._mask_index is not None:
            masks = [call.mask for call in alike if call.mask]
            batch = host_masks.batch_of_masks(masks, first.sizes[self._mask_index])
        elif batch and len(alike) > 1:
            batch = batch._replace(rows=batch.rows * len(alike))
        source_lengths = first.source_lengths or {}
        return ModelCall(
            self.kind,
            first.sizes,
            first.first_node,
            nodes=first.nodes,
            layer_weights=first.layer_weights,
            conditional_weights=first.conditional_weights,
            backward_passes=1,
            batch=self._padding.with_token_lengths(batch, source_lengths),
            source_lengths=source_lengths,
            repeats=len(alike),
        )
