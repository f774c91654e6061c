"""A cluster's jobs, ranked by the GPU-hours that they lose.

GPUs are grouped as `--by` says. Each Slurm job or pod of a group is judged by itself, by its OFU:
tensor-core activity times the clock, as a share of the clock that the peak is rated at.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

from flopsight.analysis.counters import diagnosis
from flopsight.analysis.counters.readings import DeviceLookup, ofu
from flopsight.core.counters import (
    OWN_METRIC,
    POWER,
    STUCK,
    TENSOR,
    UTIL,
    ClusterCounters,
    GpuUsage,
    mean_reading,
)
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, percent, plural, shorten_middle, shorten_name
from flopsight.reports.results.fleet import Fleet, FleetJob

_IDLE_SHARE, _LEAST_IDLE_S = 0.3, 600
_NEARLY_ALL = 0.95
_LEAST_WORKING_SHARE = 0.05

# A group, a Slurm job or a pod within it, and a cluster. Empty for a GPU that no job is using.
_JobKey = tuple[str, ...]
_UsesByJob = dict[_JobKey, list[GpuUsage]]


@dataclass(frozen=True, kw_only=True)
class RankingTerms:
    """What was asked for, and how it is valued. `metric` is the one that jobs export MFU under.

    A GPU-hour costs `price`, and is lost as far as OFU falls short of `target`.
    """

    prometheus: str
    start: float
    end: float
    by: str
    target: float
    price: float | None
    metric: str

    def cost(self, gpu_hours: float) -> float | None:
        return None if self.price is None else self.price * gpu_hours


def rank_jobs(survey: ClusterCounters, parts: DeviceLookup, terms: RankingTerms) -> Fleet:
    judged = [
        _judge_group(name, uses_by_job, survey.exported, parts, terms)
        for name, uses_by_job in _group_uses(survey.uses, terms.by).items()
    ]
    judged.sort(key=lambda pair: (-pair[0].lost_gpu_hours, pair[0].name))
    jobs = tuple(job for job, _ in judged)

    coverage = _coverage(survey.uses, terms.end - terms.start)
    is_partial = bool(survey.errors or coverage < _NEARLY_ALL)
    findings = [_partial_data(survey, coverage)] if is_partial else []
    findings += _missing_data(survey, parts, terms)
    for _, job_findings in judged:
        findings += job_findings

    allocated = [use for use in survey.uses if use.job]
    gpu_hours = _gpu_hours(allocated)
    lost_gpu_hours = sum(job.lost_gpu_hours for job in jobs)
    return Fleet(
        findings=tuple(findings),
        prometheus=terms.prometheus,
        start=terms.start,
        end=terms.end,
        by=terms.by,
        partial=is_partial,
        coverage=coverage,
        devices=len({use.gpu.card for use in survey.uses}),
        ofu=ofu(allocated or survey.uses, parts),
        target_mfu=terms.target,
        gpu_hours=gpu_hours,
        lost_gpu_hours=lost_gpu_hours,
        unallocated_gpu_hours=_gpu_hours([use for use in survey.uses if not use.job]),
        price=terms.price,
        cost=terms.cost(gpu_hours),
        lost_cost=terms.cost(lost_gpu_hours),
        jobs=jobs,
    )


def _gpu_hours(
    uses: Sequence[GpuUsage], seconds: Callable[[GpuUsage], float] = lambda use: use.seconds
) -> float:
    """The sum of the uses' `seconds`, in hours. A partition counts as its share of a card."""
    return float(sum(seconds(use) * use.gpu.share for use in uses)) / 3600


def _group_uses(uses: Sequence[GpuUsage], by: str) -> dict[str, _UsesByJob]:
    """Where two clusters each have a job of one name, the groups' names include the cluster."""
    jobs = {use.job for use in uses if use.job}
    cluster_counts = Counter(group for group, job, _ in jobs if group == job)
    groups: dict[str, _UsesByJob] = defaultdict(lambda: defaultdict(list))
    for use in uses:
        if use.job:
            group, job, cluster = use.job
            if group == job and cluster_counts[group] > 1 and by in ("job", "slurm", "pod"):
                group = f"{cluster}/{group}"
            groups[group][use.job].append(use)
    return groups


