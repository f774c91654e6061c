"""Dividing a model's layers among the stages of a pipeline."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from flopsight.core.shape import TransformerShape


class Stage(NamedTuple):
    """`repeats` stages that hold the same layers, of which the first is at this `position`.

    `layers` is how many it holds of each of the model's kinds.
    """

    position: int
    repeats: int
    layers: tuple[int, ...]
    has_embedding: bool
    has_head: bool


@lru_cache(maxsize=1024)
def split_stages(shape: TransformerShape, pp: int, vpp: int, split: str) -> tuple[Stage, ...]:
    """The distinct stages. With several chunks on each, chunk c goes to stage c mod pp."""
    sizes = (
        _sizes_by_cost(shape, pp * vpp) if split == "cost" else chunk_sizes(shape.layers, pp * vpp)
    )
    layers = [[0] * len(shape.kinds) for _ in range(pp)]
    for chunk, (start, end) in enumerate(pairwise([0, *accumulate(sizes)])):
        for kind in shape.order[start:end]:
            layers[chunk % pp][kind] += 1
    stages: dict[object, Stage] = {}
    for index, counts in enumerate(layers):
        stage = Stage(index, 0, tuple(counts), index == 0, index == pp - 1)
        key = stage.layers, stage.has_embedding, stage.has_head
        stage = stages.get(key, stage)
        stages[key] = stage._replace(repeats=stage.repeats + 1)
    return tuple(stages.values())


def chunk_sizes(layers: int, chunks: int) -> list[int]:
    """The layers in each chunk, as evenly as they go.

    Where some chunks have one fewer, those are the last, which has the head, then the first, which
    has the embedding, and then those before the last.
    """
    sizes = [-(-layers // chunks)] * chunks
    shortened = [chunks - 1, 0, *range(chunks - 2, 0, -1)]
    for chunk in shortened[: sum(sizes) - layers]:
        sizes[chunk] -= 1
    return sizes


def _sizes_by_cost(shape: TransformerShape, chunks: int) -> list[int]:
    """nanotron's split: a chunk ends with the layer that takes the weights past its share."""
    costs = [
        sum(each.visits * each.inputs * each.outputs for each in kind.projections)
        for kind in shape.kinds
    ]
    total = sum(costs[kind] for kind in shape.order) + shape.hidden * shape.logits
    sizes = [0] * chunks
    chunk = 0
    for cost_so_far in accumulate(costs[kind] for kind in shape.order):
        sizes[chunk] += 1
        if cost_so_far > total * (chunk + 1) / chunks:
            chunk = min(chunk + 1, chunks - 1)
    return sizes
