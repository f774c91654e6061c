"""A cluster's jobs, ranked by the GPU-hours that they lose."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from flopsight.analysis.counters import diagnosis
from flopsight.analysis.counters.readings import Parts, ofu
from flopsight.core.counters import OWN_METRIC, POWER, STUCK, TENSOR, UTIL, Survey, Use, mean
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import clipped, duration, percent, plural
from flopsight.reports.results.fleet import Fleet, FleetJob

_IDLE_SHARE, _LEAST_IDLE_S = 0.3, 600
_WHOLE, _LEAST_WORKING = 0.95, 0.05


@dataclass(frozen=True, kw_only=True)
class Terms:
    """A GPU-hour is lost as far as OFU falls short of `target`, and costs `price`."""

    prometheus: str
    start: float
    end: float
    by: str
    target: float
    price: float | None
    metric: str


def _hours(uses: Sequence[Use], seconds: str = "seconds") -> float:
    return float(sum(getattr(use, seconds) * use.gpu.share for use in uses)) / 3600


def ranked(survey: Survey, parts: Parts, terms: Terms) -> Fleet:
    groups: dict[str, dict[tuple[str, ...], list[Use]]] = defaultdict(lambda: defaultdict(list))
    clusters = Counter(
        job[0] for job in {use.job for use in survey.uses} if job and job[0] == job[1]
    )
    for use in (each for each in survey.uses if each.job):
        # Two clusters may each have a job of one name.
        group, unit, cluster = use.job
        twice = group == unit and clusters[group] > 1 and terms.by in ("job", "slurm", "pod")
        groups[f"{cluster}/{group}" if twice else group][use.job].append(use)
    judged = [_job(name, units, survey.exported, parts, terms) for name, units in groups.items()]
    judged.sort(key=lambda each: (-each[0].lost_gpu_hours, each[0].name))
    jobs = [job for job, _ in judged]
    allocated = [use for use in survey.uses if use.job]

    cards: dict[str, float] = defaultdict(float)
    for use in survey.uses:
        cards[use.gpu.card] += use.seconds * use.gpu.share
    shares: dict[str, float] = defaultdict(float)
    for gpu in {use.gpu for use in survey.uses}:
        shares[gpu.card] += gpu.share
    whole = sum(min(1, share) for share in shares.values()) * (terms.end - terms.start)
    coverage = min(1.0, sum(cards.values()) / whole) if whole else 0.0
    partial = bool(survey.errors or coverage < _WHOLE)
    hours, lost = _hours(allocated), sum(job.lost_gpu_hours for job in jobs)
    findings = [*_of_the_data(survey, parts, terms, coverage, partial)]
    return Fleet(
        findings=(*findings, *(finding for _, own in judged for finding in own)),
        prometheus=terms.prometheus,
        start=terms.start,
        end=terms.end,
        by=terms.by,
        partial=partial,
        coverage=coverage,
        devices=len(cards),
        ofu=ofu(allocated or survey.uses, parts),
        target_mfu=terms.target,
        gpu_hours=hours,
        lost_gpu_hours=lost,
        unallocated_gpu_hours=_hours([use for use in survey.uses if not use.job]),
        price=terms.price,
        cost=terms.price and terms.price * hours,
        lost_cost=terms.price and terms.price * lost,
        jobs=tuple(jobs),
    )


def _job(
    name: str,
    units: dict[tuple[str, ...], list[Use]],
    exported: Mapping[tuple[str, ...], float],
    parts: Parts,
    terms: Terms,
) -> tuple[FleetJob, list[Finding]]:
    """A group's Slurm jobs or pods are judged one by one, since each is a job of its own."""
    uses = [use for own in units.values() for use in own]
    findings: list[Finding] = []
    slow: list[diagnosis.Slow] = []
    lost = mfu_hours = exporting_hours = 0.0
    for job, own in units.items():
        figure, hours = ofu(own, parts), _hours(own)
        lost += (
            _hours(own, "idle_s") if figure is None else hours * max(0, 1 - figure / terms.target)
        )
        found = [*_idle(own), *diagnosis.of_activity(own), *diagnosis.throttling(own, parts)]
        slow += (late := diagnosis.slow_ones(own, parts))
        found += diagnosis.straggling(late, None, hours)
        if mfu := next(filter(None, map(exported.get, _keys(job))), None):
            mfu_hours, exporting_hours = mfu_hours + mfu * hours, exporting_hours + hours
            # While a job hangs, its gauge keeps the last figure.
            working = 1 - (mean(own, STUCK, busy=True) or 0)
            if (witness := ofu(own, parts, busy=True)) is not None:
                witness /= working if working > _LEAST_WORKING else 1
                found += diagnosis.mismatch("The MFU that it exports", mfu, witness)
        about = clipped(name if job[1] == job[0] else f"{name} ({job[1]})", 120)
        findings += (
            replace(f, message=f"{about}: {f.message}") for f in found if f.severity != "info"
        )
    models = {use.gpu.model for use in uses}
    devices = sorted(
        {part.id if (part := parts.named(model)) else model for model in models} - {""}
    )
    hours, span = _hours(uses), _hours(uses, "span_s")
    return FleetJob(
        name=name,
        devices=len({use.gpu for use in uses}),
        device=" and ".join(devices) or None,
        gpu_hours=hours,
        lost_gpu_hours=lost,
        idle_gpu_hours=_hours(uses, "idle_s"),
        ofu=ofu(uses, parts),
        mfu=mfu_hours / exporting_hours if exporting_hours else None,
        gpu_util=mean(uses, UTIL),
        power_w=mean(uses, POWER),
        coverage=min(1.0, _hours(uses, "held_s") / span) if span else 1.0,
        cost=terms.price and terms.price * hours,
        lost_cost=terms.price and terms.price * lost,
        stragglers=tuple(dict.fromkeys(each.use.gpu.name for each in slow)),
        codes=tuple(dict.fromkeys(finding.code for finding in findings)),
    ), findings