def _coverage(uses: Sequence[GpuUsage], range_s: float) -> float:
    """The share of all cards' time in the range that samples cover."""
    card_shares: dict[str, float] = defaultdict(float)
    for gpu in {use.gpu for use in uses}:
        card_shares[gpu.card] += gpu.share
    available_s = sum(min(1, share) for share in card_shares.values()) * range_s
    sampled_s = sum(use.seconds * use.gpu.share for use in uses)
    return min(1.0, sampled_s / available_s) if available_s else 0.0


def _judge_group(
    name: str,
    uses_by_job: _UsesByJob,
    exported: Mapping[_JobKey, float],
    parts: DeviceLookup,
    terms: RankingTerms,
) -> tuple[FleetJob, list[Finding]]:
    findings: list[Finding] = []
    stragglers: list[str] = []
    lost_hours = mfu_hours = exporting_hours = 0.0
    for job, uses in uses_by_job.items():
        hours = _gpu_hours(uses)
        lost_hours += _lost_gpu_hours(uses, parts, terms.target)
        slow_gpus = diagnosis.find_slow_gpus(uses, parts)
        stragglers += (slow.use.gpu.name for slow in slow_gpus)
        job_findings = [
            *_idle_allocation(uses),
            *diagnosis.activity_findings(uses),
            *diagnosis.straggler_findings(slow_gpus, gpu_hours=hours),
            *diagnosis.throttling_findings(uses, parts, slow_gpus),
        ]
        if mfu := _exported_mfu(job, exported):
            mfu_hours += mfu * hours
            exporting_hours += hours
            job_findings += _check_exported_mfu(mfu, uses, parts)
        subject = shorten_middle(name if job[1] == job[0] else f"{name} ({job[1]})", 120)
        for finding in job_findings:
            if finding.severity != "info":
                findings.append(replace(finding, message=f"{subject}: {finding.message}"))

    uses = list(chain.from_iterable(uses_by_job.values()))
    hours = _gpu_hours(uses)
    span_hours = _gpu_hours(uses, lambda use: use.span_s)
    row = FleetJob(
        name=name,
        devices=len({use.gpu for use in uses}),
        device=_device_names(uses, parts),
        gpu_hours=hours,
        lost_gpu_hours=lost_hours,
        idle_gpu_hours=_gpu_hours(uses, lambda use: use.idle_s),
        ofu=ofu(uses, parts),
        mfu=mfu_hours / exporting_hours if exporting_hours else None,
        gpu_util=mean_reading(uses, UTIL),
        power_w=mean_reading(uses, POWER),
        coverage=min(1.0, _gpu_hours(uses, lambda use: use.held_s) / span_hours)
        if span_hours
        else 1.0,
        cost=terms.cost(hours),
        lost_cost=terms.cost(lost_hours),
        stragglers=tuple(dict.fromkeys(stragglers)),
        codes=tuple(dict.fromkeys(finding.code for finding in findings)),
    )
    return row, findings


def _lost_gpu_hours(uses: Sequence[GpuUsage], parts: DeviceLookup, target: float) -> float:
    job_ofu = ofu(uses, parts)
    if job_ofu is None:
        return _gpu_hours(uses, lambda use: use.idle_s)
    return _gpu_hours(uses) * max(0, 1 - job_ofu / target)


def _device_names(uses: Sequence[GpuUsage], parts: DeviceLookup) -> str | None:
    names = set()
    for model in {use.gpu.model for use in uses}:
        device = parts.named(model)
        names.add(device.id if device else model)
    return " and ".join(sorted(names - {""})) or None


def _exported_mfu(job: _JobKey, exported: Mapping[_JobKey, float]) -> float | None:
    """A job's own series may lack the label of its pod, or of its cluster."""
    group, unit, cluster = job
    keys = product([group], [unit, group], [cluster, ""])
    return next((exported[key] for key in keys if key in exported), None)


