"""The pages of a comparison, a fleet, a roofline and a benchmark."""

from collections.abc import Iterator

from flopsight.core.finding import Finding
from flopsight.core.quantities import figures, percent, plural, short, si, speed
from flopsight.reports import document, waterfall_parts
from flopsight.reports.blocks import Facts, Table, Words
from flopsight.reports.html import charts
from flopsight.reports.html.charts import GOOD, LOSS, PLAIN, Bar
from flopsight.reports.html.elements import Page, Section, with_the_rest
from flopsight.reports.result import Result
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import Compared
from flopsight.reports.results.fleet import Fleet
from flopsight.reports.results.inference import Roofline
from flopsight.reports.wording import bench, comparison, fleet, inference

_MOST_BARS, _MOST_JOBS = 12, 1000
_WORSE = "A hatched bar is for the worse."
_NEVER = "No batch makes it compute-bound, since the cache grows with the batch."


def _grave(result: Result) -> list[Finding]:
    return [finding for finding in result.findings if finding.severity != "info"][:3]


def plain(result: Result) -> Page:
    first, *rest = document.blocks(result)
    title = first.text if isinstance(first, Words) else "flopsight"
    return Page(title, [], "", "", [], [Section("", "", rest)])


def compared(result: Compared) -> Page:
    header, rows = comparison.changes(result)
    changes = []
    for each, row in zip(result.changes, rows, strict=True):
        better = (each.change > 0) != (each.name == "step_time_s")
        changes.append(
            Bar(row[0], each.change, row[3], GOOD if better else LOSS, 0, not better, each.interval)
        )
    moves = []
    for move in result.waterfall:
        better = (move.change > 0) == (move.name == waterfall_parts.MODEL)
        label, shown = waterfall_parts.WORDS[move.name], f"{move.change * 100:+.1f}"
        moves.append(Bar(label, move.change, shown, GOOD if better else LOSS, hatched=not better))
    signed = charts.axis("", tickformat="+.3~%")
    sections = [
        Section(
            "What changed",
            _WORSE + " A whisker is the 95% interval." * bool(result.interval),
            [charts.bars("The change in each figure", changes, signed), Table(header, rows)],
        ),
        Section(
            "Where it came from",
            f"Points of the waterfall that moved. {_WORSE}",
            [charts.bars("What moved", moves, signed), Table(*comparison.moves(result))]
            if moves
            else [],
        ),
        Section("Can the two be compared?", "", [Table(*comparison.checks(result), left=4)]),
    ]
    lead = [(rows[0][0], rows[0][3]), ("before", rows[0][1]), ("after", rows[0][2])] if rows else []
    gate = (
        result.gate
        and f" Gate {'passed' if result.gate.passed else 'FAILED'}: {result.gate.message}"
    )
    page = Page(
        title="Before and after",
        figures=lead if result.metric else [],
        basis=f"{result.before} → {result.after}",
        verdict=f"{comparison.headline(result)}.{gate or ''}",
        leading=_grave(result),
        sections=sections,
        leading_title="Bear in mind",
    )
    return with_the_rest(page, result.findings)


def of_fleet(result: Fleet) -> Page:
    worst = [
        Bar(
            job.name,
            job.lost_gpu_hours,
            figures(job.lost_gpu_hours),
            LOSS if job.codes else PLAIN,
            hatched=not job.codes,
        )
        for job in result.jobs[:_MOST_BARS]
    ]
    chart = charts.bars("The jobs that lose most", worst, charts.axis("GPU-hours lost"))
    more = f"The worst {_MOST_JOBS:,} of {len(result.jobs):,}." * (len(result.jobs) > _MOST_JOBS)
    numbers = [("GPU-hours lost", figures(result.lost_gpu_hours))]
    numbers += [("GPU-hours in jobs", figures(result.gpu_hours))]
    numbers += [("OFU", percent(result.ofu))] if result.ofu is not None else []
    numbers += [("cost of the loss", f"{result.lost_cost:,.0f}")] if result.lost_cost else []
    facts = {name: said for name, said in fleet.facts(result) if name != "shown"}
    faulty = sum(bool(job.codes) for job in result.jobs)
    verdict = f"{faulty:,} of {plural(len(result.jobs), 'job')} have a finding."
    page = Page(
        title="GPU fleet",
        figures=numbers,
        basis=facts["range"],
        verdict="The data are partial. " * result.partial + verdict,
        leading=_grave(result),
        sections=[
            Section("Who loses most", "A solid bar is a job with a finding.", [chart]),
            Section("Jobs", more, [Table(*fleet.jobs(result, _MOST_JOBS), left=2)]),
            Section("The basis", "", [Facts(list(facts.items()))]),
        ],
    )
    return with_the_rest(page, result.findings)


