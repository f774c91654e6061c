"""Which samples of a dump are the job's: those of its own GPUs, from its start to its end.

A dump is seldom started and stopped with the job, and has all the machine's GPUs. Idle time inside
the job is the job's own, and stays.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flopsight.core.arrays import Flags
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, plural
from flopsight.sources.counters.stretches import MINOR_SHARE, are_alike
from flopsight.sources.counters.tally import UseSamples
from flopsight.sources.counters.workloads import (
    STRAY_SHARE,
    Workload,
    find_workloads,
    is_light_beside,
    likely_jobs,
)

_MOST_NAMES_SHOWN = 12
_MOST_JOBS_SHOWN = 4


class GpuChoice(NamedTuple):
    """The values of --job-name and --gpus. An empty one chooses all."""

    job_names: Sequence[str] = ()
    indices: Sequence[str] = ()


class JobSamples(NamedTuple):
    """Which samples are `kept`, and findings on those that were not.

    `rivals` are the workloads of a machine on which it is not clear which is the job.
    """

    kept: Flags
    findings: list[Finding]
    rivals: Sequence[Workload] = ()


def choose_uses(uses: Sequence[UseSamples], choice: GpuChoice) -> Sequence[UseSamples]:
    """Those that the options name. It is an error to name a job or a GPU that is not there."""
    if choice.indices and any(use.gpu.is_pooled for use in uses):
        raise InputError(
            "--gpus: the counters do not say which GPU each reading is from. Record them again "
            "with the GPU's index, or leave out --gpus."
        )
    uses = _select(uses, "--job-name", choice.job_names, _job_name)
    return _select(uses, "--gpus", choice.indices, _gpu_index)


def find_job_samples(
    uses: Sequence[UseSamples], sample_count: int, *, are_gpus_chosen: bool
) -> JobSamples:
    """The samples of the job, or of each labelled job. If no GPU ever works, all are kept."""
    # The samples of different machines may be numbered from different moments.
    by_machine: dict[tuple[tuple[str, ...], str], list[UseSamples]] = defaultdict(list)
    for use in uses:
        by_machine[use.job, use.gpu.host].append(use)
    jobs_by_machine = [
        likely_jobs(find_workloads(together, are_of_one_job=are_gpus_chosen or bool(label)))
        for (label, _), together in by_machine.items()
    ]
    jobs = _without_bystanders([job for own in jobs_by_machine for job in own])

    kept = np.zeros(sample_count, bool)
    if not jobs:
        for use in uses:
            kept[use.rows] = True
        return JobSamples(kept, [])
    for job in jobs:
        for stretch in job.stretches:
            kept[stretch.use.rows] |= job.during(stretch.use)
    findings = [*_idle_left_out(uses, kept), *_work_left_out(uses, kept)]
    for own in jobs_by_machine:
        if len(rivals := [job for job in own if job in jobs]) > 1:
            return JobSamples(kept, [_several_jobs(rivals), *findings], rivals)
    return JobSamples(kept, findings)


def _select(
    uses: Sequence[UseSamples],
    option: str,
    wanted: Sequence[str],
    name_of: Callable[[UseSamples], str],
) -> Sequence[UseSamples]:
    if not wanted:
        return uses
    names = list(dict.fromkeys(filter(None, map(name_of, uses))))
    if absent := [name for name in wanted if name not in names]:
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) or "none"
        raise InputError(f"{option}: the counters have no {absent[0][:60]!r}. They have {shown}.")
    return [use for use in uses if name_of(use) in wanted]


def _job_name(use: UseSamples) -> str:
    return use.job[0] if use.job else ""


def _gpu_index(use: UseSamples) -> str:
    return use.gpu.name.partition(" instance")[0].rpartition(" ")[2]


def _label(workload: Workload) -> tuple[str, ...]:
    return workload.stretches[0].use.job


def _without_bystanders(workloads: Sequence[Workload]) -> list[Workload]:
    """Sets the machines against each other. Work under no label is set against that of any job."""
    by_label: dict[tuple[str, ...], list[Workload]] = defaultdict(list)
    for workload in workloads:
        for label in {_label(workload), ()}:
            by_label[label].append(workload)
    leaders = {label: _leader(own) for label, own in by_label.items()}
    return [
        workload
        for workload in workloads
        if not _is_background(workload, leaders[_label(workload)])
        and not _is_stray(workload, leaders[_label(workload)])
    ]


def _leader(workloads: Sequence[Workload]) -> Workload:
    """The one that does the most work, of those that are not in the background."""
    fastest = max(workloads, key=lambda workload: workload.work / workload.length)
    foreground = (workload for workload in workloads if not _is_background(workload, fastest))
    return max(foreground, key=lambda workload: workload.work)


def _share_of_dump(workload: Workload) -> float:
    return max(stretch.length / len(stretch.use.rows) for stretch in workload.stretches)


def _is_background(workload: Workload, job: Workload) -> bool:
    """Light work on other GPUs, which is not under the job's label or goes on for far longer."""
    if workload.gpus & job.gpus or not is_light_beside(workload, job):
        return False
    if _label(job) and not _label(workload):
        return True
    is_longer = workload.length > job.length and not are_alike(workload.length, job.length)
    return is_longer and are_alike(_share_of_dump(workload), 1) and _share_of_dump(job) < 1


