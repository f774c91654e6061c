"""Real jobs on two Gloo ranks, each with one planted fault: is it named first, and sized within
20% of what the job's own clock says? It needs two cores with nothing else to do.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import timing

import flopsight

JOB = Path(__file__).parents[1] / "tests/jobs/faults.py"
CODES = {
    "loader": "data-wait",
    "straggler": "straggler",
    "bubble": "pipeline-bubble",
    "recompute": "recompute",
    "all-reduce": "exposed-communication",
}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def one_round(width, steps):
    """Each job's fixes in their order, with the seconds that were planted in it."""
    with tempfile.TemporaryDirectory() as out:
        names = ["healthy", *CODES]
        command = [*TORCHRUN, JOB, out, str(width), str(steps), *names]
        subprocess.run(command, check=True, capture_output=True)
        for name in names:
            fixes = flopsight.report(Path(out, name), device="cpu").fixes
            planted = json.loads(Path(out, f"{name}.txt").read_text())
            yield name, {fix.code: fix.seconds for fix in fixes}, planted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    timing.machine()
    sizes, first, healthy = defaultdict(list), Counter(), Counter()
    for _ in range(args.rounds):
        for name, fixes, planted in one_round(args.width, args.steps):
            if name == "healthy":
                healthy.update(list(fixes))
                continue
            first[name] += next(iter(fixes), None) == CODES[name]
            sizes[name].append(fixes.get(CODES[name], 0) / planted)
    for name, code in CODES.items():
        found = sizes[name]
        met = first[name] == args.rounds and not healthy[code]
        met &= all(abs(size - 1) <= 0.2 for size in found)
        print(
            f"{name}: {code} first in {first[name]} of {args.rounds}, and in {healthy[code]} "
            f"healthy runs; size {statistics.median(found):.2f}x the planted "
            f"({min(found):.2f} to {max(found):.2f}); {'met' if met else 'MISSED'}"
        )
    print(f"fixes for the healthy job: {dict(healthy) or 'none'}")


if __name__ == "__main__":
    main()
