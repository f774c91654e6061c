"""`count_program`: the work of one call of a JAX program, on all of its devices."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from flopsight.core.literals import Stage
from flopsight.counting.jaxpr import masks
from flopsight.counting.jaxpr.matmuls import Matmul
from flopsight.counting.jaxpr.values import Value, is_float, shape_of
from flopsight.counting.jaxpr.walk import Walk
from flopsight.counting.xla_formulas import EVERY_PAIR, Shape, Share, module_path


class ProgramPart(NamedTuple):
    """The FLOPs of one module in one pass. They lie between `least` and `most`."""

    component: str
    group: str
    stage: Stage
    dtype: str | None
    least: int
    most: int
    unmasked: int

    @property
    def flops(self) -> int:
        return (self.least + self.most) // 2


class ProgramCount(NamedTuple):
    """A program's model FLOPs and recompute, as `parts`, and as their `totals` over the modules.

    `repeated_flops` are those that several devices do alike, or that only look up rows. `tokens`
    are what its embedding looks up, in sequences of `seq_len`. It `may_train_weights` unless its
    gradients are plainly all of its inputs, as a force field's forces are.
    """

    parts: tuple[ProgramPart, ...]
    totals: tuple[ProgramPart, ...]
    repeated_flops: int
    optimizer_flops: int
    gaps: tuple[str, ...]
    tokens: int
    seq_len: int | None
    params: int | None
    may_train_weights: bool

    @property
    def trains(self) -> bool:
        return any(part.stage in ("input_grad", "weight_grad") for part in self.totals)


def count_program(closed_jaxpr: Any) -> ProgramCount:
    from jax.interpreters.partial_eval import dce_jaxpr

    # XLA drops what no result needs.
    whole = closed_jaxpr.jaxpr
    jaxpr, _ = dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
    constants = [masks.constant(each) for each in closed_jaxpr.consts]
    formulas = [*constants, *[None] * len(jaxpr.invars)]
    walk = Walk()
    walk.program(jaxpr, [Value(formula, number) for number, formula in enumerate(formulas)])

    tokens, seq_len = _tokens(walk)
    # A batch of tokens has no floats, so then the floats that the model reads are its weights.
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    weights = [inputs[number] for number in walk.forward_inputs if is_float(inputs[number])]
    params = sum(prod(shape_of(each)) for each in weights) if tokens else 0
    shares = _gradient_shares(walk.matmuls)
    by_purpose = Counter[str]()
    for matmul in walk.matmuls:
        by_purpose[matmul.purpose] += matmul.most_flops
    return ProgramCount(
        parts=tuple(_parts(walk.matmuls, shares)),
        totals=tuple(_parts([each._replace(scope="") for each in walk.matmuls], shares)),
        repeated_flops=by_purpose["lookup"] + sum(each.repeated_flops for each in walk.matmuls),
        optimizer_flops=by_purpose["after_backward"],
        gaps=tuple(dict.fromkeys(walk.gaps)),
        tokens=tokens,
        seq_len=seq_len,
        params=params or None,
        may_train_weights=bool(
            by_purpose["weight_grad"] or (by_purpose["input_grad"] and walk.has_batched_weights)
        ),
    )


def _gradient_shares(matmuls: Sequence[Matmul]) -> dict[tuple[Shape, ...], Share]:
    """By signature, where any is attention's: the mean share of the pairs in the forward pass.

    Gradients of one signature cost the same, so their mean share prices them all exactly.
    """
    by_signature: dict[tuple[Shape, ...], list[Matmul]] = defaultdict(list)
    for matmul in matmuls:
        if matmul.purpose == "forward":
            by_signature[matmul.signature].append(matmul)
    shares = {}
    for signature, alike in by_signature.items():
        most = sum(each.most_flops for each in alike)
        least = sum(each.least_flops for each in alike)
        if (least or most) and any(each.share for each in alike):
            least_share = sum(each.least_masked_flops for each in alike) / least if least else 0
            most_share = sum(each.most_masked_flops for each in alike) / most if most else 1
            shares[signature] = Share(least_share, most_share)
    return shares


def _parts(matmuls: Sequence[Matmul], shares: dict[tuple[Shape, ...], Share]) -> list[ProgramPart]:
    totals: dict[tuple[str, str, Stage, str | None], list[float]] = defaultdict(lambda: [0, 0, 0])
    for matmul in matmuls:
        if matmul.purpose == "lookup" or matmul.purpose == "after_backward":
            continue
        found = shares.get(matmul.signature)
        if matmul.purpose == "forward":
            found = matmul.share
        group, share = ("attention_core", found) if found else ("other", EVERY_PAIR)
        total = totals[
            module_path(matmul.scope, ".") or "matmuls", group, matmul.purpose, matmul.dtype
        ]
        total[0] += matmul.least_flops * share.least
        total[1] += matmul.most_flops * share.most
        total[2] += (matmul.least_flops + matmul.most_flops) // 2
    return [
        ProgramPart(*key, round(least), round(most), round(unmasked))
        for key, (least, most, unmasked) in totals.items()
        if unmasked
    ]


def _tokens(walk: Walk) -> tuple[int, int | None]:
    """The ids that the largest table is given as rows of sequences, and the length of those."""
    embeddings = [each for each in walk.embeddings if len(each.ids_shape) > 1]
    if not embeddings:
        return 0, None
    largest = max(embeddings, key=lambda each: each.table_size)
    lookups = [each for each in embeddings if each.table_number == largest.table_number]
    # Attention's scores have a sequence's length twice.
    shapes = [each.scores.shape for each in walk.matmuls if each.scores and each.scores.share]
    lengths = [size for size in largest.ids_shape if any(each.count(size) > 1 for each in shapes)]
    seq_len = max(lengths, default=largest.ids_shape[-1])
    return sum(each.times * prod(each.ids_shape) for each in lookups), seq_len
