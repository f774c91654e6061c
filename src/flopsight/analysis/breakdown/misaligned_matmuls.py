"""Matmuls that are slow because a matrix's rows do not begin on a boundary of 16 bytes."""

from math import inf

from flopsight.analysis.breakdown.losses import UNALIGNED_KERNEL, Operators, TimeLoss, TracedJob
from flopsight.analysis.breakdown.operator_names import describe_operator
from flopsight.core.dtypes import BITS
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import MATMUL
from flopsight.reports.waterfall_parts import MISALIGNED_MATMUL
from flopsight.sources.profiler.profile import ProfiledOperator

_PARTS = (MISALIGNED_MATMUL,)
_ALIGNMENT_BITS = 128
# Tiles are filled, too, at a multiple of this.
_PADDED_MULTIPLE = 64
# A matmul with a smaller side is slow for that reason, whatever its alignment.
_LEAST_SIDE = 64
# A large, aligned matmul reaches about this share of the peak. One over `_SLOW_SHARE` loses little.
_ALIGNED_EFFICIENCY = 0.6
_SLOW_SHARE = 0.5


def misaligned_matmuls(job: TracedJob, operators: Operators) -> TimeLoss | None:
    """The loss, if slow matmuls have such a size."""
    if not (job.rates.flops_per_s and job.profile.on_device) or job.is_decode:
        return None
    matmuls = {op: work for op, work in operators.items() if op.part == MATMUL and op.matmul}
    sizes = _misaligned_sizes(matmuls)

    def misaligned_sides(operator: ProfiledOperator) -> list[int]:
        return [n for n in _sides(operator)[::-1] if n in sizes and n % _multiple(operator)]

    def time_at_peak(operator: ProfiledOperator) -> float:
        return matmuls[operator].flops / (job.rates.peak_of(operator.dtype) or inf)

    own = {
        operator: work
        for operator, work in matmuls.items()
        if misaligned_sides(operator)
        and min(_sides(operator)) >= _LEAST_SIDE
        and 0 < time_at_peak(operator) < _SLOW_SHARE * work.seconds
    }
    if not own:
        return _by_kernel_names(job, operators)
    if not job.is_large(own):
        return None
    job.claim(MISALIGNED_MATMUL, own)
    worst, worst_work = next(iter(own.items()))
    own_sizes = dict.fromkeys(size for op in own for size in misaligned_sides(op))
    size = next(iter(own_sizes))
    message = (
        f"Matmuls with a dimension of {size}, which is not a multiple of {_multiple(worst)}, lose "
        f"{job.size(MISALIGNED_MATMUL)}. The costliest is {describe_operator(worst, worst_work)}."
    )
    paddings = [f"{n} to {-(-n // _PADDED_MULTIPLE) * _PADDED_MULTIPLE}" for n in own_sizes]
    action = f"Pad {', and '.join(paddings[:3])}, the next multiple of {_PADDED_MULTIPLE}."
    aligned_s = sum(map(time_at_peak, own)) / _ALIGNED_EFFICIENCY
    recoverable = 1 - aligned_s / sum(work.seconds for work in own.values())
    return TimeLoss(Code.MISALIGNED_MATMUL, _PARTS, job.time_of(own), message, action, recoverable)


def _by_kernel_names(job: TracedJob, operators: Operators) -> TimeLoss | None:
    """With no shapes, a kernel's name may still say that it was chosen for unaligned rows."""
    own = {
        operator: work
        for operator, work in operators.items()
        if operator.part == MATMUL and not work.flops and UNALIGNED_KERNEL.search(work.kernel)
    }
    if not job.is_large(own):
        return None
    job.claim(MISALIGNED_MATMUL, own)
    message = (
        f"Kernels for matrices with unaligned rows lose {job.size(MISALIGNED_MATMUL)}. The "
        f"costliest is {describe_operator(*next(iter(own.items())))}."
    )
    action = (
        f"Pad each width to a multiple of {_PADDED_MULTIPLE}. Recorded shapes would show which."
    )
    return TimeLoss(Code.MISALIGNED_MATMUL, _PARTS, job.time_of(own), message, action, None)


def _sides(operator: ProfiledOperator) -> tuple[int, ...]:
    return operator.matmul[1:] if operator.matmul else ()


def _multiple(operator: ProfiledOperator) -> int:
    """The elements in 16 bytes. Plain fp32 and fp64 use no tensor cores, so any size suits them."""
    if operator.dtype in ("fp32", "fp64"):
        return 1
    return _ALIGNMENT_BITS // BITS[operator.dtype or "bf16"]


def _misaligned_sizes(matmuls: Operators) -> set[int]:
    """The lengths of rows in memory that are not aligned.

    In m×k times k×n, those are n and usually k. The number of tokens is no row's length, though a
    weight's gradient has it as k. It is told by being the m of another matmul.
    """
    tokens = {_sides(operator)[0] for operator in matmuls}
    sizes = set()
    for operator, work in matmuls.items():
        m, k, n = _sides(operator)
        is_confirmed = UNALIGNED_KERNEL.search(work.kernel)
        row_lengths = [n]
        if k not in tokens or k == m or is_confirmed:
            row_lengths.append(k)
        unaligned = {size for size in row_lengths if size % _multiple(operator)}
        if is_confirmed and not unaligned and m % _multiple(operator):
            unaligned = {m}
        sizes |= unaligned
    return sizes
