"""`bench matmul` beside a brute-force grid of shapes, and its window beside a plain timed loop."""

import argparse
import itertools
import statistics
import time

import torch
from timing import interleave, machine, ratio

from flopsight.bench import device, kernels, matmul, window
from flopsight.bench.search import search
from flopsight.reports.results.benchmark import MatmulShape

PUBLISHED = {"NVIDIA H100 80GB HBM3": (853, 786)}


def plain(rig, kind, shape, seconds):
    """FLOP/s of a loop that knows nothing of flopsight."""
    a, b = (torch.randn(rows, shape.k, device=rig.device).to(kind) for rows in shape[:2])
    result = a @ b.T
    rig.wait()
    start, calls = time.perf_counter(), 0
    while calls < 3 or time.perf_counter() - start < seconds:
        for _ in range(10 if rig.is_gpu else 1):
            torch.mm(a, b.T, out=result)
            calls += 1
        rig.wait()
    return calls * shape.flops / (time.perf_counter() - start)


def show(title, ours, theirs, target):
    middle, low, high = ratio(ours, theirs)
    rates = f"{statistics.median(ours) / 1e9:,.1f} against {statistics.median(theirs) / 1e9:,.1f}"
    print(
        f"{title}: {rates} GFLOP/s\n  ratio {middle:.3f} (95%: {low:.3f} to {high:.3f}); {target}"
    )


def main(dtype, repeats):
    machine()
    rig = device.select_device(None)
    dtype = dtype or ("bf16" if rig.is_gpu else "fp32")
    kind, products = rig.type_of(dtype), kernels.TorchMatmuls(rig, dtype, rig.cache_bytes)
    sizes = (
        range(1024, 16385, 1536)
        if rig.is_gpu
        else (256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
    )
    grid = [MatmulShape(*each) for each in itertools.product(sizes, repeat=3)]

    def rate(shape, seconds):
        """Both winners are judged afresh and alike, since the best of many readings is lucky."""
        run = products.matmul(shape)
        run()
        return shape.flops / window.probe(run, rig.wait, seconds)

    with rig.precision(dtype):
        start = time.perf_counter()
        rates = {shape: max(rate(shape, 0.01) for _ in range(2)) for shape in grid}
        leaders = sorted(grid, key=rates.get)[-10:]
        best = max(leaders, key=lambda shape: statistics.median(rate(shape, 0.1) for _ in range(5)))
        grid_s = time.perf_counter() - start
        ours, theirs, times = [], [], []
        for _ in range(repeats):
            start = time.perf_counter()
            shape = search(products, matmul._SEARCH_S).shapes[0]
            times.append(time.perf_counter() - start)
            both = {"ours": lambda s=shape: rate(s, 0.2), "grid": lambda: rate(best, 0.2)}
            samples = interleave(both, 7)
            ours += samples["ours"]
            theirs += samples["grid"]
        print(
            f"{rig.name}, {dtype}: the grid's best of {len(grid)} is {best[:3]}, and ours "
            f"{shape[:3]}"
        )
        show("the search's shape against the grid's", ours, theirs, "target 0.97 or more")
        search_s = statistics.median(times)
        print(f"time: {search_s:.1f} s against {grid_s:.0f} s, {search_s / grid_s:.3f}; target 0.1")

        run = products.matmul(shape)
        both = {
            "window": lambda: window.sustain(run, rig.wait, shape.flops, 3)[0].rate,
            "loop": lambda: plain(rig, kind, shape, 3),
        }
        samples = interleave(both, repeats)
    show("sustained against a plain loop", *samples.values(), "target 0.95 to 1.05")
    if rig.name in PUBLISHED:
        import flopsight

        found = flopsight.benchmark("matmul", dtype="bf16")
        own = found.burst_flops_per_s / 1e12, found.sustained_flops_per_s / 1e12
        print(
            "burst and sustained: {:.0f} and {:.0f}; published: {} and {}".format(
                *own, *PUBLISHED[rig.name]
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype")
    parser.add_argument("--repeats", type=int, default=5)
    main(**vars(parser.parse_args()))
