"""Counters in CSV: `nvidia-smi --query-gpu`, `amd-smi --csv`, and tables of MFU and power."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.counters import CLOCK, DRAM, POWER, REASON_BITS, REASONS, UTIL, Gpu, Points
from flopsight.core.errors import InputError
from flopsight.core.files import column_name
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import plural
from flopsight.sources.counters.dumps import CounterSample
from flopsight.sources.counters.machines import FEWEST_LOOPS, MachineSigns
from flopsight.sources.counters.metrics import pooled_gpus
from flopsight.sources.counters.polls import Polls, poll_starts, split_polls
from flopsight.sources.counters.tally import CounterSeries
from flopsight.sources.mfu_units import MAX_FRACTION, is_in_percent
from flopsight.sources.table_cells import CellParser, convert_each
from flopsight.sources.table_chunks import TableChunk, TableLayout, read_chunks

QUERY, POWER_TABLE = "nvidia-smi --query-gpu", "a table of MFU and power"


class FieldPattern(NamedTuple):
    """The names of a field's column. `scale` turns its value into the field's unit."""

    field: str
    names: str
    scale: float = 1.0


# Of several columns for one field, the first here is taken.
_QUERY_COLUMNS = (
    FieldPattern(UTIL, r"utilization_gpu|gfx(_util)?", 0.01),
    FieldPattern(CLOCK, r"clocks_(current_)?sm(_mhz)?", 1e6),
    FieldPattern(CLOCK, r"clocks_(current_)?(graphics|gr)(_mhz)?|gfx_cl(oc)?k", 1e6),
    FieldPattern(POWER, r"power_draw(_average)?(_w)?|power_usage"),
    FieldPattern(POWER, r"power_draw_instant(_w)?"),
    FieldPattern(DRAM, r"umc_activity", 0.01),
)
_REASON_COLUMN = re.compile(r"clocks_(?:event|throttle)_reasons_(\w+)")
_REASONS = {
    "sw_power_cap": "power_cap",
    "hw_slowdown": "hardware_slowdown",
    "hw_thermal_slowdown": "thermal",
    "sw_thermal_slowdown": "thermal",
    "hw_power_brake_slowdown": "power_brake",
}
_INDEX_COLUMNS = ("index", "gpu_index", "gpu_id", "gpu")
_ID_COLUMNS = (
    *("uuid", "gpu_uuid", "pci_bus_id", "gpu_bus_id", "bus_id", "serial", "gpu_serial"),
    *(*_INDEX_COLUMNS, "pci_bus", "minor_number"),
)
_UNIQUE_ID_COLUMNS = ("uuid", "gpu_uuid", "serial", "gpu_serial")
_UUID = re.compile(r"GPU-[-0-9a-f]{36}")
_HOST_COLUMNS = ("hostname", "host", "node")
_TIME_COLUMNS = ("timestamp", "time", "datetime", "date")
_PLACEHOLDER = re.compile(r"\[.*\]|N/A|", re.IGNORECASE)
_DEVICE_COLUMNS = ("gpu_name", "device", "device_name", "gpu_model", "gpu_type")
_MFU_COLUMN = re.compile(r"(^|_)mfu(_|$)")
_POWER_COLUMN = re.compile(r"(^|_)(watts?|power(_draw|_usage)?(_w|_mean|_avg|$))")
_NOT_MEAN_DRAW = re.compile(r"limit|cap|max|min|tdp|std")
_SPEED_COLUMN = re.compile(r"step|iter|tok")
GPU_NAME = re.compile(r"NVIDIA|Tesla|GeForce|Instinct|\b([AHBLTV]|MI|RTX ?)\d", re.IGNORECASE)
# A unit, or a placeholder such as [N/A].
_NOT_A_NUMBER = re.compile(r"^\[.*\]$|\s*(W|MHz|%)$", re.IGNORECASE)


def detect_table(header: Sequence[str]) -> str | None:
    """The kind of counters under this header. A table with steps or rates is a training log."""
    names = [column_name(cell[:200]) for cell in header]
    if any(map(_MFU_COLUMN.search, names)) and any(map(_POWER_COLUMN.search, names)):
        is_log = any(_SPEED_COLUMN.match(name.rpartition("global_")[2]) for name in names)
        return None if is_log else POWER_TABLE
    if any(map(_SPEED_COLUMN.search, names)):
        return None
    has_field = any(re.fullmatch(column.names, name) for column in _QUERY_COLUMNS for name in names)
    return QUERY if has_field else None


class _CounterTable:
    """A chunk of a table. `headers` maps each column's name in snake case to its own spelling."""

    def __init__(self, chunk: TableChunk, parser: CellParser) -> None:
        self.headers = {column_name(header): header for header in chunk.columns}
        self.lines = chunk.lines
        self._chunk = chunk
        self._parser = parser
        first_cells = (cell for column in chunk.columns.values() for cell in column[:200])
        parser.learn_decimal_mark(_NOT_A_NUMBER.sub("", cell) for cell in first_cells)

    def cells(self, *names: str) -> list[str]:
        """The cells of the first of these columns that the table has, or else empty cells."""
        for name in names:
            if name in self.headers:
                return self._chunk.columns[self.headers[name]]
        return [""] * len(self._chunk.lines)

    def numbers(self, name: str) -> Floats:
        cells = [_NOT_A_NUMBER.sub("", cell) for cell in self.cells(name)]
        return self._parser.numbers(self.headers[name], cells, self._chunk.lines)

    def names(self, *names: str) -> list[str]:
        """The same as `cells`, with any run of spaces of any kind as one space."""
        return [" ".join(cell.split()) for cell in self.cells(*names)]

    def id_column(self) -> str | None:
        """The best column that tells GPUs apart. A GeForce card has no serial number."""
        for name in _ID_COLUMNS:
            blanks = sum(bool(_PLACEHOLDER.fullmatch(cell)) for cell in self.cells(name))
            if blanks < len(self.lines) / 2:
                return name
        return None

    @cached_property
    def times_s(self) -> Floats | None:
        """The rows' timestamps, if they have any that can be read."""
        # With dashes, nvidia-smi's dates are ISO's, which are parsed far faster.
        cells = [cell.replace("/", "-") for cell in self.cells(*_TIME_COLUMNS)]
        with suppress(InputError):
            return self._parser.timestamps("timestamp", cells, self.lines)
        return None


