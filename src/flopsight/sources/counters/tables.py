"""Counters in CSV: `nvidia-smi --query-gpu`, `amd-smi --csv`, and tables of MFU and power."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.counters import CLOCK, DRAM, POWER, REASON_BITS, REASONS, UTIL, Gpu, Points
from flopsight.core.files import column_name
from flopsight.sources.counters.dumps import CounterSample
from flopsight.sources.counters.metrics import FieldPattern
from flopsight.sources.counters.tally import CounterSeries
from flopsight.sources.mfu_units import MAX_FRACTION, is_in_percent
from flopsight.sources.table_cells import CellParser, convert_each
from flopsight.sources.table_chunks import TableChunk, TableLayout, read_chunks

QUERY, POWER_TABLE = "nvidia-smi --query-gpu", "a table of MFU and power"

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
_ID_COLUMNS = ("uuid", "gpu_uuid", "pci_bus_id", "serial", "index", "gpu")
_DEVICE_COLUMNS = ("gpu_name", "device", "device_name", "gpu_model", "gpu_type")
_MFU_COLUMN = re.compile(r"(^|_)mfu(_|$)")
_POWER_COLUMN = re.compile(r"(^|_)(watts?|power(_draw|_usage)?(_w|_mean|_avg|$))")
_NOT_MEAN_DRAW = re.compile(r"limit|cap|max|min|tdp|std")
_SPEED_COLUMN = re.compile(r"step|iter|tok")
_GPU_NAME = re.compile(r"NVIDIA|Tesla|GeForce|Instinct|\b([AHBLTV]|MI|RTX ?)\d", re.IGNORECASE)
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


def _read_tables(
    blocks: Iterable[str], layout: TableLayout, source: str
) -> Iterator[_CounterTable]:
    parser = CellParser(source, layout.delimiter)
    for chunk in read_chunks(blocks, layout, source, findings=[]):
        if chunk.lines:
            yield _CounterTable(chunk, parser)


def read_query(
    blocks: Iterable[str], layout: TableLayout, source: str, host: str
) -> Iterator[CounterSample]:
    """The samples of a query's rows. With no column that tells GPUs apart, all are one GPU's."""
    row_counts = Counter[Gpu]()
    for table in _read_tables(blocks, layout, source):
        columns: dict[str, tuple[float, list[float]]] = {}
        for field, pattern, scale in _QUERY_COLUMNS:
            for name in filter(re.compile(pattern).fullmatch, table.headers):
                columns.setdefault(field, (scale, table.numbers(name).tolist()))
        if reasons := _throttle_reasons(table):
            columns[REASONS] = 1, reasons
        cards = table.cells(*_ID_COLUMNS)
        indices = table.cells("index", *_ID_COLUMNS)
        models = table.cells("name", *_DEVICE_COLUMNS)
        for row, (card, index, model) in enumerate(zip(cards, indices, models, strict=True)):
            gpu = Gpu(f"{host}/{card or model}", f"{host} GPU {index}".strip(), model)
            row_counts[gpu] += 1
            for field, (scale, values) in columns.items():
                series = CounterSeries(field, scale, gpu, ())
                yield CounterSample(series, field, row_counts[gpu] * 1000, values[row])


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
        if any(map(_GPU_NAME.search, table.cells("name"))):
            device_columns.append("name")
        devices = table.cells(*device_columns)
        for device, mfu, power_w in zip(devices, mfus.tolist(), watts.tolist(), strict=True):
            if 0 <= mfu <= MAX_FRACTION and 0 < power_w < 1e5:
                points[device].append((mfu, power_w))
    return dict(points)
