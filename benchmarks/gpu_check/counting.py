"""The checks of a training job: its count against the hand derivation, and its bits."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace

from gpu_check import workload
from gpu_check.checks import Check, between, close, equal, holds, skipped
from gpu_check.launcher import Job, JobRun, Launcher
from gpu_check.workload import PROFILED_STEPS, StepFlops

# A CPU's own peak is measured for one dtype, and never blended. Scoring its jobs as this card's
# runs the code that chooses a GPU's peak.
CARD_FOR_A_CPU = "h100"
# Findings that are untrue of every job here, or that say the meter itself went wrong.
_FAULTS = {
    "above-peak",
    "count-estimated",
    "count-mismatch",
    "evaluation-time",
    "kernels-above-peak",
    "layout-unknown",
    "layout-unread",
    "mask-unread",
    "meter-stopped",
    "missing-ranks",
    "model-unread",
    "no-kernels",
    "no-optimizer",
    "no-steps",
    "no-work",
    "profile-failed",
    "profile-missed",
    "record-damaged",
    "record-failed",
    "unfinished",
    "work-unread",
}


def check_causal_job(job: Job, launcher: Launcher) -> Iterator[Check]:
    """A job that does the plain model's arithmetic, all in 16 bits."""
    yield from _exact_and_unchanged(job, launcher, workload.causal_step(launcher.sizes))


def check_flex(launcher: Launcher) -> Iterator[Check]:
    if launcher.machine.card:
        step = workload.window_step(launcher.sizes)
    else:
        step = workload.window_step_without_attention_gradients(launcher.sizes)
    yield from _exact_and_unchanged(Job(script="flex"), launcher, step)


def check_fp8(launcher: Launcher) -> Iterator[Check]:
    job, step = Job(script="fp8"), workload.causal_step(launcher.sizes)
    metered = _run_scored_as_a_card(job, launcher)
    yield from exact_count(launcher, metered, step)
    yield from _peak(launcher, metered, {"fp8": step.layers, "bf16": step.head + step.attention})
    yield from _unchanged(job, launcher, metered)


def check_triton_matmul(launcher: Launcher) -> Iterator[Check]:
    """The kernel's work cannot be known, so the right report is a named gap and a lower bound."""
    job = Job(script="triton_matmul")
    metered = _run_scored_as_a_card(job, launcher)
    report = metered.report
    yield from _totals(launcher, metered, workload.causal_step(launcher.sizes))
    names_kernel = any("rotation_kernel" in gap for gap in report["gaps"])
    yield holds("gaps", names_kernel, report["gaps"], "one that names rotation_kernel")
    if report["peak_flops_per_s"]:
        bounds = report["mfu_range"]
        is_lower_bound = report["mfu"] is None and bounds is not None and bounds[1] is None
        yield holds("mfu_range", is_lower_bound, bounds, "a lower bound alone, and no mfu")
    yield from _unchanged(job, launcher, metered)


def check_profilers(launcher: Launcher) -> Iterator[Check]:
    """The meter's count against that of `run --profile`'s trace, and against torch's formulas."""
    job = Job(script="eager", deterministic=False)
    step = workload.causal_step(launcher.sizes)
    metered = _run_scored_as_a_card(job, launcher, "--profile", str(PROFILED_STEPS))
    report = metered.report
    yield from exact_count(launcher, metered, step)
    yield equal("profiled_steps", report["profiled_steps"], PROFILED_STEPS)
    # A kernel that straddles an end of the trace's window counts in part.
    yield close("trace_flops", report["trace_flops"], PROFILED_STEPS * step.total, 0.01)
    coverage = report["flops_coverage"]
    yield holds("flops_coverage", (coverage or 0) >= 0.9, coverage, {"at_least": 0.9})

    profiled = launcher.plain(replace(job, script="profiled"))
    matmul_share = 1 - report["flops_share_by_group"].get("attention_core", 0)
    counted = round(matmul_share * (report["total_model_flops"] or 0))
    yield close("matmul_flops_by_torch", counted, profiled.facts["profiler_matmul_flops"], 1e-6)


def check_jax(launcher: Launcher) -> Iterator[Check]:
    """The count of the jaxpr and that of the profile's HLO, each against the derivation."""
    job, step = Job(script="jax_training"), workload.causal_step(launcher.sizes)
    metered = _run_scored_as_a_card(job, launcher, "--profile", str(PROFILED_STEPS))
    yield from exact_count(launcher, metered, step)
    # XLA's own attention takes two of its gradients in fp32, and cuDNN's takes none.
    if metered.facts["has_cudnn"]:
        yield from _peak(launcher, metered, {launcher.machine.dtype: step.total})
    yield equal("profiled_steps", metered.report["profiled_steps"], PROFILED_STEPS)
    yield close("trace_flops", metered.report["trace_flops"], PROFILED_STEPS * step.total, 0.01)
    yield from _unchanged(job, launcher, metered)