def _keys(job: tuple[str, ...]) -> list[tuple[str, ...]]:
    """A job's own series may lack the label of its pod, or of its cluster."""
    return [(job[0], unit, cluster) for unit in job[1::-1] for cluster in (job[2], "")]


def _idle(uses: Sequence[Use]) -> Iterator[Finding]:
    hours, idle = _hours(uses), _hours(uses, "idle_s")
    if idle >= _IDLE_SHARE * hours and max(use.idle_s for use in uses) >= _LEAST_IDLE_S:
        unused = sum(use.idle_s > _WHOLE * use.seconds for use in uses)
        yield Code.IDLE_ALLOCATION.warning(
            message=f"Its GPUs are held and idle for {idle:,.1f} GPU-hours, "
            f"{percent(idle / hours)} "
            "of their time." + f" {unused:,} of {len(uses):,} did next to nothing." * bool(unused),
            action="Ask its owner to give them back, or end idle jobs automatically.",
        )


def _of_the_data(
    survey: Survey, parts: Parts, terms: Terms, coverage: float, partial: bool
) -> Iterator[Finding]:

    if partial:
        failed = f" The server gave nothing for {duration(survey.failed_s)} of it." * bool(
            survey.failed_s
        )
        errors = f" It said: {'; '.join(survey.errors[:3])}." * bool(survey.errors)
        yield Code.PARTIAL_DATA.warning(
            f"Samples cover {percent(coverage)} of the range, and the figures are of those "
            f"alone.{failed}{errors}",
            "Try again." if survey.errors else "Check the retention, and exporters that were down.",
        )
    jobs = {use.job for use in survey.uses} - {()}
    if not jobs:
        yield Code.NO_JOBS.warning(
            f"No GPU has a label for --by {terms.by}. Their labels are "
            f"{', '.join(survey.labels[:30])}.",
            "Give one of those to --by. For Slurm, start dcgm-exporter with --hpc-job-mapping-dir.",
        )
    blind = [use for use in survey.uses if (use.job or not jobs) and ofu([use], parts) is None]
    if blind:
        models = sorted({use.gpu.model or "no name" for use in blind if TENSOR in use.sums})
        action = "Export DCGM_FI_PROF_PIPE_TENSOR_ACTIVE and DCGM_FI_DEV_SM_CLOCK (on AMD, "
        action += "gpu_prof_tensor_active_percent and gpu_clock)."
        if any(parts.rated(use.gpu.model) is None for use in blind) and models:
            action = f"Give --device or --rated-clock-mhz, for {clipped(', '.join(models), 200)}."
        yield Code.NO_OFU.warning(
            f"There is no OFU for {plural(len({use.gpu for use in blind}), 'GPU')}. A job that has "
            "none loses only its idle hours here.",
            action,
        )
    if terms.metric != OWN_METRIC and not survey.exported:
        yield Code.MFU_UNMATCHED.warning(
            f"No job exports {terms.metric} in that range.", "Check --mfu-metric."
        )
    elif jobs and survey.exported and not any(k in survey.exported for j in jobs for k in _keys(j)):
        yield Code.MFU_UNMATCHED.warning(
            f"Jobs export an MFU, and none of those series has a GPU's label for --by {terms.by}.",
            "Add that label to the jobs' targets in Prometheus' scrape config.",
        )
