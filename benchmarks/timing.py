"""Interleaved timing, with an interval for each ratio. Timings are noisy; ratios are less so."""

import os
import platform
import random
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from flopsight.hardware.detect import cpu


def interleave(contenders, repeats, warm_up=True):
    """Each contender's measurements, taken in turns and in a shuffled order."""
    samples, draw = {name: [] for name in contenders}, random.Random(0)
    if warm_up:
        for measure in contenders.values():
            measure()
    for _ in range(repeats):
        for name in draw.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return samples


def ratio(ours, theirs):
    """The median of the paired ratios, and its 95% bootstrap interval."""
    ratios, draw = [a / b for a, b in zip(ours, theirs, strict=True)], random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000))
    return statistics.median(ratios), medians[50], medians[-51]


def compare(title, samples, ours, theirs, target, unit="s", scale=1):
    middle, low, high = ratio(samples[ours], samples[theirs])
    times = ", ".join(
        f"{name} {statistics.median(samples[name]) * scale:.4g} {unit}" for name in (ours, theirs)
    )
    verdict = "met" if high <= target else "MISSED" if low > target else "within the noise"
    goal = f"; target {target}x {verdict}" if target < float("inf") else ""
    print(
        f"{title}: {times}\n  ratio {middle:.4f} (95%: {low:.4f} to {high:.4f}){goal}", flush=True
    )


def machine():
    print(f"{cpu().name}, Python {platform.python_version()}")


class Usage(NamedTuple):
    """`peak_bytes` is that of the largest process, and `cpu_s` that of all of them."""

    wall_s: float
    cpu_s: float
    peak_bytes: int
    output: bytes


def python(*words):
    """A fresh interpreter's cost. It starts from this one's peak memory, so keep this one small."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, process.returncode, used = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{words} failed")
    cpu_s = used.ru_utime + used.ru_stime
    return Usage(time.perf_counter() - start, cpu_s, used.ru_maxrss * 1024, output)
