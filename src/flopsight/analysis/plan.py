"""Making a `Plan`: the search's best layouts in full, and what else would make the job faster."""

from collections.abc import Sequence
from typing import Any

from flopsight.analysis.breakdown.modelled import predicted_waterfall
from flopsight.analysis.plan_changes import ranked_changes
from flopsight.analysis.plan_request import MeasuredRun, PlanRequest, Scoring
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.layout import JobSetup
from flopsight.core.quantities import gibibytes, plural
from flopsight.planner import interval
from flopsight.planner.changes import LEAST_PAYING_SPEEDUP, doublings
from flopsight.planner.job import TrainingJob
from flopsight.planner.launch_settings import launch_settings
from flopsight.planner.memory import used_bytes
from flopsight.planner.search import LayoutSearch, Trial
from flopsight.planner.step_time import StepTimer
from flopsight.planner.unchecked import unchecked_parts
from flopsight.reports.results.plan import (
    MemoryParts,
    Plan,
    PlannedLayout,
    ScalingPoint,
    TriedLayout,
)

_SHOWN = 3
_MOST_TRIALS = 600
_MOST_DOUBLINGS_TO_FIT = 12


def make_plan(request: PlanRequest) -> Plan:
    job, setup, scoring, run = request.job, request.setup, request.scoring, request.run
    search = LayoutSearch(job, setup)
    if not search.has_layouts():
        raise InputError(search.why_no_layout())
    trials = search.trials(_MOST_TRIALS)
    if run and _allows_own_layout(request, run):
        others = [trial for trial in trials if trial.layout != run.trial.layout]
        trials = sorted([run.trial, *others], key=lambda trial: trial.step_s)
    best = _best_trials(trials) or [_smallest_or_refuse(search, setup)]
    layouts = [_planned_layout(request, job, scoring, trial) for trial in best]
    first = best[0]
    faster = [t for t in trials if t.fits == "no" and t.step_s < first.step_s and t not in best]

    is_given_whole = len({trial.layout for trial in trials}) == 1
    scaling = [] if first.fits == "no" or is_given_whole else _scaling(request, first)
    return Plan(
        model=scoring.model.name,
        params=scoring.model.params,
        convention=scoring.convention,
        device=job.cluster.device.id,
        device_name=job.cluster.device.name,
        num_devices=job.num_devices,
        devices_per_node=job.cluster.devices_per_node,
        network_bytes_per_s=job.cluster.network_bytes_per_s,
        capacity_bytes=job.chip.capacity_bytes,
        dtype=scoring.peak.dtype,
        peak_flops_per_s=scoring.peak.flops_per_s,
        seq_len=job.seq_len,
        global_batch=job.global_batch,
        framework=job.framework.name,
        attention=job.attention,
        layouts=tuple(layouts),
        rejected=tuple(_planned_layout(request, job, scoring, t) for t in _favourites(faster)),
        # Other frameworks' settings are of full training.
        flags=launch_settings(
            job, first.layout, for_all=not (setup.framework or job.shape.lora_rank)
        ),
        calibrated_on=run.source if run else None,
        slowdown=run.slowdown if run else None,
        current=_planned_layout(request, run.job, run.scoring, run.trial) if run else None,
        changes=tuple(ranked_changes(run)) if run else (),
        scaling=tuple(scaling),
        most_useful_devices=_most_useful_devices(request, scaling),
        assumptions=tuple(request.assumptions),
        unchecked=tuple(unchecked_parts(job, first.layout)),
        tried=tuple(TriedLayout(**_common_keys(job, scoring, trial)) for trial in trials),
        findings=by_severity([*request.findings, *_fit_findings(job, layouts[0])]),
    )


def _allows_own_layout(request: PlanRequest, run: MeasuredRun) -> bool:
    return request.job == run.job and request.setup == request.setup.without_layout()


def _most_useful_devices(request: PlanRequest, scaling: Sequence[ScalingPoint]) -> int | None:
    """None if the last doubling that was tried still pays, and the batch allows another."""
    if not scaling:
        return None
    last = scaling[-1]
    if last.speedup and last.speedup < LEAST_PAYING_SPEEDUP:
        return last.num_devices // 2
    doubled = request.job._replace(num_devices=2 * last.num_devices)
    return None if LayoutSearch(doubled, request.setup).has_layouts() else last.num_devices


def _best_trials(trials: Sequence[Trial]) -> list[Trial]:
    """The fastest that fit, each with a split of its own. One of them surely fits, if any does."""
    fitting = [trial for trial in trials if trial.fits != "no"]
    best = _distinct(fitting)
    # With few splits to choose from, their micro-batches and recompute make up the number.
    best += [trial for trial in fitting if trial not in best][: _SHOWN - len(best)]
    safe = next((trial for trial in fitting if trial.fits == "yes"), None)
    if safe and all(trial.fits != "yes" for trial in best):
        best[-1] = safe
    return sorted(best, key=lambda trial: trial.step_s)


def _favourites(faster: Sequence[Trial]) -> list[Trial]:
    """Of the faster layouts that do not fit: the fastest, and the nearest misses."""
    by_memory = sorted(faster, key=lambda trial: trial.memory.reserved)
    return sorted(_distinct([*faster[:1], *by_memory]), key=lambda trial: trial.step_s)


