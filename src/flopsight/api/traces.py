"""From the options of `report` to the peak and the work that traces alone are scored with."""

import os
from collections import Counter
from dataclasses import dataclass, replace

from flopsight.api.subject import Subject
from flopsight.api.workload import WorkloadOptions
from flopsight.bench.peak import resolve_peak
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import SEQUENCES, TOKENS, Counts
from flopsight.core.peak import Peak, blend
from flopsight.core.quantities import Quantity
from flopsight.hardware.catalogue import catalogue, printed
from flopsight.hardware.device import Device
from flopsight.sources.profiler import cards
from flopsight.sources.profiler.profile import Profile

# A precision with less of the work than this, such as a rotary table's, does not move the peak.
_LEAST_SHARE = 0.01
_TELLING_COVERAGE = 0.5


def trace_peak(
    profile: Profile,
    device: str | None,
    dtype: str | None,
    peak_tflops: Quantity | None,
    devices_file: str | os.PathLike[str] | None,
) -> tuple[Peak | None, list[Finding]]:
    """Under mixed precision, the rate at which the work would go with each part at its own peak."""
    work: Counter[str | None] = Counter()
    if not dtype and (profile.coverage or 0) > _TELLING_COVERAGE:
        for (_, name), flops in profile.flops.items():
            work[name] += round(flops)
    used = {name: n for name, n in work.most_common() if n > _LEAST_SHARE * work.total()}
    used = used or {dtype: 1}
    findings: list[Finding] = []
    given = device is not None or peak_tflops is not None
    known = catalogue(devices_file)
    try:
        if device is None and profile.card:
            try:
                entry, findings = cards.identify(profile.card, known)
                device = entry.id
            except InputError:
                if not given:
                    raise
        elif profile.card:
            findings += _overridden(profile.card.name, device, known)
        elif not given:
            kind = "its device" if profile.on_device else "its CPU; `--device cpu` is this one"
            raise InputError(f"The trace does not name {kind}.")
        found = [resolve_peak(device, name, peak_tflops, devices_file) for name in used]
    except InputError as error:
        if given or (dtype and device):
            raise
        return None, [
            Code.NO_PEAK.warning(
                message=f"{error} With no peak there is no MFU.",
                action="Give --device or --peak-tflops.",
            )
        ]
    if len(found) == 1 or peak_tflops is not None:
        return found[0], findings
    flops_by_dtype = {peak.dtype: n for peak, n in zip(found, used.values(), strict=True)}
    rate_by_dtype = {peak.dtype: peak.flops_per_s for peak in found}
    return blend(found[0], flops_by_dtype, rate_by_dtype), findings


def _overridden(name: str, device: str | None, known: tuple[Device, ...]) -> list[Finding]:
    own, given = printed(name, known), printed(device, known)
    if not (own and given) or own.peak_flops_per_s == given.peak_flops_per_s:
        return []
    return [
        Code.DEVICE_OVERRIDDEN.warning(
            message=f"--device is {given.id}, and the trace is of {own.id}.",
            action="Leave out --device to use the trace's own.",
        )
    ]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step of all devices, as the user gave it. `replicas` are the copies of the model."""

    tokens: float | None
    sequences: int | None
    replicas: float


def trace_work(
    profile: Profile, subject: Subject, options: WorkloadOptions, batch: Batch
) -> tuple[Ledger | None, Counts]:
    """The model, and the measures of all devices' work in the window."""
    given = bool(batch.tokens or batch.sequences or options.lengths)
    if given and profile.steps is None:
        raise InputError("the trace marks no whole steps. Say how many it holds with --steps.")
    steps = profile.steps or 1
    if not subject.known:
        if batch.sequences and not batch.tokens:
            raise InputError("--global-batch counts the model's work, so it needs --model too.")
        return None, {TOKENS: batch.tokens * steps} if batch.tokens else {}

    if options.phase is None and profile.backward is False:
        if not profile.counted:
            raise InputError(
                "the trace shows no backward pass. Give --phase: train, prefill or decode."
            )
        options = replace(options, phase="decode" if options.context else "prefill")
    # Unless the operators check it, a rank's batch says nothing of how the model is split.
    trusted = profile.counted or profile.world_size == 1
    embedded = profile.batches if trusted and options.phase != "decode" else Counter()
    if embedded and not (options.seq_len or options.lengths):
        options = replace(options, seq_len=_mean_length(embedded))
    workload = subject.workload(options)
    ledger = subject.ledger(workload)
    sample = workload.counts(ledger.measures())
    if batch.tokens:
        times = steps * batch.tokens / sample[TOKENS]
    elif batch.sequences and SEQUENCES in sample:
        times = steps * batch.sequences / sample[SEQUENCES]
    elif options.lengths:
        times = steps
    elif embedded and not given:
        tokens = sum(length * n for length, n in embedded.items())
        times = tokens * batch.replicas / sample[TOKENS]
    else:
        raise InputError(
            "--model needs the size of a step, which the trace does not show. Give --tokens, or "
            "--global-batch, with --seq-len (for decode, --context)."
        )
    return ledger, {name: n * times for name, n in sample.items()}


def _mean_length(sequences: Counter[int]) -> int:
    """The length of the sequence that the mean token is in, which attention's work goes by."""
    tokens = sum(length * n for length, n in sequences.items())
    return round(sum(length**2 * n for length, n in sequences.items()) / tokens)
