"""Two tensors that a fused kernel would never write: attention's scores, and the logits.

Each is the result of a matmul, and then goes through a softmax. Whatever else reads or writes a
tensor of that size is a part of the same cost.
"""

import re
from collections.abc import Iterator, Sequence
from math import prod

from flopsight.analysis.breakdown.losses import (
    RECOVERABLE_SHARE,
    UNALIGNED_KERNEL,
    Operators,
    TimeLoss,
    TracedJob,
)
from flopsight.analysis.breakdown.operator_names import kernel_label, operator_label
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ATTENTION
from flopsight.core.quantities import duration, plural
from flopsight.reports.waterfall_parts import (
    COPIES,
    LARGE_LOGITS,
    MEMORY,
    RECOMPUTE,
    UNEXPLAINED,
    UNFUSED_ATTENTION,
)
from flopsight.sources.profiler.profile import ProfiledOperator, Trait

_MOVING_PARTS = (*MEMORY.values(), COPIES, UNEXPLAINED, RECOMPUTE)
_SOFTMAX = re.compile(r"softmax|cross_?entropy|logsumexp|aten::exp_?$", re.IGNORECASE)
_LOSS = re.compile(r"log_?softmax|entropy|nll|loss", re.IGNORECASE)
_WIDEST_HEAD = 576
_LEAST_VOCABULARY = 8192
# A fused attention kernel is taken to reach this share of the peak.
_FUSED_EFFICIENCY = 0.4
# With no shapes, a softmax is taken for attention's if it takes this share of the kernels' time,
# and runs this often in a step.
_LEAST_SOFTMAX_SHARE = 0.05
_LEAST_SOFTMAX_CALLS = 4
_ALIGNMENT = 8
_FUSE_ATTENTION = (
    "Use scaled_dot_product_attention (SDPA) or FlashAttention. In transformers, that is "
    'attn_implementation="sdpa".'
)
_LEAVE_MATH_BACKEND = (
    "SDPA has fallen back to its math backend. Call it under sdpa_kernel([FLASH_ATTENTION, "
    "EFFICIENT_ATTENTION]) to see why: often the dtype, the mask or the head's width."
)


def unfused_attention(job: TracedJob, operators: Operators) -> TimeLoss | None:
    """The loss, if scores go from a matmul through a softmax into a matmul."""
    sizes = dict.fromkeys(_score_sizes(operators))
    if not sizes:
        return None if job.profile.has_shapes else _softmax_without_shapes(job, operators)
    scores = {_tensor(*size) for size in sizes}
    own = {
        operator: work
        for operator, work in operators.items()
        if _may_handle_scores(operator) and not scores.isdisjoint(_tensors(operator))
    }
    if not job.is_large(own):
        return None
    job.claim(UNFUSED_ATTENTION, own)
    _, queries, keys = next(iter(sizes))
    names = dict.fromkeys(operator_label(operator).removeprefix("aten::") for operator in own)
    traced_s = sum(work.seconds for work in own.values())
    kernels_s = sum(w.seconds for op, w in job.profile.operators.items() if op.part != COPIES)
    message = (
        f"Attention that is not fused loses {job.size(UNFUSED_ATTENTION)}. Its {queries}×{keys} "
        f"scores go through memory, in {', '.join(list(names)[:4])}. With their arithmetic, those "
        f"run for {duration(traced_s)} of the {duration(kernels_s)} of kernels."
    )
    if keys % _ALIGNMENT:
        message += f" The length of {keys} is not a multiple of {_ALIGNMENT}"
        slow = (UNALIGNED_KERNEL.search(work.kernel) for work in own.values())
        message += next((f", hence the slow {each[0]} kernels." for each in slow if each), ".")
    recoverable = RECOVERABLE_SHARE
    if job.rates.flops_per_s:
        fused_s = sum(w.flops for w in own.values()) / job.rates.flops_per_s / _FUSED_EFFICIENCY
        recoverable = max(0.0, 1 - fused_s / traced_s)
    action = _LEAVE_MATH_BACKEND if job.has(Trait.MATH_ATTENTION) else _FUSE_ATTENTION
    parts = [UNFUSED_ATTENTION]
    return TimeLoss(Code.UNFUSED_ATTENTION, parts, job.time_of(own), message, action, recoverable)


def _may_handle_scores(operator: ProfiledOperator) -> bool:
    """Attention's matmuls are batched over its heads, and a linear layer's is not."""
    if operator.matmul:
        return operator.matmul[0] > 1
    return operator.part in _MOVING_PARTS


