"""MFU from numbers that the user has, or throughput from an MFU."""

from dataclasses import replace
from typing import Annotated, NamedTuple

from flopsight.analysis.peers import placed
from flopsight.analysis.utilization import Evidence, score
from flopsight.api.options.declaration import Option, Section, with_options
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
from flopsight.bench.peak import resolve_peak
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.finding import by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger, Rate
from flopsight.core.measures import FLOPS, SEQUENCES, TOKENS, Counts, divide
from flopsight.core.quantities import optional, short
from flopsight.counting.framework_rules import convention_name
from flopsight.reports.result import Report

_SPEED, _QUESTIONS = Section("speed"), Section("questions")
_AGREE = 0.01
_OF_A_MEASURED_SPEED = (Code.ABOVE_BAND, Code.BELOW_BAND, Code.BELOW_CEILING)
_LEAST_LIKELY_MFU = 1e-4
_IMPLAUSIBLE = Code.IMPLAUSIBLY_LOW.warning(
    message="MFU is under 0.01%. An input is probably in the wrong unit.",
    action="Check that --params has its suffix (70B, not 70), that --tokens is for all devices, "
    "and that --step-time is in seconds.",
)


class _Pace(NamedTuple):
    step_tokens: float | None
    tokens_per_s: float | None


@with_options
def calc(
    model: ModelSource = None,
    *,
    step_time: Annotated[
        Number, Option("S", "the time of one step, with loader and optimizer: 6.2, 6200ms", _SPEED)
    ] = None,
    tokens: Annotated[
        Number, Option("N", "real tokens in a step, on all devices: 4M, 4Mi", _SPEED)
    ] = None,
    global_batch: Annotated[
        Number, Option("N", "sequences in a step, on all devices", _SPEED, aliases=("--batch",))
    ] = None,
    micro_batch: Annotated[
        Number, Option("N", "sequences in one pass on one device", _SPEED)
    ] = None,
    tokens_per_s: Annotated[
        Number, Option("X", "tokens a second, on all devices together", _SPEED)
    ] = None,
    tflops: Annotated[
        Number, Option("X", "the model TFLOP/s that one device achieves", _SPEED)
    ] = None,
    num_devices: Annotated[
        Number, Option("N", "devices in the job (default: 1)", _SPEED, aliases=("-n",))
    ] = None,
    target_mfu: Annotated[
        Number, Option("X", "solve for the speed at this MFU: 40%", _QUESTIONS, aliases=("--mfu",))
    ] = None,
    token_budget: Annotated[
        Number, Option("N", "give the days to train on this many tokens", _QUESTIONS)
    ] = None,
    claimed_mfu: Annotated[
        Number, Option("X", "explain someone else's MFU for the same run", _QUESTIONS)
    ] = None,
    device: DeviceName = None,
    dtype: Dtype = None,
    peak_tflops: PeakTflops = None,
    devices_file: DevicesFile = None,
    bench: Benchmarks = None,
    convention: Convention = None,
    **options: Unpack[PassKeywords],
) -> Report:
    """MFU from a speed that you have measured, or the speed at a given MFU.

    Bad input raises `InputError`.
    """
    step_s = optional(quantities.seconds, step_time, "--step-time")
    step_tokens = optional(quantities.amount, tokens, "--tokens")
    rate = optional(quantities.amount, tokens_per_s, "--tokens-per-s")
    batch = optional(quantities.count, global_batch, "--global-batch")
    micro = optional(quantities.count, micro_batch, "--micro-batch")
    achieved = optional(quantities.tflops, tflops, "--tflops")
    target = optional(quantities.ratio, target_mfu, "--target-mfu")
    if target and target > 1:
        raise InputError(f"--target-mfu is {target:.0%}, and no device exceeds its peak. Lower it.")
    budget = optional(quantities.count, token_budget, "--token-budget")
    claim = optional(quantities.ratio, claimed_mfu, "--claimed-mfu")
    devices = optional(quantities.count, num_devices, "--num-devices")
    devices = devices or optional(quantities.count, options.get("tp"), "--tp") or 1
    asked = None if convention is None else convention_name(convention)

    of_bytes = ByteOptions.among(options)
    workload_options = WorkloadOptions.among(options)
    subject = Subject(model, options)
    workload = subject.workload(workload_options)
    if achieved and not subject.known:
        given = {"given": (Rate(FLOPS, 1),)}
        ledger = Ledger(
            origin="given", phase=workload.phase, recompute=workload.recompute, formulas=given
        )
    else:
        ledger = subject.ledger(workload)
    sample = workload.counts(ledger.measures())
    if subject.source and subject.source.sample:
        # A model without tokens is counted by the sample.
        sample = {**subject.source.sample, TOKENS: 1}
    each = 1 if workload.phase == "decode" else _tokens_per_sequence(sample)
    if workload_options.lengths and not (step_tokens or batch):
        step_tokens = sample[TOKENS]
    pace = _pace(step_s, step_tokens, rate, batch, each)
    _check_one_speed(pace, step_s, achieved, target)
    if micro and batch and micro > batch:
        raise InputError(f"--micro-batch {micro} is more than --global-batch {batch}. Correct one.")
    # What few calls need is imported late, since imports are most of this command's time.
    if bench:
        from flopsight.analysis.benchmark_findings import beside
        from flopsight.api import measured

        held = measured.benchmarks(bench)
        peak = measured.peak_of(held, device, dtype, peak_tflops, devices_file)
    else:
        held, peak = (), resolve_peak(device, dtype, peak_tflops, devices_file)

    # The sample takes one second for now. Every figure is in inverse proportion to that time.
    counts = _scaled(sample, pace.step_tokens) if subject.known else {FLOPS: 1}
    evidence = Evidence(
        ledger=ledger,
        counts=counts,
        time_s=1.0,
        num_devices=devices,
        peak=peak,
        steps=1 if pace.step_tokens and subject.known else None,
        micro_batch=micro,
    )
    if pace.tokens_per_s:
        time_s = counts[TOKENS] / pace.tokens_per_s
    else:
        unit = score(evidence, asked)
        if not (unit.mfu and unit.model_flops_per_s_per_device):
            raise InputError("the model has no matmul to count. Give --params, or --tflops alone.")
        time_s = (
            unit.model_flops_per_s_per_device / achieved if achieved else unit.mfu / (target or 1)
        )
    evidence = replace(evidence, time_s=time_s)
    report = score(evidence, asked)
    report = beside(report, held) if held else report

    if workload.phase == "train" or not subject.known:
        of_bytes.refuse("Give a model with --phase prefill or decode, or leave it out.")
    elif not (subject.source and subject.source.sample):
        from flopsight.api.inference import against_its_ceiling

        storage = of_bytes.storage(subject, peak.dtype, workload)
        memory = of_bytes.memory(peak, held, devices_file)
        sized = subject.with_bytes(ledger)
        report = against_its_ceiling(report, sized, workload, storage, memory, of_bytes, batch)

    findings = list(report.findings)
    if target:
        # A plan has no timer to doubt and no job to profile. The verdict still says where it lies.
        findings = [finding for finding in findings if finding.code not in _OF_A_MEASURED_SPEED]
    elif subject.known and (report.mfu or 1) < _LEAST_LIKELY_MFU:
        findings.append(_IMPLAUSIBLE)
    if claim:
        from flopsight.analysis import claims

        findings += claims.explain(claim, evidence, report)
    if budget and not report.tokens_per_s:
        raise InputError("--token-budget needs the model. Give --model or --params.")
    train_s = budget / report.tokens_per_s if budget and report.tokens_per_s else None
    report = replace(
        report,
        findings=by_severity(findings),
        step_time_s=step_s or report.step_time_s,
        global_batch=batch or report.global_batch,
        target_mfu=target,
        token_budget=budget,
        time_to_train_s=train_s,
        days_to_train=train_s and train_s / 86400,
        claimed_mfu=claim,
    )
    compared = placed(report)
    return replace(compared, findings=report.findings) if target else compared


