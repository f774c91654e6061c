"""A benchmark as blocks of plain words."""

from collections.abc import Callable, Iterator
from statistics import median

from flopsight.core.quantities import duration, figures, percent, plural, short, si, speed
from flopsight.reports.blocks import Block, Facts, Table, Words
from flopsight.reports.results.benchmark import Benchmark, Held, Saturation

_MOST_SHAPES = 12
_STOPS = {
    "saturated": "saturated",
    "memory": "memory ran out",
    "time": "steps grew too long",
    "max-batch": "at --max-batch",
}


def _or_none(value: float | None, shown: Callable[[float], str]) -> str:
    return "-" if value is None else shown(value)


def _reach(held: Held | None) -> str:
    if not (held and held.interval and held.rate):
        return "-"
    reach = held.interval[1] / held.rate - 1
    return f"±{reach:.1%}" if reach < 1 else "wide"


def _drift(held: Held | None) -> str:
    return "-" if not held or held.drift is None else f"{held.drift:+.1%}"


def _bandwidth(rate: float) -> str:
    return f"{figures(rate / 1e9)} GB/s"


def headline(found: Benchmark) -> str:
    held, burst = found.sustained_flops_per_s, found.burst_flops_per_s
    if found.mfu_ceiling:
        return f"At best {percent(found.mfu_ceiling)} MFU in {found.dtype}: {found.model}"
    if found.bandwidth_bytes_per_s:
        ridge = found.ridge_flops_per_byte
        point = f"; the ridge is at {figures(ridge)} FLOPs a byte in {found.dtype}" if ridge else ""
        return f"Memory moves {_bandwidth(found.bandwidth_bytes_per_s)}{point}"
    if held and burst:
        return f"{found.dtype} sustains {speed(held)}, and bursts to {speed(burst)}"
    if shares := [each.mfu for each in found.workloads if each.mfu]:
        span = " to ".join(dict.fromkeys(map(percent, (min(shares), max(shares)))))
        return f"MFU {span} in {found.dtype}, at the best batch"
    if any(each.batch for each in found.workloads):
        return f"Throughput in {found.dtype}, at the best batch"
    lead = next((each for each in found.matmuls if each.dtype == found.dtype), None)
    return f"{lead.dtype} is {lead.status}: {lead.reason}" if lead else "Nothing was measured"


def facts(found: Benchmark) -> Iterator[tuple[str, str]]:
    several = f"; the slowest of {found.num_devices:,}" * (found.num_devices > 1)
    yield "device", found.device_name + f" ({found.device})" * bool(found.device) + several
    if found.peak_flops_per_s and (
        found.peak_basis == "datasheet" or found.shapes or found.workloads
    ):
        basis = "from the datasheet" if found.peak_basis == "datasheet" else "the best burst here"
        yield "peak", f"{speed(found.peak_flops_per_s)} in {found.dtype}, {basis}"
    yield "window", f"{duration(found.duration_s)} of wall time for each figure, after warm-up"
    if found.buffer_bytes and found.cache_bytes:
        times = found.buffer_bytes / found.cache_bytes
        yield "buffers", f"{si(found.buffer_bytes, 'B')} each, {times:.0f} times the cache"
    if found.workloads:
        band = percent(found.workloads[0].noise_band)
        yield (
            "suite",
            f"version {found.suite_version}; saturated if two doublings gain under {band}",
        )
    yield "software", ", ".join(f"{name} {each}" for name, each in found.software.items())
    if found.saved:
        yield "saved", found.saved