def exact_count(launcher: Launcher, metered: JobRun, step: StepFlops) -> Iterator[Check]:
    yield from _totals(launcher, metered, step)
    yield equal("gaps", metered.report["gaps"], [])


def _totals(launcher: Launcher, metered: JobRun, step: StepFlops) -> Iterator[Check]:
    report = metered.report
    yield equal("steps", report["total_steps"], metered.steps)
    yield equal("tokens", report["total_tokens"], metered.steps * launcher.sizes.tokens)
    yield equal("flops", report["total_model_flops"], metered.steps * step.total)
    codes = {finding["code"] for finding in report["findings"]}
    yield equal("false_findings", sorted(codes & _FAULTS), [])


def _exact_and_unchanged(job: Job, launcher: Launcher, step: StepFlops) -> Iterator[Check]:
    metered = _run_scored_as_a_card(job, launcher)
    yield from exact_count(launcher, metered, step)
    yield from _peak(launcher, metered, {launcher.machine.dtype: step.total})
    yield from _unchanged(job, launcher, metered)


def _run_scored_as_a_card(job: Job, launcher: Launcher, *run_options: str) -> JobRun:
    """The metered run comes before the plain one, so that it meets the compilers' caches cold."""
    if launcher.machine.card:
        return launcher.metered(job, run_options)
    return launcher.metered(job, [*run_options, "--device", CARD_FOR_A_CPU])


def _peak(launcher: Launcher, metered: JobRun, flops_by_dtype: dict[str, int]) -> Iterator[Check]:
    """The peak is the rate at which the work would go, with each dtype at the datasheet's rate."""
    report, card = metered.report, launcher.machine.card
    device = report["device"]
    if card and not device:
        known = launcher.flopsight("devices")["devices"]
        if not any(card.name in entry["driver_names"] for entry in known):
            yield skipped("peak", f"{card.name} is not in flopsight's catalogue.")
            return
    yield holds("device", bool(device) and device != "cpu", device, "a card of the catalogue")
    if not device:
        return
    datasheet = launcher.flopsight("devices", device)["devices"][0]["peak_flops_per_s"]
    if unpublished := sorted(flops_by_dtype.keys() - datasheet.keys()):
        yield skipped("peak", f"The catalogue has no {unpublished[0]} rate for {device}.")
        return
    yield equal("dtype", sorted((report["dtype"] or "").split("+")), sorted(flops_by_dtype))
    least_step_s = sum(flops / datasheet[dtype] for dtype, flops in flops_by_dtype.items())
    yield close(
        "peak", report["peak_flops_per_s"], sum(flops_by_dtype.values()) / least_step_s, 1e-6
    )
    if card:
        # Thirty steps are too few for the timing case's 2%. This finds a replay or a kernel whose
        # launch is timed in place of its work.
        yield close("mfu", report["mfu"], least_step_s / metered.facts["step_time_s"], 0.15)
    else:
        yield between("mfu", report["mfu"], 0, 1)


def _unchanged(job: Job, launcher: Launcher, metered: JobRun) -> Iterator[Check]:
    plain = launcher.plain(job)
    yield same_bits(job, launcher, metered, plain)
    if "compiled_graphs" in plain.facts:
        for fact in ("compiled_graphs", "cuda_graph_skips"):
            yield equal(fact, metered.facts[fact], plain.facts[fact])
    if "--reduce-overhead" in job.arguments and plain.facts["cuda_graph_skips"]:
        yield skipped("cuda_graphs_used", "Inductor left out CUDA graphs, with no meter too.")


def same_bits(job: Job, launcher: Launcher, metered: JobRun, plain: JobRun) -> Check:
    """Every loss and the last weights, with the meter and without it.

    If they differ, a second plain run shows whether the job repeats itself on this machine at all.
    """
    measured, expected = _bits(metered), _bits(plain)
    check = equal("identical_losses", measured, expected)
    if not math.isfinite(expected["last_loss"]):
        return check.not_judged("The job's loss is not finite, with no meter too.")
    if check.status == "passed":
        return check
    if _bits(launcher.plain(job)) != expected:
        return check.not_judged("The job is not repeatable here: two runs with no meter differ.")
    pairs = zip(metered.facts["losses"], plain.facts["losses"], strict=False)
    changed = [number for number, (ours, theirs) in enumerate(pairs, 1) if ours != theirs]
    where = f"from the loss of step {changed[0]}" if changed else "in its last weights"
    return replace(check, reason=f"Two runs with no meter agree. The metered one differs {where}.")


def _bits(run: JobRun) -> dict[str, float | int | str]:
    losses = run.facts["losses"]
    return {
        "last_loss": float.fromhex(losses[-1]),
        "losses_sha256": hashlib.sha256(" ".join(losses).encode()).hexdigest(),
        "weights_checksum": run.facts["weights_checksum"],
    }