def _tokens_per_sequence(sample: Counts) -> float | None:
    return divide(sample[TOKENS], int(sample[SEQUENCES])) if SEQUENCES in sample else None


def _scaled(sample: Counts, tokens: float | None) -> Counts:
    if tokens is None:
        return sample
    whole = int(tokens) if tokens == int(tokens) else tokens
    return {name: divide(n * whole, int(sample[TOKENS])) for name, n in sample.items()}


def _pace(
    step_s: float | None,
    tokens: float | None,
    rate: float | None,
    batch: int | None,
    each: float | None,
) -> _Pace:
    """Tokens a step and a second, from any options that fix them, which must then agree."""
    if batch and each:
        if tokens and abs(tokens / (batch * each) - 1) > _AGREE:
            raise InputError(
                f"--tokens is {tokens:,.0f}, but {batch:,} sequences of {short(each)} make "
                f"{batch * each:,.0f}. Leave out one. (4M is 4,000,000; 4Mi is 4,194,304.)"
            )
        tokens = tokens or batch * each
    if step_s and tokens:
        if rate and abs(rate * step_s / tokens - 1) > _AGREE:
            raise InputError(
                f"--tokens-per-s is {short(rate)}, but {short(tokens)} tokens in {step_s:g} s make "
                f"{short(tokens / step_s)}. It is the rate of all devices together; leave out one."
            )
        rate = tokens / step_s
    return _Pace(tokens or (rate * step_s if rate and step_s else None), rate)


def _check_one_speed(
    pace: _Pace, step_s: float | None, achieved: float | None, target: float | None
) -> None:
    if target and (pace.tokens_per_s or step_s or achieved):
        raise InputError(
            "--target-mfu solves for the speed, which is given too. Leave out one; to check "
            "someone's figure, use --claimed-mfu."
        )
    if achieved and (pace.tokens_per_s or step_s):
        raise InputError("--tflops is already the speed. Leave out --step-time and --tokens-per-s.")
    if step_s and not pace.tokens_per_s:
        raise InputError(
            "--step-time needs the size of a step. Add --tokens, or --global-batch and --seq-len."
        )
    if not (pace.tokens_per_s or achieved or target):
        raise InputError(
            "no speed. Give --step-time with --tokens (or --global-batch and --seq-len), or "
            "--tokens-per-s, --tflops or --target-mfu."
        )
