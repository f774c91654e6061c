"""`roofline`: the highest MFU that a workload could reach on a device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from flopsight.analysis import benchmark_findings, roofline_verdict
from flopsight.api.given_model import GivenModel
from flopsight.api.hardware_options import HardwareOptions, read_benchmarks
from flopsight.api.memory_options import MemoryOptions, devices_per_copy
from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.shared import (
    Benchmarks,
    Convention,
    DeviceName,
    DevicesFile,
    Dtype,
    ModelSource,
    Number,
    PassKeywords,
    PeakTflops,
    Unpack,
)
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.device_bytes import DeviceBytes
from flopsight.core.errors import InputError
from flopsight.core.finding import by_severity
from flopsight.core.measures import Span
from flopsight.core.quantities import optional
from flopsight.core.workload import Workload
from flopsight.counting.flop_totals import choose_convention, count_findings, peak_for_ledger
from flopsight.counting.framework_rules import convention_name
from flopsight.planner.roofline import MOST_BATCH, RooflineModel
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.inference import PassLimits, Roofline

_DEFAULT_LENGTH = 2048
_SWEPT_BATCHES = (1, 4, 16, 32, 64, 128, 256, 1024)
_SWEPT_LENGTHS = (128, 2048, 8192, 32768)


@with_options
def roofline(
    model: ModelSource = None,
    *,
    batch: Annotated[
        Number, Option("N", "the number of sequences in one pass (default: 1)")
    ] = None,
    num_devices: Annotated[
        Number, Option("N", "the number of devices that serve the model together", aliases=("-n",))
    ] = None,
    device: DeviceName = None,
    dtype: Dtype = None,
    peak_tflops: PeakTflops = None,
    devices_file: DevicesFile = None,
    bench: Benchmarks = None,
    convention: Convention = None,
    **options: Unpack[PassKeywords],
) -> Roofline:
    """The highest MFU that a workload could reach, what bounds it, and whether it fits.

    Bad input raises `InputError`.
    """
    batch_size = optional(quantities.count, batch, "--batch") or 1
    if batch_size > MOST_BATCH:
        raise InputError(f"--batch is over the limit of {MOST_BATCH:,}. Lower it.")
    memory_options = MemoryOptions.read(options)
    given_model = GivenModel(model, options)
    workload, assumed_len = _workload(given_model, WorkloadOptions.read(options), batch_size)
    ledger = given_model.with_bytes(given_model.ledger(workload))
    assert ledger.footprint
    if given_model.tokenless_sample:
        raise InputError(f"{ledger.name} takes no tokens, so it has no roofline here.")
    # Without a cache, a step of decode costs the same at any context.
    length_matters = bool(ledger.footprint.caches) or workload.phase != "decode"

    benchmarks = read_benchmarks(bench)
    hardware = HardwareOptions.read(device, dtype, peak_tflops, devices_file)
    peak = hardware.peak(benchmarks)
    benchmark_findings.check_device(benchmarks, peak.device)
    memory = memory_options.device_memory(peak, benchmarks, devices_file)
    if memory is None:
        no_bandwidth = roofline_verdict.NO_BANDWIDTH
        raise InputError(f"{no_bandwidth.message} {no_bandwidth.action}")
    devices = hardware.count_devices(num_devices)
    tp = devices_per_copy(memory_options.tp or devices, devices, ledger)
    if num_devices is not None and devices != tp:
        raise InputError(
            "a roofline describes one copy of the model. Give --tp without --num-devices."
        )
    storage = memory_options.storage(given_model, peak.dtype, workload)
    counts = workload.counts(ledger.measures())
    peak = peak_for_ledger(peak, ledger, counts)
    convention = choose_convention(ledger, counts, convention and convention_name(convention))
    roof = RooflineModel(
        ledger=ledger,
        storage=storage,
        tp=tp,
        flops_per_s=peak.flops_per_s,
        memory=memory,
        convention=convention,
    )

    point = roof.point(workload.spans)
    measured = _measured_point(roof, workload, benchmarks, peak.dtype)
    measured_mfu = measured.flops / measured.step_time_s / peak.flops_per_s if measured else None
    longest_span = max(workload.spans, key=sum)
    other_lengths = [n for n in _SWEPT_LENGTHS if n <= (given_model.max_len or n)]
    if not length_matters:
        other_lengths = []
    sweep = _sweep(roof, longest_span, other_lengths, batch_size)
    findings = [
        *roofline_verdict.does_not_fit_findings(point),
        *count_findings(ledger, convention, convention),
        *peak.findings,
    ]
    if not length_matters:
        point = replace(point, context=None)
        sweep = [replace(swept, context=None) for swept in sweep]
    assumptions = _assumptions(workload, assumed_len if length_matters else None)
    return Roofline(
        **vars(point),
        findings=by_severity(findings),
        model=ledger.name,
        params=ledger.params,
        phase=ledger.phase,
        convention=convention or "",
        device=peak.device,
        device_name=peak.device_name,
        num_devices=tp,
        dtype=peak.dtype,
        weight_bits=DeviceBytes(ledger.footprint, storage).mean_bits(),
        cache_bits=storage.cache_bits,
        peak_flops_per_s=peak.flops_per_s,
        peak_basis=peak.basis,
        bandwidth_bytes_per_s=memory.bytes_per_s,
        bandwidth_basis=memory.basis,
        ridge_flops_per_byte=peak.flops_per_s / memory.bytes_per_s,
        compute_bound_batch=roof.compute_bound_batch(longest_span),
        held_weight_bytes=roof.held_weights(),
        capacity_bytes=memory.size_bytes,
        max_batch=roof.max_batch(longest_span),
        measured_mfu_ceiling=measured_mfu,
        measured_tokens_per_s_ceiling=measured.tokens_per_s_ceiling if measured else None,
        sweep=tuple(sweep),
        assumptions=(*assumptions, *ledger.footprint.assumptions),
    )


def _workload(
    model: GivenModel, options: WorkloadOptions, batch: int
) -> tuple[Workload, int | None]:
    """The workload, which is decode by default, and the length that was assumed, if one was."""
    options = options._replace(phase=options.phase or "decode")
    if options.phase == "decode" and options.context == 0:
        options = options._replace(context=1)
    workload = model.workload(options, batch)
    if workload.spans:
        return workload, None
    length = min(model.max_len or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    if options.phase == "decode":
        return model.workload(options._replace(context=length), batch), length
    return model.workload(options._replace(seq_len=length), batch), length


def _assumptions(workload: Workload, assumed_len: int | None) -> list[str]:
    assumptions = []
    if assumed_len:
        option = "--context" if workload.phase == "decode" else "--seq-len"
        assumptions.append(f"Sequences have {assumed_len:,} tokens. If not, give {option}.")
    if workload.phase == "train":
        assumptions.append(
            "Training memory includes AdamW's state, unsharded. Activations are not counted."
        )
    return assumptions


def _measured_point(
    roof: RooflineModel, workload: Workload, benchmarks: Sequence[Benchmark], dtype: str
) -> PassLimits | None:
    """The ceiling at the benchmarks' sustained rates, in place of the datasheet's."""
    if not benchmarks:
        return None
    rates = benchmark_findings.matmul_rates(benchmarks, dtype)
    bandwidth = benchmark_findings.bandwidth(benchmarks)
    if not (rates or bandwidth):
        raise InputError(f"the benchmark has no bandwidth, and no rate for {dtype}.")
    return roof.at(rates[1] if rates else None, bandwidth).point(workload.spans)


def _sweep(
    roof: RooflineModel, span: Span, other_lengths: list[int], batch: int
) -> list[PassLimits]:
    """The ceiling at the workload's own length and batch, and at others around them."""
    if roof.ledger.phase == "decode":
        spans = [Span(1, n - 1, span.other) for n in sorted({span.past + 1, *other_lengths})]
    else:
        spans = [span._replace(new=n) for n in sorted({span.new, *other_lengths})]
    batches = sorted({batch, *_SWEPT_BATCHES})
    return [roof.point({swept: size}) for swept in spans for size in batches]
