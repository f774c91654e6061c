"""A compiled program that a job calls: its count, and the result that shows when it has ended."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax

from flopsight.counting.jaxpr.program import ProgramCount, count_program
from flopsight.counting.jaxpr.self_check import require_known_jax

_counts: WeakKeyDictionary[Any, ProgramCount] = WeakKeyDictionary()


def count_once(jaxpr: Any) -> ProgramCount:
    if jaxpr not in _counts:
        require_known_jax()
        _counts[jaxpr] = count_program(jaxpr)
    return _counts[jaxpr]


class JittedProgram:
    """One trace of a function, and the `results` of a call of it.

    `input_types` and `output_types` count the shapes and dtypes of its arrays that are no scalars.
    """

    def __init__(self, traced: Any, results: Any) -> None:
        self.name = str(traced.fun_name)
        self.count = count_once(traced.jaxpr)
        self.has_work = bool(self.count.parts or self.count.gaps)
        self.input_types = _array_types(traced.jaxpr.in_avals)
        self.output_types = _array_types(traced.jaxpr.out_avals)
        # Finds, in a call's results, an array that is ready when the call has ended.
        self.signal: Callable[[Any], Any] = lambda results: None
        self.devices = set(jax.local_devices()[:1])
        if self.has_work and jax.tree_util.tree_leaves(results):
            self._choose_signal(traced, results)

    def _choose_signal(self, traced: Any, results: Any) -> None:
        """The smallest result that the program computes, if possible one that is not donated."""
        arguments = jax.tree_util.tree_leaves(traced.args_info)
        donated = {(each.shape, each.dtype) for each in arguments if each.donated}
        jaxpr = traced.jaxpr.jaxpr
        # JAX may return an argument itself, which is ready at once.
        inputs = set(map(id, jaxpr.invars))
        leaves, _ = jax.tree_util.tree_flatten_with_path(results)

        def drawbacks(index: int) -> tuple[bool, bool, int, int]:
            path, array = leaves[index]
            is_input = len(leaves) == len(jaxpr.outvars) and id(jaxpr.outvars[index]) in inputs
            return is_input, (array.shape, array.dtype) in donated, array.size, len(path)

        index = min(range(len(leaves)), key=drawbacks)
        path, array = leaves[index]
        self.devices = array.sharding.device_set
        self.signal = _finder(path, index, results, array)


def _array_types(avals: Sequence[Any]) -> Counter[tuple[tuple[int, ...], str]]:
    return Counter((each.shape, str(each.dtype)) for each in avals if getattr(each, "shape", ()))


def _finder(path: Sequence[Any], index: int, tree: Any, leaf: Any) -> Callable[[Any], Any]:
    """Following a path is far quicker than flattening a model's state, where the path holds."""
    with suppress(AttributeError, LookupError, TypeError):
        if _follow(path, tree) is leaf:
            return partial(_follow, path)
    return lambda results: jax.tree_util.tree_leaves(results)[index]


def _follow(path: Sequence[Any], tree: Any) -> Any:
    for key in path:
        if isinstance(key, jax.tree_util.GetAttrKey):
            tree = getattr(tree, key.name)
        else:
            tree = tree[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]
    return tree
