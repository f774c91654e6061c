"""The planner's error on published runs, by study, beside the stored predictions of its peers.

Each study is scored with constants that were fitted without it. `--fit` also prints the constants
that ship, which are fitted to every study whose licence allows that.
"""

import argparse
import random
import statistics
from collections import Counter, defaultdict

import numpy as np
from measured_layouts import SCORING_ONLY, measured_runs
from scipy.optimize import brentq, least_squares

from flopsight.planner import interval
from flopsight.planner.calibration import calibrate
from flopsight.planner.constants import Constants
from flopsight.planner.memory import MemoryCounter, judge_fit
from flopsight.planner.step_time import StepTimer

APART = "ultrascale-rest"
PEERS = {"Calculon": "calculon_step_s", "llm-analysis": "llm_analysis_step_s"}
# The fit starts from these round figures, and is held near them: about 30% costs one outlier.
PRIOR = Constants(
    matmul_share=0.85,
    flash2_share=0.85,
    native_attention_share=0.9,
    memory_share=0.8,
    link_share=0.75,
    network_share=0.7,
    link_hop_s=4e-6,
    network_hop_s=6e-6,
    overlap_cost=0.25,
    host_call_s=50e-6,
)
PRIOR_SPREAD, ERROR_SCALE = 0.3, 0.08
FITTED_RUNS, CALIBRATIONS, LEAST_SWEEP = 60, 100, 4


def timer(run, constants):
    return StepTimer(run.job._replace(constants=constants))


def log_error(run, constants):
    return np.log(run.step_s / timer(run, constants).step_s(run.layout))


def fit(studies):
    """The constants and the interval's base width, with each study weighted alike."""
    samples = [random.Random(0).sample(runs, min(FITTED_RUNS, len(runs))) for runs in studies]
    runs = [run for sample in samples for run in sample]
    weights = np.array([1 / len(sample) for sample in samples for _ in sample])

    def constants_of(logs):
        return Constants(*map(float, PRIOR * np.exp(logs)))

    def residuals(logs):
        errors = np.array([log_error(run, constants_of(logs)) for run in runs]) / ERROR_SCALE
        # A soft absolute error, so that a few broken runs do not decide.
        soft = np.sign(errors) * np.sqrt(2 * weights * (np.hypot(1, errors) - 1))
        return np.concatenate([soft, logs / PRIOR_SPREAD])

    return constants_of(least_squares(residuals, np.zeros(len(PRIOR)), max_nfev=20).x)


def base_width(scored):
    """The width that holds 80% of the runs of the mean study. `scored` are (runs, constants)."""
    studies = [
        [(abs(log_error(run, c)), run.job, timer(run, c).parts(run.layout)) for run in runs]
        for runs, c in scored
    ]

    def excess(base):
        return -0.8 + statistics.mean(
            statistics.mean(int(e <= interval.half_width(job, parts, base)) for e, job, parts in s)
            for s in studies
        )

    return brentq(excess, 0.001, 1, xtol=1e-3)


def sweeps_of(runs):
    sweeps = defaultdict(list)
    for run in runs:
        if run.row["sweep"]:
            sweeps[run.row["sweep"]].append(run)
    return [sweep for sweep in sweeps.values() if sum(bool(r.step_s) for r in sweep) >= LEAST_SWEEP]


def calibrated(runs, constants):
    """The errors on the rest of a sweep, given one of its runs, and the share inside the range."""
    draw, errors, inside = random.Random(0), [], []
    sweeps = sweeps_of(runs)
    for _ in range(CALIBRATIONS if sweeps else 0):
        sweep = draw.choice(sweeps)
        given = draw.choice(sweep)
        fitted = calibrate(given.job._replace(constants=constants), given.layout, given.step_s)
        for run in sweep:
            if run is not given:
                errors.append(abs(np.exp(-log_error(run, fitted.constants)) - 1))
                job = run.job._replace(constants=fitted.constants)
                fastest_s, slowest_s = fitted.step_range_s(job, run.layout)
                inside.append(fastest_s <= run.step_s <= slowest_s)
    return (np.median(errors), np.mean(inside)) if errors else (np.nan, np.nan)


def fit_of(run):
    return judge_fit(MemoryCounter(run.job).peak(run.layout), run.job.chip.capacity_bytes)


def losses(runs, constants):
    """For each sweep, how much slower than its fastest run the first choice is, and the best of 3.

    The choice is among the layouts that are said to fit. One that ran out of memory is a lost try.
    """
    for sweep in sweeps_of(runs):
        fastest_s = min(run.step_s for run in sweep if run.step_s)
        sweep.sort(key=lambda r: (fit_of(r) == "no", timer(r, constants).step_s(r.layout)))
        ran = [run.step_s for run in sweep if run.step_s]
        of_three = [run.step_s for run in sweep[:3] if run.step_s] or ran[:1]
        yield ran[0] / fastest_s - 1, min(of_three) / fastest_s - 1


