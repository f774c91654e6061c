"""A model's own matmuls: their shapes, their rates, and the sizes that are badly aligned."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from flopsight.bench.kernels import Products
from flopsight.bench.session import Session
from flopsight.bench.window import probe
from flopsight.core.dtypes import BITS
from flopsight.core.ledger import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from flopsight.core.model import Convolution, Matmul, Model
from flopsight.reports.results.benchmark import ModelShape, Shape

# Tensor cores load rows in units of 16 bytes.
_ALIGNED_BITS, _PADDED = 128, 64
_KEPT = 256
_MOST_SHAPES = 60
_BUDGET_S, _QUICK_BUDGET_S = 30, 6
_ROW_PARALLEL = re.compile(
    r"(o_proj|down_proj|out_proj|c_proj|dense|_to_h|wo|\bo|out_lin|lin2|fc2)$"
)
_WHOLE = re.compile(r"router|_a_proj|latent")


class Layer(NamedTuple):
    """`calls` products in a pass, each of `rows` by a weight of `inputs` × `outputs`."""

    name: str
    rows: int
    inputs: int
    outputs: int
    calls: float


def layers_of(model: Model, rows: Callable[[Matmul], int]) -> Iterator[Layer]:
    """Tokens are taken to spread evenly over the experts."""
    for part, repeats in model.parts():
        if not isinstance(part, Matmul) or isinstance(part, Convolution):
            continue
        if visits := rows(part) * part.visits:
            each = max(1, visits // part.copies)
            yield Layer(part.name, each, part.inputs, part.outputs, repeats * visits / each)


def _sliced(layer: Layer, tp: int) -> Layer:
    if _WHOLE.search(layer.name):
        return layer
    side = "inputs" if _ROW_PARALLEL.search(layer.name) else "outputs"
    return layer._replace(calls=layer.calls * tp, **{side: -(-getattr(layer, side) // tp)})


def _passes(layer: Layer, train: bool, bits: int) -> Iterator[tuple[str, Shape]]:
    _, rows, inputs, outputs, _ = layer
    yield FORWARD, Shape(rows, outputs, inputs)
    if train:
        # Eight-bit kernels take one layout alone.
        yield INPUT_GRAD, Shape(rows, inputs, outputs, "nn" if bits > 8 else "nt")
        yield WEIGHT_GRAD, Shape(outputs, inputs, rows, "tn" if bits > 8 else "nt")


def _shrunk(shape: Shape, most_flops: float, most_elements: int) -> Shape:
    """The longest side is halved, and keeps its alignment."""
    while (shape.flops > most_flops or shape.elements > most_elements) and (
        longest := max(shape[:3])
    ) >= 4 * _KEPT:
        half = longest // 2 // _KEPT * _KEPT + longest % _KEPT
        sizes = list(shape[:3])
        sizes[sizes.index(longest)] = half
        shape = Shape(sizes[0], sizes[1], sizes[2], shape.layout)
    return shape


def _padded(shape: Shape, unit: int, only: Iterable[int]) -> Shape:
    m, n, k = (-(-size // unit) * unit if size in only else size for size in shape[:3])
    return Shape(m, n, k, shape.layout)


def measure(
    session: Session,
    layers: Iterable[Layer],
    dtype: str,
    *,
    train: bool,
    tp: int,
    model_flops: float,
    best_per_s: float,
) -> Iterator[ModelShape]:
    """The costliest first. Each is timed in a burst, with cold caches."""
    rig, bits = session.rig, BITS[dtype]
    work: dict[tuple[str, Shape], float] = defaultdict(float)
    names: dict[tuple[str, Shape], dict[str, None]] = defaultdict(dict)
    for layer in (_sliced(each, tp) for each in layers):
        for key in _passes(layer, train, bits):
            work[key] += key[1].flops * layer.calls
            names[key][layer.name] = None
    whole = max(model_flops, sum(work.values()))
    costliest = sorted(work, key=lambda key: -work[key])[:_MOST_SHAPES]
    each_s = (_QUICK_BUDGET_S if session.quick else _BUDGET_S) / max(1, len(costliest))
    room = min(session.group.gather(rig.free_bytes())) // 8
    products = Products(rig, dtype, min(rig.cache_bytes, room // 2))

    def seconds(shape: Shape) -> float:
        # Eight-bit kernels refuse what is not aligned, so a job has to pad it.
        run = products.product(_padded(shape, 32, shape[:3]) if bits == 8 else shape)
        own_s = min(probe(run, rig.wait, min(0.02, each_s / 10)) for _ in range(3))
        return max(session.group.gather(own_s))

    for key in costliest:
        stage, shape = key
        session.tell(f"{next(iter(names[key]))}, {stage.replace('_', ' ')}")
        small = _shrunk(shape, best_per_s * each_s / 8, min(room, 2**31 if rig.is_gpu else 2**26))
        # The tokens are the user's to choose, and the weight's sizes the model's.
        sides = (0, 1) if stage == WEIGHT_GRAD else (1, 2)
        odd = [side for side in sides if int(shape[side]) * bits % _ALIGNED_BITS]
        with rig.precision(dtype):
            time_s = seconds(small)
            padded_s = odd and seconds(_padded(small, _PADDED, [small[:3][side] for side in odd]))
        size = shape[:3][odd[0]] if odd else None
        yield ModelShape(
            components=tuple(names[key]),
            pass_=stage,
            shape=shape[:3],
            timed_shape=small[:3],
            share=work[key] / whole,
            flops_per_s=small.flops / time_s,
            misaligned=size,
            padded=size and -(-size // _PADDED) * _PADDED,
            padded_speedup=time_s / padded_s if padded_s else None,
        )


def best_rate(shapes: Iterable[ModelShape], sustained: float) -> float:
    """No shape holds more than the best does, and the rest of the work is taken to hold as much."""
    slower = (each.share * max(0, 1 / each.flops_per_s - 1 / sustained) for each in shapes)
    return 1 / (1 / sustained + sum(slower))
