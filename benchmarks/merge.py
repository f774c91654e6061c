"""`flopsight report` on 1,024 ranks of a day-long run, beside only parsing the files with json."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timing
from msgspec import structs

import flopsight
from flopsight.core.record import EndLine
from flopsight.meter import meter, recorder
from flopsight.sources.record import format

DAY_S = 86_400
STEP_S = 2.0
SLOW_RANK = 700
READINGS = {"sm_clock_hz": 1.755e9, "power_w": 688.41, "sm_active": 0.9312, "tensor_active": 0.5217}
PARSE = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    lines = [json.loads(line) for line in path.open()]
"""


def one_day(folder):
    """What a real meter writes of padded batches, with its clock set forward."""
    now, draw = [0.0], np.random.default_rng(0)
    clocks = [patch.object(home, "perf_counter", lambda: now[0]) for home in (meter, recorder)]
    with clocks[0], clocks[1], flopsight.Meter("llama-3-8b", folder, device="h100") as own:
        own._detector.clock = lambda device: None
        for _ in range(int(DAY_S / STEP_S)):
            now[0] += STEP_S * draw.uniform(0.99, 1.01)
            mask = np.arange(4096) < draw.integers(3000, 4096, (4, 1))
            own.step({"input_ids": mask, "attention_mask": mask})
    return format.read_rank(next(folder.glob("*/*.jsonl")))


def write(folder, log, ranks):
    draw = random.Random(0)
    for log.rank in range(ranks):
        log.world_size, waiting = ranks, 0.02 if log.rank == SLOW_RANK % ranks else 0.2
        intervals = (
            structs.replace(
                interval,
                blocked_s=round(interval.step_s * waiting * draw.uniform(0.9, 1.1), 9),
                device=READINGS | {"throttled.power_cap": 0.95},
            )
            for interval in log.intervals
        )
        lines = map(format.encode, [log.basis, *intervals, EndLine(end_s=log.end_s)])
        path = folder / f"attempt-1.rank-{log.rank}.jsonl"
        path.write_bytes(format.header(log) + b"".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    args = parser.parse_args()
    timing.machine()
    with tempfile.TemporaryDirectory() as scratch:
        log = one_day(Path(scratch, "own"))
        (folder := Path(scratch, "all")).mkdir()
        write(folder, log, args.ranks)
        size = sum(path.stat().st_size for path in folder.iterdir())
        print(f"{args.ranks:,} ranks of {len(log.intervals):,} intervals, {size / 1e6:.0f} MB")
        contenders = {
            "report": lambda: timing.python("-m", "flopsight", "report", folder, "--json"),
            "json": lambda: timing.python("-c", PARSE, folder),
        }
        used = timing.interleave(contenders, 3)
    samples = {name: [run.wall_s for run in runs] for name, runs in used.items()}
    timing.compare("merge", samples, "report", "json", float("inf"))
    peak = max(run.peak_bytes for run in used["report"])
    print(f"slowest {max(samples['report']):.1f} s of 10, peak {peak / 1e6:.0f} MB of 1,000")
    report = json.loads(used["report"][-1].output)
    print(
        f"{report['total_steps']:,} steps; stragglers {[s['rank'] for s in report['stragglers']]}"
    )


if __name__ == "__main__":
    main()
