"""The ceiling of a workload."""

from dataclasses import replace
from typing import Annotated

from flopsight.analysis import benchmark_findings, roofline_verdict
from flopsight.analysis.flop_totals import choose_convention, count_findings, peak_for_ledger
from flopsight.api.hardware_options import HardwareOptions, read_benchmarks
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
from flopsight.api.storage import ByteOptions
from flopsight.api.subject import Subject
from flopsight.api.workload import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.finding import by_severity
from flopsight.core.footprint import Bytes
from flopsight.core.measures import Span
from flopsight.core.quantities import optional
from flopsight.counting.framework_rules import convention_name
from flopsight.planner.roofline import MOST_BATCH, Roof
from flopsight.reports.results.inference import Roofline

_USUAL_LENGTH = 2048
_BATCHES = (1, 4, 16, 32, 64, 128, 256, 1024)
_LENGTHS = (128, 2048, 8192, 32768)


@with_options
def roofline(
    model: ModelSource = None,
    *,
    batch: Annotated[Number, Option("N", "sequences in one pass (default: 1)")] = None,
    num_devices: Annotated[
        Number, Option("N", "devices that share one copy of the model", aliases=("-n",))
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
    size = optional(quantities.count, batch, "--batch") or 1
    if size > MOST_BATCH:
        raise InputError(f"--batch is over the limit of {MOST_BATCH:,}. Lower it.")
    of_bytes = ByteOptions.among(options)
    asked = WorkloadOptions.among({**options, "phase": options.get("phase") or "decode"})
    subject, decode, said = Subject(model, options), asked.unsized().phase == "decode", []
    if decode and str(asked.context).strip() == "0":
        asked = replace(asked, context=1)
    longest = subject.source.max_len if subject.source else None
    if assumed := not subject.workload(asked).spans:
        usual = min(longest or _USUAL_LENGTH, _USUAL_LENGTH)
        asked = replace(asked, context=usual) if decode else replace(asked, seq_len=usual)
    workload = subject.workload(asked, size)
    ledger = subject.with_bytes(subject.ledger(workload))
    assert ledger.footprint
    if subject.source and subject.source.sample:
        raise InputError(f"{ledger.name} takes no tokens, so it has no roofline here.")
    sized = bool(ledger.footprint.caches or not decode)
    if assumed and sized:
        said.append(
            f"Sequences have {usual:,} tokens. Give --{'context' if decode else 'seq-len'}."
        )
    if workload.phase == "train":
        said.append("Training holds AdamW's state, unsharded. Activations are not counted.")

    held = read_benchmarks(bench)
    peak = HardwareOptions(device, dtype, peak_tflops, devices_file).peak(held)
    benchmark_findings.check_device(held, peak.device)
    if not (memory := of_bytes.memory(peak, held, devices_file)):
        raise InputError(
            f"{roofline_verdict.NO_BANDWIDTH.message} {roofline_verdict.NO_BANDWIDTH.action}"
        )
    devices = optional(quantities.count, num_devices, "--num-devices")
    tp = replace(of_bytes, tp=of_bytes.tp or devices).degree(devices, ledger)
    if devices not in (None, tp):
        raise InputError("a roofline is of one copy of the model. Give --tp without --num-devices.")
    storage = of_bytes.storage(subject, peak.dtype, workload)
    counts = workload.counts(ledger.measures())
    peak = peak_for_ledger(peak, ledger, counts)
    chosen = choose_convention(ledger, counts, convention and convention_name(convention))
    roof = Roof(
        ledger=ledger,
        storage=storage,
        tp=tp,
        flops_per_s=peak.flops_per_s,
        memory=memory,
        convention=chosen,
    )
    point, span = roof.point(workload.spans), max(workload.spans, key=sum)
    rates, bandwidth = (
        benchmark_findings.matmul_rates(held, peak.dtype),
        benchmark_findings.bandwidth(held),
    )
    if held and not (rates or bandwidth):
        raise InputError(f"the benchmark has no bandwidth, and no rate for {peak.dtype}.")
    real = roof.at(rates and rates[1], bandwidth).point(workload.spans) if held else None

    own = span.past + 1 if decode else span.new
    lengths = sorted({own, *(n for n in _LENGTHS if sized and n <= (longest or n))})
    spans = (Span(1, n - 1, span.other) if decode else span._replace(new=n) for n in lengths)
    sweep = [roof.point({each: n}) for each in spans for n in sorted({size, *_BATCHES})]
    findings = [
        *roofline_verdict.too_large(point),
        *count_findings(ledger, chosen, chosen),
        *peak.findings,
    ]
    return Roofline(
        **vars(point if sized else replace(point, context=None)),
        findings=by_severity(findings),
        model=ledger.name,
        params=ledger.params,
        phase=ledger.phase,
        convention=chosen or "",
        device=peak.device,
        device_name=peak.device_name,
        num_devices=tp,
        dtype=peak.dtype,
        weight_bits=Bytes(ledger.footprint, storage).mean_bits(),
        cache_bits=storage.cache_bits,
        peak_flops_per_s=peak.flops_per_s,
        peak_basis=peak.basis,
        bandwidth_bytes_per_s=memory.bytes_per_s,
        bandwidth_basis=memory.basis,
        ridge_flops_per_byte=peak.flops_per_s / memory.bytes_per_s,
        compute_bound_batch=roof.compute_bound_batch(span),
        held_weight_bytes=roof.held_weights(),
        capacity_bytes=memory.size_bytes,
        max_batch=roof.max_batch(span),
        measured_mfu_ceiling=real.flops / real.step_time_s / peak.flops_per_s if real else None,
        measured_tokens_per_s_ceiling=real.tokens_per_s_ceiling if real else None,
        sweep=tuple(each if sized else replace(each, context=None) for each in sweep),
        assumptions=(*said, *ledger.footprint.assumptions),
    )
