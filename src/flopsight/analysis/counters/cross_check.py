"""A report with the counters' own account beside it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from flopsight.analysis.clock_ceiling import Limits
from flopsight.analysis.counters import diagnosis, power
from flopsight.analysis.counters.readings import Parts, readings
from flopsight.core.counters import POWER, Counters, Gpu, Use, mean
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.peak import utilization
from flopsight.core.quantities import clipped, percent
from flopsight.hardware.catalogue import printed
from flopsight.reports.report import Report
from flopsight.reports.results.counters import GpuReadings, HardwareCounters, PowerFit, Readings

METER = "the meter"
_ENABLE = {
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


def attach_counters(report: Report, counters: Counters | None, limits: Limits) -> Report:
    """The report with what the counters show, and with any way in which they contradict it."""
    if counters is None:
        return replace(report, hardware_counters=HardwareCounters())
    parts = limits.parts(report.device)
    uses = counters.uses
    if report.mfu or report.claimed_mfu:
        # A job's figure is of its own GPUs, and not of those that stood idle beside them.
        busy_gpus = {use.gpu for use in uses if use.idle_s < use.seconds}
        uses = tuple(use for use in uses if use.gpu in busy_gpus) or uses
    fits = tuple(_fits(counters, parts))
    findings = [*report.findings, *counters.findings]
    if counters.measured and not fits and counters.tool != METER:
        findings.append(_NO_FIT)
    section = HardwareCounters(counter_sources=counters.sources, power_fits=fits)
    if not uses:
        return replace(report, hardware_counters=section, findings=by_severity(findings))

    whole = readings(uses, parts)
    devices = {part.id if part else None for part in map(parts.named, {u.gpu.model for u in uses})}
    family = (report.device or "").partition("-")[0]
    foreign = [each for each in devices if each and family and each.partition("-")[0] != family]
    jobs = sorted({use.job[0] for use in uses if use.job})
    slow = diagnosis.slow_ones(uses, parts)
    if foreign and len(foreign) == len(devices):
        findings.append(_other_device(min(foreign), report.device))
    elif len(jobs) <= 1 or counters.chosen:
        findings += _against(report, whole)
    elif report.mfu or report.claimed_mfu:
        findings.append(_several_jobs(jobs))
    if counters.tool != METER:
        findings += _lacking(counters, whole)
    findings += _activity_findings(uses)
    findings += diagnosis.throttling(uses, parts, None if foreign else report.peak_flops_per_s)
    if all(finding.code != Code.STRAGGLER for finding in report.findings):
        findings += diagnosis.straggling(slow, report.mfu or whole.busy_ofu, None)

    only_device = next(iter(devices)) if len(devices) == 1 else None
    busy_w, rate = mean(uses, POWER, busy=True), report.tokens_per_s_per_device
    section = replace(
        section,
        ofu=whole.ofu,
        counters=whole,
        gpus=_each_gpu(uses, parts, {each.use.gpu: each.share for each in slow}),
        power_w=whole.power_w,
        energy_per_token_j=busy_w / rate if busy_w and rate and not foreign else None,
        mfu_from_power=None if report.mfu else power.estimate(fits, only_device, busy_w),
    )
    return replace(report, hardware_counters=section, findings=by_severity(findings))


def _activity_findings(uses: Sequence[Use]) -> Iterator[Finding]:
    """Each job is diagnosed by itself, and named if there are several."""
    by_job: dict[tuple[str, ...], list[Use]] = defaultdict(list)
    for use in uses:
        by_job[use.job].append(use)
    for job, job_uses in by_job.items():
        prefix = f"{clipped(job[0], 80)}: " if job and len(by_job) > 1 else ""
        for finding in diagnosis.of_activity(job_uses):
            yield replace(finding, message=prefix + finding.message)


def _each_gpu(
    uses: Sequence[Use], parts: Parts, slower_by: Mapping[Gpu, float]
) -> tuple[GpuReadings, ...]:
    by_gpu: dict[Gpu, list[Use]] = defaultdict(list)
    for use in uses:
        by_gpu[use.gpu].append(use)
    gpus = (
        GpuReadings(
            **vars(readings(gpu_uses, parts)),
            name=gpu.name,
            device=part.id if (part := parts.named(gpu.model)) else None,
            slower_by=slower_by.get(gpu),
        )
        for gpu, gpu_uses in by_gpu.items()
    )
    return tuple(sorted(gpus, key=lambda gpu: (len(gpu.name), gpu.name)))


_NO_FIT = Code.NO_POWER_FIT.warning(
    message="The table gives no fit of watts against MFU.",
    action="Give at least five rows for a device, whose MFU spans five points or more.",
)


def _fits(counters: Counters, parts: Parts) -> Iterator[PowerFit]:
    groups: dict[tuple[str | None, str], list[tuple[float, float]]] = defaultdict(list)
    for model, pairs in counters.measured.items():
        # A table's own name for a device is never replaced by another's.
        device = printed(model, parts.catalogue)
        groups[device.id if device else model or None, "mfu"] += pairs
    for model, pairs in counters.watts.items():
        if rated := parts.rated(model):
            device = parts.named(model)
            groups[device.id if device else model or None, "ofu"] += (
                (hz / rated, w) for hz, w in pairs
            )
    return filter(None, (power.fit(*key, pairs) for key, pairs in groups.items()))


def _against(report: Report, whole: Readings) -> Iterator[Finding]:
    """The counters do not see fp32 arithmetic, which runs outside the tensor cores."""
    witness = whole.ofu if whole.busy_ofu is None else whole.busy_ofu
    if witness is None or "fp32" in (report.dtype or ""):
        return
    figures = {"The counted MFU": report.mfu, "The claimed MFU": report.claimed_mfu}
    if logged := report.logged:
        by_rate = utilization(logged.reported_flops_per_s_per_device, 1, report.peak_flops_per_s)
        figures["The log's MFU"] = logged.reported_mfu or by_rate
    for what, figure in figures.items():
        yield from diagnosis.mismatch(what, figure, witness) if figure else ()
    if report.mfu:
        yield from diagnosis.uncounted(
            report.mfu, report.hfu, 1 - (report.padding_share or 0), witness
        )


def _several_jobs(jobs: Sequence[str]) -> Finding:
    return Code.SEVERAL_JOBS.warning(
        message=f"The counters are of several jobs ({clipped(', '.join(jobs), 200)}), so they are "
        "not set against this one's figure.",
        action="Give --job-name, with this one's names.",
    )


def _other_device(theirs: str, ours: str | None) -> Finding:
    return Code.COUNTERS_OTHER_DEVICE.warning(
        message=f"The counters are of {theirs}, and the job's device is {ours}. So neither is set "
        "against the other.",
        action="Give the counters of the job's own GPUs, or correct --device.",
    )


def _lacking(counters: Counters, whole: Readings) -> Iterator[Finding]:
    tensor, clock = _ENABLE.get(counters.tool, ("tensor activity", "the SM clock"))
    if whole.ofu is None:
        cause, action = "the clock that the peak is rated at", "Give --device or --rated-clock-mhz."
        if whole.tensor_active is None:
            cause, action = "tensor activity", f"Enable {tensor}."
        elif whole.sm_clock_hz is None:
            cause, action = "the SM clock", f"Enable {clock}, or give --clock-mhz and --device."
        busy = ""
        if whole.gpu_util:
            busy = f" A utilisation of {percent(whole.gpu_util)} says only that some kernel ran."
        yield Code.NO_OFU.warning(
            message=f"OFU needs {cause}, which the counters do not give.{busy}",
            action=action,
        )
    elif "AMD" in counters.tool:
        yield Code.OFU_UNVALIDATED.info(
            message="OFU has been validated on NVIDIA's counters, and not on AMD's.",
            action="Check it once against a large matmul of known speed.",
        )