def _read_tables(
    blocks: Iterable[str], layout: TableLayout, source: str
) -> Iterator[_CounterTable]:
    parser = CellParser(source, layout.delimiter)
    for chunk in read_chunks(blocks, layout, source, findings=[]):
        if chunk.lines:
            yield _CounterTable(chunk, parser)


class _RowGpus:
    """Works out which GPU each row of a query is of, as the table's first chunk shows how."""

    def __init__(self, host: str, header_lines: Container[int], first: _CounterTable) -> None:
        self._host = host
        self._header_lines = header_lines
        self._id_column = first.id_column()
        self._gpu_count: int | None = None
        if not self._id_column and (polls := self._polls(first)):
            self._gpu_count = polls.gpu_count
        has_hosts = any(first.cells(*_HOST_COLUMNS))
        self.tells_machines_apart = has_hosts or self._id_column in _UNIQUE_ID_COLUMNS
        self.is_pooled = not (self._id_column or self._gpu_count)
        self.inferred_count = self._gpu_count if len(first.lines) > 1 else None

    def of(self, table: _CounterTable) -> list[Gpu | None]:
        """Each row's GPU, or None for a row that cannot be placed among the others."""
        hosts = [f"{self._host} {name}".strip() for name in table.names(*_HOST_COLUMNS)]
        models = table.names("name", *_DEVICE_COLUMNS)
        if self._id_column:
            cards = table.names(self._id_column)
            indices = table.names(*_INDEX_COLUMNS, self._id_column)
        elif self._gpu_count:
            polls = self._polls(table)
            cards = indices = [str(at) if at >= 0 else "" for at in polls.places] if polls else []
        else:
            return list(map(pooled_gpus, hosts, models))
        return list(map(_named_gpu, hosts, cards, indices, models))

    def _polls(self, table: _CounterTable) -> Polls | None:
        """By the rows' times, or else by the header, which a shell's loop prints for each poll."""
        times_s = table.times_s
        starts = None if times_s is None else poll_starts(times_s)
        if starts is not None and (polls := split_polls(starts, self._gpu_count)):
            return polls
        starts = np.array([line - 1 in self._header_lines for line in table.lines])
        starts[0] = True
        # A few headers may as well begin a few recordings of many polls each.
        if self._gpu_count or starts.sum() >= FEWEST_LOOPS or len(starts) == 1:
            return split_polls(starts, self._gpu_count)
        return None


@lru_cache(maxsize=1024)
def _named_gpu(host: str, card: str, index: str, model: str) -> Gpu | None:
    if _PLACEHOLDER.fullmatch(card):
        return None
    # Several tasks on one machine list the same cards.
    card = card if _UUID.fullmatch(card) else f"{host}/{card}"
    return Gpu(card, f"{host} GPU {index}".strip(), model, host=host)


def _note_header_lines(
    blocks: Iterable[str], layout: TableLayout, found: set[int]
) -> Iterator[str]:
    """Passes the blocks on, and adds to `found` the number of each line that is the header."""
    header = None
    lines_before = 0
    for block in blocks:
        lines = block.split("\n")
        if header is None and layout.header:
            header = lines[layout.header.line_index]
        found.update(n for n, line in enumerate(lines, lines_before + 1) if line == header)
        lines_before += len(lines) - 1
        yield block


