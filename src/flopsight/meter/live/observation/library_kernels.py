"""Adding the kernels of flash-attn, Transformer Engine, FLA and flex attention to an observation.

A Triton kernel that multiplies matrices, and that none of these or a layer's rule accounts for, is
left in the observation as unpriced.
"""

from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from flopsight.core.import_hooks import when_imported
from flopsight.meter.hooks import operator_hooks
from flopsight.meter.kernels import fla, flash_attention, flex_attention, transformer_engine, triton
from flopsight.meter.kernels.work import KernelWork
from flopsight.meter.live.calls import AllowedPairs, ForwardMatmul, ModelCall, UnpricedKernel
from flopsight.meter.live.observation import masks
from flopsight.meter.live.observation.hidden_kernels import UNSEEN_ATTENTION
from flopsight.meter.live.observation.observer import ForwardPlace, OperatorObserver
from flopsight.pytorch import patching
from flopsight.pytorch.patching import AfterHook, Patches, never_compiled

ReadWork = Callable[[], Iterable[KernelWork]]


class LibraryKernels:
    """Listens to the kernel libraries that a job imports, for as long as `patches` are open."""

    def __init__(
        self, observer: OperatorObserver, patches: Patches, on_fault: Callable[[Exception], None]
    ) -> None:
        self._observer, self._patches, self._on_fault = observer, patches, on_fault
        self._triton_patches = Patches(on_fault)
        # The flex masks that one call has read. Each is kept, so that its `identity` stays its own.
        self._masks: dict[object, tuple[object, AllowedPairs]] = {}
        for library in (fla, flash_attention, transformer_engine):
            library.listen(patches, self._kernel_begins)
        for name in (*flash_attention.MODULES, "triton"):
            when_imported(name, patches.guarded(self._library_is_imported))
        observer.on_switch = self._switch
        observer.on_call_end = self._masks.clear

    def with_flex_attention(self, graph_module: Any) -> Callable[[Any], Any] | None:
        """Before a graph is compiled: a wrapper for its code, if the graph has flex attention."""
        read = flex_attention.graph_reader(graph_module)
        if read is None:
            return None
        run_listener, kernel_begins = self._patches.run, self._kernel_begins

        def wrap(compiled: Callable[..., Any]) -> Callable[..., Any]:
            @never_compiled
            def call(*args: Any) -> Any:
                after = run_listener(kernel_begins, partial(read, args))
                result = compiled(*args)
                if after:
                    run_listener(after, result)
                return result

            return call

        return wrap

    def _library_is_imported(self, module: Any) -> None:
        """A job may first import it in the middle of an observed call."""
        operator_hooks.watch_new_operators()
        self._switch(self._observer.is_on)

    def _switch(self, on: bool) -> None:
        """A job may launch thousands of Triton kernels in a step, so only observed ones pay."""
        self._triton_patches.close()
        self._masks.clear()
        if on:
            self._triton_patches = Patches(self._on_fault)
            triton.on_matmul_launch(self._triton_patches, self._triton_kernel_runs)

    def _triton_kernel_runs(self, name: str) -> None:
        place = None if operator_hooks.in_operator() else self._observer.forward_place()
        if place:
            node = patching.next_node_number() - 1 if patching.in_function_forward() else None
            place.observation.unpriced_kernels.append(UnpricedKernel(name, place.path, node))

    def _kernel_begins(self, read: ReadWork) -> AfterHook:
        observer = self._observer
        if not observer.is_on or operator_hooks.in_operator():
            return None
        if place := observer.forward_place():
            seen = len(place.observation.forward), len(place.observation.unpriced_kernels)
            return partial(self._forward_ends, read, place, patching.next_node_number(), *seen)
        if call := observer.recomputing_call():
            assert call.observation is not None
            return partial(_recompute_ends, read, call, call.observation.recomputed.total())
        return None

    def _forward_ends(
        self,
        read: ReadWork,
        place: ForwardPlace,
        first_node: int,
        matmuls_before: int,
        kernels_before: int,
        result: Any,
    ) -> None:
        if result is None:
            return  # It has raised an error.
        started = perf_counter()
        observation = place.observation
        inside = observation.forward[matmuls_before:]
        del observation.unpriced_kernels[kernels_before:]
        # The kernel may be called by an autograd function, whose node was the last one made.
        if patching.in_function_forward():
            first_node -= 1
        observation.nodes_with_matmuls.update(range(first_node, patching.next_node_number()))
        for work in read():
            if not _was_seen(work, inside):
                self._add(work, place, inside)
        self._observer.overhead_s += perf_counter() - started

    def _add(self, work: KernelWork, place: ForwardPlace, inside: list[ForwardMatmul]) -> None:
        observation, matmul = place.observation, work.matmul
        if matmul is None:
            observation.gaps.append(f"{UNSEEN_ATTENTION} ({work.name})")
            return
        forward = ForwardMatmul(matmul, place.path, shared_by=work.ranks)
        if work.needs_gradient or place.is_in_checkpoint:
            forward.gradients_by_rule = 2 * matmul.needed_gradient_share
        observation.forward.append(forward)
        if matmul.kind == "scan":
            for chunked in inside:
                chunked.is_chunk = True
            return
        forward.queries, forward.keys = matmul.rows, matmul.columns
        if work.documents:
            self._observer.attention.read_documents(forward, work.documents)
        elif work.block_mask and place.reads_masks:
            forward.allowed = self._read_flex_mask(work.block_mask, place)

    def _read_flex_mask(self, mask: flex_attention.FlexMask, place: ForwardPlace) -> AllowedPairs:
        if mask.identity not in self._masks:
            with patching.hidden_from_the_job():
                allowed = masks.read_flex_mask(mask, place.real_tokens)
            place.observation.masks.append(allowed)
            self._masks[mask.identity] = mask, allowed
        return self._masks[mask.identity][1]


def _was_seen(work: KernelWork, inside: list[ForwardMatmul]) -> bool:
    """A library may leave attention to torch's operators, or to another library.

    A graph with flex attention may also hold fused attention, which is another layer's.
    """
    attention = [forward for forward in inside if forward.keys]
    if work.is_in_graph:
        return any(forward.matmul.kind == "matmul" for forward in attention)
    return bool(attention)


def _recompute_ends(read: ReadWork, call: ModelCall, seen_before: int, result: Any) -> None:
    if call.observation is None:
        return
    recomputed = call.observation.recomputed
    shows_operators = recomputed.total() > seen_before
    for work in read():
        if work.matmul and (work.is_in_graph or not shows_operators):
            recomputed[work.matmul] += 1
