"""Counters whose labels name several jobs, of which the user chose none."""

from collections import defaultdict
from collections.abc import Mapping

from flopsight.analysis.counters.diagnosis import is_far_above
from flopsight.analysis.counters.readings import DeviceLookup, ofu
from flopsight.core.counters import Counters, Gpu, GpuUsage
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, shorten_middle

_UNLABELLED = "unlabelled work"
_MOST_LISTED, _LONGEST_NAME = 6, 120
_CHOOSE = "Give --job-name with the name or names of the job to report."


def _uses_by_job(counters: Counters) -> dict[str, list[GpuUsage]]:
    """Empty unless there are several jobs to choose from."""
    by_job: dict[str, list[GpuUsage]] = defaultdict(list)
    for use in counters.uses:
        if use.idle_s < use.seconds:
            by_job[use.job[0] if use.job else _UNLABELLED].append(use)
    return dict(sorted(by_job.items())) if len(by_job) > 1 and not counters.chosen else {}


def ofu_by_job(counters: Counters, lookup: DeviceLookup) -> dict[str, float | None]:
    """Each job's OFU, if there are several to choose from."""
    return {name: ofu(uses, lookup) for name, uses in _uses_by_job(counters).items()}


def are_far_apart(job_ofus: Mapping[str, float | None]) -> bool:
    """Whether their mean is no job's figure. The pods of one job have much the same OFU."""
    known = [figure for figure in job_ofus.values() if figure is not None]
    return bool(known) and is_far_above(max(known), min(known))


def _listed(job_ofus: Mapping[str, float | None]) -> str:
    """The first few jobs, by names that can be given to --job-name."""
    phrases = [
        (f"job {name}" if name.isdigit() else shorten_middle(name, _LONGEST_NAME))
        + ("" if figure is None else f" at an OFU of {percent(figure)}")
        for name, figure in list(job_ofus.items())[:_MOST_LISTED]
    ]
    if len(job_ofus) > _MOST_LISTED:
        phrases.append(f"and {len(job_ofus) - _MOST_LISTED:,} more")
    return ", ".join(phrases)


def several_jobs(job_ofus: Mapping[str, float | None]) -> Finding:
    listed = _listed(job_ofus)
    return Code.SEVERAL_JOBS.warning(
        message=f"The counters cover several jobs ({listed}). The readings are "
        "averaged over those jobs, and are not compared with an MFU.",
        action=_CHOOSE,
    )


def count_doubt(counters: Counters) -> Finding | None:
    """Why one job's GPUs cannot be counted. The pods of one namespace may be a single job."""
    gpus_by_owner: dict[str, set[Gpu]] = defaultdict(set)
    for name, uses in _uses_by_job(counters).items():
        gpus_by_owner[name.partition("/")[0]].update(use.gpu for use in uses)
    if len({frozenset(gpus) for gpus in gpus_by_owner.values()}) < 2:
        return None
    names = _listed(dict.fromkeys(_uses_by_job(counters)))
    return Code.SEVERAL_JOBS.warning(
        message=f"The counters cover several jobs on different GPUs ({names}).", action=_CHOOSE
    )
