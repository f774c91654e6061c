"""The time that a rank spends on other ranks, heard as it passes. No collective is added."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from flopsight.core.import_hooks import when_imported
from flopsight.pytorch.patching import (
    AfterHook,
    Patches,
    call_uncompiled,
    compiles_autograd,
    in_backward,
    never_compiled,
)

# On a GPU these queue their wait, and return nothing to wait on.
_COLLECTIVES = (
    "allreduce allgather _allgather_base reduce_scatter _reduce_scatter_base broadcast reduce "
    "alltoall alltoall_base all_gather_single reduce_scatter_single all_to_all_single"
).split()


class Waits:
    """`begin` returns the moment, or None for a wait that is not timed. `end` is given it."""

    def __init__(
        self, patches: Patches, begin: Callable[[], float | None], end: Callable[[float], None]
    ) -> None:
        self._begin, self._end = begin, end
        self._patches = patches
        self._thread = threading.get_ident()
        self._waiting = False
        patches.listen(dist.Work, "wait", self._wait)
        patches.listen(dist, "_broadcast_coalesced", self._wait)
        patches.listen(torch.autograd, "_engine_run_backward", self._backward)
        # A group written in Python would take the listener for its own method.
        for name in () if dist.ProcessGroup.__subclasses__() else _COLLECTIVES:
            patches.listen(dist.ProcessGroup, name, self._wait)
        when_imported("torch.distributed._functional_collectives", self._functional)

    def _functional(self, module: Any) -> None:
        for name in ("trigger_wait", "wait"):
            self._patches.listen(module.AsyncCollectiveTensor, name, self._wait)

    def _wait(self, *_: Any) -> AfterHook:
        ours = threading.get_ident() == self._thread or in_backward()
        if self._waiting or not ours or (start := self._begin()) is None:
            return None
        self._waiting = True

        def ended(_: Any) -> None:
            self._waiting = False
            self._end(start)

        return ended

    def _backward(self, args: Any, kwargs: Any) -> AfterHook:
        """DDP waits in C++, after the last gradient. A callback that is queued first marks that."""
        node = getattr(args[0][0], "grad_fn", None) if args and args[0] else None
        if node is None or in_backward() or compiles_autograd():
            return None
        afters: list[AfterHook] = []
        mark = self._patches.guarded(lambda: afters.append(self._wait()))

        @never_compiled
        def computed() -> None:
            call_uncompiled(mark)

        @never_compiled
        def started(_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(computed)

        handle = node.register_prehook(started)

        def ended(result: Any) -> None:
            handle.remove()
            for after in filter(None, afters):
                after(result)

        return ended
