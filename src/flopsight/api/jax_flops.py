"""`flopsight.flops` of a JAX function: one call of it, from its jaxpr."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from flopsight.core.errors import InputError, describe_error
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger, Rate, Term
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Counts, Span
from flopsight.core.quantities import short
from flopsight.core.workload import Workload
from flopsight.counting.jaxpr.matmuls import ROUNDED_FP32
from flopsight.counting.jaxpr.program import ProgramCount, count_program
from flopsight.counting.jaxpr.self_check import require_known_jax

_CALLS = "calls"


def count_call(function: Any, inputs: Any) -> tuple[Ledger, Counts, Workload]:
    """`inputs` are an array, a tuple of arguments or a mapping of keywords. Nothing is run."""
    if inputs is None:
        raise InputError(
            "a JAX function needs its arguments. Give inputs=, with arrays or jax.ShapeDtypeStruct."
        )
    require_known_jax()
    args = inputs if isinstance(inputs, tuple) else () if isinstance(inputs, Mapping) else (inputs,)
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    name = getattr(function, "__name__", type(function).__name__)
    try:
        jaxpr = _trace(function, args, kwargs)
    except Exception as error:
        raise InputError(
            f"JAX cannot trace {name} with inputs=: {describe_error(error)}"
        ) from error
    count = count_program(jaxpr)
    counts, workload = {_CALLS: 1}, Workload()
    if count.seq_len:
        sequences = count.tokens // count.seq_len
        counts |= {TOKENS: count.tokens, PADDED + TOKENS: count.tokens, SEQUENCES: sequences}
        workload = replace(workload, spans={Span(count.seq_len): sequences})
    return _ledger(name, count), counts, workload


def _trace(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A jitted function knows its static arguments. For another, they are all but the arrays."""
    if hasattr(function, "_cache_size"):
        return function.trace(*args, **kwargs).jaxpr
    leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if hasattr(leaf, "dtype")}

    def with_arrays(traced: dict[int, Any]) -> Any:
        given = (traced.get(index, leaf) for index, leaf in enumerate(leaves))
        args, kwargs = jax.tree_util.tree_unflatten(structure, given)
        # A function of Flax NNX changes its arguments in place, and those are results too.
        results = jax.tree_util.tree_leaves((function(*args, **kwargs), args, kwargs))
        return [each for each in results if isinstance(each, jax.Array)]

    return jax.make_jaxpr(with_arrays)(arrays)


def _ledger(name: str, count: ProgramCount) -> Ledger:
    terms = [
        Term(
            component=part.component,
            group=part.group,
            stage=part.stage,
            rate=Rate(_CALLS, part.flops),
            unmasked=Rate(_CALLS, part.unmasked),
            dtype="fp32" if part.dtype == ROUNDED_FP32 else part.dtype,
        )
        for part in count.parts
    ]
    return Ledger(
        name=name,
        origin="traced",
        phase="train" if count.trains else "prefill",
        params=count.params,
        recompute="full" if any(term.stage == "recompute" for term in terms) else "none",
        terms=tuple(terms),
        gaps=count.gaps,
        findings=tuple(_range_findings(count)),
    )


def _range_findings(count: ProgramCount) -> list[Finding]:
    parts = [part for part in count.totals if part.stage != "recompute"]
    least, most = sum(part.least for part in parts), sum(part.most for part in parts)
    if least == most:
        return []
    finding = Code.COUNT_ESTIMATED.warning(
        message=f"A mask or a branch depends on the inputs' values, so the count is the middle of "
        f"{short(least)} to {short(most)} FLOPs.",
        action="For an exact count, build the mask inside the function from its shapes alone.",
    )
    return [finding]
