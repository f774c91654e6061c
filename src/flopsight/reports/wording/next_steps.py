"""A report's findings in the order in which to act on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import CONTRADICTIONS, REASONS_FOR_NO_MFU, Code
from flopsight.core.quantities import percent
from flopsight.reports.document import Paragraph, Priority, Section, TextOnly
from flopsight.reports.report import Report
from flopsight.reports.wording.findings import finding_section

# As notes, these only set the MFU beside other people's figures.
_FOR_VERBOSE = (
    Code.REPORTED_EXPLAINED,
    Code.ABOVE_BAND,
    Code.BELOW_BAND,
    Code.ABOVE_PEERS,
    Code.BELOW_PEERS,
)
_DAMAGED_INPUT = (Code.TRACE_DAMAGED, Code.LOG_DAMAGED, Code.RECORD_DAMAGED)


class OrderedFindings(NamedTuple):
    """The `urgent` findings, the first to act on first, and the `notes` that only inform."""

    urgent: list[Finding]
    notes: list[Finding]


def ordered_findings(report: Report, verbose: bool) -> OrderedFindings:
    """What spoils the figure, then the fixes by their gain, then other warnings."""
    fix_codes = [fix.code for fix in report.breakdown.fixes] if report.breakdown else []

    def urgency(finding: Finding) -> tuple[bool, int]:
        fix_rank = fix_codes.index(finding.code) if finding.code in fix_codes else len(fix_codes)
        return not _spoils_the_figure(finding, report), fix_rank

    urgent, notes = [], []
    for finding in report.findings:
        is_verdicts = finding.code == report.verdict.finding_code
        if is_verdicts:
            cause = finding.message.removeprefix(report.verdict.message).strip()
            finding = replace(finding, message=cause)
        is_doubt = finding.code == Code.COUNTERS_HIGHER or _spoils_the_figure(finding, report)
        if finding.severity != "info" or is_verdicts or is_doubt:
            urgent.append(finding)
        elif verbose or finding.code not in _FOR_VERBOSE:
            notes.append(finding)
    return OrderedFindings(sorted(urgent, key=urgency), notes)


def _spoils_the_figure(finding: Finding, report: Report) -> bool:
    if finding.severity == "error" or finding.code in (*CONTRADICTIONS, *_DAMAGED_INPUT):
        return True
    has_figure = report.mfu is not None or report.ofu is not None
    return not has_figure and finding.code in REASONS_FOR_NO_MFU


def urgent_sections(report: Report, urgent: Sequence[Finding]) -> Iterator[Section]:
    """For text and Markdown. HTML has these on its first screen."""
    fixes = {fix.code: fix for fix in report.breakdown.fixes} if report.breakdown else {}
    first_fix = next(iter(fixes), None)
    for place, finding in enumerate(urgent):
        name, priority = finding.code, Priority.DOUBT
        if finding.code in fixes:
            name, priority = f"{name} ({percent(fixes[name].share)})", Priority.LATER_FIX
        if finding.code == first_fix:
            priority = Priority.NEXT_STEP
        if place == 0 or finding.severity == "error":
            priority = Priority.ERROR
        yield finding_section(finding, priority)._replace(if_left_out=name)
    if report.breakdown and (advice := report.breakdown.profile_advice):
        yield Section(blocks=[TextOnly(Paragraph(advice))], priority=Priority.NEXT_STEP)


def note_sections(notes: Sequence[Finding]) -> Iterator[Section]:
    for note in notes:
        yield finding_section(note, Priority.NOTE)
