"""The search for the shape at which a device multiplies fastest."""

from collections import defaultdict
from collections.abc import Iterator
from math import log, sqrt
from statistics import fmean
from time import perf_counter
from typing import NamedTuple, Protocol

from flopsight.bench.window import Run, probe
from flopsight.reports.results.benchmark import Shape

_WAVES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_GPU_DEPTHS, _CPU_DEPTHS = (2048, 4096, 8192, 16384), (384, 768, 1536, 3072)
_LARGEST, _LEAST_FILL, _MOST_OBLONG = 20480, 0.97, 6
_SMALLEST = Shape(256, 256, 256)
# Shares of the budget: for one call, for the candidates, and up to the end of their neighbours.
_ONE_CALL, _SCOUTING, _REFINING = 0.03, 0.45, 0.6
_LEADERS, _FINALISTS = 3, 8


class Multiplier(Protocol):
    @property
    def tile(self) -> tuple[int, int]: ...

    @property
    def units(self) -> int: ...

    @property
    def is_gpu(self) -> bool: ...

    @property
    def wait(self) -> Run: ...

    def product(self, shape: Shape) -> Run: ...


class Found(NamedTuple):
    """`shapes` are the fastest, best first, and `flops_per_s` is the best of all probes."""

    shapes: list[Shape]
    flops_per_s: float
    tried: int


def candidates(tile: tuple[int, int], units: int, is_gpu: bool) -> Iterator[Shape]:
    """Results whose tiles fill whole waves of the device's units, and the powers of two."""
    for waves in _WAVES:
        tiles, fitting = waves * units, []
        for rows in range(1, min(tiles, _LARGEST // tile[0]) + 1):
            m, n = rows * tile[0], tiles // rows * tile[1]
            fill, oblong = rows * (tiles // rows) / tiles, max(m / n, n / m)
            if fill >= _LEAST_FILL and oblong <= _MOST_OBLONG and n <= _LARGEST:
                fitting.append((-fill, oblong, m, n))
        for *_, m, n in sorted(fitting)[:2]:
            yield from (Shape(m, n, k) for k in (_GPU_DEPTHS if is_gpu else _CPU_DEPTHS))
    for size in (2**power for power in range(9, 15)):
        yield from (Shape(size, size, size), Shape(size, size, size // 2))
        yield from (Shape(size, size // 2, size), Shape(size // 2, size, size))


def _neighbours(shape: Shape) -> Iterator[Shape]:
    m, n, k, _ = shape
    yield from (Shape(n, m, k), Shape(2 * m, n, k), Shape(m, 2 * n, k))
    yield from (
        Shape(m, n, depth // 128 * 128) for depth in (k // 2, k * 3 // 4, k * 3 // 2, 2 * k)
    )


def search(multiplier: Multiplier, budget_s: float, most_elements: int = 2**31) -> Found:
    """A look at many shapes, then at the leaders' neighbours, then rounds that halve the field."""
    start = perf_counter()
    rates: dict[Shape, list[float]] = defaultdict(list)

    def score(shape: Shape) -> float:
        # Other work only ever slows a probe, so the faster half is the truer.
        own = sorted(rates[shape])
        return fmean(own[len(own) // 2 :])

    def leaders(most: int) -> list[Shape]:
        return sorted(rates, key=score, reverse=True)[:most]

    def measure(shape: Shape) -> None:
        run = multiplier.product(shape)
        if shape not in rates:
            # A library chooses its kernel at the first call.
            run()
            multiplier.wait()
        rates[shape].append(shape.flops / probe(run, multiplier.wait, budget_s / 1000))

    def scout(shape: Shape, until: float) -> None:
        quick = shape.flops / score(*leaders(1)) <= _ONE_CALL * budget_s
        fits = shape.k > 0 and shape.elements <= most_elements
        if quick and fits and shape not in rates and perf_counter() - start < until * budget_s:
            measure(shape)

    measure(_SMALLEST)
    start = perf_counter()
    pool = [*dict.fromkeys(candidates(multiplier.tile, multiplier.units, multiplier.is_gpu))]
    # One shape of each size shows where the best lie. The rest are tried from there outwards.
    ladder: dict[int, Shape] = {}
    for shape in sorted(pool, key=lambda each: abs(log(sqrt(each.m * each.n) / each.k))):
        ladder.setdefault(shape.flops.bit_length(), shape)
    for _, shape in sorted(ladder.items()):
        scout(shape, _SCOUTING)
    centre = fmean(log(each.flops) for each in leaders(2))
    for shape in sorted(pool, key=lambda each: abs(log(each.flops) - centre)):
        scout(shape, _SCOUTING)
    for shape in [each for leader in leaders(_LEADERS) for each in _neighbours(leader)]:
        scout(shape, _REFINING)

    field = leaders(_FINALISTS)
    for until in (0.75, 0.9, 1):
        while perf_counter() - start < until * budget_s:
            for shape in field:
                measure(shape)
        best = sorted(field, key=score, reverse=True)
        field = best[: max(2, len(best) // 2)]
    return Found(field, max(map(max, rates.values())), len(rates))
