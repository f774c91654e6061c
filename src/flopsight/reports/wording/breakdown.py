"""A waterfall and its evidence, as rows of plain words."""

from collections.abc import Iterator

from flopsight.core.quantities import clipped, duration, figures, percent, plural, shapes, si, speed
from flopsight.reports import waterfall_parts
from flopsight.reports.results.breakdown import Breakdown, Ceiling

Table = tuple[list[str], list[list[str]]]

_LEAST_SHOWN = 0.0005
_BAR = 20
_MOST_RANKS = 8
_MOST_OPERATORS = 8
_WINDOWS = {"all": "first kernel to last"}


def waterfall(breakdown: Breakdown) -> Table:
    """From the peak down, with each part's bar where the last one's ended."""
    priced = any(part.name == waterfall_parts.MODEL for part in breakdown.waterfall)
    shown: dict[str, tuple[float, bool]] = {}
    for part in breakdown.waterfall:
        label = (
            "outside the steps"
            if part.name in waterfall_parts.OUTSIDE
            else waterfall_parts.WORDS[part.name]
        )
        if (
            part.name == waterfall_parts.MODEL
            or part.name == waterfall_parts.UNEXPLAINED
            or part.share >= _LEAST_SHOWN
        ):
            seconds, measured = shown.get(label, (0, part.measured))
            shown[label] = seconds + part.seconds, measured or part.measured
    rows, left = [], 1.0
    for label, (seconds, measured) in shown.items():
        share = seconds / (breakdown.window_s or 1)
        low, high = round(max(0, left - share) * _BAR), round(left * _BAR)
        bar = (" " * low + "█" * (high - low)).ljust(_BAR)
        left -= share
        points = f"{share * 100:.1f}" if measured else f"~{share * 100:.1f}"
        rows.append([label, duration(seconds), points, f"|{bar}|"])
    what = "where the peak went" if priced else "where the time went"
    time = "wall time" if breakdown.window == "wall" else "time"
    return [f"{what} (~ modelled)", time, "points" if priced else "%", ""], rows


def facts(breakdown: Breakdown) -> Iterator[tuple[str, str]]:
    if breakdown.ranks:
        window_s = sum(rank.window_s for rank in breakdown.ranks) / len(breakdown.ranks)
        said = [f"{duration(window_s)} of {plural(len(breakdown.ranks), 'rank')}"]
        said += [plural(breakdown.profiled_steps, "step")] if breakdown.profiled_steps else []
        said += [_WINDOWS[breakdown.window]] if breakdown.window in _WINDOWS else []
        yield "traced", ", ".join(said)
    if breakdown.flops_coverage is not None:
        work = f"{si(breakdown.trace_flops, 'FLOP')} a rank, " if breakdown.trace_flops else ""
        share = percent(breakdown.flops_coverage)
        yield "coverage", f"{work}from shapes for {share} of the arithmetic kernels' time"
    if breakdown.ceiling and any(
        part.name == waterfall_parts.UNREACHABLE or breakdown.ranks for part in breakdown.waterfall
    ):
        yield "ceiling", _ceiling(breakdown.ceiling)
    if bubble := breakdown.bubble:
        theory = "for the theory, give --pp and --micro-batches"
        if bubble.theory_share is not None:
            theory = (
                f"in theory {percent(bubble.theory_share)}, for {bubble.stages} stages and "
                f"{bubble.micro_batches} micro-batches"
            )
        yield "bubble", f"{percent(bubble.share)} of a step; {theory}"


def _ceiling(ceiling: Ceiling) -> str:
    rate = speed(ceiling.flops_per_s)
    if ceiling.clock_hz and ceiling.rated_clock_hz:
        held, rated = (f"{hz / 1e6:,.0f} MHz" for hz in (ceiling.clock_hz, ceiling.rated_clock_hz))
        return f"{rate}, at {held} of the {rated} that the peak is rated at"
    how = {"user": "as given", "measured": "as measured"}.get(ceiling.basis)
    return f"{rate}, {how or 'which large matmuls sustain on this part'}"


def evidence(breakdown: Breakdown) -> Iterator[Table]:
    if breakdown.operators:
        header = ["costliest operators", "calls", "time", "rate", "of roofline"]
        yield header, list(_operators(breakdown))
    if breakdown.collectives:
        rows = [
            [each.name, figures(each.calls)]
            + [duration(time_s) for time_s in (each.seconds, each.exposed_s, each.wait_s)]
            for each in breakdown.collectives
        ]
        yield ["collectives", "calls", "time", "exposed", "of that, waiting"], rows
    if len(breakdown.ranks) > 1:
        ranks = breakdown.ranks
        if len(ranks) > _MOST_RANKS:
            ranks = tuple(sorted(ranks, key=lambda rank: rank.wait_s)[:_MOST_RANKS])
        rows = [
            [
                str(r.rank),
                *map(duration, (r.window_s, r.compute_s, r.idle_s, r.exposed_comm_s, r.wait_s)),
            ]
            for r in ranks
        ]
        first = "rank" if ranks == breakdown.ranks else "ranks that wait least"
        yield [first, "window", "compute", "idle", "exposed comm", "of that, waiting"], rows


def _operators(breakdown: Breakdown) -> Iterator[list[str]]:
    for each in breakdown.operators[:_MOST_OPERATORS]:
        name = each.name.removeprefix("aten::").removeprefix("_scaled_dot_product_")
        label = f"{clipped(name, 28 if each.shapes else 50)} {shapes(each.shapes)}".strip()
        rate = speed(each.flops_per_s) if each.flops_per_s else "-"
        if each.bytes_per_s and not each.flops_per_s:
            rate = si(each.bytes_per_s, "B/s")
        place = f"{each.roofline_share:.0%} {each.bound or ''}" if each.roofline_share else "-"
        yield [label, figures(each.calls), duration(each.seconds), rate, place.strip()]
