"""The single changes to a measured run, ranked by what each should gain."""

from dataclasses import replace

from flopsight.analysis.plan_request import MeasuredRun
from flopsight.core.layout import JobSetup
from flopsight.planner.changes import Variant, single_changes
from flopsight.planner.search import LayoutSearch
from flopsight.planner.step_time import StepTimer
from flopsight.reports.results.plan import Change

_LEAST_SPEEDUP = 1.01


def ranked_changes(run: MeasuredRun) -> list[Change]:
    """Each option's best value. If none of its values fits, the one that comes nearest."""
    changes = [_change(run, variant) for variant in single_changes(run.job, run.trial.layout)]
    changes = [change for change in changes if change.speedup >= _LEAST_SPEEDUP]
    fitting = [change for change in changes if change.fits != "no"]
    too_large = [change for change in changes if change.fits == "no"]
    fitting.sort(key=lambda change: -change.speedup)
    too_large.sort(key=lambda change: change.memory_bytes)
    best: dict[str, Change] = {}
    for change in (*fitting, *too_large):
        best.setdefault(change.name, change)
    return list(best.values())


def _change(run: MeasuredRun, variant: Variant) -> Change:
    job, scoring = variant.job, run.scoring
    trial = LayoutSearch(job, JobSetup()).trial(variant.layout)
    if variant.name == "dtype":
        peak_flops_per_s = job.cluster.device.peak_flops_per_s[job.chip.dtype]
        scoring = scoring._replace(peak=replace(scoring.peak, flops_per_s=peak_flops_per_s))
    fits = trial.fits
    if fits == "no" and trial.memory.reserved <= run.trial.memory.reserved:
        fits = "tight"  # The run itself fitted, whatever the count says.

    # The gain if the run is not slow in the likeliest way, but alike in all of its parts.
    prior = run.calibration.prior
    plain_speedup = StepTimer(run.job._replace(constants=prior)).step_s(run.trial.layout)
    plain_speedup /= StepTimer(job._replace(constants=prior)).step_s(variant.layout)
    speedup = run.trial.step_s / trial.step_s
    return Change(
        name=variant.name,
        value=variant.value,
        description=variant.description,
        speedup=speedup,
        speedup_range=(min(speedup, plain_speedup), max(speedup, plain_speedup)),
        step_time_s=trial.step_s,
        mfu=scoring.mfu(job, trial.step_s),
        memory_bytes=round(trial.memory.allocated),
        fits=fits,
    )
