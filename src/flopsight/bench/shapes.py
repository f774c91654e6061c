"""A model's own matmuls: their shapes, their rates, and the sizes that are badly aligned."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import ceil
from typing import NamedTuple

from flopsight.bench.kernels import TorchMatmuls, round_up
from flopsight.bench.session import BenchSession
from flopsight.bench.window import probe
from flopsight.core.dtypes import BITS
from flopsight.core.ledger import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from flopsight.core.model import Convolution, Model, WeightMatmul
from flopsight.reports.results.benchmark import MatmulShape, ModelShape

# Tensor cores load rows in units of 16 bytes.
_ALIGNED_BITS = 128
_PADDING_UNIT = 64
# A side that is shrunk keeps its remainder by this, and so its alignment.
_SHRINK_UNIT = 256
_MOST_SHAPES = 60
_BUDGET_S, _QUICK_BUDGET_S = 30, 6
_ROW_PARALLEL = re.compile(
    r"(o_proj|down_proj|out_proj|c_proj|dense|_to_h|wo|\bo|out_lin|lin2|fc2)$"
)
_NOT_SHARDED = re.compile(r"router|_a_proj|latent")


class LinearLayer(NamedTuple):
    """A linear layer: `calls` matmuls in a pass, of `rows` by an `inputs` × `outputs` weight."""

    name: str
    rows: int
    inputs: int
    outputs: int
    calls: float


def layers_of(model: Model, rows: Callable[[WeightMatmul], int]) -> Iterator[LinearLayer]:
    """A model's linear layers. Tokens are taken to spread evenly over the experts."""
    for part, repeats in model.parts():
        if not isinstance(part, WeightMatmul) or isinstance(part, Convolution):
            continue
        if visits := rows(part) * part.visits:
            per_call = max(1, visits // part.copies)
            yield LinearLayer(
                part.name, per_call, part.inputs, part.outputs, repeats * visits / per_call
            )


def _shard(layer: LinearLayer, tp: int) -> LinearLayer:
    """The layer as tensor parallelism splits it, with the calls of all its shards."""
    if _NOT_SHARDED.search(layer.name):
        return layer
    if _ROW_PARALLEL.search(layer.name):
        return layer._replace(calls=layer.calls * tp, inputs=ceil(layer.inputs / tp))
    return layer._replace(calls=layer.calls * tp, outputs=ceil(layer.outputs / tp))


def _passes(layer: LinearLayer, train: bool, bits: int) -> Iterator[tuple[str, MatmulShape]]:
    _, rows, inputs, outputs, _ = layer
    yield FORWARD, MatmulShape(rows, outputs, inputs)
    if train:
        # Eight-bit kernels take one layout alone.
        yield INPUT_GRAD, MatmulShape(rows, inputs, outputs, "nn" if bits > 8 else "nt")
        yield WEIGHT_GRAD, MatmulShape(outputs, inputs, rows, "tn" if bits > 8 else "nt")


def _shrink(shape: MatmulShape, most_flops: float, most_elements: int) -> MatmulShape:
    """Halve the longest side until the shape is within the limits, or its sides are all short."""
    while shape.flops > most_flops or shape.elements > most_elements:
        sizes = list(shape[:3])
        longest = max(sizes)
        if longest < 4 * _SHRINK_UNIT:
            break
        units, remainder = divmod(longest, _SHRINK_UNIT)
        sizes[sizes.index(longest)] = units // 2 * _SHRINK_UNIT + remainder
        shape = MatmulShape(sizes[0], sizes[1], sizes[2], shape.layout)
    return shape


def _pad(shape: MatmulShape, unit: int, sizes_to_pad: Iterable[int]) -> MatmulShape:
    m, n, k = (round_up(size, unit) if size in sizes_to_pad else size for size in shape[:3])
    return MatmulShape(m, n, k, shape.layout)


def _misaligned_axes(pass_: str, shape: MatmulShape, bits: int) -> list[int]:
    """Which of m, n and k are misaligned sizes of the weight. The tokens are the user's choice."""
    weight_axes = (0, 1) if pass_ == WEIGHT_GRAD else (1, 2)
    return [axis for axis in weight_axes if shape[:3][axis] * bits % _ALIGNED_BITS]


def measure(
    session: BenchSession,
    layers: Iterable[LinearLayer],
    dtype: str,
    *,
    train: bool,
    tp: int,
    model_flops: float,
    best_per_s: float,
) -> Iterator[ModelShape]:
    """Time the layers' distinct matmuls, the costliest first, in bursts with cold caches."""
    rig = session.rig
    bits = BITS[dtype]
    flops: dict[tuple[str, MatmulShape], float] = defaultdict(float)
    names: dict[tuple[str, MatmulShape], list[str]] = defaultdict(list)
    for layer in layers:
        shard = _shard(layer, tp)
        for pass_, shape in _passes(shard, train, bits):
            flops[pass_, shape] += shape.flops * shard.calls
            names[pass_, shape].append(layer.name)
    total_flops = max(model_flops, sum(flops.values()))
    costliest = sorted(flops, key=lambda key: -flops[key])[:_MOST_SHAPES]
    shape_budget_s = (_QUICK_BUDGET_S if session.quick else _BUDGET_S) / max(1, len(costliest))
    room = session.matmul_room()
    matmuls = TorchMatmuls(rig, dtype, min(rig.cache_bytes, room // 2))
    most_elements = min(room, 2**31 if rig.is_gpu else 2**26)

    def seconds(shape: MatmulShape) -> float:
        # Eight-bit kernels refuse what is not aligned, so a job has to pad it.
        run = matmuls.matmul(_pad(shape, 32, shape[:3]) if bits == 8 else shape)
        with rig.precision(dtype):
            best_s = min(probe(run, rig.wait, min(0.02, shape_budget_s / 10)) for _ in range(3))
        return max(session.group.gather(best_s))

    for pass_, shape in costliest:
        components = tuple(dict.fromkeys(names[pass_, shape]))
        session.tell(f"{components[0]}, {pass_.replace('_', ' ')}")
        small = _shrink(shape, best_per_s * shape_budget_s / 8, most_elements)
        time_s = seconds(small)
        misaligned = padded = speedup = None
        if axes := _misaligned_axes(pass_, shape, bits):
            misaligned = shape[:3][axes[0]]
            padded = round_up(misaligned, _PADDING_UNIT)
            speedup = time_s / seconds(_pad(small, _PADDING_UNIT, [small[:3][a] for a in axes]))
        yield ModelShape(
            components=components,
            pass_=pass_,
            shape=shape[:3],
            timed_shape=small[:3],
            share=flops[pass_, shape] / total_flops,
            flops_per_s=small.flops / time_s,
            misaligned=misaligned,
            padded=padded,
            padded_speedup=speedup,
        )


def best_rate(shapes: Iterable[ModelShape], sustained: float) -> float:
    """The most FLOP/s for a model: the harmonic mean of its shapes' rates, by their shares.

    No shape is taken to beat the device's `sustained` rate, and untimed work is taken to reach it.
    """
    excess = (shape.share * max(0, 1 / shape.flops_per_s - 1 / sustained) for shape in shapes)
    return 1 / (1 / sustained + sum(excess))
