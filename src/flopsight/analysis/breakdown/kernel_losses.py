"""The losses in kernels that do run: those with a known cause first, and then the rest by class."""

from collections import defaultdict
from collections.abc import Iterator

from flopsight.analysis.breakdown.large_tensors import large_logits, unfused_attention
from flopsight.analysis.breakdown.losses import (
    LEAST_SHARE,
    RECOVERABLE_SHARE,
    Operators,
    TimeLoss,
    TracedJob,
    alternatives,
)
from flopsight.analysis.breakdown.misaligned_matmuls import misaligned_matmuls
from flopsight.analysis.breakdown.operator_names import describe_operator, kernel_label
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ARITHMETIC, MATMUL
from flopsight.core.quantities import percent
from flopsight.reports.waterfall_parts import BELOW_PEAK, COPIES, MEMORY, MODEL, UNEXPLAINED
from flopsight.sources.profiler.profile import OperatorWork, ProfiledOperator, Trait

_CAUSES = (unfused_attention, large_logits, misaligned_matmuls)
# Kernels are named if each takes this share of the time, and together they take the next.
_LEAST_KERNEL_SHARE = 0.1
_LEAST_KERNELS_SHARE = 0.3
_MOST_NAMED_KERNELS = 3
_FEWER_BYTES = "More sequences in a step, or lower-precision weights, cut the bytes for each token."
# Decode's kernels are well tuned from this share of the bandwidth.
_GOOD_BANDWIDTH_SHARE = 0.65
# A matmul with fewer rows than this is too small to fill a device.
_FEW_ROWS = 4096
_TILE = 128


def kernel_losses(job: TracedJob) -> Iterator[TimeLoss]:
    """An operator belongs to one loss at most, so `rest` shrinks as the causes take theirs."""
    rest = job.unclaimed_operators()
    for cause in _CAUSES:
        if rest and (loss := cause(job, rest)):
            yield loss
            rest = job.unclaimed_operators()

    yield from _memory_bound(job, _in_parts(rest, *MEMORY.values()))
    yield from _copies(job, _in_parts(rest, COPIES))
    if job.is_decode and job.profile.on_device:
        yield from _decode_bandwidth(job, _in_parts(rest, *ARITHMETIC))
    elif job.waterfall.seconds[MODEL]:
        for group in ARITHMETIC:
            yield from _slow_kernels(job, group, _in_parts(rest, group))
    elif job.profile.on_device:
        yield from _costly_kernels(job, _in_parts(rest, *ARITHMETIC, UNEXPLAINED))


def _in_parts(operators: Operators, *parts: str) -> Operators:
    return {operator: work for operator, work in operators.items() if operator.part in parts}


def _memory_bound(job: TracedJob, operators: Operators) -> Iterator[TimeLoss]:
    if not operators:
        return
    parts = tuple(MEMORY.values())
    time_s = job.own_s(*parts)
    kernels = "Other kernels" if any(op.part in parts for op in job.cause_of) else "Kernels"
    costliest, work = next(iter(operators.items()))
    yield TimeLoss(
        Code.MEMORY_BOUND,
        parts,
        time_s,
        f"{kernels} that only move memory take {job.size(*parts)}. The costliest is "
        f"{describe_operator(costliest, work)}.",
        _fusion_advice(job, costliest, work, time_s),
        RECOVERABLE_SHARE,
    )


