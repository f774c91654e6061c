"""The page of a report: the answer, and then whatever its evidence can show."""

from collections.abc import Iterator
from pathlib import PurePath

from flopsight.core.finding import Finding
from flopsight.core.kernel_classes import ARITHMETIC
from flopsight.core.quantities import duration, percent, plural, shapes, short
from flopsight.reports import waterfall_parts
from flopsight.reports.blocks import Facts, Table
from flopsight.reports.html import charts, method
from flopsight.reports.html.charts import GOOD, INK, LOSS, PLAIN, Bar
from flopsight.reports.html.elements import Chart, Page, Section, with_the_rest
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import Breakdown
from flopsight.reports.results.counters import HardwareCounters
from flopsight.reports.results.serving import ServingFigures
from flopsight.reports.results.training import RunTotals
from flopsight.reports.wording import breakdown, counters, inference, summary

_LEAST_SHOWN, _MOST_RANKS, _MOST_KINDS = 0.0005, 2048, 6
_GROUPS = {"attention": "attention projections", "attention_core": "attention scores", "mlp": "MLP"}


def page(report: Report) -> Page:
    sections = [*_of_the_evidence(report), _roofline(report), _ledger(report), _peers(report)]
    facts = [*summary.arithmetic(report), *inference.ceiling(report), *summary.context(report)]
    if report.totals:
        facts += summary.totals(report, report.totals)
    sections.append(
        Section("The arithmetic", "", [Facts(facts), inference.assumed(report.assumptions)])
    )
    verdict = report.verdict.message if report.mfu else summary.lack(report)
    if report.verdict.status == "not-judged" and report.peer_verdict and report.peers:
        verdict = report.peer_verdict.message
    elif report.verdict.status == "not-judged" and report.mfu:
        verdict = f"Not judged. {verdict}"
    if report.gate:
        verdict += f" Gate {'passed' if report.gate.passed else 'FAILED'}: {report.gate.message}"
    found = Page(
        title=_title(report),
        figures=list(_figures(report)),
        basis=method.basis(report),
        verdict=verdict.strip(),
        leading=_leading(report),
        sections=sections,
        method=method.paragraph(report),
        leading_title="Fix first" if _fix_codes(report) else "Look at first",
    )
    said = [
        f for f in report.findings if f in found.leading or f.message != verdict or not report.mfu
    ]
    return with_the_rest(found, said)


def _title(report: Report) -> str:
    """A model that a log only describes has no name, so the file's stands in."""
    source = None
    if report.logged and report.logged.log:
        source = PurePath(report.logged.log).name
    elif report.breakdown and report.breakdown.traces:
        source = PurePath(report.breakdown.traces[0]).name
    if source and report.origin == "log":
        return source
    return report.model or source or "MFU report"


def _figures(report: Report) -> Iterator[tuple[str, str]]:
    own = {"MFU": report.mfu, "MBU": report.mbu, "of its ceiling": report.ceiling_share}
    own["HFU"] = report.hfu if (report.hfu or 0) > 1.001 * (report.mfu or 0) else None
    if whole_run := report.totals or report.serving:
        own["sustained"] = whole_run.sustained_mfu
    own["OFU"] = report.ofu
    if report.mfu is None and report.mfu_range:
        yield "MFU", summary.mfu_range(report.mfu_range)
    elif report.mfu is None and own["OFU"] is None:
        has_fit = report.hardware_counters and report.hardware_counters.power_fits
        yield "", "Watts against MFU" if has_fit else "No MFU"
    yield from ((name, percent(share)) for name, share in own.items() if share is not None)
    if report.tokens_per_s:
        yield "tokens/s", short(report.tokens_per_s)


def _fix_codes(report: Report) -> list[str]:
    return [fix.code for fix in report.breakdown.fixes] if report.breakdown else []


def _leading(report: Report) -> list[Finding]:
    """What makes the figure wrong comes before the fixes, and those before other warnings."""
    order = _fix_codes(report)
    grave = [f for f in report.findings if f.severity != "info" or f.code in order]
    grave.sort(key=lambda f: (f.severity != "error", [*order, f.code].index(f.code)))
    return grave[:3]


