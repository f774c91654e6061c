"""Parsing quantities as people type them, and formatting them for people to read.

Each parser takes the value and `what`, the name of the option for its error messages.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import TypeVar

from flopsight.core.errors import InputError

Quantity = str | int | float
_Parsed = TypeVar("_Parsed")

_NUMBER = re.compile(r"([+-]?[0-9.][0-9.,_ ']*(?:[eE][+-]?[0-9]{1,3})?)\s*([^0-9]*)")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,_ '])[0-9]{3}(\1[0-9]{3})*(\.[0-9]*)?")
_PLAIN = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LARGEST = Decimal(10) ** 30

_BINARY = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_COUNT = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, **_BINARY}
_COUNT |= {"thousand": 10**3, "million": 10**6, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_LENGTH = {"": 1, "k": 2**10, "m": 2**20, **_BINARY}
_SECONDS: dict[str, int | Decimal] = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("us", "µs"), Decimal("1e-6")),
    "ms": Decimal("1e-3"),
    "min": 60,
    "h": 3600,
}
_BYTES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, **_BINARY}
_BYTES |= {f"{prefix}b": factor for prefix, factor in _BYTES.items()} | {"": 10**9}
_TFLOPS = {"": 1, "t": 1, "tflops": 1, "tflop/s": 1, "pflops": 1000, "pflop/s": 1000}


def _parse(value: Quantity, what: str, units: Mapping[str, int | Decimal], example: str) -> Decimal:
    text = " ".join(str(value).split())
    match = _NUMBER.fullmatch(text) if len(text) <= 64 else None
    if match is None or match[2].lower() not in units:
        raise InputError(f"{what}: cannot read {text[:40]!r}. Write it like {example}.")
    digits, unit = match[1].strip(), match[2].lower()
    if grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped[1], "")
    elif "," in digits:
        raise InputError(
            f"{what}: {text!r} is ambiguous, since the comma could be a decimal mark or a "
            "thousands separator. Use a point for decimals, and commas only between groups of "
            "three digits."
        )
    if not _PLAIN.fullmatch(digits):
        raise InputError(f"{what}: cannot read {text!r}. Write it like {example}.")
    number = Decimal(digits) * units[unit]
    if number and not 1 / _LARGEST <= abs(number) <= _LARGEST:
        raise InputError(f"{what}: {text!r} is outside the supported range, 1e-30 to 1e30.")
    return number


def _positive(number: Decimal, value: Quantity, what: str) -> Decimal:
    if number <= 0:
        raise InputError(f"{what} must be greater than zero, not {value}.")
    return number


def _whole(number: Decimal, value: Quantity, what: str, zero: bool) -> int:
    if not (zero and number == 0):
        _positive(number, value, what)
    if number != number.to_integral_value():
        raise InputError(f"{what} must be a whole number, not {value}.")
    return int(number)


def count(value: Quantity, what: str, *, zero: bool = False) -> int:
    """A whole number: `70.6B`, `7.06e10`, `4M` (10^6), `4Mi` (2^20), `778,240`."""
    return _whole(_parse(value, what, _COUNT, "512, 4M or 70.6B"), value, what, zero)


def length(value: Quantity, what: str, *, zero: bool = False) -> int:
    """A sequence length, in which `8k` is 8192."""
    return _whole(_parse(value, what, _LENGTH, "2048 or 8k"), value, what, zero)


def amount(value: Quantity, what: str) -> float:
    """A positive number that need not be whole, with the suffixes of `count`."""
    return float(_positive(_parse(value, what, _COUNT, "6785, 778,240 or 1.2M"), value, what))


def seconds(value: Quantity, what: str) -> float:
    """A positive duration: `6.2`, `6.2s`, `6200ms`."""
    if re.fullmatch(r"\d{1,3},\d{3} *(s|sec|secs|seconds)?", str(value).strip().lower()):
        raise InputError(
            f"{what}: {value!r} is ambiguous, since the comma could be a decimal mark or a "
            "thousands separator. Use a point for decimals, and no comma."
        )
    return float(_positive(_parse(value, what, _SECONDS, "6.2 or 6200ms"), value, what))


def size(value: Quantity, what: str) -> int:
    """Bytes: `80GB`, `512MiB`. A bare number is gigabytes."""
    return max(1, int(_positive(_parse(value, what, _BYTES, "80GB or 512MiB"), value, what)))


def bandwidth(value: Quantity, what: str, of: str = "one device (3350 for an H100)") -> float:
    """A rate typed in GB/s, or with its unit, returned in bytes a second."""
    if re.search(r"[GT]b(/s|ps|it)", str(value)):
        raise InputError(f"{what}: {value} is in bits. Give GB/s, which is an eighth of Gb/s.")
    units = {"": 1, "gb": 1, "gb/s": 1, "tb": 1000, "tb/s": 1000}
    number = _parse(value, what, units, "3350 or 3.35TB/s")
    if not 0.1 <= number <= 10**6:
        raise InputError(f"{what} is in GB/s for {of}, not {value}.")
    return float(number * 10**9)


def tflops(value: Quantity, what: str) -> float:
    """A rate typed in TFLOP/s, returned in FLOP/s."""
    number = _positive(_parse(value, what, _TFLOPS, "989.4"), value, what)
    if number > 10**6:
        raise InputError(f"{what} is in TFLOP/s for one device (989.4 for an H100), not {value}.")
    return float(number * 10**12)


def megahertz(value: Quantity, what: str) -> float:
    """A clock typed in MHz, or with its unit, returned in Hz."""
    units = {"": 1, "mhz": 1, "ghz": 1000}
    number = _parse(value, what, units, "1410 or 1.41GHz")
    if not 50 <= number <= 10_000:
        raise InputError(f"{what} is in MHz (1410, or 1.41GHz), not {value}.")
    return float(number * 10**6)


def ratio(value: Quantity, what: str) -> float:
    """A share: `40%`, `0.4` or `40`. A bare number just above 1 could be either, so is refused."""
    number = _positive(_parse(value, what, {"": 1, "%": 1}, "40% or 0.4"), value, what)
    if "%" in str(value) or number >= 2:
        return float(number / 100)
    if number > 1:
        raise InputError(
            f"{what}: {value} is ambiguous. Write {number}% or {float(number) * 100:g}%."
        )
    return float(number)


def margin(value: Quantity, what: str) -> float:
    """A small share, or zero: `2%`, `0.02` or `2`. A bare `1` or `0.5` is refused as ambiguous."""
    number = _parse(value, what, {"": 1, "%": 1}, "2% or 0.02")
    if "%" not in str(value) and 0.5 <= number < 2:
        raise InputError(f"{what}: {value} is ambiguous. Write {number}%, if that is meant.")
    share = ratio(value, what) if number else 0.0
    if share >= 1:
        raise InputError(f"{what} must be under 100%, not {value}.")
    return share


def optional(
    read: Callable[[Quantity, str], _Parsed], value: Quantity | None, what: str
) -> _Parsed | None:
    """The value as `read` parses it, or None if the option was left out."""
    return None if value is None else read(value, what)


def short(number: float) -> str:
    """A count to four figures: 70.6B, 4M, 8,192."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if abs(number) >= size:
            return f"{figures(number / size)}{suffix}"
    return figures(number)