def _fusion_advice(
    job: TracedJob, costliest: ProfiledOperator, work: OperatorWork, time_s: float
) -> str:
    optimizer_s = job.own_s(MEMORY["optimizer"])
    if 2 * optimizer_s > time_s:
        if job.has(Trait.FUSED_OPTIMIZER):
            return "Most of it is the optimizer, which is fused already. Use a larger batch."
        return "Most of it is the optimizer. Use a fused one (fused=True), or a larger batch."
    if job.is_decode and job.has(Trait.GRAPHS):
        return "In decode, each is too short to fill the device. Fuse neighbouring kernels."
    if job.profile.served:
        return (
            "A server's own kernels are fused already. See which fusion passes it has turned off."
        )
    if (
        job.has(Trait.XLA)
        or "triton_" in costliest.name + work.kernel
        or "Compiled" in costliest.name
    ):
        return "They are compiled already, so what is left needs hand-fused kernels."
    if job.has(Trait.COMPILED):
        return "Other parts are compiled, and this one is not. Look for a graph break around it."
    remedies = ["torch.compile", "hand-fused kernels"]
    if optimizer_s > LEAST_SHARE * time_s and not job.has(Trait.FUSED_OPTIMIZER):
        remedies.append("a fused optimizer")
    return f"Fuse them, with {alternatives(remedies)}."


def _copies(job: TracedJob, operators: Operators) -> Iterator[TimeLoss]:
    if not operators:
        return
    costliest, work = next(iter(operators.items()))
    if "DtoD" in work.kernel or "Memset" in work.kernel:
        action = "These stay on the device. Reuse buffers, and leave out needless clones."
    elif job.has(Trait.XLA):
        action = "Offload less to the host, and put each batch on its devices a step ahead."
    elif "Pinned" in work.kernel:
        action = "The memory is pinned already. Copy on another stream, ahead of its use."
    else:
        action = "Pin host memory, and copy with non_blocking=True on another stream."
    message = (
        f"Copies that no compute hides take {job.size(COPIES)}. The costliest is "
        f"{describe_operator(costliest, work)}."
    )
    yield TimeLoss(Code.COPIES, [COPIES], job.own_s(COPIES), message, action)


def _slow_kernels(job: TracedJob, group: str, operators: Operators) -> Iterator[TimeLoss]:
    """Matmul or attention below its ceiling. The operator named lags most behind the best."""
    if not operators:
        return
    counted = {operator: work for operator, work in operators.items() if work.flops}
    best_rate = max((work.flops / work.seconds for work in counted.values()), default=1)
    lag_s = {operator: work.seconds - work.flops / best_rate for operator, work in counted.items()}
    # Among operators that lag equally, the one that takes longest is named.
    worst = max(
        counted or operators, key=lambda op: lag_s.get(op, 0) + operators[op].seconds * 1e-3
    )

    part = BELOW_PEAK[group]
    lost_s = job.own_s(part)
    recoverable = RECOVERABLE_SHARE
    if lost_s and not job.profile.on_device:
        # A CPU's peak is that of one ideal matmul, so the job's own best is the fairer mark.
        recoverable *= min(1.0, job.scaled(sum(lag_s.values())) / lost_s)
    is_matmul = group == MATMUL
    yield TimeLoss(
        Code.SLOW_MATMUL if is_matmul else Code.SLOW_ATTENTION,
        [part],
        lost_s,
        f"{group.capitalize()} kernels lose {job.size(part)} by running below their ceiling. "
        f"The most is lost in {describe_operator(worst, operators[worst])}.",
        _matmul_advice(job, worst) if is_matmul else _attention_advice(worst, operators[worst]),
        recoverable,
    )


def _matmul_advice(job: TracedJob, worst: ProfiledOperator) -> str:
    remedies = []
    if worst.dtype == "fp32" and job.profile.on_device:
        remedies.append("16 bits or TF32")
    elif worst.dtype in ("fp32", "tf32"):
        remedies.append("16 bits")
    if not worst.matmul or worst.matmul[1] < _FEW_ROWS:
        remedies.append("a larger micro-batch" if job.is_training else "a larger batch")
    if worst.matmul and any(side % _TILE for side in worst.matmul[2:]):
        remedies.append(f"widths that are multiples of {_TILE}")
    if not remedies:
        return "Its dtype and sizes are good. Check the clocks, and autotune the choice of kernel."
    return f"Use {alternatives(remedies)}."


def _attention_advice(worst: ProfiledOperator, work: OperatorWork) -> str:
    if worst.dtype in ("fp32", "tf32"):
        return "Run attention in 16 bits, which the flash kernels need."
    if "efficient" in worst.name or "fmha_cutlass" in work.kernel:
        return "This is SDPA's slower backend. Pass is_causal and no mask, so that flash can run."
    return "Try the other backends for this device, such as cuDNN's or a newer FlashAttention."