def _of_the_evidence(report: Report) -> Iterator[Section]:
    if serving := report.serving:
        chart = _served(serving) if report.mfu is not None else None
        yield Section("Serving", "", [chart, *inference.served(report, serving)])
    if report.breakdown and report.breakdown.waterfall:
        yield _waterfall(report.breakdown)
    if report.recorded and len(report.recorded.components) > 1:
        table = Table(*summary.components(report.recorded.components), left=2)
        yield Section("The components of a step", "", [table])
    if totals := report.totals:
        note = (
            "The line is the steps' own pace. A marker ends each pause, and a long one is shaded."
        )
        yield Section("MFU over time", note if totals.pauses else "", [_over_time(totals)])
    if report.breakdown:
        yield Section("Ranks side by side", "", [_ranks(report, report.breakdown)])
        tables = [Table(*each) for each in breakdown.evidence(report.breakdown)]
        yield Section("Kernels and collectives", "", tables)
    hardware = report.hardware_counters
    if hardware and (hardware.counters or hardware.power_fits):
        yield _ladder(report, hardware)


def _waterfall(section: Breakdown) -> Section:
    rows, left = [], 1.0
    small = [
        p for p in section.waterfall if p.share < _LEAST_SHOWN and p.name != waterfall_parts.MODEL
    ]
    for part in section.waterfall:
        left -= part.share
        if part not in small:
            colour = dict.fromkeys((waterfall_parts.MODEL, *ARITHMETIC), GOOD)
            colour |= dict.fromkeys(
                (waterfall_parts.UNEXPLAINED, waterfall_parts.UNREACHABLE), PLAIN
            )
            label, shown = waterfall_parts.WORDS[part.name], f"{part.share * 100:.1f}"
            own = colour.get(part.name, LOSS)
            rows.append(Bar(label, part.share, shown, own, max(0, left), not part.measured))
    priced = any(part.name == waterfall_parts.MODEL for part in section.waterfall)
    title = "Where the peak went" if priced else "Where the time went"
    end = "sustained MFU" if section.window == "wall" else "MFU"
    note = f"In points of {duration(section.window_s or 0)}, from 100 down"
    note += f" to the {end}" * priced + ". A hatched part is modelled, and a solid one measured."
    chart = charts.bars(title, rows, charts.shares("", 1))
    return Section(title, note, [chart, Facts(list(breakdown.facts(section)))])


def _clock(longest_s: float) -> tuple[float, str]:
    return (
        (3600, "hours")
        if longest_s > 7200
        else (60, "minutes")
        if longest_s > 300
        else (1, "seconds")
    )


def _over_time(totals: RunTotals) -> Chart | None:
    paces = totals.timeline
    if len(paces) < 3:
        return None
    timed = all(pace.end_s is not None for pace in paces)
    unit, name = (
        _clock(paces[-1].end_s or 0)
        if timed
        else (1, "step" if paces[0].step is not None else "stretch")
    )
    places = [(p.end_s or 0) / unit if timed else p.step or n for n, p in enumerate(paces)]
    traces = [charts.line(0, "MFU", places, [pace.mfu for pace in paces])]
    top = 1.12 * max(pace.mfu for pace in paces)
    kinds = list(dict.fromkeys(pause.name for pause in totals.pauses))[:_MOST_KINDS]
    spans = []
    for number, kind in enumerate(kinds, start=1):
        own = [
            p
            for p in totals.pauses
            if p.name == kind and (p.end_s if timed else p.step) is not None
        ]
        x = [(p.end_s or 0) / unit if timed else p.step for p in own]
        said = [f"{kind}: {duration(p.seconds)}" for p in own]
        traces.append(charts.points(number, kind, x, [top * 0.04 * number] * len(x), said))
        spans += [
            {
                "type": "rect",
                "yref": "paper",
                "y0": 0,
                "y1": 1,
                "layer": "below",
                "line": {"width": 0},
            }
            | {
                "x0": ((p.end_s or 0) - p.seconds) / unit,
                "x1": (p.end_s or 0) / unit,
                "fillcolor": "--line",
            }
            for p in own
            if timed and p.seconds / unit > 0.003 * places[-1]
        ]
    about = f"MFU over time, with {plural(len(totals.pauses), 'pause')}"
    return charts.plot(
        about,
        traces,
        charts.axis(name, rangemode="tozero"),
        charts.shares("MFU", top),
        shapes=spans,
    )


def _served(serving: ServingFigures) -> Chart | None:
    moments = serving.timeline
    if len(moments) < 3:
        return None
    unit, name = _clock(moments[-1].end_s)
    series = {"MFU": "mfu", "MBU": "mbu", "MFU ceiling": "mfu_ceiling"}
    x = [each.end_s / unit for each in moments]
    traces = [
        charts.line(number, label, x, [getattr(each, key) for each in moments])
        for number, (label, key) in enumerate(series.items())
    ]
    return charts.plot("MFU and MBU over time", traces, charts.axis(name), charts.shares(""))


