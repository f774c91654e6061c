"""The document of `fleet`: a cluster's jobs, by the GPU-hours that they lose."""

from collections.abc import Iterator
from datetime import datetime, timezone

from flopsight.core.quantities import duration, figures, percent, plural, shorten_middle
from flopsight.reports.charts import Bar, BarChart
from flopsight.reports.document import (
    Cell,
    Document,
    Facts,
    FirstScreen,
    HtmlOnly,
    LongName,
    Placement,
    Row,
    Section,
    Table,
    TextOnly,
    or_dash,
)
from flopsight.reports.results.fleet import Fleet
from flopsight.reports.wording.findings import findings_section, top_findings
from flopsight.reports.wording.terms import OFU

_MAX_JOBS_IN_TEXT = 20
_MAX_JOBS_IN_HTML = 1000
_MAX_JOBS_IN_CHART = 12
_MAX_FINDINGS_IN_TEXT = 12
_LONGEST_NAME = 120


def document(fleet: Fleet) -> Document:
    first_screen = _first_screen(fleet)
    in_text = fleet.findings[:_MAX_FINDINGS_IN_TEXT]
    sections = [_basis_section(fleet)]
    if fleet.jobs:
        sections += [_chart_section(fleet), _jobs_section(fleet)]
    sections.append(findings_section(fleet.findings, first_screen, in_text=in_text))
    return Document(_headline(fleet), first_screen, sections)


def _headline(fleet: Fleet) -> str:
    headline = "No jobs"
    if fleet.jobs:
        headline = f"{figures(fleet.lost_gpu_hours)} of {figures(fleet.gpu_hours)} GPU-hours lost"
    if fleet.ofu is not None:
        headline += f", at an OFU of {percent(fleet.ofu)} ({OFU})"
    if fleet.partial:
        headline += ". PARTIAL DATA"
    return headline


def _first_screen(fleet: Fleet) -> FirstScreen:
    main_figures = [
        ("GPU-hours lost", figures(fleet.lost_gpu_hours)),
        ("GPU-hours in jobs", figures(fleet.gpu_hours)),
    ]
    if fleet.ofu is not None:
        main_figures.append((f"{OFU} (OFU)", percent(fleet.ofu)))
    if fleet.lost_cost:
        main_figures.append(("cost of the loss", f"{fleet.lost_cost:,.0f}"))
    with_findings = [job for job in fleet.jobs if job.codes]
    verdict = f"{len(with_findings):,} of {plural(len(fleet.jobs), 'job')} have a finding."
    if fleet.partial:
        verdict = f"The data are partial. {verdict}"
    findings = top_findings(fleet.findings)
    return FirstScreen("GPU fleet", main_figures, _time_range(fleet), verdict, findings)


def _time_range(fleet: Fleet) -> str:
    end = datetime.fromtimestamp(fleet.end, timezone.utc)
    span = f"{duration(fleet.end - fleet.start)} up to {end:%Y-%m-%d %H:%M} UTC"
    return f"{span}, {percent(fleet.coverage)} covered, from {fleet.prometheus}"


def _basis_section(fleet: Fleet) -> Section:
    rows = list(_basis(fleet))
    text_rows = list(rows)
    if len(fleet.jobs) > _MAX_JOBS_IN_TEXT or len(fleet.findings) > _MAX_FINDINGS_IN_TEXT:
        text_rows.append(("shown", "the worst; --json and --csv have all"))
    blocks = (TextOnly(Facts(text_rows)), HtmlOnly(Facts(rows)))
    return Section("The basis", blocks, placement=Placement.BOTTOM)


def _basis(fleet: Fleet) -> Iterator[Row]:
    yield "range", _time_range(fleet)
    free = f"{figures(fleet.unallocated_gpu_hours)} GPU-hours in none"
    yield "fleet", f"{plural(fleet.devices, 'GPU')}; {len(fleet.jobs):,} by {fleet.by}; {free}"
    target = f"{percent(fleet.target_mfu)} of the peak" if fleet.target_mfu < 1 else "the peak"
    yield "lost", f"GPU-hours × the share by which OFU falls short of {target}"
    if fleet.cost and fleet.lost_cost is not None:
        price = f"{fleet.price:g} an hour"
        yield "cost", f"{fleet.lost_cost:,.2f} lost of {fleet.cost:,.2f}, at {price}"


def _chart_section(fleet: Fleet) -> Section:
    bars = []
    for job in fleet.jobs[:_MAX_JOBS_IN_CHART]:
        name = shorten_middle(job.name, _LONGEST_NAME)
        bar = Bar(name, job.lost_gpu_hours, figures(job.lost_gpu_hours), "loss")
        bars.append(bar if job.codes else bar._replace(colour="plain", hatched=True))
    chart = BarChart("The jobs that lose most", bars)
    return Section(
        "Who loses most", note="GPU-hours lost. A solid bar is a job with a finding.", chart=chart
    )


def _jobs_section(fleet: Fleet) -> Section:
    header = [fleet.by, "findings", "GPUs", "hours", "lost", "OFU", "MFU"]
    if fleet.price:
        header.append("lost cost")
    rows = []
    for job in fleet.jobs[:_MAX_JOBS_IN_HTML]:
        name = LongName(shorten_middle(job.name, _LONGEST_NAME), job.name)
        row: list[Cell] = [name, " ".join(job.codes)]
        row += map(figures, (job.devices, job.gpu_hours, job.lost_gpu_hours))
        row += [or_dash(job.ofu, percent), or_dash(job.mfu, percent)]
        if job.lost_cost is not None:
            row.append(f"{job.lost_cost:,.0f}")
        rows.append(row)
    note = ""
    if len(fleet.jobs) > _MAX_JOBS_IN_HTML:
        note = f"The worst {_MAX_JOBS_IN_HTML:,} of {len(fleet.jobs):,}."
    short_table = Table(header, rows[:_MAX_JOBS_IN_TEXT], text_columns=2)
    long_table = Table(header, rows, text_columns=2)
    return Section("Jobs", [TextOnly(short_table), HtmlOnly(long_table)], note)
