"""A report in brief: its headline, its verdict, HTML's first screen, and a job's live line."""

import re
from collections.abc import Mapping, Sequence
from os.path import abspath, commonpath
from pathlib import PurePath

from flopsight.core.finding import Finding
from flopsight.core.quantities import duration, percent, percent_range, short, speed
from flopsight.reports.charts import Colour
from flopsight.reports.document import FirstScreen, Gauge, Paragraph, Section, TextOnly
from flopsight.reports.report import NO_MFU, Report
from flopsight.reports.wording import counters, method, serving, terms, waterfall
from flopsight.reports.wording.findings import MAX_ON_FIRST_SCREEN, gate_sentence

# A verdict's first word, by its status or else by the first word of that.
_JUDGEMENTS: dict[str, tuple[str, Colour]] = {
    "within": ("Good", "good"),
    "near": ("Good", "good"),
    "under": ("Fair", "plain"),
    "below": ("Low", "loss"),
    "above": ("High", "plain"),
    "above-ceiling": ("Too high", "loss"),
    "above-peak": ("Impossible", "loss"),
    "not": ("Not judged", "plain"),
}
# Names of files and folders that do not tell one run from another.
_NAMELESS = re.compile(
    r"(rank|worker|host|trace|iteration|attempt|run)[-_]?\d*(\..*)?|traces?|profiles?|plugins|logs?"
    r"|[\d_]+"
)


def headline(report: Report) -> str:
    figure = report.mfu_text
    if figure:
        line = f"MFU {figure} ({terms.MFU}, {terms.count_name(report.convention)})"
        window = method.time_window(report)
        return f"{line} over {window}" if window else line
    if report.serving:
        return serving.headline_without_mfu(report.serving)
    if report.hardware_counters and (from_counters := counters.headline(report.hardware_counters)):
        return from_counters
    return f"No MFU ({terms.MFU})"


def _judgement(report: Report) -> tuple[str, Colour]:
    status = report.verdict.status
    return _JUDGEMENTS.get(status) or _JUDGEMENTS[status.partition("-")[0]]


def _verdict(report: Report) -> str:
    """If there is nothing to judge, a finding says why."""
    is_idle_server = report.serving and not (report.mfu_text or report.verdict.finding_code)
    if report.verdict == NO_MFU or is_idle_server:
        return ""
    return f"{_judgement(report)[0]}. {report.verdict.message}"


def verdict_section(report: Report) -> Section:
    """What text shows right under the headline. HTML has it on the first screen."""
    paragraphs = [Paragraph(_verdict(report))]
    if report.gate:
        paragraphs.append(Paragraph(gate_sentence(report.gate), "bold"))
    return Section(blocks=[TextOnly(each) for each in paragraphs if each.text])


def first_screen(report: Report, urgent: Sequence[Finding]) -> FirstScreen:
    breakdown = report.breakdown
    gate = gate_sentence(report.gate) if report.gate else ""
    name = _run_name(report)
    return FirstScreen(
        title=name or report.model or "MFU report",
        figures=_main_figures(report),
        basis=method.basis_line(report, with_model=name is not None),
        verdict=f"{_verdict(report)} {gate}".strip(),
        findings=urgent[:MAX_ON_FIRST_SCREEN],
        findings_title="Fix first" if breakdown and breakdown.fixes else "Look at first",
        colour=_judgement(report)[1],
        gauge=_gauge(report),
        advice=(breakdown and breakdown.profile_advice) or "",
        anchors=waterfall.anchors_of_fixes(breakdown) if breakdown else {},
    )


def _run_name(report: Report) -> str | None:
    """The end of the path of its evidence, from the last part that the user has named."""
    paths: Sequence[str] = ()
    if report.recorded and report.recorded.record:
        paths = [report.recorded.record]
    elif report.serving and report.serving.record:
        paths = [report.serving.record]
    elif report.logged and report.logged.log:
        paths = [report.logged.log]
    elif report.breakdown and report.breakdown.traces:
        paths = report.breakdown.traces
    elif report.serving and report.serving.server:
        return report.serving.server
    elif report.hardware_counters:
        paths = report.hardware_counters.counter_sources[:1]
    if not paths:
        return None
    *folders, last = PurePath(commonpath(map(abspath, paths))).parts
    if not _NAMELESS.fullmatch(last):
        return last
    folder = next((name for name in reversed(folders) if not _NAMELESS.fullmatch(name)), "")
    # A folder of records has a number for each run, which is a part of the run's name.
    return str(PurePath(folder, last)) if report.recorded or report.serving else folder or last


def _main_figures(report: Report) -> list[tuple[str, str]]:
    figures = []
    if figure := report.mfu_text:
        figures.append((f"{terms.MFU} (MFU)", figure))
    elif report.ofu is None:
        has_fit = report.hardware_counters and report.hardware_counters.power_fits
        figures.append((terms.MFU, "Watts against MFU" if has_fit else "No MFU"))

    shares = {f"{terms.MBU} (MBU)": report.mbu}
    if method.hfu_differs(report):
        shares[f"{terms.HFU} (HFU)"] = report.hfu
    if whole_run := report.totals or report.serving:
        shares["sustained MFU, over the wall time"] = whole_run.sustained_mfu
    shares[f"{terms.OFU} (OFU)"] = report.ofu
    figures += [(name, percent(share)) for name, share in shares.items() if share is not None]
    if report.tokens_per_s:
        figures.append(("tokens/s", short(report.tokens_per_s)))
    return figures


def _gauge(report: Report) -> Gauge | None:
    expected = report.verdict.band
    least, most = report.mfu_bounds
    if not (expected and least):
        return None
    label = f"The mark is this run. The band is the expected {percent_range(expected)}."
    return Gauge((least, most or least), expected, label)


def live_line(figures: Mapping[str, float]) -> str:
    """The status line of a running job. The keys of `figures` are those of a report's JSON."""
    parts = [f"step {figures['total_steps']:,.0f}"]
    if "mfu" in figures:
        parts.append(f"MFU {percent(figures['mfu'])}")
    elif flops_per_s := figures.get("model_flops_per_s_per_device"):
        parts.append(speed(flops_per_s))
    if tokens_per_s := figures.get("tokens_per_s"):
        parts.append(f"{tokens_per_s:,.0f} tokens/s")
    return f"flopsight: {', '.join(parts)}, {duration(figures['step_time_s'])} a step"