def _ranks(report: Report, section: Breakdown) -> Chart | None:
    if report.recorded and report.recorded.rank_steps:
        names = "its own work", "waiting for others", "waiting for data"
        rows = [(r.rank, r.work_s, r.wait_s, r.data_s) for r in report.recorded.rank_steps]
        what = "seconds of a step"
    else:
        names = "compute and copies", "exposed communication", "idle"
        rows = [
            (r.rank, max(0, r.window_s - r.idle_s - r.exposed_comm_s), r.exposed_comm_s, r.idle_s)
            for r in section.ranks
        ]
        what = "seconds of the trace"
    if len(rows) < 2:
        return None
    # Of many neighbours, the one that waits least is the one that the others wait for.
    size = len(rows) // _MOST_RANKS + 1
    rows = [min(rows[at : at + size], key=lambda row: row[2]) for at in range(0, len(rows), size)]
    places, *columns = zip(*rows, strict=True)
    layers = dict(zip(names, columns, strict=True))
    chart = charts.stacked(
        "Each rank's time", places, layers, charts.axis("rank"), charts.axis(what)
    )
    slow = [each.rank for each in section.stragglers[:1]]
    chart.figure["layout"]["annotations"] = [
        {
            "x": row[0],
            "y": sum(row[1:]),
            "text": f"rank {row[0]}",
            "ay": -22,
            "ax": 0,
            "arrowcolor": INK,
        }
        for row in rows
        if row[0] in slow
    ]
    return chart


def _ladder(report: Report, hardware: HardwareCounters) -> Section:
    facts = Facts(list(counters.facts(hardware, report.claimed_mfu)))
    if not hardware.counters:
        return Section("Power", "", [facts])
    rungs = counters.rungs(report, hardware.counters).items()
    rows = [
        Bar(n, s, percent(s), GOOD if n.endswith("FU") else PLAIN)
        for n, s in rungs
        if s is not None
    ]
    blocks = [charts.bars("The counters' ladder", rows, charts.shares("", 1))]
    gpus = [Table(*counters.gpus(hardware.gpus))] if len(hardware.gpus) > 1 else []
    note = "From any kernel running, down to arithmetic that the model needed."
    return Section(
        "Hardware counters",
        note,
        [*blocks, Table(*counters.ladder(report, hardware.counters), left=4), facts, *gpus],
    )


def _roofline(report: Report) -> Section:
    peak, bandwidth = report.peak_flops_per_s, report.bandwidth_bytes_per_s
    groups: dict[str, list[tuple[float, float, str]]] = {}
    if peak and bandwidth:
        runs = {"this run": (report.mfu, report.mbu)}
        if report.serving and report.serving.engine == "generate":
            runs = {
                name: (p.mfu, p.mbu)
                for name, p in (
                    ("prefill", report.serving.prefill),
                    ("decode", report.serving.decode),
                )
            }
        for name, (mfu, mbu) in runs.items():
            if mfu and mbu:
                groups[name] = [
                    (mfu * peak / mbu / bandwidth, mfu * peak, f"{name}: {percent(mfu)}")
                ]
        for each in report.breakdown.operators if report.breakdown else ():
            if each.intensity and each.flops_per_s:
                point = each.intensity, each.flops_per_s, f"{each.name} {shapes(each.shapes)}"
                groups.setdefault("costliest operators", []).append(point)
    level = None if report.mbu else report.model_flops_per_s_per_device
    note = "Under the slope, memory is the bound. Under the flat part, arithmetic is."
    chart = (
        charts.roof(peak, bandwidth, dict(groups), level) if peak and bandwidth and groups else None
    )
    return Section("Roofline", note, [chart])


def _ledger(report: Report) -> Section:
    shares = report.flops_share_by_group.items()
    rows = [Bar(_GROUPS.get(group, group), share, percent(share)) for group, share in shares]
    chart = charts.bars("The model's FLOPs by part", rows, charts.shares(""))
    return Section("The model's FLOPs", "Each part's share of the exact count.", [chart])


def _peers(report: Report) -> Section:
    if not (report.peers and report.mfu) or report.verdict.status == "above-peak":
        return Section("", "", [])
    rows = [
        Bar(
            f"{p.model}{' *' * bool(p.unverified)} on {p.num_devices:,}, at {p.seq_len:,}",
            p.mfu,
            percent(p.mfu),
            PLAIN,
            hatched=True,
        )
        for p in report.peers
    ]
    rows.append(Bar("▶ this run", report.mfu, percent(report.mfu)))
    rows.sort(key=lambda row: -row.value)
    chart = charts.bars(
        "This run among published ones", rows, charts.shares(f"MFU by {report.convention}")
    )
    sources = Facts([("source", source) for _, source in summary.peer_sources(report)])
    return Section(
        "Published peers",
        "With their devices and context. Each is counted again, as this run is.",
        [chart, sources],
    )
