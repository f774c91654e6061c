"""Adds to a report what hardware counters show, and checks its MFU against them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from flopsight.analysis.clock_ceiling import DeviceLimits
from flopsight.analysis.counters import diagnosis, labelled_jobs, power
from flopsight.analysis.counters.readings import DeviceLookup, summarize_counters
from flopsight.core.counters import POWER, Counters, Gpu, GpuUsage, mean_reading
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.peak import utilization
from flopsight.core.quantities import percent, shorten_middle
from flopsight.hardware.catalogue import find_printed_name
from flopsight.reports.report import Report
from flopsight.reports.results.counters import (
    CounterReadings,
    GpuReadings,
    HardwareCounters,
    PowerFit,
)

METER = "the meter"
# For each tool, what to enable for tensor activity and for the SM clock.
_FIELDS_TO_ENABLE = {
    "dcgm-exporter": ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "DCGM_FI_DEV_SM_CLOCK"),
    "AMD's exporter": ("gpu_prof_tensor_active_percent", "gpu_clock"),
    "amd-smi": ("gpu_prof_tensor_active_percent in AMD's exporter", "GFX_CLOCK"),
    "dcgmi dmon": ("field 1004 (`dcgmi dmon -e 1004,100`)", "field 100 (`dcgmi dmon -e 1004,100`)"),
    "nvidia-smi dmon": ("mmaact (`nvidia-smi dmon --gpm-metrics 2,5`)", "pclk (`-s puc`)"),
    "nvidia-smi --query-gpu": (
        "mmaact in `nvidia-smi dmon --gpm-metrics 2,5`, or DCGM_FI_PROF_PIPE_TENSOR_ACTIVE (1004) "
        "in DCGM, since --query-gpu has no such field",
        "clocks.sm",
    ),
}
_NO_FIT = Code.NO_POWER_FIT.warning(
    message="The table has too little data to fit power against MFU.",
    action="Give at least five rows for a device, whose MFU spans five points or more.",
)
_CLAIM_UNCHECKED = Code.CLAIM_UNEXPLAINED.warning(
    message="There are no hardware counters to compare the claimed MFU with, so it is not checked.",
    action="Give a dump of the job's counters, or check the claim with `flopsight calc`.",
)


def attach_counters(report: Report, counters: Counters | None, limits: DeviceLimits) -> Report:
    """The report with what the counters show, and with any way in which they contradict it."""
    if counters is None:
        unchecked = (_CLAIM_UNCHECKED,) if report.claimed_mfu else ()
        return replace(
            report, hardware_counters=HardwareCounters(), findings=(*report.findings, *unchecked)
        )
    lookup = limits.device_lookup(report.device)
    uses = counters.uses
    fits = tuple(_power_fits(counters, lookup))
    findings = [*report.findings, *counters.findings]
    if counters.measured and not fits and counters.tool != METER:
        findings.append(_NO_FIT)
    section = HardwareCounters(counter_sources=counters.sources, power_fits=fits)
    if not uses:
        return replace(report, hardware_counters=section, findings=by_severity(findings))

    readings = summarize_counters(uses, lookup)
    devices = {lookup.device_id(use.gpu.model) for use in uses}
    family = (report.device or "").partition("-")[0]
    other_devices = [d for d in devices if d and family and d.partition("-")[0] != family]
    job_ofus = labelled_jobs.ofu_by_job(counters, lookup)
    withholds_ofu = counters.has_unlabelled_jobs or labelled_jobs.are_far_apart(job_ofus)
    if job_ofus:
        findings.append(labelled_jobs.several_jobs(job_ofus))
    slow = diagnosis.find_slow_gpus(uses, lookup)
    if other_devices and len(other_devices) == len(devices):
        findings.append(_other_device(min(other_devices), report.device))
    elif not (job_ofus or counters.has_unlabelled_jobs):
        findings += _mfu_findings(report, readings)
    if counters.tool != METER:
        findings += _ofu_findings(counters, readings)
    findings += _activity_findings(uses, may_decode=not (report.mfu and report.phase == "train"))
    job_peak = None if other_devices else report.peak_flops_per_s
    has_slow_rank = any(finding.code == Code.STRAGGLER for finding in report.findings)
    stragglers = [] if has_slow_rank else slow
    findings += diagnosis.straggler_findings(stragglers, mfu=report.mfu, busy_ofu=readings.busy_ofu)
    findings += diagnosis.throttling_findings(uses, lookup, stragglers, job_peak)

    only_device = next(iter(devices)) if len(devices) == 1 else None
    busy_w = mean_reading(uses, POWER, busy=True)
    rate = report.tokens_per_s_per_device
    section = replace(
        section,
        ofu=None if withholds_ofu else readings.ofu,
        counters=readings,
        gpus=_gpu_readings(uses, lookup, {each.use.gpu: each.share for each in slow}),
        power_w=readings.power_w,
        energy_per_token_j=busy_w / rate if busy_w and rate and not other_devices else None,
        mfu_from_power=None if report.mfu else power.mfu_from_power(fits, only_device, busy_w),
    )
    return replace(report, hardware_counters=section, findings=by_severity(findings))


def _activity_findings(uses: Sequence[GpuUsage], may_decode: bool) -> Iterator[Finding]:
    """Each job is diagnosed by itself, and named if there are several."""
    by_job: dict[tuple[str, ...], list[GpuUsage]] = defaultdict(list)
    for use in uses:
        by_job[use.job].append(use)
    for job, job_uses in by_job.items():
        prefix = f"Job {shorten_middle(job[0], 80)}: " if job and len(by_job) > 1 else ""
        for finding in diagnosis.activity_findings(job_uses, may_decode):
            yield replace(finding, message=prefix + finding.message)


def _gpu_readings(
    uses: Sequence[GpuUsage], lookup: DeviceLookup, slower_by: Mapping[Gpu, float]
) -> tuple[GpuReadings, ...]:
    by_gpu: dict[Gpu, list[GpuUsage]] = defaultdict(list)
    for use in uses:
        by_gpu[use.gpu].append(use)
    gpus = (
        GpuReadings(
            **vars(summarize_counters(gpu_uses, lookup)),
            name=gpu.name,
            device=lookup.device_id(gpu.model),
            slower_by=slower_by.get(gpu),
        )
        for gpu, gpu_uses in by_gpu.items()
        if not gpu.is_pooled
    )
    return tuple(sorted(gpus, key=lambda gpu: (len(gpu.name), gpu.name)))


def _power_fits(counters: Counters, lookup: DeviceLookup) -> Iterator[PowerFit]:
    """A line of watts against MFU, and one against OFU, for each device that has the points."""
    groups: dict[tuple[str | None, str], list[tuple[float, float]]] = defaultdict(list)
    for model, pairs in counters.measured.items():
        # A table's own name for a device is never replaced by another's.
        device = find_printed_name(model, lookup.catalogue)
        groups[device.id if device else model or None, "mfu"] += pairs
    for model, pairs in counters.watts.items():
        if rated_hz := lookup.rated(model):
            name = lookup.device_id(model) or model or None
            groups[name, "ofu"] += [(tensor_hz / rated_hz, watts) for tensor_hz, watts in pairs]
    return filter(None, (power.fit_power(*key, pairs) for key, pairs in groups.items()))


def _mfu_findings(report: Report, readings: CounterReadings) -> Iterator[Finding]:
    """Where an MFU contradicts the OFU. The counters miss fp32, which needs no tensor cores."""
    ofu = readings.ofu if readings.busy_ofu is None else readings.busy_ofu
    if ofu is None or "fp32" in (report.dtype or ""):
        return
    figures = {"counted MFU": report.mfu, "claimed MFU": report.claimed_mfu}
    if logged := report.logged:
        by_rate = utilization(logged.reported_flops_per_s_per_device, 1, report.peak_flops_per_s)
        figures["log's MFU"] = logged.reported_mfu or by_rate
    yield from diagnosis.mismatch_findings({k: mfu for k, mfu in figures.items() if mfu}, ofu)
    if report.mfu:
        yield from diagnosis.uncounted_work_findings(
            report.mfu, report.hfu, 1 - (report.padding_share or 0), ofu
        )


def _other_device(counters_device: str, job_device: str | None) -> Finding:
    return Code.COUNTERS_OTHER_DEVICE.warning(
        message=f"The counters are from {counters_device}, but the job's device is {job_device}, "
        "so the two are not compared.",
        action="Give the counters of the job's own GPUs, or correct --device.",
    )


def _ofu_findings(counters: Counters, readings: CounterReadings) -> Iterator[Finding]:
    """Why the counters give no OFU, or one that is in doubt."""
    tensor, clock = _FIELDS_TO_ENABLE.get(counters.tool, ("tensor activity", "the SM clock"))
    if readings.ofu is None:
        cause, action = "the clock that the peak is rated at", "Give --device or --rated-clock-mhz."
        if readings.tensor_active is None:
            cause, action = "tensor activity", f"Enable {tensor}."
        elif readings.sm_clock_hz is None:
            cause, action = "the SM clock", f"Enable {clock}, or give --clock-mhz and --device."
        busy = ""
        if readings.gpu_util:
            busy = (
                f" A GPU utilisation of {percent(readings.gpu_util)} says only that some kernel "
                "ran."
            )
        yield Code.NO_OFU.warning(
            message=f"OFU needs {cause}, which the counters do not give.{busy}",
            action=action,
        )
    elif "AMD" in counters.tool:
        yield Code.OFU_UNVALIDATED.info(
            message="OFU has been validated on NVIDIA's counters, but not on AMD's.",
            action="Check it once against a large matmul of known speed.",
        )
