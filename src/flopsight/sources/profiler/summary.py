"""One trace reduced to its totals. Every moment of its window goes to exactly one cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.core.counters import GpuUsage
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import COLLECTIVES, UNKNOWN
from flopsight.core.literals import ProfileWindow, Role
from flopsight.core.quantities import shorten_name
from flopsight.core.work import ROLE_RANGES
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import IdleGap, RankTimes, StepTimeline
from flopsight.sources.profiler import kernel_costs, modules, served_steps
from flopsight.sources.profiler.collectives import CollectiveCalls, collective_calls
from flopsight.sources.profiler.embedded_batches import embedded_sequences
from flopsight.sources.profiler.gaps import longest_gaps
from flopsight.sources.profiler.graphs import GraphCapture, find_captures
from flopsight.sources.profiler.host import LAUNCH, HostTimeline
from flopsight.sources.profiler.idle import IdleTime, idle_time
from flopsight.sources.profiler.job_traits import job_traits
from flopsight.sources.profiler.kernel_kinds import Classify
from flopsight.sources.profiler.kernel_launches import device_kernels, host_kernels
from flopsight.sources.profiler.kernel_table import KINDS, MAY_COMPUTE, KernelTable
from flopsight.sources.profiler.marked_steps import step_times
from flopsight.sources.profiler.occupancy import Occupancy
from flopsight.sources.profiler.profile import (
    LONGEST_NAME,
    NO_KERNELS,
    Card,
    ModuleName,
    ModuleWork,
    OperatorWork,
    ProfiledOperator,
    StepBasis,
    Trait,
    WindowRequest,
)
from flopsight.sources.profiler.served_requests import ServedStep
from flopsight.sources.profiler.step_timeline import step_timeline
from flopsight.sources.profiler.trace import Tag, Trace
from flopsight.sources.profiler.trace_window import TraceWindow
from flopsight.sources.profiler.window import choose_window

_PART_OF = {**waterfall_parts.COMM, **waterfall_parts.MEMORY, UNKNOWN: waterfall_parts.UNEXPLAINED}
# The waterfall's part for each of `KINDS`, and then recompute.
_PARTS = [*(_PART_OF.get(kind, kind) for kind in KINDS), waterfall_parts.RECOMPUTE]
# How torch.distributed.pipelining marks the passes of a micro-batch.
_FORWARD = re.compile(r"(?:Forward |PP:\d+F)(\d{1,6})$")


@dataclass(frozen=True, kw_only=True)
class TraceWork:
    """The arithmetic of one trace. The fields are those of a `Profile`."""

    totals: kernel_costs.TraceFlops
    counted_s: float
    countable_s: float
    uncounted: dict[str, float]
    uncounted_replays_s: float
    seconds_by_dtype: dict[str | None, float]
    batches: Counter[int]
    served: dict[ServedStep | None, float]
    operators: dict[ProfiledOperator, OperatorWork]
    kernels: dict[tuple[str, str], tuple[float, float]]  # Calls and seconds by name and class.
    modules: dict[ModuleName, ModuleWork]
    phases: dict[str, ModuleWork]


@dataclass(frozen=True, kw_only=True)
class TraceSummary:
    """The figures of a `Profile` for one trace, before waits for other ranks are told apart."""

    source: str
    has_rank: bool
    world_size: int | None
    card: Card | None
    gpu_usage: GpuUsage | None
    group_sizes: dict[str, int]
    on_device: bool
    cut: bool
    blind: bool
    backward: bool | None
    traits: frozenset[Trait]
    has_shapes: bool
    how_to_record_shapes: str
    window: ProfileWindow
    steps: float | None
    step_basis: StepBasis
    step_s: tuple[float, ...]
    first_step: str
    kernel_count: int
    times: RankTimes
    seconds: dict[str, float]
    idle: IdleTime
    idle_gaps: list[IdleGap]
    step_timeline: StepTimeline | None
    work: TraceWork
    collectives: list[CollectiveCalls]
    has_peers: bool  # A collective runs, be it outside the window.
    micro_batches: int | None
    findings: tuple[Finding, ...]


def summarise(
    trace: Trace, classify: Classify, request: WindowRequest, captures: Sequence[GraphCapture] = ()
) -> TraceSummary:
    """`captures` are those of graphs from other files."""
    trace = _in_order_of_start(trace)
    host = HostTimeline(trace)
    on_device = len(trace.device_events) > 0
    if on_device:
        captures = [*find_captures(trace, host), *captures]
        kernels, graph_findings = device_kernels(trace, host, classify, captures)
    else:
        kernels, graph_findings = host_kernels(trace, host, classify), []
    if not (kernels.events.end > kernels.events.start).any():
        raise InputError(
            f"{trace.source} has no operator or kernel that took any time. Give a trace in which "
            "the profiler was active for a step."
        )
    window = choose_window(trace, host, kernels, request)

    occupancy = Occupancy(host, kernels, window, on_device)
    idle = idle_time(trace, host, kernels, window, occupancy)
    idle_gaps = longest_gaps(trace, kernels, window, occupancy)
    collectives = collective_calls(trace, host, kernels, window, occupancy)
    times = RankTimes(
        rank=trace.rank,
        window_s=window.seconds,
        idle_s=occupancy.idle.seconds,
        compute_s=occupancy.compute_s,
        comm_s=occupancy.comm_s,
        exposed_comm_s=occupancy.exposed.seconds,
    )
    owned_ns = occupancy.owned_ns
    del occupancy
    part_s = np.bincount(_parts(kernels), owned_ns, len(_PARTS)) / 1e9

    has_whole_steps = window.steps == window.step.max() + 1 and not window.basis.usual_step_s
    traits, compiled = job_traits(trace.names), trace.compiled
    backward = _has_backward(host, kernels, traits)
    if compiled and compiled.operations:
        traits |= {Trait.XLA, Trait.COMPILED}
        backward = any(each.is_backward for each in compiled.operations) or backward
    blind = not on_device and (bool(trace.unread_device) or _launches_kernels(trace, host))
    return TraceSummary(
        source=trace.source,
        has_rank=trace.has_rank,
        world_size=trace.world_size,
        card=trace.card if on_device else None,
        gpu_usage=trace.gpu_samples.usage(window.start, window.end) if trace.gpu_samples else None,
        group_sizes=trace.group_sizes,
        on_device=on_device and not (compiled and compiled.on_cpu),
        cut=trace.cut,
        blind=blind,
        backward=backward,
        traits=traits,
        has_shapes=any(args.dims for args in kernels.calls.all_args)
        or any(cost.shapes for cost in kernels.calls.costs or ()),
        how_to_record_shapes=trace.how_to_record_shapes,
        window=window.name,
        steps=window.steps,
        step_basis=window.basis,
        step_s=step_times(kernels, window) if has_whole_steps else (),
        first_step=window.first_step,
        kernel_count=int((window.includes & ~kernels.is_kind(waterfall_parts.COPIES)).sum()),
        times=times,
        seconds=dict(zip(_PARTS, part_s.tolist(), strict=True)) | idle.seconds,
        idle=idle,
        idle_gaps=idle_gaps,
        step_timeline=step_timeline(trace, kernels, window, owned_ns),
        work=_work(trace, host, kernels, window, owned_ns),
        collectives=collectives,
        has_peers=bool(kernels.is_kind(*COLLECTIVES).any()),
        micro_batches=_micro_batches(trace),
        findings=(
            *trace.findings,
            *window.findings,
            *graph_findings,
            *_no_kernel_findings(trace, blind),
        ),
    )


def _in_order_of_start(trace: Trace) -> Trace:
    start = trace.device_events.start
    if (start[1:] >= start[:-1]).all():
        return trace
    return replace(trace, device_events=trace.device_events[np.argsort(start, kind="stable")])


def _parts(kernels: KernelTable) -> Ints:
    """Each kernel's index into `_PARTS`."""
    is_recompute = kernels.is_recompute & ~kernels.is_kind(*COLLECTIVES)
    return np.where(is_recompute, np.int8(len(KINDS)), kernels.kind)