def blocks(found: Benchmark) -> Iterator[Block]:
    yield Words(headline(found), "bold")
    yield Facts(list(facts(found)))
    if found.kernels:
        rated = found.peak_bytes_per_s
        yield Table(
            ["kernel", "bandwidth", "95%", "drift", *["of datasheet"] * bool(rated)],
            [
                [k.kernel, _bandwidth(k.bytes_per_s), _reach(k.window), _drift(k.window)]
                + ([percent(k.bytes_per_s / rated)] if rated else [])
                for k in found.kernels
            ],
        )
    if found.matmuls:
        yield from _matmuls(found)
    if found.shapes:
        yield from _shapes(found)
    if found.workloads:
        header = ["workload", "batch", "samples/s", "95%", "tokens/s", "MFU"]
        yield Table(header, list(map(_workload, found.workloads)))
        yield from (_curve(each) for each in found.workloads if each.curve)
    if found.spreads:
        rows = [
            [each.name, f"{each.slowest}: {found.ranks[each.slowest]}"]
            + [percent(n) for n in (min(each.values) / median(each.values), each.spread, each.cost)]
            for each in found.spreads
        ]
        yield Table(["all devices", "slowest rank", "of median", "spread", "a job loses"], rows, 2)
    windows = [(each.dtype, each.window) for each in found.matmuls]
    windows += [(each.name, each.window) for each in found.workloads]
    yield Facts([(name, said) for name, held in windows if held and (said := _readings(held))])


def _readings(held: Held) -> str:
    values = (held.sm_clock_hz and held.sm_clock_hz / 1e6, held.power_w, held.temperature_c)
    pairs = zip(values, ("MHz", "W", "°C"), strict=True)
    return ", ".join(f"{value:,.0f} {unit}" for value, unit in pairs if value)


def _matmuls(found: Benchmark) -> Iterator[Block]:
    measured = [each for each in found.matmuls if each.window]
    rated = any(each.peak_flops_per_s for each in measured)
    tera = rated or any((each.burst_flops_per_s or 0) >= 1e13 for each in measured)
    unit = 1e12 if tera else 1e9
    rows = []
    for each in measured:
        rates = each.burst_flops_per_s, each.sustained_flops_per_s
        others = (each.published_flops_per_s, each.peak_flops_per_s) if rated else ()
        cells = [_or_none(rate, lambda n: figures(n / unit)) for rate in (*rates, *others)]
        cells[2:2] = _reach(each.window), _drift(each.window)
        rows.append([each.dtype, "×".join(map(str, each.shape)), *cells])
    header = ["TFLOP/s" if tera else "GFLOP/s", "m×n×k", "burst", "sustained", "95%", "drift"]
    yield from [Table(header + ["published", "peak"] * rated, rows, 2)] * bool(rows)
    yield Facts([(e.dtype, f"{e.status}: {e.reason}") for e in found.matmuls if not e.window])


def _shapes(found: Benchmark) -> Iterator[Block]:
    rows = [
        [
            each.components[0].partition(".")[2] or each.components[0],
            each.pass_.replace("_", " "),
            "×".join(map(str, each.shape)) + "*" * (each.shape != each.timed_shape),
            percent(each.share),
            percent(each.flops_per_s / (found.peak_flops_per_s or 1)),
        ]
        for each in found.shapes[:_MOST_SHAPES]
    ]
    yield Table(["the model's costliest", "pass", "m×n×k", "of FLOPs", "of peak"], rows, 3)
    rest = percent(max(0, 1 - sum(each.share for each in found.shapes)))
    said = f"{plural(len(found.shapes), 'shape')} timed. The other {rest} of the FLOPs, such as "
    said += "attention's, are taken at the sustained rate."
    smaller = any(each.shape != each.timed_shape for each in found.shapes[:_MOST_SHAPES])
    yield Words(said + " * was timed smaller, with the same alignment." * smaller, "dim")


def _workload(each: Saturation) -> list[str]:
    return [
        each.name,
        _or_none(each.batch, short),
        _or_none(each.samples_per_s, short),
        _reach(each.window),
        _or_none(each.tokens_per_s, short),
        _or_none(each.mfu, percent),
    ]


def _curve(each: Saturation) -> Table:
    rows = [
        [f"batch {point.batch:,}", short(point.samples_per_s), _or_none(point.mfu, percent)]
        for point in each.curve
    ]
    return Table(
        [f"{each.name}: {_STOPS.get(each.stopped, each.stopped)}", "samples/s", "MFU"], rows
    )
