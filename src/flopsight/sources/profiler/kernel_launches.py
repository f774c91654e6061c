"""Linking each of a trace's kernels to its launch, and so to the operator that made it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.core.finding import Finding
from flopsight.core.kernel_classes import ARITHMETIC, UNKNOWN
from flopsight.reports.waterfall_parts import COPIES, GRAPHS
from flopsight.sources.profiler.collective_names import collective_class
from flopsight.sources.profiler.graphs import (
    GraphCapture,
)
from flopsight.sources.profiler.host import GRAPH_LAUNCH, LOADER, HostTimeline
from flopsight.sources.profiler.intervals import take
from flopsight.sources.profiler.kernel_kinds import (
    Classify,
    arithmetic_class,
    classify_as_optimizer,
    classify_by_operator,
    classify_collectives,
    kinds_of,
)
from flopsight.sources.profiler.kernel_table import KINDS, KernelTable, OperatorCalls
from flopsight.sources.profiler.operators.calls import OperatorCost
from flopsight.sources.profiler.replays import link_replays
from flopsight.sources.profiler.trace import CompiledCalls, EventArgs, EventTable, Tag, Trace

_HOST_COLLECTIVE = r"(gloo|mpi|ucc):\w"
_HOST_WORK = (
    r"(?!c10d|_c10d|autograd::|torch::|profiler::|fsdp::|FSDP::|_dtensor)\w+::"
    r"|Torch-Compiled Region|CompiledFunction"
)


def device_kernels(
    trace: Trace, host: HostTimeline, classify: Classify, captures: Sequence[GraphCapture]
) -> tuple[KernelTable, list[Finding]]:
    """The kernels of a GPU trace. A correlation id leads to a launch, inside an operator."""
    events, runtime = trace.device_events, trace.runtime_calls
    launch = _launch_rows(events, runtime)
    launch_start, launch_thread = take(runtime.start, launch), take(runtime.lane, launch)
    positions = host.position(launch_start, launch_thread)
    kind = kinds_of(trace.names, events.name, classify)
    kind[events.tag == Tag.COPY] = KINDS.index(COPIES)
    kind[events.tag == Tag.GRAPH] = KINDS.index(GRAPHS)
    kernels = KernelTable(
        events=events,
        kind=kind,
        calls=OperatorCalls.of(trace),
        call=host.launching_operator(positions),
        launch_start=launch_start,
        launch_end=take(runtime.end, launch),
        launch_thread=launch_thread,
        is_replayed=take(host.matches(GRAPH_LAUNCH, runtime), launch, False),
        is_recompute=host.is_recompute(positions),
        is_leaf=np.zeros(len(events), bool),
    )
    if trace.compiled:
        return _with_compiled_calls(kernels, trace.compiled, trace.names), []
    is_optimizer = host.is_in_optimizer(launch_start, launch_thread)
    findings = link_replays(kernels, trace, host, captures, is_optimizer) if captures else []
    classify_by_operator(kernels, classify)
    classify_collectives(kernels, trace, host, positions)
    classify_as_optimizer(kernels, is_optimizer)
    return kernels, findings


def _with_compiled_calls(
    kernels: KernelTable, compiled: CompiledCalls, names: list[str]
) -> KernelTable:
    """A kernel has its operation's class, and keeps its own where that is not known."""
    operations = compiled.operations
    calls = OperatorCalls(
        name=len(names) + compiled.operation,
        args=1 + compiled.operation,
        all_names=[*names, *(each.name for each in operations)],
        all_args=[EventArgs()],
        costs=[OperatorCost(), *(each.cost for each in operations)],
    )
    operation = take(compiled.operation, compiled.call)
    kinds = np.array([KINDS.index(each.kind) for each in operations], np.int8)
    kind = take(kinds, operation, KINDS.index(UNKNOWN))
    is_recompute = np.array([each.is_recompute for each in operations], bool)
    return replace(
        kernels,
        kind=np.where(kind == KINDS.index(UNKNOWN), kernels.kind, kind).astype(np.int8),
        calls=calls,
        call=compiled.call,
        is_recompute=take(is_recompute, operation, False),
    )


def _launch_rows(events: EventTable, runtime: EventTable) -> Ints:
    order = np.argsort(runtime.correlation, kind="stable").astype(np.int32)
    rows = take(order, np.searchsorted(runtime.correlation[order], events.correlation))
    rows[(take(runtime.correlation, rows) != events.correlation) | (events.correlation < 0)] = -1
    return rows


def host_kernels(trace: Trace, host: HostTimeline, classify: Classify) -> KernelTable:
    """The operators that stand for kernels in a CPU trace. Any thread may run a collective."""
    is_work = host.matches(_HOST_WORK)
    is_training = _is_training(host, is_work)
    is_arithmetic = host.is_arithmetic & is_training
    is_compiled = host.matches("Torch-Compiled|CompiledFunction")
    arithmetic_rows = host.top_level(is_arithmetic)
    sources = (
        (arithmetic_rows, arithmetic_class),
        (host.top_level(is_work & is_training & ~is_arithmetic & ~is_compiled), classify),
        (host.top_level(is_compiled & is_training), classify),
        (np.flatnonzero(host.matches(_HOST_COLLECTIVE)), collective_class),
    )
    rows = np.concatenate([chosen for chosen, _ in sources])
    kind = np.concatenate([kinds_of(trace.names, host.ops.name[r], rule) for r, rule in sources])
    order = np.lexsort((-host.ops.end[rows], host.ops.start[rows]))
    rows, kind = rows[order], kind[order]
    events = host.ops[rows]
    positions = host.positions(events)
    kernels = KernelTable(
        events=events,
        kind=kind,
        calls=OperatorCalls.of(trace),
        call=rows,
        launch_start=events.start,
        launch_end=events.start,
        launch_thread=events.lane,
        is_replayed=np.zeros(len(events), bool),
        is_recompute=host.is_recompute(positions),
        is_leaf=host.is_leaf(rows),
    )
    # An operator that wraps a matmul, or lies inside one, does no arithmetic of its own.
    is_wrapper = host.matches("aten::", events) & kernels.is_kind(*ARITHMETIC)
    kind[is_wrapper & ~np.isin(rows, arithmetic_rows)] = KINDS.index("memory")
    classify_as_optimizer(kernels, host.is_in_optimizer(events.start, events.lane))
    return kernels


def _is_training(host: HostTimeline, is_work: Flags) -> Flags:
    """Which operators are on the training thread or a backward thread, and outside the loader."""
    ops = host.ops
    evidence = host.steps if len(host.steps) else ops[is_work]
    main_thread = np.bincount(evidence.lane, evidence.duration, minlength=1).argmax()
    threads = [main_thread, *np.unique(ops.lane[host.is_backward_node])]
    return np.isin(ops.lane, threads) & ~host.is_inside(LOADER, host.positions(ops))
