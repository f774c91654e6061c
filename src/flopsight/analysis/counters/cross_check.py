"""A report with the counters' own account beside it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from flopsight.analysis.counters import diagnosis, power
from flopsight.analysis.counters.readings import Parts, readings
from flopsight.core.counters import POWER, Counters, Gpu, Use, mean
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import clipped, percent
from flopsight.hardware.catalogue import printed
from flopsight.reports.results.counters import GpuReadings, PowerFit, Readings
from flopsight.reports.results.evidence import EvidenceReport, Reported

Witnessed = TypeVar("Witnessed", bound=EvidenceReport)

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


def witnessed(report: Witnessed, counters: Counters, parts: Parts) -> Witnessed:
    uses = counters.uses
    if report.mfu or report.claimed_mfu:
        # A job's figure is of its own GPUs, and not of those that stood idle beside them.
        worked = {use.gpu for use in uses if use.idle_s < use.seconds}
        uses = tuple(use for use in uses if use.gpu in worked) or uses
    fits = list(_fits(counters, parts))
    findings = [*counters.findings]
    if counters.measured and not fits and counters.tool != METER:
        findings.append(_NO_FIT)
    report = replace(report, counter_sources=counters.sources, power_fits=tuple(fits))
    if not uses:
        return replace(report, findings=by_severity([*report.findings, *findings]))

    whole = readings(uses, parts)
    devices = {part.id if part else None for part in map(parts.named, {u.gpu.model for u in uses})}
    device = next(iter(devices)) if len(devices) == 1 else None
    family = (report.device or "").partition("-")[0]
    foreign = [each for each in devices if each and family and each.partition("-")[0] != family]
    slow = diagnosis.slow_ones(uses, parts)
    if foreign and len(foreign) == len(devices):
        findings.append(_other_device(min(foreign), report.device))
    elif len(jobs := sorted({u.job[0] for u in uses if u.job})) > 1 and not counters.chosen:
        findings += [_several_jobs(jobs)] * bool(report.mfu or report.claimed_mfu)
    else:
        findings += _against(report, whole)
    findings += _lacking(counters, whole) if counters.tool != METER else ()
    by_job: dict[tuple[str, ...], list[Use]] = defaultdict(list)
    by_gpu: dict[Gpu, list[Use]] = defaultdict(list)
    for use in uses:
        by_job[use.job].append(use)
        by_gpu[use.gpu].append(use)
    for job, own in by_job.items():
        about = f"{clipped(job[0], 80)}: " if job and len(by_job) > 1 else ""
        findings += (replace(f, message=about + f.message) for f in diagnosis.of_activity(own))
    findings += diagnosis.throttling(uses, parts, None if foreign else report.peak_flops_per_s)
    if all(finding.code != Code.STRAGGLER for finding in report.findings):
        findings += diagnosis.straggling(slow, report.mfu or whole.busy_ofu, None)

    slower = {each.use.gpu: each.share for each in slow}
    gpus = (
        GpuReadings(
            **vars(readings(own, parts)),
            name=gpu.name,
            device=part.id if (part := parts.named(gpu.model)) else None,
            slower_by=slower.get(gpu),
        )
        for gpu, own in by_gpu.items()
    )
    busy_w, rate = mean(uses, POWER, busy=True), report.tokens_per_s_per_device
    return replace(
        report,
        findings=by_severity([*report.findings, *findings]),
        ofu=whole.ofu,
        counters=whole,
        gpus=tuple(sorted(gpus, key=lambda gpu: (len(gpu.name), gpu.name))),
        power_w=whole.power_w,
        energy_per_token_j=busy_w / rate if busy_w and rate and not foreign else None,
        mfu_from_power=None if report.mfu else power.estimate(fits, device, busy_w),
    )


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


def _against(report: EvidenceReport, whole: Readings) -> Iterator[Finding]:
    """The counters do not see fp32 arithmetic, which runs outside the tensor cores."""
    witness = whole.ofu if whole.busy_ofu is None else whole.busy_ofu
    if witness is None or "fp32" in (report.dtype or ""):
        return
    figures = {"The counted MFU": report.mfu, "The claimed MFU": report.claimed_mfu}
    if isinstance(report, Reported):
        rate, peak = report.reported_flops_per_s_per_device, report.peak_flops_per_s
        figures["The log's MFU"] = report.reported_mfu or (rate and peak and rate / peak)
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
