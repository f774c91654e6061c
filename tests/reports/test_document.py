"""One document, laid out as text, Markdown and HTML."""

import re
import subprocess
import sys

import pytest

from flopsight.reports.charts import Bar, BarChart
from flopsight.reports.document import (
    Document,
    Facts,
    FirstScreen,
    HtmlOnly,
    Paragraph,
    Placement,
    Priority,
    Section,
    Table,
    TextOnly,
)
from flopsight.reports.html import render_html
from flopsight.reports.markdown import render_markdown
from flopsight.reports.text import render_text

DOCUMENT = Document(
    "Headline",
    FirstScreen("Title"),
    [
        Section("Sums", [Facts([("a", "1")])], placement=Placement.BOTTOM),
        Section("Middle", [TextOnly(Paragraph("short")), HtmlOnly(Paragraph("long"))], "a note"),
        Section("Sums", [Facts([]), Facts([("b", "2")])], placement=Placement.BOTTOM),
        Section("No bars", chart=BarChart("nothing", [])),
        Section("Bars", chart=BarChart("one bar", [Bar("x", 1, "1")])),
        Section(
            "Top", [Table(["n", ""], [["3", "|█|"]], ends_with_bar=True)], placement=Placement.TOP
        ),
    ],
)


def test_text_and_markdown_keep_the_order_and_show_no_titles_or_charts():
    assert render_text(DOCUMENT).split() == "Headline a 1 short b 2 n 3 |█|".split()
    assert render_markdown(DOCUMENT).split("\n\n") == [
        "**Headline**",
        "- a: 1",
        "short",
        "- b: 2",
        "| n |\n| --- |\n| 3 |",
    ]


def test_html_places_and_joins_the_sections():
    body = render_html(DOCUMENT).partition("<main>")[2].partition("</main>")[0]
    assert re.findall("<h[12]>(.*)</h", body) == ["Title", "Top", "Middle", "Bars", "Sums"]
    assert re.findall(">(short|long|a note)<", body) == ["a note", "long"]
    assert re.findall('<dl class="facts">|<dt>.', body) == ['<dl class="facts">', "<dt>a", "<dt>b"]


def test_a_limit_on_the_lines_keeps_the_first_priorities_in_their_places():
    def section(name, lines, priority):
        table = Table([name], [["x"]] * (lines - 1))
        return Section(blocks=[table], priority=priority, if_left_out=name)

    sections = [section("note", 2, Priority.NOTE), section("large", 42, Priority.BASIS)]
    sections += [section("error", 37, Priority.ERROR), section("table", 2, Priority.TABLE)]
    text = render_text(Document("Headline", FirstScreen("Title"), sections, is_brief=True))
    assert text.replace("x", "").split() == (
        "Headline note error --verbose adds large, table and more.".split()
    )


@pytest.mark.parametrize(
    ("flags", "unwanted"),
    [
        ([], {"plotly", "jinja2"}),
        (["--json"], {"plotly", "jinja2", "rich", "flopsight.reports.document"}),
    ],
)
def test_a_layout_loads_only_what_it_needs(flags, unwanted):
    words = ["calc", "--tflops", "400", "--device", "h100", *flags]
    code = (
        f"import sys; from flopsight.cli.main import main; assert main({words}) == 0;"
        f"assert not {unwanted} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
