"""Interleaved timing, with an interval for each ratio. Timings are noisy; ratios are less so."""

import platform
import random
import statistics

from flopsight.devices.detect import cpu


def interleave(contenders, repeats):
    """Each contender's measurements, taken in turns and in a shuffled order."""
    samples, draw = {name: [] for name in contenders}, random.Random(0)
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
