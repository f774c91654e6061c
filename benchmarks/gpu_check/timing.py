"""The checks of time: the meter's clock, its overhead, and what NVML saw of the same steps.

The job runs with torch's default kernels, as a real one would, so its bits are not compared.
"""

from collections.abc import Iterator
from statistics import mean

from gpu_check import workload
from gpu_check.checks import Check, between, close, holds, skipped
from gpu_check.counting import exact_count
from gpu_check.launcher import Job, JobRun, Launcher

# The meter reads NVML once a second, so a card needs several seconds of steady steps.
TIMED_SECONDS = {"cuda": 8, "cpu": 0.5}
STEP_TIME_TOLERANCE = 0.02
# The target for the meter is 0.5%. Two processes differ by up to 1% with no meter at all.
MOST_OVERHEAD = 0.02
# Tensor cores also work on attention's masked pairs and on the scores that its backward pass makes
# again, which adds about 3% here. The rest of the margin is for the counters' own error.
TENSOR_ACTIVITY_TOLERANCE = 0.2
_SHARED_CORES = "It is measured and not judged on a CPU, whose cores other work shares."


def check_timing(launcher: Launcher) -> Iterator[Check]:
    seconds = str(TIMED_SECONDS[launcher.machine.device])
    job = Job(script="eager", arguments=("--timed-seconds", seconds), deterministic=False)
    # In this order, a card that warms up steadily slows both sides alike.
    first_plain = launcher.plain(job)
    metered = [launcher.metered(job), launcher.metered(job)]
    last = metered[-1]
    yield from exact_count(launcher, last, workload.causal_step(launcher.sizes))
    yield from nvml_checks(launcher, last)

    timer_s = last.facts["step_time_s"]
    step_time = close("step_time_s", last.report["step_time_s"], timer_s, STEP_TIME_TOLERANCE)
    yield step_time if launcher.machine.card else step_time.not_judged(_SHARED_CORES)

    plain_s = [run.facts["step_time_s"] for run in (first_plain, launcher.plain(job))]
    metered_s = [run.facts["step_time_s"] for run in metered]
    launcher.details["timer_step_time_s"] = {"plain": plain_s, "metered": metered_s}
    overhead = overhead_check(plain_s, metered_s)
    yield overhead if launcher.machine.card else overhead.not_judged(_SHARED_CORES)


def overhead_check(plain_s: list[float], metered_s: list[float]) -> Check:
    """The share by which the meter lengthens a step, from the step times of several runs.

    If the plain runs disagree by more than the limit, only an overhead beyond that is a verdict.
    """
    overhead = mean(metered_s) / mean(plain_s) - 1
    check = holds("overhead", overhead <= MOST_OVERHEAD, overhead, {"at_most": MOST_OVERHEAD})
    noise = max(plain_s) / min(plain_s) - 1
    if noise > MOST_OVERHEAD and overhead <= MOST_OVERHEAD + noise:
        return check.not_judged(f"Runs with no meter differ by {noise:.1%}. Is the card shared?")
    return check


def nvml_checks(launcher: Launcher, metered: JobRun) -> Iterator[Check]:
    """OFU is the tensor cores' activity at the clock that they held, as a share of the peak."""
    card, report = launcher.machine.card, metered.report
    if card is None or card.sm_clock_hz is None:
        refusal = card and card.nvml_refusal
        yield skipped("nvml", f"NVML refuses: {refusal}." if refusal else "It needs an NVIDIA GPU.")
        return
    readings = report["telemetry"] or {}
    yield between("sm_clock_hz", readings.get("sm_clock_hz"), 1e8, 4e9)
    if not card.has_tensor_activity:
        yield skipped("ofu", "NVML gives no tensor activity here. It takes Hopper or newer.")
        return
    yield between("tensor_active", readings.get("tensor_active"), 0.05, 1)
    if report["mfu"] is None:
        yield skipped("ofu", "There is no MFU to compare it with.")
    else:
        yield close("ofu", report["ofu"], report["mfu"], TENSOR_ACTIVITY_TOLERANCE)