def _is_stray(workload: Workload, job: Workload) -> bool:
    """Whether it is minor work beside a labelled job, or brief beside any.

    Machines may be sampled at different rates or for different times, so brief work is so both in
    samples and as a share of its dump.
    """
    if _label(job) and not _label(workload) and workload.work <= MINOR_SHARE * job.work:
        return True
    is_brief = workload.length <= STRAY_SHARE * job.length
    return is_brief and _share_of_dump(workload) <= STRAY_SHARE * _share_of_dump(job)


def _gpu_names(uses: Sequence[UseSamples]) -> str:
    names = sorted({use.gpu.name for use in uses}, key=lambda name: (len(name), name))
    if len(names) > 2:
        return f"{len(names):,} GPUs from {names[0]} to {names[-1]}"
    return " and ".join(names)


def _several_jobs(rivals: Sequence[Workload]) -> Finding:
    described = []
    for job in rivals[:_MOST_JOBS_SHOWN]:
        uses = [stretch.use for stretch in job.stretches]
        first, last = job.stretches[0].first + 1, job.stretches[0].last + 1
        described.append(f"{_gpu_names(uses)} in samples {first:,} to {last:,}")
    return Code.SEVERAL_JOBS.warning(
        message=f"The counters seem to cover {len(rivals)} jobs ({'; '.join(described)}). The "
        "readings are averaged over those jobs, so there is no OFU for this one.",
        action="Give --gpus with the job's GPUs, or cut the dump to the job's time.",
    )


def _idle_left_out(uses: Sequence[UseSamples], kept: Flags) -> list[Finding]:
    job_gpus = {use.gpu for use in uses if kept[use.rows].any()}
    idle_gpus = {use.gpu for use in uses} - {use.gpu for use in uses if use.activity.any()}
    of_job_gpus = [use for use in uses if use.gpu in job_gpus]
    idle_samples = sum(int(((use.activity == 0) & ~kept[use.rows]).sum()) for use in of_job_gpus)
    parts = []
    if idle_samples:
        share = idle_samples / sum(len(use.rows) for use in of_job_gpus)
        parts.append(f"the idle time before and after it ({percent(share)} of the samples)")
    if idle_gpus:
        parts.append(plural(len(idle_gpus), "idle GPU"))
    if not parts:
        return []
    labels = {use.job for use in of_job_gpus if use.job}
    is_allocated = any(use.gpu in idle_gpus and use.job in labels for use in uses)
    if is_allocated:
        parts[-1] += " with the job's own label"
    return [
        Code.IDLE_LEFT_OUT.finding(
            severity="warning" if is_allocated else "info",
            message="The counters' figures cover only the job, and leave out "
            f"{', and '.join(parts)}.",
            action="If the GPUs were allocated to the job all that time, find out why they did no "
            "work.",
        )
    ]


def _work_left_out(uses: Sequence[UseSamples], kept: Flags) -> list[Finding]:
    others = [use for use in uses if use.activity[~kept[use.rows]].any()]
    if not others:
        return []
    job_gpus = {use.gpu for use in uses if kept[use.rows].any()}
    parts = []
    if on_job_gpus := [use for use in others if use.gpu in job_gpus]:
        samples = max(np.count_nonzero(use.activity[~kept[use.rows]]) for use in on_job_gpus)
        parts.append(f"{plural(int(samples), 'busy sample')} before or after it")
    if on_other_gpus := [use for use in others if use.gpu not in job_gpus]:
        parts.append(f"the work of {_gpu_names(on_other_gpus)}, which is not in step with it")
    job_uses = [use for use in uses if use.gpu in job_gpus]
    return [
        Code.OTHER_WORK_LEFT_OUT.finding(
            severity="warning" if on_other_gpus else "info",
            message=f"The job is taken to be the main work of {_gpu_names(job_uses)}. The "
            f"counters' figures leave out {', and '.join(parts)}.",
            action="If you meant a different job, give --gpus with its GPUs, or cut the dump to "
            "its time.",
        )
    ]
