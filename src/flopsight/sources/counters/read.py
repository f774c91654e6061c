"""From files to counters. Each file of a monitor is a machine of its own."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from flopsight.core.counters import Counters, Points
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import plural
from flopsight.sources.counters import dumps, tables
from flopsight.sources.counters.dumps import Sample
from flopsight.sources.counters.tally import Series, Tally
from flopsight.sources.table_chunks import Layout, layout_of
from flopsight.sources.text_blocks import Text

MOST_SAMPLES = 5_000_000
_HEADLESS = re.compile(r"\[(N/A|Not Supported|Unknown Error)\]|\d (%|W|MHz|MiB)(,|$)")
_BARE_NUMBERS = re.compile(r"[\d.]+(, [\d.]+)+")


def _layout(text: Text) -> tuple[str, Layout] | None:
    kinds: list[str | None] = []

    def known(names: Sequence[str]) -> bool:
        kinds.append(tables.kind_of(names))
        return bool(kinds[-1])

    layout = layout_of(text.first, known)
    if layout and layout.delimiter and kinds[-1] and layout.fills(text.first):
        return kinds[-1], layout
    return None


def tool_of(text: Text) -> str | None:
    """What wrote this text, if it holds counters."""
    lines = [line for line in text.first.split("\n", 2000)[:2000] if line.strip()]
    if tool := dumps.tool_of(lines):
        return tool
    if found := _layout(text):
        return found[0]
    rows = [line[:2000].strip() for line in lines[:5]]
    if rows and all(
        ", " in r and (_HEADLESS.search(r) or _BARE_NUMBERS.fullmatch(r)) for r in rows
    ):
        raise InputError(
            f"{text.name} looks like nvidia-smi's CSV with no header, so its columns are not "
            "known. Leave out `noheader`, or put the fields of --query-gpu above it as the first "
            "line."
        )
    return None


def read_counters(texts: Sequence[tuple[str, Text]]) -> Counters:
    """Each text comes with its tool."""
    series: dict[tuple[Series, object], tuple[array[int], array[float]]] = {}
    measured: dict[str, Points] = {}
    count = 0
    for tool, text in texts:
        if tool == tables.POWER_TABLE and (found := _layout(text)):
            for name, points in tables.measured(text.blocks(), found[1], text.name).items():
                measured[name] = [*measured.get(name, ()), *points]
            continue
        for own, copy, time_ms, value in _samples(tool, text, several=len(texts) > 1):
            times, values = series.get((own, copy)) or series.setdefault(
                (own, copy), (array("q"), array("d"))
            )
            times.append(min(time_ms, 2**44))
            values.append(value)
            if (count := count + 1) > MOST_SAMPLES:
                raise InputError(
                    f"{text.name} takes the counters over the limit of {MOST_SAMPLES:,} readings. "
                    "Give a shorter stretch, or use `flopsight fleet`."
                )
    tally = Tally(timed=False)
    if series:
        times_ms, flat = (np.concatenate(each) for each in zip(*series.values(), strict=True))
        sizes = np.array([len(times) for times, _ in series.values()])
        tally.add([own for own, _ in series], sizes, times_ms, flat)
    names = tuple(text.name for _, text in texts)
    if not (tally.uses() or any(measured.values())):
        raise InputError(
            f"{names[0]} is from {texts[0][0]}, and has no reading of utilisation, tensor "
            "activity, clock or power. Record it again while the job runs, with those fields."
        )
    findings = [finding for _, text in texts for finding in text.findings]
    findings += [clipped(tally.clipped)] * bool(tally.clipped)
    tools = [tool for tool, _ in texts if tool != tables.POWER_TABLE]
    return Counters(
        sources=names,
        tool=[*tools, tables.POWER_TABLE][0],
        uses=tally.uses(),
        watts=tally.watts,
        measured=measured,
        findings=tuple(findings),
    )


def clipped(count: int) -> Finding:
    return Code.COUNTER_OVER_ONE.warning(
        message=f"Activity is over 100% in {plural(count, 'reading')}, and is taken as 100%. "
        "DCGM has been seen to do that for MIG instances.",
        action="Take the figures of partitions as rough.",
    )


def _samples(tool: str, text: Text, several: bool) -> Iterator[Sample]:
    host = text.name * several
    if tool == tables.QUERY and (found := _layout(text)):
        return tables.queried(text.blocks(), found[1], text.name, host)
    lines: Iterable[str] = chain.from_iterable(block.split("\n") for block in text.blocks())
    if tool in (dumps.EXPORTER, dumps.AMD_EXPORTER):
        return dumps.exported(lines)
    return dumps.monitored(lines, tool, host)
