"""Counters as tools print them: exporters' text, and the columns of the monitors."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from flopsight.core.counters import (
    CLOCK,
    DRAM,
    ENGINE,
    POWER,
    REASON_BITS,
    REASONS,
    SM,
    TENSOR,
    UTIL,
    Gpu,
)
from flopsight.sources.counters import metrics
from flopsight.sources.counters.jobs import job_of
from flopsight.sources.counters.tally import Series

EXPORTER, AMD_EXPORTER = "dcgm-exporter", "AMD's exporter"
DCGMI, SMI_DMON, AMD_SMI = "dcgmi dmon", "nvidia-smi dmon", "amd-smi"

_SAMPLE = re.compile(r"\s*([a-zA-Z_:][\w:]*)\s*(\{.*\})?\s+([-+\w.]+)(?:\s+([\d.e+]+))?\s*$")
_OF_A_GPU = re.compile(r"^\s*(DCGM_FI_|(?:[a-z0-9]+_)?gpu_\w+\{)", re.MULTILINE)
_HEADERS = {
    DCGMI: re.compile(r"#\s*(Entity|GPU\s+[A-Z]{4,})\b"),
    SMI_DMON: re.compile(r"#(\s*(Date|Time))*\s*gpu\s"),
    AMD_SMI: re.compile(r"(TIMESTAMP\s+)?GPU\s+(XCP\s+)?[A-Z_%]{3,}\s"),
}
_COLUMNS = {
    DCGMI: {
        **{"GRACT": (ENGINE, 1), "SMACT": (SM, 1), "TENSO": (TENSOR, 1), "DRAMA": (DRAM, 1)},
        **{
            "SMCLK": (CLOCK, 1e6),
            "POWER": (POWER, 1),
            "GPUTL": (UTIL, 0.01),
            "DVCCTR": (REASONS, 1),
        },
    },
    # Its `sm` is the share of time in which any kernel runs.
    SMI_DMON: {
        **{"sm": (UTIL, 0.01), "pclk": (CLOCK, 1e6), "pwr": (POWER, 1), "gract": (ENGINE, 0.01)},
        **{"smutil": (SM, 0.01), "mmaact": (TENSOR, 0.01), "dram": (DRAM, 0.01)},
    },
    AMD_SMI: {
        **dict.fromkeys(("GFX_UTIL", "GFX%"), (UTIL, 0.01)),
        **dict.fromkeys(("GFX_CLOCK", "GFX_CLK"), (CLOCK, 1e6)),
        **dict.fromkeys(("MEM_UTIL", "MEM%"), (DRAM, 0.01)),
        "POWER": (POWER, 1),
    },
}
_VIOLATIONS = {"pviol": REASON_BITS["power_cap"], "tviol": REASON_BITS["thermal"]}
_UNIT = re.compile(r"(?<=[\dA]) (W|%|\S?C|[MG]Hz|[MG]i?B|Mb/s)(?=\s|$)")
_ENTITY = re.compile(r"\s*(GPU(?:-C?I)?)\s+(?=\d)")
_LONGEST_LINE = 2**14


class Sample(NamedTuple):
    """`copy` tells apart the series of one reading."""

    series: Series
    copy: object
    time_ms: int
    value: float


def tool_of(lines: list[str]) -> str | None:
    """By the first lines that are not empty. A training log may hold a few such lines too."""
    for tool, header in _HEADERS.items():
        if any(header.match(line.strip()) for line in lines[:20]):
            rows = sum(bool(re.match(r"\s*(#|ID\b|GPU|\d)", line)) for line in lines)
            return tool if rows >= 0.8 * (len(lines) - 3) else None
    samples = [line for line in lines if not line.lstrip().startswith("#")]
    found = _OF_A_GPU.search("\n".join(samples))
    if found and sum(bool(_SAMPLE.match(line[:_LONGEST_LINE])) for line in samples) >= 0.6 * len(
        samples
    ):
        return EXPORTER if found[1] == "DCGM_FI_" else AMD_EXPORTER
    return None


def exported(lines: Iterable[str]) -> Iterator[Sample]:
    """Scrapes may follow each other with no times. Within one, a metric's series stand together,
    so a card's next scrape begins where one of its metrics comes again."""
    known: dict[tuple[str, str], Series | None] = {}
    scrapes = Counter[str]()
    seen: dict[str, dict[tuple[str, Gpu], tuple[int, set[str]]]] = defaultdict(dict)
    block, name = 0, ""
    for line in lines:
        if len(line) > _LONGEST_LINE or not (match := _SAMPLE.match(line)):
            block += line.startswith("#")
            continue
        block, name = block + (match[1] != name), match[1]
        if (key := (match[1], match[2] or "")) not in known:
            known[key] = _series(*key)
        if series := known[key]:
            card, own = series.gpu.card, (name, series.gpu)
            began, labels = seen[card].get(own, (block, set()))
            if began != block or key[1] in labels:
                scrapes[card], labels = scrapes[card] + 1, set()
                seen[card].clear()
            seen[card][own] = block, labels | {key[1]}
            with suppress(ValueError, OverflowError):
                # OpenMetrics has seconds, and Prometheus' own text milliseconds.
                stamp = float(match[4]) if match[4] else scrapes[card]
                time_ms = round(stamp * (1000 if stamp < 1e11 else 1))
                yield Sample(series, key, time_ms, float(match[3]))


def _series(name: str, labels: str) -> Series | None:
    with suppress(ValueError, IndexError, StopIteration):
        parsed = next(iter(text_string_to_metric_families(f"{name}{labels} 0\n"))).samples[0].labels
        if found := metrics.reading(name, parsed):
            return Series(*found, metrics.gpu_of(parsed), job_of(parsed, "job"))
    return None


def monitored(lines: Iterable[str], tool: str, host: str) -> Iterator[Sample]:
    """Rows of cells under a header that may come again. A row is one moment of one GPU."""
    names: list[str] = []
    rows = Counter[Gpu]()
    for line in lines:
        if _HEADERS[tool].match(line := line[:_LONGEST_LINE].strip()):
            names = [
                "gpu" if name in ("Entity", "GPU") else name for name in line.lstrip("#").split()
            ]
            continue
        entity = _ENTITY.match(line)
        cells = _UNIT.sub("", line[entity.end() if entity else 0 :]).split()
        row = dict(zip(names, cells, strict=False))
        kind = entity[1] if entity else "GPU"
        # A compute instance lies inside a GPU instance, and the last row may be cut off.
        if len(cells) < len(names) or not row.get("gpu", "").isdigit() or kind == "GPU-CI":
            continue
        name = f"{host} {kind} {row['gpu']}".strip()
        rows[gpu := Gpu(name, name)] += 1
        values = {column: _number(row[column]) for column in row.keys() & _COLUMNS[tool]}
        for column, value in values.items():
            yield Sample(Series(*_COLUMNS[tool][column], gpu, ()), column, rows[gpu] * 1000, value)
        if flags := {bit: _number(row[name]) for name, bit in _VIOLATIONS.items() if name in row}:
            bits = sum(bit for bit, value in flags.items() if value > 0)
            yield Sample(Series(REASONS, 1, gpu, ()), REASONS, rows[gpu] * 1000, bits)


def _number(cell: str) -> float:
    with suppress(ValueError):
        return int(cell, 16) if cell.lower().startswith("0x") else float(cell)
    return float("nan")
