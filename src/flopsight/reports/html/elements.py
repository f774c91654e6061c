"""What a page is made of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flopsight.core.finding import Finding
from flopsight.reports.blocks import Block


class Chart(NamedTuple):
    """`figure` is Plotly's. `about` says what it shows, to those who cannot see it."""

    about: str
    figure: dict[str, Any]


class Section(NamedTuple):
    title: str
    note: str
    blocks: Sequence[Block | Chart | None]


class Page(NamedTuple):
    """The first screen, and the sections below it. `figures` are labels with their values."""

    title: str
    figures: Sequence[tuple[str, str]]
    basis: str
    verdict: str
    leading: Sequence[Finding]
    sections: Sequence[Section]
    method: str = ""
    leading_title: str = "Fix first"


def with_the_rest(page: Page, findings: Sequence[Finding], most: int = 200) -> Page:
    rest = [finding for finding in findings if finding not in page.leading]
    note = f"The first {most} of {len(rest):,}." * (len(rest) > most)
    title = "Other findings" if page.leading else "Findings"
    return page._replace(sections=[*page.sections, Section(title, note, rest[:most])])
