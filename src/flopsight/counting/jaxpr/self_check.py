"""Checking that a newer JAX than any that was tested is still counted rightly.

A jaxpr is no stable interface, and a change in it can give a wrong count with no error.
"""

from functools import cache
from typing import Any

import jax
import numpy as np

from flopsight.core.errors import InputError, describe_error
from flopsight.counting.jaxpr.program import count_program

NEWEST_TESTED = (0, 11)
_LAYERS, _ROWS, _LENGTH, _WIDTH, _VOCABULARY = 3, 2, 8, 4, 5


def require_known_jax() -> None:
    """Raises `InputError` unless this JAX is a tested one, or a known program counts as derived."""
    if jax.__version_info__[:2] > NEWEST_TESTED and (fault := miscount()):
        raise InputError(
            f"flopsight cannot count the programs of JAX {jax.__version__}: {fault}. Install a "
            "newer flopsight."
        )


@cache
def miscount() -> str | None:
    """What goes wrong in the count of a small decoder. Nothing is compiled or run."""
    tokens, pairs = _ROWS * _LENGTH, _ROWS * _LENGTH * (_LENGTH + 1) // 2
    derived = _LAYERS * (6 * tokens * _WIDTH**2 + 12 * pairs * _WIDTH)
    table = np.zeros((_VOCABULARY, _WIDTH), np.float32)
    layers = np.zeros((_LAYERS, _WIDTH, _WIDTH), np.float32)
    ids = np.zeros((_ROWS, _LENGTH), np.int32)
    try:
        count = count_program(jax.make_jaxpr(jax.grad(_loss, (0, 1)))(table, layers, ids))
    except Exception as error:
        return describe_error(error)
    flops = sum(part.flops for part in count.totals if part.stage != "recompute")
    if flops != derived:
        return f"a test program has {derived} FLOPs, and was counted as {flops}"
    if count.tokens != tokens or not count.may_train_weights:
        return "a test program's tokens or its weights' gradients were not found"
    return None


def _loss(table: Any, layers: Any, ids: Any) -> Any:
    """It has what a count relies on: an embedding, a scan, remat and a constant mask."""
    is_allowed = np.tri(_LENGTH, dtype=bool)

    def layer(hidden: Any, weight: Any) -> tuple[Any, None]:
        hidden = hidden @ weight
        scores = jax.numpy.where(is_allowed, hidden @ hidden.mT, -1e9)
        return jax.nn.softmax(scores) @ hidden, None

    return jax.lax.scan(jax.checkpoint(layer), table[ids], layers)[0].sum()
