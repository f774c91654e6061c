"""A report's document: which sections it has, and in what order."""

from collections.abc import Iterator

from flopsight.reports.document import Document, Section
from flopsight.reports.report import Report
from flopsight.reports.wording import (
    arithmetic,
    counters,
    method,
    next_steps,
    peers,
    profile,
    ranks,
    roofline,
    serving,
    summary,
    training,
    waterfall,
)
from flopsight.reports.wording.findings import findings_section


def document(report: Report, verbose: bool) -> Document:
    """It leads with the MFU, whether that is good, and what to do next."""
    findings = next_steps.ordered_findings(report, verbose)
    first_screen = summary.first_screen(report, findings.urgent)
    sections = [
        summary.verdict_section(report),
        *next_steps.urgent_sections(report, findings.urgent),
        *_evidence(report, verbose),
        *next_steps.note_sections(findings.notes),
        findings_section([*findings.urgent, *findings.notes], first_screen, in_text=()),
        method.section(report),
    ]
    return Document(summary.headline(report), first_screen, sections, is_brief=not verbose)


def _evidence(report: Report, verbose: bool) -> Iterator[Section]:
    breakdown = report.breakdown
    if breakdown and breakdown.waterfall:
        yield waterfall.section(breakdown, report.totals, verbose=verbose)
    if report.recorded:
        yield training.components_section(report.recorded.components)
    yield arithmetic.related_figures_section(report)
    if report.serving:
        yield serving.section(report, report.serving)
    if report.hardware_counters:
        yield from counters.sections(report, report.hardware_counters)
    yield from arithmetic.sections(report, verbose)
    if report.totals:
        yield from training.sections(report, report.totals)
    if breakdown:
        yield from profile.sections(breakdown, verbose)
        yield ranks.section(report, breakdown)
    yield roofline.report_section(report)
    yield arithmetic.flop_shares_section(report)
    if verbose:
        yield peers.section(report)
