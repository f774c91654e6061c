"""A meter's arguments. One that cannot be read is left out, with a warning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError, parse_choice
from flopsight.core.literals import Recompute
from flopsight.core.workload import RECOMPUTE_MODES


@dataclass(frozen=True, kw_only=True)
class MeterOptions:
    """`device`, `dtype` and `peak_tflops` stay as typed: with a wrong one there is no peak."""

    device: Any = None
    dtype: Any = None
    peak_tflops: Any = None
    seq_len: int | None = None
    recompute: Recompute | None = None
    num_devices: int | None = None
    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    ep: int | None = None


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "device": lambda value, _: f"cuda:{value}" if type(value) is int else value,
    "dtype": lambda value, _: dtype_name(value) and value,
    "peak_tflops": lambda value, name: quantities.tflops(value, name) and value,
    "seq_len": quantities.length,
    "recompute": lambda value, name: parse_choice(str(value), RECOMPUTE_MODES, name),
}
_OF_THE_PEAK = ("dtype", "peak_tflops")


def read_options(
    given: Mapping[str, Any],
    on_fault: Callable[[InputError], None],
    label: Callable[[str], str] = str,
) -> MeterOptions:
    read = {}
    for name, value in given.items():
        try:
            if value is not None:
                read[name] = _READERS.get(name, quantities.count)(value, label(name))
        except InputError as error:
            on_fault(error)
            read[name] = value if name in _OF_THE_PEAK else None
    return MeterOptions(**read)