def _check_exported_mfu(
    mfu: float, uses: Sequence[GpuUsage], parts: DeviceLookup
) -> Iterator[Finding]:
    busy_ofu = ofu(uses, parts, busy=True)
    if busy_ofu is None:
        return
    # While a job hangs, its gauge keeps the last figure.
    working_share = 1 - (mean_reading(uses, STUCK, busy=True) or 0)
    if working_share > _LEAST_WORKING_SHARE:
        busy_ofu /= working_share
    yield from diagnosis.mismatch_findings({"MFU that it exports": mfu}, busy_ofu)


def _idle_allocation(uses: Sequence[GpuUsage]) -> Iterator[Finding]:
    hours = _gpu_hours(uses)
    idle_hours = _gpu_hours(uses, lambda use: use.idle_s)
    if idle_hours < _IDLE_SHARE * hours or max(use.idle_s for use in uses) < _LEAST_IDLE_S:
        return
    message = (
        f"Its GPUs are allocated but idle for {idle_hours:,.1f} GPU-hours, "
        f"{percent(idle_hours / hours)} of their time."
    )
    if unused := sum(use.idle_s > _NEARLY_ALL * use.seconds for use in uses):
        message += f" {unused:,} of {len(uses):,} did next to nothing."
    action = "Ask its owner to release the GPUs, or end idle jobs automatically."
    yield Code.IDLE_ALLOCATION.warning(message, action)


def _partial_data(survey: ClusterCounters, coverage: float) -> Finding:
    message = (
        f"Samples cover {percent(coverage)} of the time range, and the figures describe only that "
        "part."
    )
    action = "Check Prometheus' retention time, and whether any exporter was down."
    if survey.failed_s:
        message += f" The server gave nothing for {duration(survey.failed_s)} of it."
    if survey.errors:
        message += f" It said: {'; '.join(survey.errors[:3])}."
        action = "Try again."
    return Code.PARTIAL_DATA.warning(message, action)


def _missing_data(
    survey: ClusterCounters, parts: DeviceLookup, terms: RankingTerms
) -> Iterator[Finding]:
    """Findings about labels, counters and exported MFUs that the cluster lacks."""
    jobs = {use.job for use in survey.uses if use.job}
    if not jobs:
        yield Code.NO_JOBS.warning(
            f"No GPU has a label for --by {terms.by}. Their labels are "
            f"{', '.join(survey.labels[:30])}.",
            "Give one of those to --by. For Slurm, start dcgm-exporter with --hpc-job-mapping-dir.",
        )
    without_ofu = [
        use for use in survey.uses if (use.job or not jobs) and ofu([use], parts) is None
    ]
    if without_ofu:
        yield _no_ofu(without_ofu, parts)
    if terms.metric != OWN_METRIC and not survey.exported:
        yield Code.MFU_UNMATCHED.warning(
            f"No job exports {terms.metric} in that range.", "Check --mfu-metric."
        )
    elif jobs and survey.exported and not any(_exported_mfu(job, survey.exported) for job in jobs):
        yield Code.MFU_UNMATCHED.warning(
            f"Jobs export an MFU, but none of those series has a GPU's label for --by {terms.by}.",
            "Add that label to the jobs' targets in Prometheus' scrape config.",
        )


def _no_ofu(uses: Sequence[GpuUsage], parts: DeviceLookup) -> Finding:
    models = sorted({use.gpu.model or "no name" for use in uses if TENSOR in use.sums})
    if models and any(parts.rated(use.gpu.model) is None for use in uses):
        action = f"Give --device or --rated-clock-mhz, for {shorten_name(', '.join(models), 200)}."
    else:
        action = (
            "Export DCGM_FI_PROF_PIPE_TENSOR_ACTIVE and DCGM_FI_DEV_SM_CLOCK (on AMD, "
            "gpu_prof_tensor_active_percent and gpu_clock)."
        )
    return Code.NO_OFU.warning(
        f"There is no OFU for {plural(len({use.gpu for use in uses}), 'GPU')}. For a job without "
        "an OFU, only idle hours count as lost.",
        action,
    )
