"""Results for a terminal. Everything is `Text`, so that no user's string is read as markup."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from flopsight.core.breakdown import Breakdown
from flopsight.core.finding import Finding
from flopsight.core.quantities import figures, si
from flopsight.core.result import Count, Device, Devices, Report, Result, RunReport
from flopsight.render import breakdown, wording

WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}


def show(result: Result, *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, highlight=False)
    if console.is_terminal:
        console.print(_render(result), width=min(console.width, WIDTH))
    else:
        print(plain_text(result), file=console.file)


def plain_text(result: Result) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False).print(_render(result))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _text(words: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(" ", words), style=style)


def _render(result: Result) -> RenderableType:
    if isinstance(result, Report):
        sections = list(_report(result))
    elif isinstance(result, Count):
        sections = list(_count(result))
    else:
        assert isinstance(result, Devices)
        sections = list(_devices(result))
    sections += map(_finding, result.findings)
    return Group(*[part for section in sections for part in (Text(), section)][1:])


def _facts(rows: Iterable[tuple[str, str]]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(_text(label, "dim"), _text(value))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> RenderableType:
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _finding(finding: Finding) -> RenderableType:
    title = _text(f"{finding.severity}: {finding.code}", f"bold {_COLOURS[finding.severity]}")
    body = Group(_text(finding.message), _text(f"Next: {finding.action}"))
    return Group(title, Padding(body, (0, 0, 0, 2)))


def _report(report: Report) -> Iterator[RenderableType]:
    yield _text(wording.headline(report), "bold")
    if rows := list(wording.arithmetic(report)):
        yield _facts(rows)
    if rows := list(wording.context(report)):
        yield _facts(rows)
    if isinstance(report, RunReport):
        yield _facts(wording.totals(report))
        if lost := [part for part in report.lost_time if part.share >= 0.0005]:
            yield _table(("lost to", "time", "of wall", "MFU points"), map(wording.lost, lost))
    if isinstance(report, Breakdown) and report.waterfall:
        if rows := list(breakdown.facts(report)):
            yield _facts(rows)
        for table in (breakdown.waterfall(report), *breakdown.evidence(report)):
            yield _table(*table)
    if all(finding.code != report.verdict.status for finding in report.findings) and report.mfu:
        yield _text(f"Verdict: {report.verdict.message}")


def _count(count: Count) -> Iterator[RenderableType]:
    unit = "token" if count.tokens else "sample"
    each = count.model_flops / (count.tokens or count.sequences)
    yield _text(
        f"{count.model or 'Model'}: {si(each, 'FLOP')}/{unit} by {count.convention}", "bold"
    )
    yield _facts(wording.count_basis(count))
    if count.entries:
        yield _table(*wording.entries(count, unit))
    if count.tokens:
        own = count.model_flops_per_token or 1
        rows = (
            (name, f"{flops:,.0f}", f"{flops / own:.3f}")
            for name, flops in count.flops_per_token_by_convention.items()
        )
        yield _table(("convention", "FLOPs per token", "ratio"), rows)
    if count.verification is not None:
        compared = (
            (line.component, f"{line.reader:,}", f"{line.tracer:,}", wording.difference(line))
            for line in count.verification
        )
        yield _table(("verified", "reader", "tracer", "difference"), compared)
        yield _text("Reader and tracer agree." if count.verified else "Reader and tracer differ.")


def _devices(result: Devices) -> Iterator[RenderableType]:
    if len(result.devices) == 1:
        yield _text(f"{result.devices[0].name} ({result.devices[0].id})", "bold")
        yield _facts(wording.device_facts(result.devices[0]))
    else:
        dtypes = ("tf32", "fp16", "bf16", "fp8", "fp4")
        yield _text("Dense peaks of one device, in TFLOP/s", "bold")
        yield _table(
            ("id", "name", *dtypes, "GB", "GB/s"),
            (_device_row(device, dtypes) for device in result.devices),
            left=2,
        )
        yield _text("- the device lacks it   ? no rate is published   * unverified", "dim")
    if result.local and all(device.id != "cpu" for device in result.devices):
        yield _facts(("this machine", wording.local_device(device)) for device in result.local)


def _device_row(device: Device, dtypes: Sequence[str]) -> list[str]:
    def cell(value: float | None, unit: float, fact: str) -> str:
        if value is None:
            return "?" if fact in device.unpublished else "-"
        return figures(value / unit) + "*" * (fact in device.unverified)

    return [
        device.id,
        device.name,
        *(cell(device.peak_flops_per_s.get(dtype), 1e12, dtype) for dtype in dtypes),
        cell(device.memory_bytes, 1e9, "memory_gb"),
        cell(device.bandwidth_bytes_per_s, 1e9, "bandwidth_gbs"),
    ]