def roofline(result: Roofline) -> Page:
    peak, sweeps = result.peak_flops_per_s, []
    for number, context in enumerate(dict.fromkeys(point.context for point in result.sweep)):
        own = [point for point in result.sweep if point.context == context]
        x, y = [point.batch for point in own], [point.mfu_ceiling for point in own]
        trace = charts.line(
            number, f"{context:,} tokens" if context else "ceiling", x, y, "lines+markers"
        )
        symbol = trace["marker"]["symbol"]
        trace["marker"]["symbol"] = [symbol + "-open" * (point.fits is False) for point in own]
        sweeps.append(trace)
    others = [p for p in result.sweep if p.context == result.context and p.batch != result.batch]
    groups = {
        name: [(p.intensity, p.mfu_ceiling * peak, f"batch {p.batch:,}") for p in points]
        for name, points in ((f"batch {result.batch:,}", [result]), ("other batches", others))
    }
    _, facts, assumed, table, note = inference.roofline(result)
    curve = charts.plot(
        "The MFU ceiling by batch",
        sweeps,
        charts.axis("batch", type="log", dtick=1),
        charts.shares("MFU ceiling"),
    )
    turn = result.compute_bound_batch
    page = Page(
        title=f"The ceiling of {result.model or 'a model'}",
        figures=[
            ("MFU at most", percent(result.mfu_ceiling)),
            ("tokens/s at most", short(result.tokens_per_s_ceiling)),
            ("held on each device", si(result.memory_bytes, "B")),
        ],
        basis=f"{result.phase}, batch {result.batch:,} · {result.num_devices} × "
        f"{result.device_name or 'device'} · {speed(peak)} in {result.dtype} and "
        f"{si(result.bandwidth_bytes_per_s, 'B/s')} · FLOPs by {result.convention}",
        verdict="It does not fit. " * (result.fits is False)
        + f"It is {result.bound}-bound. "
        + (f"It is compute-bound from batch {turn:,} on." if turn else _NEVER),
        leading=_grave(result),
        sections=[
            Section(
                "Roofline", "", [charts.roof(peak, result.bandwidth_bytes_per_s, dict(groups))]
            ),
            Section(
                "By batch and length",
                "An open marker does not fit in memory.",
                [curve, table, note],
            ),
            Section("The arithmetic", "", [facts, assumed]),
        ],
    )
    return with_the_rest(page, result.findings)


def benchmark(result: Benchmark) -> Page:
    held, burst = result.sustained_flops_per_s, result.burst_flops_per_s
    numbers = [("MFU at best", percent(result.mfu_ceiling))] if result.mfu_ceiling else []
    if result.bandwidth_bytes_per_s:
        numbers.append(("memory bandwidth", si(result.bandwidth_bytes_per_s, "B/s")))
    if held and burst:
        numbers += [(f"sustained in {result.dtype}", speed(held)), ("burst", speed(burst))]
    numbers += [(f"MFU, {each.name}", percent(each.mfu)) for each in result.workloads if each.mfu]
    facts = dict(bench.facts(result))
    _, _, *details = bench.blocks(result)
    page = Page(
        title=f"{result.device_name} under load",
        figures=numbers,
        basis=" · ".join(facts[name] for name in ("window", "peak", "software") if name in facts),
        verdict=f"{bench.headline(result)}.",
        leading=_grave(result),
        sections=[
            *_drawn(result),
            Section("The figures", "", [*details, Facts(list(facts.items()))]),
        ],
        leading_title="Bear in mind",
    )
    return with_the_rest(page, result.findings)


def _drawn(result: Benchmark) -> Iterator[Section]:
    rows = [
        Bar(
            each.kernel,
            each.bytes_per_s,
            si(each.bytes_per_s, "B/s"),
            interval=each.window.interval,
        )
        for each in result.kernels
    ]
    yield Section(
        "Memory", "", [charts.bars("Bandwidth", rows, charts.axis("bytes/s", tickformat="~s"))]
    )
    rows = []
    for each in result.matmuls:
        if each.window and each.burst_flops_per_s:
            held = each.window
            rows.append(
                Bar(f"{each.dtype}, sustained", held.rate, speed(held.rate), interval=held.interval)
            )
            others = {"burst": each.burst_flops_per_s, "datasheet": each.peak_flops_per_s}
            rows += (
                Bar(f"{each.dtype}, {n}", r, speed(r), PLAIN, hatched=True)
                for n, r in others.items()
                if r
            )
    chart = charts.bars("Matmul rates", rows, charts.axis("FLOP/s", tickformat="~s"))
    yield Section("Matmuls", "A whisker is the 95% interval.", [chart])
    curves = [each for each in result.workloads if each.curve]
    priced = all(each.mfu for each in curves)
    traces = [
        charts.line(
            number,
            each.name,
            [point.batch for point in each.curve],
            [point.mfu if priced else point.samples_per_s for point in each.curve],
            "lines+markers",
        )
        for number, each in enumerate(curves)
    ]
    if traces:
        batches = sorted({point.batch for each in curves for point in each.curve})
        x = charts.axis("batch", type="log", tickvals=batches)
        y = charts.shares("MFU") if priced else charts.axis("samples/s", rangemode="tozero")
        yield Section("Saturation", "", [charts.plot("Throughput by batch", traces, x, y)])
    traces = [
        charts.line(
            n,
            each.name,
            range(len(each.values)),
            [v / max(each.values) for v in each.values],
            "markers",
        )
        for n, each in enumerate(result.spreads)
    ]
    if traces:
        x, y = charts.axis("rank", tickformat="d"), charts.axis("of the fastest", tickformat=".3~%")
        yield Section("Ranks side by side", "", [charts.plot("Each rank's rate", traces, x, y)])