def _distinct(trials: Sequence[Trial]) -> list[Trial]:
    by_split: dict[object, Trial] = {}
    for trial in trials:
        layout = trial.layout
        by_split.setdefault((layout.tp, layout.pp, layout.cp, layout.ep, layout.zero), trial)
    return list(by_split.values())[:_SHOWN]


def _smallest_or_refuse(search: LayoutSearch, setup: JobSetup) -> Trial:
    """Someone who gave a split is told how far it is from fitting. Otherwise there is no plan."""
    job, smallest = search.job, search.smallest()
    assert smallest
    if setup.tp or setup.pp or (setup.micro_batch and setup.recompute):
        return smallest
    remedy = "Shorten the sequences, or train adapters with --lora-rank."
    larger = job
    for _ in range(_MOST_DOUBLINGS_TO_FIT):
        larger = larger._replace(num_devices=2 * larger.num_devices)
        if LayoutSearch(larger, setup).fastest():
            remedy = f"It fits on {larger.num_devices:,}: raise --num-devices."
            break
    raise InputError(
        f"no layout fits in the memory of {plural(job.num_devices, 'device')}. The layout that "
        f"needs least ({smallest.layout.describe()}) {_why_it_does_not_fit(job, smallest)} "
        f"{remedy}"
    )


def _why_it_does_not_fit(job: TrainingJob, trial: Trial) -> str:
    memory, capacity = trial.memory, job.chip.capacity_bytes
    sizes = {
        "weights, gradients and optimizer": memory.weights + memory.gradients + memory.optimizer,
        "activations": memory.activations,
        "logits": memory.logits,
        "buffers": memory.buffers,
    }
    largest = max(sizes, key=sizes.__getitem__)
    where = f" on stage {memory.stage}" if trial.layout.pp > 1 else ""
    return (
        f"needs {gibibytes(used_bytes(memory, capacity))} of {gibibytes(capacity or 0)}{where}, "
        f"of which {gibibytes(sizes[largest])} are {largest}."
    )


def _fit_findings(job: TrainingJob, best: PlannedLayout) -> list[Finding]:
    if best.reason:
        action = "Leave out a layout option so that the planner chooses it, or raise --num-devices."
        return [Code.DOES_NOT_FIT.warning(f"The layout {best.reason}", action)]
    if job.chip.capacity_bytes is None:
        message = (
            "The device's memory is not in the catalogue, so the plan cannot check that a layout "
            "fits."
        )
        return [Code.MEMORY_UNKNOWN.warning(message, "Give memory_gb in a --devices-file.")]
    return []


def _common_keys(job: TrainingJob, scoring: Scoring, trial: Trial) -> dict[str, Any]:
    return {
        **trial.layout.to_dict(),
        "description": trial.layout.describe(),
        "step_time_s": trial.step_s,
        "mfu": scoring.mfu(job, trial.step_s),
        "memory_bytes": round(trial.memory.allocated),
        "fits": trial.fits,
    }


def _planned_layout(
    request: PlanRequest, job: TrainingJob, scoring: Scoring, trial: Trial
) -> PlannedLayout:
    run, memory, peak = request.run, trial.memory, scoring.peak
    parts = StepTimer(job).parts(trial.layout)
    step_s = trial.step_s
    if run and run.job.cluster.device == job.cluster.device:
        fastest_s, slowest_s = run.calibration.step_range_s(job, trial.layout)
    else:
        width = interval.half_width(job, parts, is_shape_assumed=request.is_shape_assumed)
        fastest_s, slowest_s = interval.step_range_s(step_s, width)
    waterfall = predicted_waterfall(
        parts,
        scoring.mfu(job, step_s),
        scoring.attention_share,
        min(1.0, (peak.sustained_flops_per_s or peak.flops_per_s) / peak.flops_per_s),
    )
    return PlannedLayout(
        **_common_keys(job, scoring, trial),
        step_time_range_s=(fastest_s, slowest_s),
        mfu_range=(scoring.mfu(job, slowest_s), scoring.mfu(job, fastest_s)),
        tokens_per_s=job.global_batch * job.seq_len / step_s,
        memory=MemoryParts(
            stage=memory.stage,
            weights_bytes=round(memory.weights),
            gradients_bytes=round(memory.gradients),
            optimizer_bytes=round(memory.optimizer),
            activations_bytes=round(memory.activations),
            logits_bytes=round(memory.logits),
            buffers_bytes=round(memory.buffers),
            reserved_bytes=round(memory.reserved),
            used_bytes=round(used_bytes(memory, job.chip.capacity_bytes)),
        ),
        reason=_why_it_does_not_fit(job, trial) if trial.fits == "no" else None,
        waterfall=waterfall.parts(),
    )


def _scaling(request: PlanRequest, first: Trial) -> list[ScalingPoint]:
    points: list[ScalingPoint] = []
    for job, trial in doublings(request.job, request.setup, first):
        step_s = trial.step_s
        points.append(
            ScalingPoint(
                num_devices=job.num_devices,
                step_time_s=step_s,
                mfu=request.scoring.mfu(job, step_s),
                speedup=points[-1].step_time_s / step_s if points else None,
                description=trial.layout.describe(),
            )
        )
    return points
