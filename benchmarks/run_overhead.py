"""`flopsight run` beside trainmeter on one script: the time added, and the error in FLOPs."""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import job
import timing

import flopsight

SCRIPT = str(Path(job.__file__).absolute())
STEP_S = 0.05
TOOLS = {
    "plain": [],
    "flopsight": "-m flopsight run --peak-tflops 1 --".split(),
    "trainmeter": "-m trainmeter --no-web --peak-tflops 1 --peak-source given --".split(),
}


def launch(tool, folder, *arguments):
    prefix = [sys.executable, *TOOLS[tool]] * bool(TOOLS[tool])
    command = [*prefix, sys.executable, SCRIPT, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return float(done.stdout)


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
                launch(tool, folder, kind, steps)
            right = steps * by_hand(kind)
            ours = flopsight.report(Path(folder, "flopsight-runs")).total_model_flops / right
            (summary,) = Path(folder).glob(".trainmeter/runs/*/summary.json")
            peer = json.loads(summary.read_text())
            theirs = [n * peer["tokens_seen"] / right for n in peer["conventions"].values()]
        span = f"{min(theirs):.3f}x to {max(theirs):.3f}x by its conventions"
        print(f"{kind}: flopsight {ours:.6f}x the hand count, trainmeter {span}", flush=True)


def overhead(repeats, steps):
    with tempfile.TemporaryDirectory() as folder:
        pause = max(0, STEP_S - launch("plain", folder, "busy", steps, 0))
        contenders = {tool: partial(launch, tool, folder, "busy", steps, pause) for tool in TOOLS}
        samples = timing.interleave(contenders, repeats)
    timing.compare("50 ms steps", samples, "flopsight", "plain", 1.01, "ms", 1e3)
    timing.compare("50 ms steps", samples, "trainmeter", "plain", float("inf"), "ms", 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    timing.machine()
    errors()
    overhead(args.repeats, args.steps)


if __name__ == "__main__":
    main()