def si(number: float, unit: str) -> str:
    """A quantity with an SI prefix: 989.4 TFLOP/s."""
    power = min(8, max(0, int(math.log10(number) // 3))) if number > 0 else 0
    return f"{figures(number / 1000**power)} {' kMGTPEZY'[power].strip()}{unit}"


def gibibytes(size_bytes: float) -> str:
    """A size of memory in the unit that torch and `nvidia-smi` count in: 61.2 GiB."""
    return f"{size_bytes / 2**30:,.1f} GiB"


def speed(flops_per_s: float) -> str:
    """One device's rate. It stays in TFLOP/s above a thousand, as datasheets do."""
    if flops_per_s < 1e12:
        return si(flops_per_s, "FLOP/s")
    return f"{figures(flops_per_s / 1e12)} TFLOP/s"


def figures(number: float) -> str:
    """Four significant figures, or every digit of a larger number."""
    return f"{number:,.0f}" if abs(number) >= 999.95 else f"{number:.4g}"


def percent_range(bounds: tuple[float, float | None]) -> str:
    low, high = bounds
    if high is None:
        return f"at least {percent(low)}"
    if not low:
        return f"at most {percent(high)}"
    if percent(low) == percent(high):
        return f"about {percent(low)}"
    return f"{percent(low)} to {percent(high)}"


def points(share: float, of: str = "MFU") -> str:
    """A difference in MFU, in percentage points."""
    if share < 0.0001:
        return f"under 0.01 points of {of}"
    decimals = 1 if share >= 0.01 else 2
    return f"{share * 100:.{decimals}f} points of {of}"


def percent(share: float) -> str:
    """A share to one decimal place, with more where that would read as zero."""
    if 0 < share < 1e-5:
        return "<0.001%"
    return f"{share:,.1%}" if share == 0 or abs(share) >= 0.001 else f"{share * 100:.2g}%"


def duration(time_s: float) -> str:
    """A time in the unit that suits its size."""
    for unit_s, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if time_s >= 2 * unit_s:
            return f"{figures(time_s / unit_s)} {unit}"
    if time_s >= 1:
        return f"{figures(time_s)} s"
    return f"{figures(time_s * 1e6)} us" if 0 < time_s < 1e-4 else f"{figures(time_s * 1000)} ms"


def shapes(sizes: Sequence[Sequence[int]]) -> str:
    """An operator's distinct inputs, up to three: 512×1024, 1024×64."""
    return ", ".join([*dict.fromkeys("×".join(map(str, size)) for size in sizes)][:3])


def shorten_name(kernel: str, most: int) -> str:
    """A kernel's name without its `void`, cut to `most` characters."""
    name = kernel.removeprefix("void ")
    return name if len(name) <= most else f"{name[: most - 3]}..."


def shorten_middle(name: str, most: int) -> str:
    """A job's or a host's name, cut to `most` characters. Its end tells it from its like."""
    head = (most - 3) // 3
    return name if len(name) <= most else f"{name[:head]}...{name[head + 3 - most :]}"


def plural(number: float, noun: str) -> str:
    """A count with its noun: 1 step, 2,048 devices."""
    return f"{short(number)} {noun}{'' if number == 1 else 's'}"
