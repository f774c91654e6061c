"""The burst and the sustained matmul rate of one precision."""

import time
from statistics import median

from flopsight.bench.device import Rig
from flopsight.bench.kernels import Products
from flopsight.bench.search import search
from flopsight.bench.session import Session
from flopsight.bench.window import probe
from flopsight.core.errors import brief
from flopsight.reports.results.benchmark import MatmulRate, Shape

# Several times what rounding the result, or tf32's operands, gives on normal data.
_TOLERANCE = {"fp32": 5e-5, "tf32": 5e-3, "fp16": 5e-3, "bf16": 2e-2, "fp8": 3e-2, "int8": 0}
_SMALL = Shape(256, 256, 256)
_EMULATED = 0.5
_BURST_S, _PAUSE_S = 0.02, 0.25
_SEARCH_S, _QUICK_SEARCH_S = 8.0, 1.0
# One element takes up to four bytes, and the operands up to half of the memory.
_BYTES_EACH = 8


def unsupported(rig: Rig, dtype: str) -> str | None:
    """Why there is no figure: a call that succeeds may still be emulated, or run in fp32."""
    if reason := rig.lacks(dtype):
        return reason
    own = Products(rig, dtype, 0)
    try:
        with rig.precision(dtype):
            error = own.error(_SMALL)
    except (RuntimeError, TypeError) as refusal:
        return f"torch refuses it ({brief(refusal)})"
    if dtype == "tf32" and error < _TOLERANCE["fp32"]:
        return "torch runs it as fp32 here"
    if dtype != "fp32" and not rig.is_gpu:
        runs = (each.product(_SMALL) for each in (own, Products(rig, "fp32", 0)))
        own_s, plain_s = (min(probe(run, rig.wait, 0.002) for _ in range(5)) for run in runs)
        if plain_s < _EMULATED * own_s:
            return "torch does not use this CPU's instructions for it"
    return None


def measure(session: Session, dtype: str) -> MatmulRate:
    rig, group = session.rig, session.group
    if reason := session.objection(unsupported(rig, dtype)):
        return MatmulRate(dtype=dtype, status="unsupported", reason=reason)
    room = min(group.gather(rig.free_bytes())) // _BYTES_EACH
    products = Products(rig, dtype, min(rig.cache_bytes, room // 2))
    with rig.precision(dtype):
        session.tell(f"{dtype}: searching shapes")
        found = search(products, _QUICK_SEARCH_S if session.quick else _SEARCH_S, room)
        # All ranks hold one shape, so that they differ by their devices alone.
        shapes = group.gather(found.shapes)[0]
        bursts = [_burst(session, products, shape) for shape in shapes[: 2 - session.quick]]
        shape = group.gather(_steadiest(session, products, shapes))[0]
        error = products.error(shape)
        wrong = None if error <= _TOLERANCE[dtype] else f"the product is off by {error:.2g}"
        if reason := session.objection(wrong):
            return MatmulRate(dtype=dtype, status="wrong", reason=reason, shape=shape[:3])
        session.tell(f"{dtype}: holding {shape.m} × {shape.n} × {shape.k}")
        held, best = session.hold(dtype, products.product(shape), shape.flops)
    return MatmulRate(
        dtype=dtype,
        status="measured",
        burst_flops_per_s=max(min(group.gather(max(bursts))), best),
        sustained_flops_per_s=held.rate,
        shape=shape[:3],
        shapes_tried=found.tried,
        error=error,
        window=held,
    )


def _burst(session: Session, products: Products, shape: Shape) -> float:
    """After a pause, a GPU has not yet met its power limit."""
    run, rates = products.product(shape), []
    for _ in range(3 if session.quick else 8):
        time.sleep(_PAUSE_S * session.rig.is_gpu)
        rates.append(shape.flops / probe(run, products.wait, _BURST_S))
    return median(sorted(rates)[-3:])


def _steadiest(session: Session, products: Products, shapes: list[Shape]) -> Shape:
    """Under a power limit, the shape with the best burst need not hold the best rate."""
    if session.quick or not session.rig.is_gpu:
        return shapes[0]
    return max(shapes, key=lambda s: s.flops / probe(products.product(s), products.wait, 2))
