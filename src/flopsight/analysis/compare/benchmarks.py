"""Two benchmarks side by side. Only the same work is compared."""

from collections.abc import Iterator
from dataclasses import replace
from math import hypot
from statistics import geometric_mean

from flopsight.analysis import gates, noise
from flopsight.analysis.compare.changes import outcome
from flopsight.analysis.compare.checks import DIFFERS, SAME
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration
from flopsight.reports.report import Noise
from flopsight.reports.result import Gate
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import Change, Check, Compared

Figures = dict[str, tuple[float, Noise | None]]

_SAMPLES, _MEAN = "samples_per_s", "geometric mean"
_DOUBTS = {
    "precision": Code.PRECISION_DIFFERS.warning(
        "The models ran in unlike precisions.", "Give both the same --dtype."
    ),
    "window": Code.WINDOW_DIFFERS.warning(
        "A longer window finds more heat, and a lower rate.", "Give the same --duration."
    ),
}


def _figures(found: Benchmark, other: Benchmark) -> Figures:
    """Each is named by its JSON key, a point, and what it is of."""
    figures: Figures = {}
    if found.kernels:
        best = max(found.kernels, key=lambda each: each.bytes_per_s)
        figures["bandwidth_bytes_per_s"] = best.bytes_per_s, best.window.noise
    for rate in sorted(found.matmuls, key=lambda each: each.dtype not in ("bf16", "fp16")):
        if rate.window and rate.burst_flops_per_s:
            figures[f"sustained_flops_per_s.{rate.dtype}"] = rate.window.rate, rate.window.noise
            figures[f"burst_flops_per_s.{rate.dtype}"] = rate.burst_flops_per_s, None
    if found.mfu_ceiling and found.model == other.model:
        figures["mfu_ceiling"] = found.mfu_ceiling, None
    theirs = {(each.name, each.seq_len, each.params) for each in other.workloads if each.window}
    shared = [each for each in found.workloads if (each.name, each.seq_len, each.params) in theirs]
    windows = {each.name: each.window for each in shared if each.window}
    if len(windows) > 1:
        errors = [each.noise for each in windows.values() if each.noise]
        scatter = Noise(
            relative_error=hypot(*(each.relative_error for each in errors)) / len(windows),
            stretches=min((each.stretches for each in errors), default=2),
        )
        figures[f"{_SAMPLES}.{_MEAN}"] = (
            geometric_mean(max(w.rate, 1e-30) for w in windows.values()),
            scatter,
        )
    return figures | {f"{_SAMPLES}.{name}": (w.rate, w.noise) for name, w in windows.items()}


def _checks(a: Benchmark, b: Benchmark) -> Iterator[Check]:
    def facts(found: Benchmark) -> dict[str, str]:
        own = {"device": found.device_name, "ranks": f"{found.num_devices:,}"}
        if found.kind == "model":
            own |= {"suite": str(found.suite_version), "precision": found.dtype}
        return own | {"window": duration(found.duration_s), **found.software}

    before, after = facts(a), facts(b)
    for name in before | after:
        old, new = before.get(name), after.get(name)
        yield Check(name=name, status=SAME if old == new else DIFFERS, before=old, after=new)


def compare(a: Benchmark, b: Benchmark, names: tuple[str, str]) -> Compared:
    if a.kind != b.kind:
        raise InputError(f"one is `bench {a.kind}` and one `bench {b.kind}`. Give two of one kind.")
    if a.suite_version != b.suite_version:
        raise InputError(
            f"the suites are versions {a.suite_version} and {b.suite_version}, which are not the "
            "same work. Measure both devices with one release of flopsight."
        )
    before, after, changes = _figures(a, b), _figures(b, a), []
    for name in filter(after.__contains__, before):
        (old, old_noise), (new, new_noise) = before[name], after[name]
        if not (old > 0 and new > 0):
            raise InputError(f"{name} is no rate in one of the benchmarks. Measure it again.")
        reach = noise.interval(new / old, old_noise, new_noise)
        interval = reach and (reach[0] - 1, reach[1] - 1)
        changes.append(
            Change(name=name, before=old, after=new, change=new / old - 1, interval=interval)
        )
    if not changes:
        raise InputError(
            "the two benchmarks measured nothing in common. Give both the same --dtype, --model "
            "and --seq-len."
        )
    checks = tuple(_checks(a, b))
    differing = [check.name for check in checks if check.status == DIFFERS]
    doubts = [finding for name, finding in _DOUBTS.items() if name in differing]
    doubts += (
        replace(f, message=f"{name}: {f.message}")
        for name, side in zip(names, (a, b), strict=True)
        for f in side.findings
    )
    return Compared(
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


def gate(compared: Compared, after: Benchmark, most: float) -> Gate:
    """It judges the sustained figure that lost most for sure."""
    if faults := [
        f
        for f in after.findings
        if f.code in (Code.WRONG_PRODUCT, Code.DOES_NOT_FIT, Code.INTERRUPTED)
    ]:
        raise InputError(f"--max-regression cannot judge {compared.after}: {faults[0].message}")
    held = [each for each in compared.changes if each.interval] or compared.changes
    worst = min(held, key=lambda each: (outcome(each) != "worse", each.change))
    own = replace(compared, metric=worst.name, change=worst.change, outcome=outcome(worst))
    found = gates.most_regression(own, most)
    return replace(found, message=f"{worst.name}: {found.message}")
