"""What a benchmark shows to be wrong, and what it adds to other results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from flopsight.analysis.run import Run
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, si, speed
from flopsight.reports.report import Report
from flopsight.reports.results.benchmark import Benchmark, Held

# Sound cards of one kind differ by about 3%, and machines by their cooling and their libraries.
_FAR_BELOW, _SLOW_MEMORY, _SLOW_RANK, _DRIFT = 0.85, 0.6, 0.95, 0.03
_WIDE = 1.1
_CHECK = "Check that nothing else uses it, then its power limit, cooling and clocks."
_STOPS = {
    "time": ("a step became too long for the window", "Give a longer --duration."),
    "max-batch": ("it reached --max-batch", "Raise --max-batch."),
}


def findings(found: Benchmark) -> Iterator[Finding]:
    if not found.complete:
        yield Code.INTERRUPTED.warning(
            "It stopped early. What had finished is kept.", "Run it again."
        )
    yield from _of_matmuls(found)
    own, rated = found.bandwidth_bytes_per_s, found.peak_bytes_per_s
    if own and rated and own < _SLOW_MEMORY * rated:
        share = f"{percent(own / rated)} of the datasheet's {si(rated, 'B/s')}"
        yield Code.BELOW_PUBLISHED.warning(f"Its memory moves {si(own, 'B/s')}, {share}.", _CHECK)
    for each in found.workloads:
        if each.batch is None:
            action = "Raise --max-memory if you gave it, or take a device with more memory."
            yield Code.DOES_NOT_FIT.warning(f"{each.name} does not fit even at batch 1.", action)
        elif (each.mfu or 0) > 1:
            message = f"{each.name} is over the peak, which was probably measured under load."
            yield Code.ABOVE_PEAK.error(message, "Measure again on an idle machine.")
    for stop, (cause, action) in _STOPS.items():
        if names := [each.name for each in found.workloads if each.stopped == stop]:
            message = f"{', '.join(names)}: the batch stopped growing because {cause}, so "
            yield Code.NOT_SATURATED.info(f"{message}a larger one may be faster.", action)
    windows = {each.dtype: each.window for each in found.matmuls}
    windows |= {each.name: each.window for each in found.workloads}
    windows |= {each.kernel: each.window for each in found.kernels}
    if moved := [f"{n} by {w.drift:+.1%}" for n, w in windows.items() if w and _drifts(w)]:
        yield Code.DRIFT.warning(
            f"The rate moved during its window: {', '.join(moved)}. The device was still heating "
            "up, or is shared.",
            "Give a longer --duration, on a machine that does nothing else.",
        )
    if wide := [
        n for n, w in windows.items() if w and w.interval and w.interval[1] > _WIDE * w.rate
    ]:
        message = f"The 95% interval is wider than ±10% for {', '.join(wide)}."
        yield Code.NOISY.warning(message, "Give a longer --duration, on a machine that is idle.")
    slow = [s for s in found.spreads if min(s.values) < _SLOW_RANK * median(s.values)]
    for worst in sorted(slow, key=lambda each: -each.cost)[:1]:
        share = percent(min(worst.values) / median(worst.values))
        yield Code.STRAGGLER.warning(
            f"Rank {worst.slowest} ({found.ranks[worst.slowest]}) holds {share} of the median in "
            f"{worst.name}. A synchronous job loses {percent(worst.cost)} by waiting for it.",
            _CHECK,
        )


def _drifts(held: Held) -> bool:
    return abs(held.drift or 0) > _DRIFT and held.iterations >= 9


def _of_matmuls(found: Benchmark) -> Iterator[Finding]:
    for each in found.matmuls:
        own, published = each.sustained_flops_per_s, each.published_flops_per_s
        if each.status == "wrong":
            yield Code.WRONG_PRODUCT.error(
                f"{each.dtype}: {each.reason}, so there is no rate.",
                "Check for a setting that lowers precision, such as NVIDIA_TF32_OVERRIDE. If there "
                "is none, the device or its library is faulty.",
            )
        elif own and published and own < _FAR_BELOW * published:
            yield Code.BELOW_PUBLISHED.warning(
                f"It sustains {speed(own)} in {each.dtype}, {percent(own / published)} of the "
                f"{speed(published)} that is published for {found.device}.",
                _CHECK,
            )
    for size in dict.fromkeys(each.misaligned for each in found.shapes if each.misaligned):
        alike = [each for each in found.shapes if each.misaligned == size]
        before = sum(each.share / each.flops_per_s for each in alike)
        after = sum(each.share / each.flops_per_s / (each.padded_speedup or 1) for each in alike)
        names = dict.fromkeys(name for each in alike for name in each.components)
        yield Code.BADLY_ALIGNED.finding(
            "warning" if before > 1.1 * after else "info",
            f"{', '.join(names)}: rows of {size:,} are no multiple of 16 bytes, which the fastest "
            f"kernels of a GPU need. At {alike[0].padded:,}, these products ran "
            f"{before / after:.2f} times as fast here.",
            f"Pad that size to {alike[0].padded:,}.",
        )


def check_device(benchmarks: Sequence[Benchmark], device: str | None) -> None:
    for each in benchmarks:
        if device and each.device != device:
            raise InputError(
                f"{each.saved or 'the benchmark'} is of {each.device or each.device_name}, and "
                "the device here is "
                f"{device}. Give a benchmark of the same kind of device."
            )


def matmul_rates(benchmarks: Sequence[Benchmark], dtype: str | None) -> tuple[float, float] | None:
    """The burst and the sustained rate. Of several, the last that was given counts."""
    own = (rate for each in reversed(benchmarks) for rate in each.matmuls if rate.dtype == dtype)
    pairs = ((each.burst_flops_per_s, each.sustained_flops_per_s) for each in own)
    return next(((burst, held) for burst, held in pairs if burst and held), None)


def bandwidth(benchmarks: Sequence[Benchmark]) -> float | None:
    return next(filter(None, (each.bandwidth_bytes_per_s for each in reversed(benchmarks))), None)


def attach_benchmarks(report: Report, run: Run) -> Report:
    """The report with the measured matmul rate in the place of the one that is published."""
    benchmarks = run.benchmarks
    check_device(benchmarks, report.device)
    if (rates := matmul_rates(benchmarks, report.dtype)) is None:
        raise InputError(
            f"the benchmark has no matmul rate for {report.dtype or 'this job'}. Measure one with "
            f"`flopsight bench matmul --dtype {report.dtype or 'bf16'}`, or correct --dtype."
        )
    own = report.model_flops_per_s_per_device
    far = [f for each in benchmarks for f in each.findings if f.code == Code.BELOW_PUBLISHED]
    if own and own > _WIDE * rates[0]:
        message = f"The job's {speed(own)} are over the benchmark's burst of {speed(rates[0])}."
        far.append(
            Code.CEILING_EXCEEDED.warning(message, "Check that both are of the same device.")
        )
    return replace(
        report,
        sustained_peak_flops_per_s=rates[1],
        sustained_peak_basis="measured",
        mfu_vs_sustained_peak=run.mfu_against(rates[1]),
        findings=by_severity([*report.findings, *far]),
    )
