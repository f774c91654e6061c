"""Counters as tools print them: scrapes of an exporter, and the aligned columns of a monitor."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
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
from flopsight.sources.counters.jobs import job_of
from flopsight.sources.counters.machines import MachineSigns
from flopsight.sources.counters.metrics import describe_series
from flopsight.sources.counters.tally import CounterSeries

EXPORTER, AMD_EXPORTER = "dcgm-exporter", "AMD's exporter"
DCGMI, SMI_DMON, AMD_SMI = "dcgmi dmon", "nvidia-smi dmon", "amd-smi"

# An exporter's line: a metric, its labels, its value and perhaps a time.
_SAMPLE_LINE = re.compile(r"\s*([a-zA-Z_:][\w:]*)\s*(\{.*\})?\s+([-+\w.]+)(?:\s+([\d.e+]+))?\s*$")
_GPU_METRIC = re.compile(r"^\s*(DCGM_FI_|(?:[a-z0-9]+_)?gpu_\w+\{)", re.MULTILINE)
_MONITOR_HEADERS = {
    DCGMI: re.compile(r"#\s*(Entity|GPU\s+[A-Z]{4,})\b"),
    SMI_DMON: re.compile(r"#(\s*(Date|Time))*\s*gpu\s"),
    AMD_SMI: re.compile(r"(TIMESTAMP\s+)?GPU\s+(XCP\s+)?[A-Z_%]{3,}\s"),
}
_MONITOR_LINE = re.compile(r"\s*(#|ID\b|GPU|\d)")
# Each column's field, and what turns its value into the field's unit.
_MONITOR_COLUMNS: dict[str, dict[str, tuple[str, float]]] = {
    DCGMI: {
        "GRACT": (ENGINE, 1),
        "SMACT": (SM, 1),
        "TENSO": (TENSOR, 1),
        "DRAMA": (DRAM, 1),
        "SMCLK": (CLOCK, 1e6),
        "POWER": (POWER, 1),
        "GPUTL": (UTIL, 0.01),
        "DVCCTR": (REASONS, 1),
    },
    SMI_DMON: {
        # This is the share of time in which any kernel runs.
        "sm": (UTIL, 0.01),
        "pclk": (CLOCK, 1e6),
        "pwr": (POWER, 1),
        "gract": (ENGINE, 0.01),
        "smutil": (SM, 0.01),
        "mmaact": (TENSOR, 0.01),
        "dram": (DRAM, 0.01),
    },
    AMD_SMI: {
        "GFX_UTIL": (UTIL, 0.01),
        "GFX%": (UTIL, 0.01),
        "GFX_CLOCK": (CLOCK, 1e6),
        "GFX_CLK": (CLOCK, 1e6),
        "MEM_UTIL": (DRAM, 0.01),
        "MEM%": (DRAM, 0.01),
        "POWER": (POWER, 1),
    },
}
_VIOLATION_BITS = {"pviol": REASON_BITS["power_cap"], "tviol": REASON_BITS["thermal"]}
_UNIT = re.compile(r"(?<=[\dA])\s(W|%|\S?C|[MG]Hz|[MG]i?B|Mb/s)(?=\s|$)")
_ENTITY = re.compile(r"\s*(GPU(?:-C?I)?)\s+(?=\d)")
_LONGEST_LINE = 2**14


class CounterSample(NamedTuple):
    """One value of a series. `variant` tells apart series that give one field of one GPU."""

    series: CounterSeries
    variant: object
    time_ms: int
    value: float


def detect_dump(lines: list[str]) -> str | None:
    """The tool that printed these lines. Most must fit, since a training log may hold a few."""
    for tool, header in _MONITOR_HEADERS.items():
        if any(header.match(line.strip()) for line in lines[:20]):
            fitting = sum(bool(_MONITOR_LINE.match(line)) for line in lines)
            return tool if fitting >= 0.8 * (len(lines) - 3) else None
    lines = [line for line in lines if not line.lstrip().startswith("#")]
    metric = _GPU_METRIC.search("\n".join(lines))
    if not metric:
        return None
    fitting = sum(bool(_SAMPLE_LINE.match(line[:_LONGEST_LINE])) for line in lines)
    if fitting < 0.6 * len(lines):
        return None
    return EXPORTER if metric[1] == "DCGM_FI_" else AMD_EXPORTER


@dataclass
class _CardScrapes:
    """Counts the scrapes of one card, which may follow each other with no times.

    Within a scrape, a metric's series stand together in one block of lines. So the next scrape
    begins where a metric comes again in another block, or with the same labels.
    """

    count: int = 0
    seen: dict[tuple[str, Gpu], tuple[int, set[str]]] = field(default_factory=dict)

    def add(self, metric: str, gpu: Gpu, labels: str, block: int) -> None:
        seen_block, seen_labels = self.seen.get((metric, gpu), (block, set()))
        if seen_block != block or labels in seen_labels:
            self.count += 1
            self.seen.clear()
            seen_labels = set()
        self.seen[metric, gpu] = block, seen_labels | {labels}


class ScrapeReader:
    """Reads an exporter's text. Scrapes with no times are put a second apart, across files too."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], CounterSeries | None] = {}
        self._scrapes: dict[str, _CardScrapes] = defaultdict(_CardScrapes)
        self._pooled_counts = Counter[tuple[str, str]]()
        self._block = 0

    def read(self, lines: Iterable[str]) -> Iterator[CounterSample]:
        last_metric = ""
        for line in lines:
            if len(line) > _LONGEST_LINE or not (match := _SAMPLE_LINE.match(line)):
                if line.startswith("#"):
                    self._block += 1
                continue
            metric, labels, value, timestamp = match.groups("")
            if metric != last_metric:
                self._block += 1
                last_metric = metric
            key = metric, labels
            if key not in self._series:
                self._series[key] = _parse_series(metric, labels)
            if series := self._series[key]:
                with suppress(ValueError, OverflowError):
                    time_ms = self._time_ms(key, series.gpu, timestamp)
                    yield CounterSample(series, key, time_ms, float(value))

    def _time_ms(self, key: tuple[str, str], gpu: Gpu, timestamp: str) -> int:
        if gpu.is_pooled:
            # Every metric lists the GPUs in one order, so the readings of one GPU meet.
            self._pooled_counts[key] += 1
            return 1000 * self._pooled_counts[key]
        metric, labels = key
        card = self._scrapes[gpu.card]
        card.add(metric, gpu, labels, self._block)
        time = float(timestamp) if timestamp else card.count
        # OpenMetrics has seconds, and Prometheus' own text milliseconds.
        return round(time * 1000 if time < 1e11 else time)