def read_query(
    blocks: Iterable[str], layout: TableLayout, source: str, host: str, findings: list[Finding]
) -> Iterator[CounterSample]:
    """The samples of a query's rows. Each GPU's rows are put a second apart.

    Any doubt about the number of GPUs is added to `findings` at the end.
    """
    row_counts = Counter[str]()
    header_lines: set[int] = set()
    signs = MachineSigns(source)
    row_gpus = None
    last_line = 0
    for table in _read_tables(_note_header_lines(blocks, layout, header_lines), layout, source):
        row_gpus = row_gpus or _RowGpus(host, header_lines, table)
        gpus = row_gpus.of(table)
        if not (row_gpus.tells_machines_apart or row_gpus.is_pooled):
            _note_signs(signs, table, gpus, header_lines, last_line)
        last_line = table.lines[-1]
        columns = _field_columns(table)
        for row, gpu in enumerate(gpus):
            if gpu is None:
                continue
            row_counts[gpu.card] += 1
            for field, (scale, values) in columns.items():
                series = CounterSeries(field, scale, gpu, ())
                yield CounterSample(series, field, row_counts[gpu.card] * 1000, values[row])
    if row_gpus and row_gpus.inferred_count and not signs.sign_of_several():
        findings.append(_count_inferred(source, row_gpus.inferred_count))
    else:
        findings += signs.findings()


def _note_signs(
    signs: MachineSigns,
    table: _CounterTable,
    gpus: Sequence[Gpu | None],
    header_lines: Container[int],
    last_line: int,
) -> None:
    """Tells `signs` of the table's rows, and of the headers since `last_line`."""
    times_s = [np.nan] * len(gpus) if table.times_s is None else table.times_s.tolist()
    for line, gpu, time_s in zip(table.lines, gpus, times_s, strict=False):
        for between in range(last_line + 1, line):
            if between in header_lines:
                signs.add_header()
        last_line = line
        signs.add_row(gpu.card if gpu else "", time_s if gpu else np.nan)


def _count_inferred(source: str, gpu_count: int) -> Finding:
    return Code.GPUS_INFERRED.info(
        message=f"{source} does not name its GPUs. From the rows that seem to make one poll, it is "
        f"assumed to cover {plural(gpu_count, 'GPU')}.",
        action="If that is wrong, give --num-devices, or add `index` to --query-gpu.",
    )


def _field_columns(table: _CounterTable) -> dict[str, tuple[float, list[float]]]:
    """Each field's scale, and its value in each row."""
    columns: dict[str, tuple[float, list[float]]] = {}
    for field, pattern, scale in _QUERY_COLUMNS:
        for name in filter(re.compile(pattern).fullmatch, table.headers):
            columns.setdefault(field, (scale, table.numbers(name).tolist()))
    if reasons := _throttle_reasons(table):
        columns[REASONS] = 1, reasons
    return columns


def _throttle_reasons(table: _CounterTable) -> list[float]:
    """Each row's bit mask, from the column that has it, or from a column for each reason."""
    columns = {m[1]: name for name in table.headers if (m := _REASON_COLUMN.fullmatch(name))}
    if "active" in columns:
        return convert_each(partial(int, base=16), table.cells(columns["active"]), np.nan)
    masks = []
    for reason in columns.keys() & _REASONS:
        bit = REASON_BITS[_REASONS[reason]]
        masks.append([bit if c.lower() == "active" else 0 for c in table.cells(columns[reason])])
    return np.bitwise_or.reduce(masks).tolist() if masks else []


def read_power_table(blocks: Iterable[str], layout: TableLayout, source: str) -> dict[str, Points]:
    """Pairs of MFU and watts, by the name of the device."""
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for table in _read_tables(blocks, layout, source):
        names = sorted(table.headers, key=lambda name: bool(_NOT_MEAN_DRAW.search(name)))
        mfu_name = next(filter(_MFU_COLUMN.search, names))
        mfus = table.numbers(mfu_name)
        if is_in_percent(
            table.headers[mfu_name], np.nanmax(mfus, initial=0), table.cells(mfu_name)
        ):
            mfus /= 100
        watts = table.numbers(next(filter(_POWER_COLUMN.search, names)))
        device_columns = [*_DEVICE_COLUMNS, "gpu"]
        # A bare `name` may be the trained model's.
        if any(map(GPU_NAME.search, table.cells("name"))):
            device_columns.append("name")
        devices = table.cells(*device_columns)
        for device, mfu, power_w in zip(devices, mfus.tolist(), watts.tolist(), strict=True):
            if 0 <= mfu <= MAX_FRACTION and 0 < power_w < 1e5:
                points[device].append((mfu, power_w))
    return dict(points)
