"""`flopsight run` beside trainmeter on one script: the error in FLOPs, and the time and memory."""

import argparse
import itertools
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


def overhead(long_jobs, steps, copies):
    """In each round, every process takes one step, so that a slow minute slows them all.

    A round lasts 50 ms or more, and a constant stands for the rest of each job's 50 ms step. Every
    step but the first, which is start-up, is in the totals, the observed ones included. Processes
    differ by chance, so each tool runs several `copies` of each job.
    """
    names = list(itertools.product(long_jobs, TOOLS, range(copies)))
    own_s, draw = {name: [] for name in names}, random.Random(0)
    with ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in names}
        processes = {}
        for name in names:
            long_job, tool, _ = name
            process = start(tool, folders[name], "paced", *long_job.split("-"), steps + 1)
            processes[name] = stack.enter_context(process)
        for process in processes.values():
            take_step(process)
        began = time.perf_counter()
        for _ in range(steps):
            until = time.perf_counter() + STEP_S
            for name in draw.sample(names, len(names)):
                own_s[name].append(take_step(processes[name]))
            while time.perf_counter() < until:
                pass
        print(f"A round took {(time.perf_counter() - began) / steps * 1e3:.0f} ms")
        for process in processes.values():
            finish(process)
        for long_job in long_jobs:
            if not trainmeter_summary(folders[long_job, "trainmeter", 0])["tokens_seen"]:
                sys.exit("trainmeter measured nothing")
            report = flopsight.report(Path(folders[long_job, "flopsight", 0], "flopsight-runs"))
            print(f"{long_job}, {steps:,} steps of 50 ms (target: 1.005x, and the peer's)")
            print_ratios({t: [own_s[long_job, t, copy] for copy in range(copies)] for t in TOOLS})
            print(f"  flopsight observed {report.count_check.steps} steps", flush=True)


def print_ratios(own_s):
    """`own_s` has the time of each step, for each copy of each tool's job."""
    plain_s = [statistics.fmean(step) for step in zip(*own_s["plain"], strict=True)]
    for tool, copies in own_s.items():
        added_s = [[own - plain for own, plain in zip(c, plain_s, strict=True)] for c in copies]
        wholes = [1 + statistics.fmean(each) / STEP_S for each in added_s]
        usual = 1 + statistics.fmean(map(statistics.median, added_s)) / STEP_S
        print(
            f"  {tool}: {statistics.fmean(wholes):.4f}x in all "
            f"(its copies: {min(wholes):.4f} to {max(wholes):.4f}), {usual:.4f}x in the median step"
        )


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
    parser.add_argument("--steps", type=int, default=12000, help="of each long run")
    parser.add_argument("--copies", type=int, default=3, help="of each long run, for each tool")
    parser.add_argument(
        "--job", choices=LONG_JOBS, nargs="+", help="the only long runs to time, in the same rounds"
    )
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    timing.machine()
    if args.only in (None, "errors"):
        errors()
    if args.only in (None, "start-up"):
        for kind in ("text", "towers"):
            start_up(kind, args.repeats)
    if args.only in (None, "overhead"):
        for long_jobs in [args.job] if args.job else [[name] for name in LONG_JOBS]:
            overhead(long_jobs, args.steps, args.copies)


if __name__ == "__main__":
    main()