def _parse_series(metric: str, labels: str) -> CounterSeries | None:
    with suppress(ValueError, IndexError, StopIteration):
        family = next(iter(text_string_to_metric_families(f"{metric}{labels} 0\n")))
        parsed = family.samples[0].labels
        return describe_series(metric, parsed, job_of(parsed, "job"))
    return None


def read_monitor(
    lines: Iterable[str], tool: str, host: str, signs: MachineSigns
) -> Iterator[CounterSample]:
    """The samples of a monitor's rows. Each GPU's rows are put a second apart."""
    columns = _MONITOR_COLUMNS[tool]
    row_counts = Counter[Gpu]()
    for entity, row in _monitor_rows(lines, _MONITOR_HEADERS[tool], signs):
        name = f"{host} {entity} {row['gpu']}".strip()
        gpu = Gpu(name, name, host=host)
        signs.add_row(name, _monitor_time_s(row))
        row_counts[gpu] += 1
        time_ms = row_counts[gpu] * 1000
        for column in row.keys() & columns:
            series = CounterSeries(*columns[column], gpu, ())
            yield CounterSample(series, column, time_ms, _parse_number(row[column]))
        if violations := row.keys() & _VIOLATION_BITS:
            bits = sum(_VIOLATION_BITS[v] for v in violations if _parse_number(row[v]) > 0)
            yield CounterSample(CounterSeries(REASONS, 1, gpu, ()), REASONS, time_ms, bits)


def _monitor_rows(
    lines: Iterable[str], header: re.Pattern[str], signs: MachineSigns
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's kind of entity, GPU or GPU-I, and its cells under the latest header."""
    names: list[str] = []
    has_rows = False
    for line in lines:
        line = line[:_LONGEST_LINE].strip()
        if header.match(line):
            # A monitor repeats its header now and then, so later ones begin no recording.
            if not has_rows:
                signs.add_header()
            names = ["gpu" if n in ("Entity", "GPU") else n for n in line.lstrip("#").split()]
            continue
        entity = "GPU"
        if prefix := _ENTITY.match(line):
            entity = prefix[1]
            line = line[prefix.end() :]
        cells = _UNIT.sub("", line).split()
        row = dict(zip(names, cells, strict=False))
        # The last row may be cut off, and a compute instance lies inside a GPU instance.
        if len(cells) >= len(names) and row.get("gpu", "").isdigit() and entity != "GPU-CI":
            has_rows = True
            yield entity, row


def _monitor_time_s(row: dict[str, str]) -> float:
    """The time that `nvidia-smi dmon -o DT` prints, or NaN."""
    if "Date" in row and "Time" in row:
        date = row["Date"]
        with suppress(ValueError):
            iso = f"{date[:4]}-{date[4:6]}-{date[6:]}T{row['Time']}+00:00"
            return datetime.fromisoformat(iso).timestamp()
    return float("nan")


def _parse_number(cell: str) -> float:
    with suppress(ValueError):
        return int(cell, 16) if cell.lower().startswith("0x") else float(cell)
    return float("nan")
