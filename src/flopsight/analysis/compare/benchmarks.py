"""Two benchmarks side by side. Only the same work is compared."""

from collections.abc import Iterator
from dataclasses import replace
from math import hypot
from statistics import geometric_mean

from flopsight.analysis import gates
from flopsight.analysis.compare.changes import change_of, findings_of_sides, outcome
from flopsight.analysis.compare.checks import DIFFERS, SAME
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import BasisCheck, ComparisonResult
from flopsight.reports.results.gate import Gate
from flopsight.reports.results.noise import Noise

_NO_VERDICT_CODES = (Code.WRONG_PRODUCT, Code.DOES_NOT_FIT, Code.INTERRUPTED)
_DOUBTS = {
    "precision": Code.PRECISION_DIFFERS.warning(
        "The models ran in different precisions.", "Give both the same --dtype."
    ),
    "window": Code.WINDOW_DIFFERS.warning(
        "A longer measurement heats the device more, which lowers its rate.",
        "Give the same --duration.",
    ),
}


def _figures(benchmark: Benchmark, other: Benchmark) -> dict[str, tuple[float, Noise | None]]:
    """The figures to set against `other`, with their noise. Names are like `json_key.subject`."""
    figures: dict[str, tuple[float, Noise | None]] = {}
    if benchmark.kernels:
        best = max(benchmark.kernels, key=lambda kernel: kernel.bytes_per_s)
        figures["bandwidth_bytes_per_s"] = best.bytes_per_s, best.window.noise
    for rate in sorted(benchmark.matmuls, key=lambda rate: rate.dtype not in ("bf16", "fp16")):
        if rate.window and rate.burst_flops_per_s:
            figures[f"sustained_flops_per_s.{rate.dtype}"] = rate.window.rate, rate.window.noise
            figures[f"burst_flops_per_s.{rate.dtype}"] = rate.burst_flops_per_s, None
    if benchmark.mfu_ceiling and benchmark.model == other.model:
        figures["mfu_ceiling"] = benchmark.mfu_ceiling, None

    in_other = {(each.name, each.seq_len, each.params) for each in other.workloads if each.window}
    shared = [w for w in benchmark.workloads if (w.name, w.seq_len, w.params) in in_other]
    windows = {each.name: each.window for each in shared if each.window}
    if len(windows) > 1:
        noises = [window.noise for window in windows.values() if window.noise]
        mean_noise = Noise(
            relative_error=hypot(*(each.relative_error for each in noises)) / len(windows),
            stretches=min((each.stretches for each in noises), default=2),
        )
        mean_rate = geometric_mean(max(window.rate, 1e-30) for window in windows.values())
        figures["samples_per_s.geometric mean"] = mean_rate, mean_noise
    return figures | {f"samples_per_s.{name}": (w.rate, w.noise) for name, w in windows.items()}


def _settings(benchmark: Benchmark) -> dict[str, str]:
    settings = {"device": benchmark.device_name, "ranks": f"{benchmark.num_devices:,}"}
    if benchmark.kind == "model":
        settings |= {"suite": str(benchmark.suite_version), "precision": benchmark.dtype}
    return settings | {"window": duration(benchmark.duration_s), **benchmark.software}


def _checks(a: Benchmark, b: Benchmark) -> Iterator[BasisCheck]:
    before, after = _settings(a), _settings(b)
    for name in before | after:
        old, new = before.get(name), after.get(name)
        yield BasisCheck(name=name, status=SAME if old == new else DIFFERS, before=old, after=new)


def compare(a: Benchmark, b: Benchmark, names: tuple[str, str]) -> ComparisonResult:
    """The change from `a` to `b` in each figure that both measured."""
    if a.kind != b.kind:
        raise InputError(f"one is `bench {a.kind}` and one `bench {b.kind}`. Give two of one kind.")
    if a.suite_version != b.suite_version:
        raise InputError(
            f"the suites are versions {a.suite_version} and {b.suite_version}, which are not the "
            "same work. Measure both devices with one release of flopsight."
        )
    before, after = _figures(a, b), _figures(b, a)
    changes = []
    for name in filter(after.__contains__, before):
        (old, old_noise), (new, new_noise) = before[name], after[name]
        if not (old > 0 and new > 0):
            raise InputError(f"{name} is no rate in one of the benchmarks. Measure it again.")
        changes.append(change_of(name, old, new, old_noise, new_noise))
    if not changes:
        raise InputError(
            "the two benchmarks measured nothing in common. Give both the same --dtype, --model "
            "and --seq-len."
        )
    checks = tuple(_checks(a, b))
    differing = [check.name for check in checks if check.status == DIFFERS]
    doubts = [finding for name, finding in _DOUBTS.items() if name in differing]
    doubts += findings_of_sides(a.findings, b.findings)
    return ComparisonResult(
        findings=tuple(doubts),
        before=names[0],
        after=names[1],
        comparable="precision" not in differing,
        convention=None,
        checks=checks,
        metric=changes[0].name,
        change=changes[0].change,
        interval=changes[0].interval,
        outcome=outcome(changes[0]),
        changes=tuple(changes),
        waterfall=(),
    )


def gate(compared: ComparisonResult, after: Benchmark, most: float) -> Gate:
    """The gate of --max-regression, on the sustained figure that surely lost the most."""
    if fault := next((f for f in after.findings if f.code in _NO_VERDICT_CODES), None):
        raise InputError(f"--max-regression cannot judge {compared.after}: {fault.message}")
    sustained = [change for change in compared.changes if change.interval] or compared.changes
    worst = min(sustained, key=lambda change: (outcome(change) != "worse", change.change))
    by_worst = replace(compared, metric=worst.name, change=worst.change, outcome=outcome(worst))
    result = gates.max_regression_gate(by_worst, most)
    return replace(result, message=f"{worst.name}: {result.message}")
