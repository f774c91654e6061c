"""How any result shows its findings and its CI gate."""

from collections.abc import Iterator, Sequence

from flopsight.core.finding import Finding
from flopsight.reports.document import (
    Document,
    FirstScreen,
    HtmlOnly,
    Placement,
    Priority,
    Section,
    SectionBlock,
    TextOnly,
)
from flopsight.reports.results.gate import Gate

MAX_ON_FIRST_SCREEN = 3
_MAX_IN_HTML = 200


def gate_sentence(gate: Gate) -> str:
    return f"Gate {'passed' if gate.passed else 'FAILED'}: {gate.message}"


def top_findings(findings: Sequence[Finding]) -> list[Finding]:
    """The errors and warnings that go on the first screen."""
    return [finding for finding in findings if finding.severity != "info"][:MAX_ON_FIRST_SCREEN]


def findings_section(
    findings: Sequence[Finding],
    first_screen: FirstScreen,
    *,
    in_text: Sequence[Finding] | None = None,
) -> Section:
    """The closing list of findings. HTML leaves out those that are on its first screen.

    Text shows them all, unless `in_text` gives another choice.
    """
    if in_text is None:
        in_text = findings
    rest = [finding for finding in findings if finding not in first_screen.findings]
    blocks: list[SectionBlock] = [*map(TextOnly, in_text), *map(HtmlOnly, rest[:_MAX_IN_HTML])]
    title = "Other findings" if first_screen.findings else "Findings"
    note = f"The first {_MAX_IN_HTML} of {len(rest):,}." if len(rest) > _MAX_IN_HTML else ""
    return Section(title, blocks, note, placement=Placement.BOTTOM)


def prioritised_findings_sections(
    findings: Sequence[Finding], first_screen: FirstScreen
) -> Iterator[Section]:
    """The closing list of findings, a section for each, so that a brief text keeps what fits."""
    priorities = {"error": Priority.ERROR, "warning": Priority.NEXT_STEP, "info": Priority.DOUBT}
    for finding in findings:
        yield finding_section(finding, priorities[finding.severity])
    yield findings_section(findings, first_screen, in_text=())


def finding_section(finding: Finding, priority: Priority) -> Section:
    """One finding, for text and Markdown."""
    return Section(blocks=[TextOnly(finding)], priority=priority, if_left_out=finding.code)


def plain_document(
    headline: str, blocks: Sequence[SectionBlock], findings: Sequence[Finding]
) -> Document:
    """A document that is the same in every layout: a headline, blocks, and then the findings."""
    return Document(headline, FirstScreen(headline), [Section(blocks=[*blocks, *findings])])
