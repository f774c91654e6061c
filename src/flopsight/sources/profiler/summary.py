"""One trace in a few kilobytes. Every moment of its window goes to exactly one cause."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flopsight.core import kernel_classes
from flopsight.core.arrays import Flags, Ints
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import RankTimes
from flopsight.sources.profiler import idle, pricing
from flopsight.sources.profiler.host import Host
from flopsight.sources.profiler.intervals import Grid
from flopsight.sources.profiler.kernel_launches import KINDS, Work, on_device, on_host
from flopsight.sources.profiler.profile import NO_KERNELS, Call, Card, Spent
from flopsight.sources.profiler.trace import Trace
from flopsight.sources.profiler.window import Window, choose

_PART_OF = {
    **waterfall_parts.COMM,
    **waterfall_parts.MEMORY,
    kernel_classes.UNKNOWN: waterfall_parts.UNEXPLAINED,
}
_PARTS = [*(_PART_OF.get(kind, kind) for kind in KINDS), waterfall_parts.RECOMPUTE]
# How torch.distributed.pipelining marks the passes of a micro-batch.
_FORWARD = re.compile(r"(?:Forward |PP:\d+F)(\d{1,6})$")
_WAIT = r"_c10d_functional::wait_tensor"


class Exchanges(NamedTuple):
    """A rank's calls of one collective in one group, in their order.

    What is exposed of them is in pieces: `lengths` long, at `offsets` from the start of a `call`.
    """

    kind: str
    group: str
    purpose: str
    durations: Ints
    steps: Ints
    call: Ints
    offsets: Ints
    lengths: Ints


@dataclass(frozen=True, kw_only=True)
class Summary:
    """As a `Profile` has them, but of one trace. Waits for other ranks are not yet told apart."""

    source: str
    world_size: int | None
    card: Card | None
    groups: dict[str, int]
    on_device: bool
    cut: bool
    blind: bool
    backward: bool | None
    window: str
    steps: float | None
    step_s: tuple[float, ...]
    first_step: str
    kernels: int
    times: RankTimes
    seconds: dict[str, float]
    uncounted: dict[str, float]
    counted_s: float
    countable_s: float
    totals: pricing.Totals
    batches: Counter[int]
    operators: dict[Call, Spent]
    exchanges: list[Exchanges]
    synchronisers: Counter[str]
    micro_batches: int | None
    findings: tuple[Finding, ...]


def summarise(trace: Trace, classify: Callable[[str], str], window_name: str) -> Summary:
    host, real = Host(trace), bool(len(trace.device))
    work = (on_device if real else on_host)(trace, host, classify)
    events = work.events
    if not (events.end > events.start).any():
        raise InputError(
            f"{trace.source} has no operator or kernel that took any time. Give a trace in which "
            "torch.profiler was active for a step."
        )
    window = choose(work, host, "all" if trace.cut else window_name)
    loads, waits = idle.loading(host), host.ops[host.named(_WAIT) & (not real)]
    moments = (times for each in (events, loads, waits) for times in (each.start, each.end))
    grid = Grid(window.low, window.high, *moments)

    # Where kernels overlap, a moment goes to the one that is nearest to the model's arithmetic.
    arithmetic, talk = work.of(*kernel_classes.ARITHMETIC), work.of(*kernel_classes.COLLECTIVES)
    copies = work.of(waterfall_parts.COPIES)
    best, other, talker, copier = (
        grid.owner(events.start, events.end, chosen)
        for chosen in (arithmetic, ~(arithmetic | talk | copies), talk, copies)
    )
    owner = np.where(grid.covered(waits.start, waits.end), -1, np.where(best >= 0, best, other))
    computing, loading = owner >= 0, grid.covered(loads.start, loads.end)
    exposed = ~computing & (talker >= 0)
    if not real:
        exposed &= idle.blocked(grid, ~computing & ~loading, events[talk])
    owner = np.where(computing, owner, np.where(exposed, talker, copier))
    busy = owner >= 0
    owned = np.bincount(owner[busy], grid.lengths[busy], len(events)).astype(np.int64)

    part = np.where(work.recomputed & ~talk, len(KINDS), work.kind)
    seconds = dict(zip(_PARTS, (np.bincount(part, owned, len(_PARTS)) / 1e9).tolist(), strict=True))
    seconds[waterfall_parts.DATA] = grid.seconds(~busy & loading)
    causes, synchronisers = {waterfall_parts.LAUNCH: grid.seconds(~busy & ~loading)}, Counter[str]()
    if real:
        causes, synchronisers = idle.on_device(trace, host, work, grid, ~busy & ~loading, busy)

    prices = pricing.Prices(trace, work, window)
    spent = (prices.inside if real else owned) * ~talk
    unpriced = owned * ~prices.counted * ~work.recomputed
    forwards = [int(found[1]) for name in trace.names if (found := _FORWARD.match(name))]
    launched = bool(host.named(r"\w*Launch", trace.calls).any() or host.named("nccl:").any())
    return Summary(
        source=trace.source,
        world_size=trace.world_size,
        card=trace.card if real else None,
        groups=trace.groups,
        on_device=real,
        cut=trace.cut,
        blind=launched and not real,
        backward=bool(host.nodes.any()) if host.named("aten::").any() else None,
        window=window.name,
        steps=None if trace.cut else window.steps,
        step_s=_step_s(work, window),
        first_step=window.first_step,
        kernels=int((window.own & ~copies).sum()),
        times=RankTimes(
            rank=trace.rank,
            window_s=(window.high - window.low) / 1e9,
            idle_s=grid.seconds(~busy),
            compute_s=grid.seconds(computing),
            comm_s=grid.seconds(talker >= 0),
            exposed_comm_s=grid.seconds(exposed),
        ),
        seconds=seconds | causes,
        uncounted={
            kind: int(unpriced[work.of(kind)].sum()) / 1e9 for kind in kernel_classes.ARITHMETIC
        },
        counted_s=int(spent[prices.counted].sum()) / 1e9,
        countable_s=int(spent[arithmetic | work.of(kernel_classes.UNKNOWN)].sum()) / 1e9,
        totals=prices.totals(),
        batches=pricing.batches(trace, host, work, window),
        operators=prices.operators(spent, np.where(prices.counted, work.kind, part), _PARTS),
        exchanges=_exchanges(trace, work, window, grid, np.where(exposed, talker, -1), talk),
        synchronisers=synchronisers,
        micro_batches=max(forwards) + 1 if forwards else None,
        findings=(*trace.findings, *[NO_KERNELS] * (not real and bool(launched or trace.card))),
    )


def _step_s(work: Work, window: Window) -> tuple[float, ...]:
    """A step lasts until the next one's first kernel."""
    starts = np.full(int(window.step.max()) + 1, window.high)
    np.minimum.at(starts, window.step[window.own], work.events.start[window.own])
    edges = [window.low, *np.sort(starts)[1:].tolist(), window.high]
    return tuple((np.diff(edges) / 1e9).tolist()) if window.name == "steps" else ()


def _exchanges(
    trace: Trace, work: Work, window: Window, grid: Grid, talker: Ints, talk: Flags
) -> list[Exchanges]:
    events = work.events
    rows = np.flatnonzero(talk & window.own)
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    series: dict[tuple[str, str, str], list[int]] = {}
    for row in rows.tolist():
        detail = trace.details[events.detail[row]]
        series.setdefault((KINDS[work.kind[row]], detail.group, detail.purpose), []).append(row)
    cells = np.flatnonzero(talker >= 0)
    found = []
    for key, members in series.items():
        place = np.full(len(events), -1)
        place[members] = np.arange(len(members))
        own = cells[place[talker[cells]] >= 0]
        durations = (events.end - events.start)[members]
        offsets = grid.starts[own] - events.start[talker[own]]
        pieces = place[talker[own]], offsets, grid.lengths[own]
        found.append(Exchanges(*key, durations, window.step[members], *pieces))
    return found