def _work(
    trace: Trace, host: HostTimeline, kernels: KernelTable, window: TraceWindow, owned_ns: Ints
) -> TraceWork:
    served = served_steps.find_steps(host, kernels.launch_start)
    costs = kernel_costs.KernelCosts(host, kernels, window, served)
    # A CPU's operators lie inside each other, so only the time that each was given adds up.
    whole_ns = costs.time_in_window if len(trace.device_events) else owned_ns
    time_ns = np.where(kernels.is_kind(*COLLECTIVES), 0, whole_ns)

    def seconds(times: Ints, chosen: Flags) -> float:
        return int(times.sum(where=chosen)) / 1e9

    is_uncounted = costs.is_uncounted & ~kernels.is_recompute
    operator_part = np.where(costs.is_counted, kernels.kind, _parts(kernels))
    operators: dict[ProfiledOperator, OperatorWork] = {}
    for role, chosen in _kernels_by_role(host, kernels).items():
        operators |= costs.operators(time_ns, operator_part, _PARTS, role, chosen)
    return TraceWork(
        totals=costs.totals(),
        counted_s=seconds(time_ns, costs.is_counted),
        countable_s=seconds(time_ns, kernels.is_kind(*MAY_COMPUTE)),
        uncounted={k: seconds(owned_ns, is_uncounted & kernels.is_kind(k)) for k in MAY_COMPUTE},
        uncounted_replays_s=seconds(owned_ns, is_uncounted & kernels.is_replayed),
        seconds_by_dtype=costs.seconds_by_dtype(),
        batches=embedded_sequences(trace, host, kernels, window),
        served=_steps_served(kernels, costs.time_in_window, *served),
        operators=operators,
        kernels=_kernel_totals(trace, kernels, whole_ns) if len(trace.device_events) else {},
        modules=modules.work_by_module(trace, host, kernels, costs, time_ns),
        phases=modules.work_by_phase(host, kernels, costs, time_ns),
    )


