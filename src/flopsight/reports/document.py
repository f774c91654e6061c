"""A result as blocks of plain words, which each renderer lays out in its own way."""

from collections.abc import Iterator, Sequence

from flopsight.core.quantities import figures, si
from flopsight.hardware.device import Device
from flopsight.reports.blocks import Block, Facts, Table, Words
from flopsight.reports.report import Report
from flopsight.reports.result import Gate, Result
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import Compared
from flopsight.reports.results.devices import Devices
from flopsight.reports.results.fleet import Fleet
from flopsight.reports.results.flop_count import Count
from flopsight.reports.results.inference import Fp8Report, Roofline
from flopsight.reports.wording import (
    bench,
    breakdown,
    comparison,
    counters,
    fleet,
    inference,
    summary,
)


def blocks(result: Result) -> list[Block]:
    if isinstance(result, Report):
        found = _report(result)
    elif isinstance(result, Compared):
        found = _compared(result)
    elif isinstance(result, Fleet):
        jobs = [Table(*fleet.jobs(result), left=2)] * bool(result.jobs)
        facts = Facts(list(fleet.facts(result)))
        return [Words(fleet.headline(result), "bold"), facts, *jobs, *fleet.shown(result)]
    elif isinstance(result, Roofline):
        found = inference.roofline(result)
    elif isinstance(result, Fp8Report):
        found = inference.fp8(result)
    elif isinstance(result, Benchmark):
        found = bench.blocks(result)
    elif isinstance(result, Count):
        found = _count(result)
    else:
        assert isinstance(result, Devices)
        found = _devices(result)
    filled = (block for block in found if not (isinstance(block, Facts) and not block.rows))
    return [*filled, *result.findings]


def _gate(gate: Gate | None) -> Iterator[Block]:
    if gate:
        yield Words(f"Gate {'passed' if gate.passed else 'FAILED'}: {gate.message}", "bold")


def _headline(report: Report) -> str:
    if report.serving:
        return inference.headline(report, report.serving)
    if report.mfu is None and report.hardware_counters:
        return counters.headline(report.hardware_counters) or summary.headline(report)
    return summary.headline(report)


def _report(report: Report) -> Iterator[Block]:
    yield Words(_headline(report), "bold")
    yield from _gate(report.gate)
    yield Facts(list(summary.summary(report)))
    yield Facts([*summary.arithmetic(report), *inference.ceiling(report)])
    if report.serving:
        yield from inference.served(report, report.serving)
    yield Facts(list(summary.context(report)))
    yield inference.assumed(report.assumptions)
    if report.totals:
        yield Facts(list(summary.totals(report, report.totals)))
        if report.recorded and len(report.recorded.components) > 1:
            yield Table(*summary.components(report.recorded.components), left=2)
        if lost := [part for part in report.totals.lost_time if part.share >= 0.0005]:
            yield Table(
                ("lost to", "time", "of wall", "cost in MFU points"), map(summary.lost, lost)
            )
    if hardware := report.hardware_counters:
        yield Facts(list(counters.facts(hardware, report.claimed_mfu)))
        if hardware.counters and (ladder := counters.ladder(report, hardware.counters))[1]:
            yield Table(*ladder, left=4)
        if len(hardware.gpus) > 1:
            yield Table(*counters.gpus(hardware.gpus))
    if report.breakdown and report.breakdown.waterfall:
        yield Facts(list(breakdown.facts(report.breakdown)))
        yield Table(*breakdown.waterfall(report.breakdown))
        yield from (Table(*each) for each in breakdown.evidence(report.breakdown))
    if report.peers:
        yield Table(*summary.peers(report), left=3)
        yield Facts(list(summary.peer_sources(report)))
    verdict, standing = report.verdict, report.peer_verdict
    told = any(verdict.message in finding.message for finding in report.findings)
    if report.mfu and verdict.status == "not-judged" and not told:
        yield Words(f"Verdict: {verdict.message}")
    if standing and standing.message not in verdict.message:
        yield Words(f"Peers: {standing.message}")


def _compared(compared: Compared) -> Iterator[Block]:
    yield Words(comparison.headline(compared), "bold")
    yield from _gate(compared.gate)
    yield Facts([("before", compared.before), ("after", compared.after)])
    if compared.changes:
        yield Table(*comparison.changes(compared))
    yield Table(*comparison.checks(compared), left=4)
    if compared.waterfall:
        yield Table(*comparison.moves(compared))


def _count(count: Count) -> Iterator[Block]:
    unit = "token" if count.tokens else "sample"
    each = count.model_flops / (count.tokens or count.sequences)
    yield Words(
        f"{count.model or 'Model'}: {si(each, 'FLOP')}/{unit} by {count.convention}", "bold"
    )
    yield Facts(list(summary.count_basis(count)))
    if count.entries:
        yield Table(*summary.entries(count, unit))
    if count.tokens:
        own = count.model_flops_per_token or 1
        rows = (
            (name, f"{flops:,.0f}", f"{flops / own:.3f}")
            for name, flops in count.flops_per_token_by_convention.items()
        )
        yield Table(("convention", "FLOPs per token", "ratio"), rows)
    if count.verification is not None:
        compared = (
            (line.component, f"{line.reader:,}", f"{line.tracer:,}", summary.difference(line))
            for line in count.verification
        )
        yield Table(("verified", "reader", "tracer", "difference"), compared)
        yield Words("Reader and tracer agree." if count.verified else "Reader and tracer differ.")


def _devices(result: Devices) -> Iterator[Block]:
    if len(result.devices) == 1:
        yield Words(f"{result.devices[0].name} ({result.devices[0].id})", "bold")
        yield Facts(list(summary.device_facts(result.devices[0])))
    else:
        dtypes = ("tf32", "fp16", "bf16", "fp8", "fp4")
        yield Words("Dense peaks of one device, in TFLOP/s", "bold")
        yield Table(
            ("id", *dtypes, "GB", "GB/s"),
            (_device_row(device, dtypes) for device in result.devices),
        )
        yield Words("- the device lacks it   ? no rate is published   * unverified", "dim")
    if result.local and all(device.id != "cpu" for device in result.devices):
        yield Facts([("this machine", summary.local_device(device)) for device in result.local])


def _device_row(device: Device, dtypes: Sequence[str]) -> list[str]:
    def cell(value: float | None, unit: float, fact: str) -> str:
        if value is None:
            return "?" if fact in device.unpublished else "-"
        return figures(value / unit) + "*" * (fact in device.unverified)

    return [
        device.id,
        *(cell(device.peak_flops_per_s.get(dtype), 1e12, dtype) for dtype in dtypes),
        cell(device.memory_bytes, 1e9, "memory_gb"),
        cell(device.bandwidth_bytes_per_s, 1e9, "bandwidth_gbs"),
    ]
