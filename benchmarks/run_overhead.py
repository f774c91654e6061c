"""`flopsight run` beside trainmeter on one script: the error in FLOPs, and the time and memory."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import job
import timing

import flopsight

SCRIPT = str(Path(job.__file__).absolute())
STEP_S = 0.05
LONG_JOBS = ("text-same", "text-new", "towers-new", "deep-same")
TOOLS = {
    "plain": [],
    "flopsight": "-m flopsight run --".split(),
    "trainmeter": "-m trainmeter --no-web --peak-tflops 1 --peak-source given --".split(),
}


def start(tool, folder, *arguments):
    """With a cache of its own, so that flopsight measures the CPU's peak as on a first use."""
    launcher = [sys.executable, *TOOLS[tool]] if TOOLS[tool] else []
    return subprocess.Popen(
        [*launcher, sys.executable, SCRIPT, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def finish(process):
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{process.args} failed")
    return output


def trainmeter_summary(folder):
    (summary,) = Path(folder).glob(".trainmeter/runs/*/summary.json")
    return json.loads(summary.read_text())


def by_hand(kind):
    """A step's training FLOPs: 6 for each weight that a token meets, and causal attention."""
    sizes = job.SIZES
    hidden, layers = sizes["hidden_size"], sizes["num_hidden_layers"]
    keys = hidden * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
    mlp = 3 * hidden * sizes["intermediate_size"]
    if kind == "moe":
        mlp = mlp * job.EXPERTS["num_experts_per_tok"] + hidden * job.EXPERTS["num_local_experts"]
    weights = layers * (2 * hidden * (hidden + keys) + mlp) + hidden * sizes["vocab_size"]
    return sum(6 * weights * n + 12 * layers * hidden * n * (n + 1) // 2 for n in job.lengths(kind))


def errors(steps=20):
    for kind in ("dense", "padded", "moe"):
        with tempfile.TemporaryDirectory() as folder:
            for tool in ("flopsight", "trainmeter"):
                finish(start(tool, folder, "count", kind, steps))
            right = steps * by_hand(kind)
            ours = flopsight.report(Path(folder, "flopsight-runs")).total_model_flops / right
            peer = trainmeter_summary(folder)
            theirs = [n * peer["tokens_seen"] / right for n in peer["conventions"].values()]
        span = f"{min(theirs):.3f}x to {max(theirs):.3f}x by its conventions"
        print(f"{kind}: flopsight {ours:.6f}x the hand count, trainmeter {span}", flush=True)


def take_step(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def overhead(kind, shapes, steps):
    """In each 50 ms, the three jobs take one step each, so that a slow minute slows them all.

    The rest of those 50 ms stands for the rest of each job's step. Every step but the first, which
    is start-up, is in the totals, the observed ones included.
    """
    own_s, draw = {tool: [] for tool in TOOLS}, random.Random(0)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        jobs = {
            tool: stack.enter_context(start(tool, folder, "paced", kind, shapes)) for tool in TOOLS
        }
        for process in jobs.values():
            take_step(process)
        for _ in range(steps):
            until = time.perf_counter() + STEP_S
            for tool in draw.sample(list(TOOLS), len(TOOLS)):
                own_s[tool].append(take_step(jobs[tool]))
            while time.perf_counter() < until:
                pass
        for process in jobs.values():
            finish(process)
        if not trainmeter_summary(folder)["tokens_seen"]:
            sys.exit("trainmeter measured nothing")
        observed = flopsight.report(Path(folder, "flopsight-runs")).count_check.steps
    rest_s = STEP_S - statistics.fmean(own_s["plain"])
    samples = {tool: [seconds + rest_s for seconds in own_s[tool]] for tool in TOOLS}
    print(f"{kind}, {shapes} shapes, {steps:,} steps of 50 ms (target: 1.005x, and the peer's)")
    for tool in ("flopsight", "trainmeter"):
        whole, low, high = timing.ratio_of_sums(samples[tool], samples["plain"])
        usual = timing.ratio(samples[tool], samples["plain"])[0]
        print(
            f"  {tool}: {whole:.4f}x in all (95%: {low:.4f} to {high:.4f}), "
            f"{usual:.4f}x in the median step",
            flush=True,
        )
    print(f"  flopsight observed {observed} steps", flush=True)


def brief_job(tool, kind):
    """The wall time from the launch to the exit, the report included, and the job's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        peak_bytes = int(finish(start(tool, folder, "brief", kind)))
        return time.perf_counter() - started, peak_bytes


def start_up(kind, repeats):
    samples = timing.interleave({tool: partial(brief_job, tool, kind) for tool in TOOLS}, repeats)
    print(f"{kind}, five steps (target: 2 s and 50 MB)")
    for tool in ("flopsight", "trainmeter"):
        pairs = list(zip(samples[tool], samples["plain"], strict=True))
        added_s = statistics.median(own[0] - plain[0] for own, plain in pairs)
        added_bytes = statistics.median(own[1] - plain[1] for own, plain in pairs)
        print(f"  {tool} adds {added_s:.2f} s and {added_bytes / 1e6:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("errors", "start-up", "overhead"))
    parser.add_argument("--repeats", type=int, default=7, help="of the start-up")
    parser.add_argument("--steps", type=int, default=3999, help="of each long run, up to 3,999")
    parser.add_argument("--job", choices=LONG_JOBS, help="the only long run to time")
    args = parser.parse_args()
    if not 0 < args.steps < job.MOST_STEPS:
        parser.error(f"--steps must be from 1 to {job.MOST_STEPS - 1:,}")
    timing.machine()
    if args.only in (None, "errors"):
        errors()
    if args.only in (None, "start-up"):
        for kind in ("text", "towers"):
            start_up(kind, args.repeats)
    if args.only in (None, "overhead"):
        for name in [args.job] if args.job else LONG_JOBS:
            kind, shapes = name.split("-")
            overhead(kind, shapes, args.steps)


if __name__ == "__main__":
    main()