def _score_sizes(operators: Operators) -> Iterator[tuple[int, int, int]]:
    """The batch, queries and keys of each tensor of scores, the costliest first."""
    matmuls = [operator.matmul for operator in operators if operator.matmul]
    weighing_values = {(batch, m, k) for batch, m, k, n in matmuls if n <= _WIDEST_HEAD}
    softmaxes = _softmaxes(operators)
    for batch, queries, width, keys in matmuls:
        size = batch, queries, keys
        is_between_matmuls = batch > 1 and width <= _WIDEST_HEAD and size in weighing_values
        if is_between_matmuls and _tensor(*size) in softmaxes:
            yield size


def _softmaxes(operators: Operators) -> set[tuple[int, int]]:
    """The tensors that go through a softmax."""
    chosen = (op for op in operators if op.part == MEMORY["softmax"] or _SOFTMAX.search(op.name))
    return {tensor for operator in chosen for tensor in _tensors(operator)}


def _tensors(operator: ProfiledOperator) -> set[tuple[int, int]]:
    """What it reads or writes, each as its elements and the length of one of its last two axes."""
    shapes: Sequence[tuple[int, ...]] = operator.shapes
    if operator.matmul:
        batch, m, k, n = operator.matmul
        shapes = [(batch, m, k), (batch, k, n), (batch, m, n)]
    return {(prod(shape), side) for shape in shapes for side in shape[-2:]}


def _tensor(batch: int, rows: int, columns: int) -> tuple[int, int]:
    return batch * rows * columns, columns


def _softmax_without_shapes(job: TracedJob, operators: Operators) -> TimeLoss | None:
    """A costly softmax in every layer is attention's, if no fused attention kernel runs."""
    profile = job.profile
    own = {
        operator: work
        for operator, work in operators.items()
        if operator.part == MEMORY["softmax"] and not _LOSS.search(operator.name + work.kernel)
    }
    calls = sum(work.calls for work in own.values())
    share = sum(work.seconds for work in own.values()) / sum(
        work.seconds for work in profile.operators.values()
    )
    is_in_every_layer = calls >= _LEAST_SOFTMAX_CALLS * (profile.steps or 1)
    if job.operators_in([ATTENTION]) or share < _LEAST_SOFTMAX_SHARE or not is_in_every_layer:
        return None
    if not job.is_large(own):
        return None
    job.claim(UNFUSED_ATTENTION, own)
    message = (
        f"No fused attention kernel runs, and {plural(round(calls), 'call')} of a softmax "
        f"({kernel_label(next(iter(own.values())).kernel)}) take {job.size(UNFUSED_ATTENTION)}. "
        "So attention's scores go through memory, which slows the matmuls around it too."
    )
    parts = [UNFUSED_ATTENTION]
    return TimeLoss(Code.UNFUSED_ATTENTION, parts, job.time_of(own), message, _FUSE_ATTENTION)


def large_logits(job: TracedJob, operators: Operators) -> TimeLoss | None:
    """The loss, if the head writes logits that other kernels pass over."""
    if job.has(Trait.FUSED_LOSS) or job.is_decode:
        return None
    sizes = dict.fromkeys(_logit_sizes(job, operators))
    logits = {_tensor(*size) for size in sizes}
    own = {
        operator: work
        for operator, work in operators.items()
        if operator.part in _MOVING_PARTS
        and not operator.matmul
        and not logits.isdisjoint(_tensors(operator))
    }
    if not job.is_large(own):
        return None
    job.claim(LARGE_LOGITS, own)
    _, tokens, vocabulary = next(iter(sizes))
    message = (
        f"Passes over logits of {tokens}×{vocabulary} take {job.size(LARGE_LOGITS)}, in "
        f"{plural(len(own), 'operator')}. The costliest is {operator_label(next(iter(own)))}."
    )
    if job.is_training:
        action = (
            "Fuse the head and the loss, so that the logits are never written whole: Liger's fused "
            "linear cross-entropy, or Cut Cross-Entropy."
        )
    else:
        action = (
            "Compute logits only where they are needed (logits_to_keep=1 in transformers). For a "
            "loss, fuse it with the head."
        )
    parts = [LARGE_LOGITS]
    return TimeLoss(Code.LARGE_LOGITS, parts, job.time_of(own), message, action, RECOVERABLE_SHARE)


def _logit_sizes(job: TracedJob, operators: Operators) -> Iterator[tuple[int, int, int]]:
    """A head's result is wide and goes through a softmax, which a wide MLP's does not."""
    softmaxes = _softmaxes(operators)
    for operator in job.profile.operators:
        if operator.matmul:
            batch, tokens, width, vocabulary = operator.matmul
            size = batch, tokens, vocabulary
            is_wide = vocabulary >= _LEAST_VOCABULARY and vocabulary > width
            if is_wide and _tensor(*size) in softmaxes:
                yield size