def _largest_kernels(job: TracedJob, operators: Operators) -> tuple[float, str]:
    """The time of these operators' few costliest kernels, and a sentence that names them."""
    seconds: dict[str, float] = defaultdict(float)
    for work in operators.values():
        seconds[work.kernel] += job.scaled(work.seconds)
    # An operator's time may be that of several kernels, of which it names the longest.
    for kernel in job.profile.kernels:
        if kernel.name in seconds:
            seconds[kernel.name] = min(seconds[kernel.name], job.scaled(kernel.seconds))
    ranked = sorted(seconds.items(), key=lambda item: -item[1])[:_MOST_NAMED_KERNELS]
    largest = [item for item in ranked if item[1] > _LEAST_KERNEL_SHARE * job.steps_s] or ranked[:1]
    total_s = sum(time_s for _, time_s in largest)
    window_s, window_name = job.waterfall.window_s, job.waterfall.window_name
    share = f"{percent(total_s / window_s)} of {window_name}"
    if len(largest) == 1:
        return total_s, f"The costliest kernel, {kernel_label(largest[0][0])}, takes {share}."
    names = [f"{kernel_label(name)} ({percent(s / window_s)})" for name, s in largest]
    return total_s, f"The {len(largest)} costliest kernels take {share}: {', '.join(names)}."


def _costly_kernels(job: TracedJob, operators: Operators) -> Iterator[TimeLoss]:
    """With no count, nothing says how good the arithmetic kernels are. The largest are named."""
    operators = {operator: work for operator, work in operators.items() if not work.flops}
    if job.profile.counted or not operators:
        return
    time_s, sentence = _largest_kernels(job, operators)
    parts = (*ARITHMETIC, UNEXPLAINED)
    if time_s > _LEAST_KERNELS_SHARE * job.steps_s:
        yield TimeLoss(
            Code.COSTLY_KERNELS,
            parts,
            time_s,
            f"Kernels that may do arithmetic take {job.size(*parts)}, and the trace does not show "
            f"how near to the peak they run. {sentence}",
            "Look here first for a faster kernel or a lower precision.",
            None,
        )


def _decode_bandwidth(job: TracedJob, operators: Operators) -> Iterator[TimeLoss]:
    """Decode reads every weight and cache for a few rows, so bandwidth is its kernels' mark."""
    if not operators:
        return
    largest_s, sentence = _largest_kernels(job, operators)
    parts = (*ARITHMETIC, *BELOW_PEAK.values())
    kernels = f"Decode's matmul and attention kernels take {job.size(*parts)}"
    if job.waterfall.seconds[MODEL]:
        kernels += " beyond their arithmetic"
    if job.has(Trait.EXPERTS):
        sentence += " The model is an MoE, so a step reads every expert that any token picks."
    if job.mbu is None:
        action = _FEWER_BYTES
        # Where the trace counts no work, `low-coverage` has asked for the model already.
        if job.profile.counted:
            action = f"Give --model, to see the Model Bandwidth Utilization (MBU). {action}"
        yield TimeLoss(
            Code.DECODE_BANDWIDTH,
            parts,
            largest_s,
            f"{kernels}. They are bound by memory bandwidth, and not by FLOPs. {sentence}",
            action,
            None,
        )
        return
    kernels_s = job.time_of(operators)
    bandwidth_share = job.mbu * job.steps_s / kernels_s
    if bandwidth_share < _GOOD_BANDWIDTH_SHARE:
        yield TimeLoss(
            Code.DECODE_BANDWIDTH,
            parts,
            kernels_s * (1 - bandwidth_share),
            f"{kernels}, and read at {percent(bandwidth_share)} of the memory's bandwidth. "
            f"{sentence}",
            f"Tune those kernels for this batch size. {_FEWER_BYTES}",
            RECOVERABLE_SHARE,
        )
