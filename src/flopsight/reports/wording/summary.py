"""A report in brief: its headline, its verdict, HTML's first screen, and a job's live line."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import REASONS_FOR_NO_MFU, Code
from flopsight.core.quantities import duration, percent, short, speed
from flopsight.reports.document import Facts, FirstScreen, Paragraph, Section, TextOnly
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import Fix
from flopsight.reports.wording import counters, method, serving
from flopsight.reports.wording.findings import MAX_ON_FIRST_SCREEN, gate_sentence
from flopsight.reports.wording.training import mfu_range_text


def headline(report: Report) -> str:
    if report.serving:
        return serving.headline(report, report.serving)
    if report.mfu is None:
        return _headline_without_mfu(report)
    counted_by = "of the given FLOPs" if report.convention == "given" else f"by {report.convention}"
    parts = [f"MFU {percent(report.mfu)} {counted_by}"]
    if report.mbu is not None and report.ceiling_share:
        parts += [f"MBU {percent(report.mbu)}", f"{report.ceiling_share:.0%} of the ceiling"]
        return "   ".join(parts)
    if report.hfu is not None:
        parts.append(f"HFU {percent(report.hfu)}")
    if report.totals and report.totals.sustained_mfu is not None:
        parts.append(f"sustained {percent(report.totals.sustained_mfu)}")
    if report.ofu is not None:
        parts.append(f"OFU {percent(report.ofu)}")
    parts.append(f"{speed(report.model_flops_per_s_per_device or 0)} per device")
    return "   ".join(parts)


def _headline_without_mfu(report: Report) -> str:
    if report.hardware_counters and (from_counters := counters.headline(report.hardware_counters)):
        return from_counters
    if report.mfu_range:
        return f"MFU {mfu_range_text(report.mfu_range)} by {report.convention}"
    return "No MFU" if _why_no_mfu(report) else "No MFU: the findings say why"


def _why_no_mfu(report: Report) -> str:
    for finding in report.findings:
        if finding.code in REASONS_FOR_NO_MFU:
            return finding.message
    return ""


def opening_section(report: Report) -> Section:
    """What text shows right under the headline. HTML has it on the first screen."""
    rows = []
    if report.verdict.status != "not-judged":
        rows.append(("verdict", report.verdict.brief or report.verdict.message))
    if report.expected_basis and report.verdict.status != "above-peak":
        rows.append(("predicted for", report.expected_basis))
    if report.mfu is None and not report.ofu and (reason := _why_no_mfu(report)):
        rows.append(("why", reason.partition(". ")[0].rstrip(".") + "."))
    if report.mfu is not None and report.mfu_range and not (report.totals or report.serving):
        rows.append(("range", f"{mfu_range_text(report.mfu_range)}, by what the trace leaves open"))
    breakdown = report.breakdown
    if breakdown and breakdown.fixes and breakdown.window_s:
        rows.append(("fix first", ", ".join(_fix_labels(breakdown.fixes[:3], breakdown.window_s))))

    blocks = [TextOnly(Facts(rows))]
    if report.gate:
        blocks.insert(0, TextOnly(Paragraph(gate_sentence(report.gate), "bold")))
    return Section(blocks=blocks)


def _fix_labels(fixes: Sequence[Fix], window_s: float) -> Iterator[str]:
    """Each fix with what it could save, or else with what it takes. Words are not repeated."""
    previous_verb = None
    for fix in fixes:
        is_saving_known = fix.seconds or not fix.share
        verb = "could save" if is_saving_known else "takes"
        amount = f"{fix.seconds / window_s if is_saving_known else fix.share:.0%}"
        if verb != previous_verb:
            amount = f"{verb} {amount}" + ("" if previous_verb else " of the time")
        previous_verb = verb
        yield f"{fix.code} ({amount})"


def closing_section(report: Report) -> Section:
    """The verdicts that text has not shown anywhere else."""
    verdict = report.verdict
    in_findings = any(finding.code == verdict.finding_code for finding in report.findings)
    lines = []
    if report.mfu and verdict.status == "not-judged" and not in_findings:
        lines.append(f"Verdict: {verdict.message}")
    codes = {finding.code for finding in report.findings}
    band = report.band_verdict
    if (
        band
        and band.band
        and band != verdict
        and codes.isdisjoint((Code.ABOVE_BAND, Code.BELOW_BAND))
    ):
        lines.append(f"Published: {band.message}")
    is_said = verdict.includes_peers or not codes.isdisjoint((Code.ABOVE_PEERS, Code.BELOW_PEERS))
    if report.peer_verdict and not is_said:
        lines.append(f"Peers: {report.peer_verdict.message}")
    return Section(blocks=[TextOnly(Paragraph(line)) for line in lines])


def first_screen(report: Report) -> FirstScreen:
    fix_codes = [fix.code for fix in report.breakdown.fixes] if report.breakdown else []
    return FirstScreen(
        title=_title(report),
        figures=_main_figures(report),
        basis=method.basis_line(report),
        verdict=_full_verdict(report),
        findings=_most_urgent_findings(report, fix_codes),
        findings_title="Fix first" if fix_codes else "Look at first",
    )


def _title(report: Report) -> str:
    """The model's name. A model that was read from a log has none, so the file's name is used."""
    file_name = None
    if report.logged and report.logged.log:
        file_name = PurePath(report.logged.log).name
    elif report.breakdown and report.breakdown.traces:
        file_name = PurePath(report.breakdown.traces[0]).name
    if file_name and report.origin == "log":
        return file_name
    return report.model or file_name or "MFU report"


def _main_figures(report: Report) -> list[tuple[str, str]]:
    figures = []
    if report.mfu is None and report.mfu_range:
        figures.append(("MFU", mfu_range_text(report.mfu_range)))
    elif report.mfu is None and report.ofu is None:
        has_fit = report.hardware_counters and report.hardware_counters.power_fits
        figures.append(("", "Watts against MFU" if has_fit else "No MFU"))

    shares = {"MFU": report.mfu, "MBU": report.mbu, "of its ceiling": report.ceiling_share}
    if method.hfu_differs(report):
        shares["HFU"] = report.hfu
    if whole_run := report.totals or report.serving:
        shares["sustained"] = whole_run.sustained_mfu
    shares["OFU"] = report.ofu
    figures += [(name, percent(share)) for name, share in shares.items() if share is not None]
    if report.tokens_per_s:
        figures.append(("tokens/s", short(report.tokens_per_s)))
    return figures


def _full_verdict(report: Report) -> str:
    not_judged = report.verdict.status == "not-judged"
    if not_judged and report.peer_verdict and report.peers and not report.expected_basis:
        verdict = report.peer_verdict.message
    elif report.expected_basis and report.verdict.status != "above-peak":
        verdict = f"{report.verdict.message} That is {report.expected_basis}."
    elif not report.mfu:
        verdict = _why_no_mfu(report)
    elif not_judged:
        verdict = f"Not judged. {report.verdict.message}"
    else:
        verdict = report.verdict.message
    if report.gate:
        verdict += f" {gate_sentence(report.gate)}"
    return verdict.strip()


def _most_urgent_findings(report: Report, fix_codes: list[str]) -> list[Finding]:
    """Errors, which make the figure wrong, then the fixes by their gain, then other warnings."""

    def urgency(finding: Finding) -> tuple[bool, int]:
        fix_rank = fix_codes.index(finding.code) if finding.code in fix_codes else len(fix_codes)
        return finding.severity != "error", fix_rank

    urgent = [f for f in report.findings if f.severity != "info" or f.code in fix_codes]
    return sorted(urgent, key=urgency)[:MAX_ON_FIRST_SCREEN]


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
