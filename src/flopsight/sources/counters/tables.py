"""`nvidia-smi --query-gpu` and `amd-smi --csv`, and tables of measured MFU and power."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.counters import CLOCK, DRAM, POWER, REASON_BITS, REASONS, UTIL, Gpu, Points
from flopsight.core.files import column_name
from flopsight.sources.counters.dumps import Sample
from flopsight.sources.counters.tally import Series
from flopsight.sources.table_cells import Cells
from flopsight.sources.table_chunks import Chunk, Layout, chunks

QUERY, POWER_TABLE = "nvidia-smi --query-gpu", "a table of MFU and power"

# Of several columns for one reading, the first here is taken.
_READINGS = (
    (UTIL, 0.01, r"utilization_gpu|gfx(_util)?"),
    (CLOCK, 1e6, r"clocks_(current_)?sm(_mhz)?"),
    (CLOCK, 1e6, r"clocks_(current_)?(graphics|gr)(_mhz)?|gfx_cl(oc)?k"),
    (POWER, 1.0, r"power_draw(_average)?(_w)?|power_usage"),
    (POWER, 1.0, r"power_draw_instant(_w)?"),
    (DRAM, 0.01, r"umc_activity"),
)
_REASON = re.compile(r"clocks_(?:event|throttle)_reasons_(\w+)")
_FLAGS = {
    "sw_power_cap": "power_cap",
    "hw_slowdown": "hardware_slowdown",
    "hw_thermal_slowdown": "thermal",
    "sw_thermal_slowdown": "thermal",
    "hw_power_brake_slowdown": "power_brake",
}
_IDS = ("uuid", "gpu_uuid", "pci_bus_id", "serial", "index", "gpu")
_MODELS = ("name", "gpu_name", "device", "device_name", "gpu_model", "gpu_type")
_MFU = re.compile(r"(^|_)mfu(_|$)")
_WATTS = re.compile(r"(^|_)(watts?|power(_draw|_usage)?(_w|_mean|_avg|$))")
_NOT_DRAWN = re.compile(r"limit|cap|max|min|tdp|std")
_A_GPU = re.compile(r"NVIDIA|Tesla|GeForce|Instinct|\b([AHBLTV]|MI|RTX ?)\d", re.IGNORECASE)
_SPEED = re.compile(r"step|iter|tok")
_UNIT = re.compile(r"^\[.*\]$|\s*(W|MHz|%)$", re.IGNORECASE)
_PERCENT = 1.5


def kind_of(names: Sequence[str]) -> str | None:
    """A table that has steps or rates is a training log."""
    words = [column_name(name[:200]) for name in names]
    if any(_MFU.search(word) for word in words) and any(_WATTS.search(word) for word in words):
        return (
            None
            if any(_SPEED.match(word.rpartition("global_")[2]) for word in words)
            else POWER_TABLE
        )
    read = any(re.fullmatch(pattern, word) for *_, pattern in _READINGS for word in words)
    return QUERY if read and not any(_SPEED.search(word) for word in words) else None


class _Table:
    def __init__(self, chunk: Chunk, cells: Cells) -> None:
        self._chunk, self._cells = chunk, cells
        self.names = {column_name(name): name for name in chunk.columns}
        heads = (column[:200] for column in chunk.columns.values())
        cells.learn(_UNIT.sub("", cell) for cell in chain.from_iterable(heads))

    def words(self, *names: str) -> list[str]:
        name = next(filter(None, map(self.names.get, names)), None)
        return self._chunk.columns[name] if name else [""] * len(self._chunk.lines)

    def numbers(self, word: str) -> Floats:
        cells = [_UNIT.sub("", cell) for cell in self.words(word)]
        return self._cells.numbers(self.names[word], cells, self._chunk.lines, 1)


def _tables(blocks: Iterable[str], layout: Layout, source: str) -> Iterator[_Table]:
    cells = Cells(source, layout.delimiter or ",")
    return (_Table(chunk, cells) for chunk in chunks(blocks, layout, source, []) if chunk.lines)


def queried(blocks: Iterable[str], layout: Layout, source: str, host: str) -> Iterator[Sample]:
    """With no column that tells GPUs apart, all rows are taken as one's."""
    rows = Counter[Gpu]()
    for table in _tables(blocks, layout, source):
        columns: dict[str, tuple[float, list[float]]] = {}
        for field, scale, pattern in _READINGS:
            for word in filter(re.compile(pattern).fullmatch, table.names):
                columns.setdefault(field, (scale, table.numbers(word).tolist()))
        if reasons := _reasons(table):
            columns[REASONS] = 1, reasons
        about = table.words(*_IDS), table.words("index", *_IDS), table.words(*_MODELS)
        for row, (card, index, model) in enumerate(zip(*about, strict=True)):
            gpu = Gpu(f"{host}/{card or model}", f"{host} GPU {index}".strip(), model)
            rows[gpu] += 1
            for field, (scale, values) in columns.items():
                yield Sample(Series(field, scale, gpu, ()), field, rows[gpu] * 1000, values[row])


def _reasons(table: _Table) -> list[float]:
    """From the mask, or from a column for each reason."""

    def mask(cell: str) -> float:
        with suppress(ValueError):
            return int(cell, 16)
        return np.nan

    words = {match[1]: word for word in table.names if (match := _REASON.fullmatch(word))}
    if "active" in words:
        return list(map(mask, table.words(words["active"])))
    flags = [
        [REASON_BITS[_FLAGS[name]] * (cell.lower() == "active") for cell in table.words(word)]
        for name, word in words.items()
        if name in _FLAGS
    ]
    return np.bitwise_or.reduce(flags).tolist() if flags else []


def measured(blocks: Iterable[str], layout: Layout, source: str) -> dict[str, Points]:
    """Pairs of MFU and watts, by the name of the device."""
    found: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for table in _tables(blocks, layout, source):
        names = sorted(table.names, key=lambda name: bool(_NOT_DRAWN.search(name)))
        share, watts = (next(filter(pattern.search, names)) for pattern in (_MFU, _WATTS))
        shares = table.numbers(share)
        marked = re.search("%|percent|pct", table.names[share].lower()) or "%" in "".join(
            table.words(share)
        )
        shares /= 100 if marked or np.nanmax(shares, initial=0) > _PERCENT else 1
        # A bare `name` may be the model's.
        of_gpus = any(map(_A_GPU.search, table.words("name")))
        devices = table.words(*_MODELS[1:], "gpu", "name" * of_gpus or "gpu")
        for device, mfu, power in zip(
            devices, shares.tolist(), table.numbers(watts).tolist(), strict=True
        ):
            if 0 <= mfu <= _PERCENT and 0 < power < 1e5:
                found[device].append((mfu, power))
    return dict(found)