def median_and_p90(errors):
    return f"{np.median(errors):.1%} / {np.quantile(errors, 0.9):.1%}"


def print_step_times(timed, constants, widths):
    print("study, runs: error, median / p90; inside the 80% range; given one run, and its range")
    rows = []
    for study, runs in timed.items():
        logs = np.array([log_error(run, constants[study]) for run in runs])
        errors = abs(np.exp(-logs) - 1)
        parts = (timer(run, constants[study]).parts(run.layout) for run in runs)
        halves = [interval.half_width(r.job, p, widths[study]) for r, p in zip(runs, parts)]  # noqa: B905
        inside = np.mean(abs(logs) <= halves)
        given_one, inside_given_one = calibrated(runs, constants[study])
        line = f"  {study}, {len(runs)}: {median_and_p90(errors)}; {inside:.0%}"
        print(line + ("" if np.isnan(given_one) else f"; {given_one:.1%}, {inside_given_one:.0%}"))
        for peer, column in PEERS.items():
            shared = [i for i, run in enumerate(runs) if run.row[column]]
            if theirs := [abs(float(runs[i].row[column]) / runs[i].step_s - 1) for i in shared]:
                ours = median_and_p90(errors[shared])
                print(f"      on {len(shared)} rows: {peer} {median_and_p90(theirs)}, ours {ours}")
        if study != APART:
            rows.append((np.median(errors), np.quantile(errors, 0.9), inside, given_one))
    median, p90, inside, given_one = np.array(rows).T
    print(f"without {APART}, the median study: {np.median(median):.1%} / {np.median(p90):.1%}")
    print(f"  target 12% / 25%; given one run {np.nanmedian(given_one):.1%}, target 8%")
    print(f"  the mean study has {np.mean(inside):.0%} inside the range, target 75% to 85%")


def print_fits(studies):
    print("fits or not, with `tight` as a fit, target 95%; and `yes` that failed, target 1%")
    everywhere = Counter()
    for study, runs in studies.items():
        # Rows that offload, or do not say what they recompute, do not say what they hold.
        runs = [r for r in runs if r.row["recompute"] and "offload" not in r.row["options"]]
        counts = Counter((fit_of(run), bool(run.step_s)) for run in runs)
        right = counts["yes", True] + counts["tight", True] + counts["no", False]
        line = f"  {study}, {len(runs)}: {right / len(runs):.1%}"
        if any(not run.step_s for run in runs):
            everywhere += counts
            line += f"; {counts['yes', False]} of {counts['yes', False] + counts['yes', True]}"
        print(line)
    failed = everywhere["yes", False] / (everywhere["yes", False] + everywhere["yes", True])
    print(f"  {failed:.1%} of `yes` failed, in the studies that have failures")
    errors = []
    for run in studies["simumax"]:
        allocated_gib = MemoryCounter(run.job).peak(run.layout).allocated / 2**30
        errors.append(abs(allocated_gib / float(run.row["peak_memory_gb"]) - 1))
    print(f"allocated memory of the simumax rows: {median_and_p90(errors)}, target 2%")


def print_choices(studies, constants):
    print("mean loss of the first choice, target 3%, and of the best of three, target 1%")
    for study, runs in studies.items():
        if lost := list(losses(runs, constants[study])):
            first, of_three = np.mean(lost, axis=0)
            print(f"  {study}, {len(lost)} sweeps: {first:.1%}, {of_three:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print the constants that ship")
    args = parser.parse_args()
    studies = defaultdict(list)
    for run in measured_runs():
        studies[run.study].append(run)
    timed = {study: [run for run in runs if run.step_s] for study, runs in studies.items()}
    fitted = [study for study in timed if study not in SCORING_ONLY]
    shipped = fit([timed[study] for study in fitted])
    constants = dict.fromkeys(SCORING_ONLY, shipped)
    constants |= {left: fit([timed[s] for s in fitted if s != left]) for left in fitted}
    widths = {
        left: base_width([(timed[s], constants[s]) for s in fitted if s != left]) for left in timed
    }
    print_step_times(timed, constants, widths)
    print_fits(studies)
    print_choices(studies, constants)
    if args.fit:
        print(*(f"{name} = {value:.3g}" for name, value in shipped._asdict().items()), sep="\n")
        print(f"BASE_WIDTH = {widths[SCORING_ONLY[0]]:.3f}")


if __name__ == "__main__":
    main()
