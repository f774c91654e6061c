"""Inductor pads a GPU's matmuls with zeros, until each side is a multiple of 16 bytes."""

from collections.abc import Iterable, Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

from flopsight.meter.live.calls import ModelCall
from flopsight.meter.live.observation.matmuls import Matmul

_ALIGNMENT_BYTES = 16


class _Reading(NamedTuple):
    """The `sizes` of a matmul before padding, if it is one of a certain weight."""

    sizes: tuple[int, ...]
    has_the_calls_tokens: bool


def without_inductors_padding(
    matmul: Matmul, arguments: Mapping[str, Any], call: ModelCall
) -> Matmul:
    """The matmul at the sizes of the model's weight, and of the call's tokens."""
    model = call.kind.model
    if model is None or not model.compilations or matmul.kind != "matmul" or matmul.batch != 1:
        return matmul
    # Inductor calls each matmul with `out=`, which a job's own code seldom does.
    if "out" not in arguments or not arguments["out"].is_cuda:
        return matmul
    unit = _ALIGNMENT_BYTES // next(iter(arguments.values())).element_size()
    tokens = call.positions
    sizes = matmul.rows, matmul.inner, matmul.columns
    readings = list(_readings(sizes, model.weight_paths, tokens, unit))
    if not readings:
        return matmul
    # Among those that explain the tokens too, the one with the least padding is the likeliest.
    best = max(readings, key=lambda reading: (reading.has_the_calls_tokens, sum(reading.sizes)))
    rows, inner, columns = best.sizes
    return matmul._replace(rows=rows, inner=inner, columns=columns)


def _readings(
    sizes: tuple[int, int, int], weight_shapes: Iterable[tuple[int, int]], tokens: int, unit: int
) -> Iterator[_Reading]:
    """Two sizes are a weight's. The tokens are the rows, or in a gradient any of the three."""

    def may_become(unpadded: int, size: int) -> bool:
        return size in (unpadded, ceil(unpadded / unit) * unit)

    for token_axis, size in enumerate(sizes):
        has_tokens = may_become(tokens, size)
        weight_sizes = [other for axis, other in enumerate(sizes) if axis != token_axis]
        for shape in weight_shapes:
            for sides in (list(shape), list(reversed(shape))):
                if all(map(may_become, sides, weight_sizes)):
                    sides.insert(token_axis, tokens if has_tokens else size)
                    yield _Reading(tuple(sides), has_tokens)