def _kernels_by_role(host: HostTimeline, kernels: KernelTable) -> dict[Role | None, Flags]:
    """The kernels that the meter's ranges give a role, and under None all the others."""
    by_role: dict[Role | None, Flags] = {}
    unmarked = np.ones(len(kernels.kind), bool)
    for role, name in ROLE_RANGES.items():
        if host.matches(name).any():
            by_role[role] = unmarked & host.is_inside(name, kernels.launch_positions(host))
            unmarked &= ~by_role[role]
    return {None: unmarked, **by_role}


def _steps_served(
    kernels: KernelTable, time_ns: Ints, steps: list[ServedStep | None], step_of_kernel: Ints
) -> dict[ServedStep | None, float]:
    """How often the window holds each step. One at its edge counts by its arithmetic's time."""
    if not steps:
        return {}
    rows = (step_of_kernel >= 0) & kernels.is_kind(*MAY_COMPUTE)
    inside = np.bincount(step_of_kernel[rows], time_ns[rows], len(steps))
    whole = np.bincount(step_of_kernel[rows], kernels.events.duration[rows], len(steps))
    times: dict[ServedStep | None, float] = defaultdict(float)
    for at in np.flatnonzero(inside).tolist():
        times[steps[at]] += float(inside[at] / whole[at])
    return times


def _kernel_totals(
    trace: Trace, kernels: KernelTable, time_ns: Ints
) -> dict[tuple[str, str], tuple[float, float]]:
    codes = kernels.events.name * len(KINDS) + kernels.kind
    calls, seconds = np.bincount(codes, time_ns > 0), np.bincount(codes, time_ns) / 1e9
    totals: dict[tuple[str, str], tuple[float, float]] = {}
    for code in np.flatnonzero(calls).tolist():
        key = trace.names[code // len(KINDS)][:LONGEST_NAME], KINDS[code % len(KINDS)]
        old_calls, old_s = totals.get(key, (0, 0))
        totals[key] = old_calls + float(calls[code]), old_s + float(seconds[code])
    return totals


def _has_backward(
    host: HostTimeline, kernels: KernelTable, traits: frozenset[Trait]
) -> bool | None:
    """Operators say so for certain, unless a graph hides them. Else kernels' names may say so."""
    if host.is_backward_node.any() or host.has_marks(Tag.BACKWARD):
        return True
    if len(served_steps.marks(host)):
        return False
    has_operators = host.matches("aten::").any()
    if has_operators and not kernels.is_replayed.any():
        return False
    if Trait.BACKWARD_KERNELS in traits or kernels.is_kind("optimizer").any():
        return True
    return False if has_operators or host.has_marks(Tag.FORWARD) else None


def _no_kernel_findings(trace: Trace, blind: bool) -> list[Finding]:
    if trace.unread_device:
        names = shorten_name(", ".join(name or "no category" for name in trace.unread_device), 100)
        finding = Code.NO_KERNELS.warning(
            message=f"The trace has device events that flopsight cannot read ({names}), so it "
            "gives no kernel times and no MFU.",
            action="Give the step time and the model to `flopsight calc`, or report the job's log.",
        )
        return [finding]
    return [NO_KERNELS] if blind or (trace.card and not len(trace.device_events)) else []


def _launches_kernels(trace: Trace, host: HostTimeline) -> bool:
    return bool(host.matches(LAUNCH, trace.runtime_calls).any() or host.matches("nccl:").any())


def _micro_batches(trace: Trace) -> int | None:
    numbers = [int(match[1]) for name in trace.names if (match := _FORWARD.match(name))]
    return max(numbers) + 1 if numbers else None
