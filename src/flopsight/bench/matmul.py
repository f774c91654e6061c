"""The burst and the sustained matmul rate of one precision."""

import time
from statistics import median

from flopsight.bench.device import BenchRig
from flopsight.bench.kernels import TorchMatmuls
from flopsight.bench.search import search
from flopsight.bench.session import BenchSession
from flopsight.bench.window import probe
from flopsight.core.errors import describe_error
from flopsight.reports.results.benchmark import MatmulRate, MatmulShape

# Several times what rounding the result, or tf32's operands, gives on normal data.
_TOLERANCE = {"fp32": 5e-5, "tf32": 5e-3, "fp16": 5e-3, "bf16": 2e-2, "fp8": 3e-2, "int8": 0}
_SMALL = MatmulShape(256, 256, 256)
# On a CPU, a dtype that is this many times slower than fp32 is taken to be emulated.
_EMULATED_SLOWDOWN = 2
_BURST_S, _PAUSE_S = 0.02, 0.25
_SEARCH_S, _QUICK_SEARCH_S = 8.0, 1.0


def unsupported(rig: BenchRig, dtype: str) -> str | None:
    """Why a dtype cannot be measured. A call that succeeds may be emulated, or run in fp32."""
    if reason := rig.lacks(dtype):
        return reason
    matmuls = TorchMatmuls(rig, dtype, cache_bytes=0)
    try:
        with rig.precision(dtype):
            error = matmuls.error(_SMALL)
    except (RuntimeError, TypeError) as refusal:
        return f"torch refuses it ({describe_error(refusal)})"
    if dtype == "tf32" and error < _TOLERANCE["fp32"]:
        return "torch runs it as fp32 here"
    if dtype != "fp32" and not rig.is_gpu:
        runs = matmuls.matmul(_SMALL), TorchMatmuls(rig, "fp32", cache_bytes=0).matmul(_SMALL)
        dtype_s, fp32_s = (min(probe(run, rig.wait, 0.002) for _ in range(5)) for run in runs)
        if dtype_s > _EMULATED_SLOWDOWN * fp32_s:
            return "torch does not use this CPU's instructions for it"
    return None


def measure(session: BenchSession, dtype: str) -> MatmulRate:
    """Find the fastest shape, check its result, and run it for one window."""
    rig, group = session.rig, session.group
    if reason := session.objection(unsupported(rig, dtype)):
        return MatmulRate(dtype=dtype, status="unsupported", reason=reason)
    room = session.matmul_room()
    matmuls = TorchMatmuls(rig, dtype, min(rig.cache_bytes, room // 2))
    with rig.precision(dtype):
        session.tell(f"{dtype}: searching shapes")
        fastest = search(matmuls, _QUICK_SEARCH_S if session.quick else _SEARCH_S, room)
        # All ranks run rank 0's shapes, so that they differ by their devices alone.
        shapes = group.gather(fastest.shapes)[0]
        burst_shapes = shapes[:1] if session.quick else shapes[:2]
        burst = max(_burst_rate(session, matmuls, shape) for shape in burst_shapes)
        shape = group.gather(_best_sustained_shape(session, matmuls, shapes))[0]
        error = matmuls.error(shape)
        wrong = None if error <= _TOLERANCE[dtype] else f"the matmul's result is off by {error:.2g}"
        if reason := session.objection(wrong):
            return MatmulRate(dtype=dtype, status="wrong", reason=reason, shape=shape[:3])
        session.tell(f"{dtype}: timing {shape.m} × {shape.n} × {shape.k}")
        sustained, best_slice = session.hold(dtype, matmuls.matmul(shape), shape.flops)
    return MatmulRate(
        dtype=dtype,
        status="measured",
        burst_flops_per_s=max(min(group.gather(burst)), best_slice),
        sustained_flops_per_s=sustained.rate,
        shape=shape[:3],
        shapes_tried=fastest.tried,
        error=error,
        window=sustained,
    )


def _burst_rate(session: BenchSession, matmuls: TorchMatmuls, shape: MatmulShape) -> float:
    """The FLOP/s just after a pause, before a GPU has met its power limit."""
    run = matmuls.matmul(shape)
    rates = []
    for _ in range(3 if session.quick else 8):
        if session.rig.is_gpu:
            time.sleep(_PAUSE_S)
        rates.append(shape.flops / probe(run, matmuls.wait, _BURST_S))
    return median(sorted(rates)[-3:])


def _best_sustained_shape(
    session: BenchSession, matmuls: TorchMatmuls, shapes: list[MatmulShape]
) -> MatmulShape:
    """Under a power limit, the shape with the best burst need not sustain the best rate."""
    if session.quick or not session.rig.is_gpu:
        return shapes[0]
    return max(shapes, key=lambda s: s.flops / probe(matmuls.matmul(s), matmuls.wait, 2))
