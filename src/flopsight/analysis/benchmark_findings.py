"""What a benchmark shows to be wrong, and what it adds to other results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from flopsight.analysis.run import Run
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, si, speed
from flopsight.planner.calibration import with_device_rates
from flopsight.planner.job import TrainingJob
from flopsight.reports.report import Report
from flopsight.reports.results.benchmark import DTYPES, Benchmark

# Sound cards of one kind differ by about 3%, and machines by their cooling and their libraries.
_LEAST_SHARE_OF_PUBLISHED = 0.85
_LEAST_SHARE_OF_BANDWIDTH = 0.6
_LEAST_SHARE_OF_MEDIAN_RANK = 0.95
_MOST_DRIFT = 0.03
_MARGIN = 1.1
_CHECK_DEVICE = (
    "Check that nothing else uses the device, then check its power limit, cooling and clocks."
)
_EARLY_STOPS = {
    "time": ("a step became too long for the timing window", "Give a longer --duration."),
    "max-batch": ("it reached --max-batch", "Raise --max-batch."),
}


def findings(benchmark: Benchmark) -> Iterator[Finding]:
    """All that a benchmark shows to be wrong, with the device or with the measurement."""
    if not benchmark.complete:
        yield Code.INTERRUPTED.warning(
            "The benchmark stopped early. The measurements that had finished are kept.",
            "Run it again.",
        )
    yield from _matmul_findings(benchmark)
    yield from _alignment_findings(benchmark)
    measured, rated = benchmark.bandwidth_bytes_per_s, benchmark.peak_bytes_per_s
    if measured and rated and measured < _LEAST_SHARE_OF_BANDWIDTH * rated:
        share = f"{percent(measured / rated)} of the datasheet's {si(rated, 'B/s')}"
        message = f"The device's memory bandwidth is {si(measured, 'B/s')}, {share}."
        yield Code.BELOW_PUBLISHED.warning(message, _CHECK_DEVICE)
    yield from _workload_findings(benchmark)
    yield from _timing_findings(benchmark)
    yield from _straggler_findings(benchmark)


def _matmul_findings(benchmark: Benchmark) -> Iterator[Finding]:
    for matmul in benchmark.matmuls:
        measured, published = matmul.sustained_flops_per_s, matmul.published_flops_per_s
        if matmul.status == "wrong":
            yield Code.WRONG_PRODUCT.error(
                f"{matmul.dtype}: {matmul.reason}, so there is no rate.",
                "Check for a setting that lowers precision, such as NVIDIA_TF32_OVERRIDE. If there "
                "is none, the device or its library is faulty.",
            )
        elif measured and published and measured < _LEAST_SHARE_OF_PUBLISHED * published:
            yield Code.BELOW_PUBLISHED.warning(
                f"The device sustains {speed(measured)} in {matmul.dtype}, "
                f"{percent(measured / published)} of the {speed(published)} that is published for "
                f"{benchmark.device}.",
                _CHECK_DEVICE,
            )


def _alignment_findings(benchmark: Benchmark) -> Iterator[Finding]:
    for size in dict.fromkeys(shape.misaligned for shape in benchmark.shapes if shape.misaligned):
        shapes = [shape for shape in benchmark.shapes if shape.misaligned == size]
        time = sum(each.share / each.flops_per_s for each in shapes)
        padded_time = sum(s.share / s.flops_per_s / (s.padded_speedup or 1) for s in shapes)
        names = dict.fromkeys(name for shape in shapes for name in shape.components)
        yield Code.BADLY_ALIGNED.finding(
            "warning" if time > 1.1 * padded_time else "info",
            f"{', '.join(names)}: rows of {size:,} are not a multiple of 16 bytes, which the "
            f"fastest kernels of a GPU need. Padded to {shapes[0].padded:,}, these matmuls ran "
            f"{time / padded_time:.2f} times as fast here.",
            f"Pad that size to {shapes[0].padded:,}.",
        )


def _workload_findings(benchmark: Benchmark) -> Iterator[Finding]:
    for workload in benchmark.workloads:
        if workload.batch is None:
            message = f"{workload.name} does not fit even at batch 1."
            action = "Raise --max-memory if you gave it, or use a device with more memory."
            yield Code.DOES_NOT_FIT.warning(message, action)
        elif (workload.mfu or 0) > 1:
            message = (
                f"{workload.name} ran faster than the peak, which was probably measured under load."
            )
            yield Code.ABOVE_PEAK.error(message, "Measure again on an idle machine.")
    for stop, (cause, action) in _EARLY_STOPS.items():
        if names := [each.name for each in benchmark.workloads if each.stopped == stop]:
            message = f"{', '.join(names)}: the batch stopped growing because {cause}, so "
            yield Code.NOT_SATURATED.info(f"{message}a larger one may be faster.", action)


def _timing_findings(benchmark: Benchmark) -> Iterator[Finding]:
    windows = {each.dtype: each.window for each in benchmark.matmuls}
    windows |= {each.name: each.window for each in benchmark.workloads}
    windows |= {each.kernel: each.window for each in benchmark.kernels}
    drifting, noisy = [], []
    for name, window in windows.items():
        if window and abs(window.drift or 0) > _MOST_DRIFT and window.iterations >= 9:
            drifting.append(f"{name} by {window.drift:+.1%}")
        if window and window.interval and window.interval[1] > _MARGIN * window.rate:
            noisy.append(name)
    if drifting:
        yield Code.DRIFT.warning(
            f"The rate changed while it was measured: {', '.join(drifting)}. The device was still "
            "heating up, or is shared.",
            "Give a longer --duration, on a machine that is idle.",
        )
    if noisy:
        message = f"The 95% interval is wider than ±10% for {', '.join(noisy)}."
        yield Code.NOISY.warning(message, "Give a longer --duration, on a machine that is idle.")


def _straggler_findings(benchmark: Benchmark) -> Iterator[Finding]:
    uneven = [
        spread
        for spread in benchmark.spreads
        if min(spread.values) < _LEAST_SHARE_OF_MEDIAN_RANK * median(spread.values)
    ]
    if worst := max(uneven, key=lambda spread: spread.cost, default=None):
        share = percent(min(worst.values) / median(worst.values))
        yield Code.STRAGGLER.warning(
            f"Rank {worst.slowest} ({benchmark.ranks[worst.slowest]}) sustains {share} of the "
            f"median rate in {worst.name}. A synchronous job loses {percent(worst.cost)} by "
            "waiting for it.",
            _CHECK_DEVICE,
        )


def check_device(benchmarks: Sequence[Benchmark], device: str | None) -> None:
    """Refuse a benchmark of another kind of device."""
    for benchmark in benchmarks:
        if device and benchmark.device != device:
            raise InputError(
                f"{benchmark.saved or 'the benchmark'} was measured on "
                f"{benchmark.device or benchmark.device_name}, but the device here is {device}. "
                "Give a benchmark of the same kind of device."
            )


def matmul_rates(benchmarks: Sequence[Benchmark], dtype: str | None) -> tuple[float, float] | None:
    """The burst and the sustained rate. Of several, the last that was given counts."""
    for benchmark in reversed(benchmarks):
        for matmul in benchmark.matmuls:
            if matmul.dtype == dtype and matmul.burst_flops_per_s and matmul.sustained_flops_per_s:
                return matmul.burst_flops_per_s, matmul.sustained_flops_per_s
    return None


def bandwidth(benchmarks: Sequence[Benchmark]) -> float | None:
    return next(filter(None, (each.bandwidth_bytes_per_s for each in reversed(benchmarks))), None)


def with_benchmarks(job: TrainingJob, benchmarks: Sequence[Benchmark]) -> TrainingJob:
    """The planner's job, with the measured rates in the place of the assumed ones."""
    rates = {dtype: matmul_rates(benchmarks, dtype) for dtype in DTYPES}
    sustained = {dtype: measured[1] for dtype, measured in rates.items() if measured}
    return with_device_rates(job, sustained, bandwidth(benchmarks))


def attach_benchmarks(report: Report, run: Run) -> Report:
    """The report with the measured matmul rate in the place of the one that is published."""
    benchmarks = run.benchmarks
    check_device(benchmarks, report.device)
    if (rates := matmul_rates(benchmarks, report.dtype)) is None:
        raise InputError(
            f"the benchmark has no matmul rate for {report.dtype or 'this job'}. Measure one with "
            f"`flopsight bench matmul --dtype {report.dtype or 'bf16'}`, or correct --dtype."
        )
    burst, sustained = rates
    job_rate = report.model_flops_per_s_per_device
    warnings = [f for each in benchmarks for f in each.findings if f.code == Code.BELOW_PUBLISHED]
    if job_rate and job_rate > _MARGIN * burst:
        message = (
            f"The job's {speed(job_rate)} is above the benchmark's burst rate of {speed(burst)}."
        )
        warnings.append(
            Code.CEILING_EXCEEDED.warning(
                message, "Check that the job and the benchmark ran on the same kind of device."
            )
        )
    return replace(
        report,
        sustained_peak_flops_per_s=sustained,
        sustained_peak_basis="measured",
        mfu_vs_sustained_peak=run.mfu_against(sustained),
        findings=by_severity([*report.findings, *warnings]),
    )
