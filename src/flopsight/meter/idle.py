"""Passes that did not train: evaluation, or a part of every step, as a teacher's is."""

from collections.abc import Container
from typing import NamedTuple

from flopsight.meter.passes import Pass, Root


class Idle(NamedTuple):
    """`helpers` are the step's own. `had_helpers` says that there were passes that could be."""

    evaluations: list[tuple[float, float]]
    helpers: list[Pass]
    had_helpers: bool


def sort_out(due: list[Pass], found: list[Pass], counted: Container[Root], recurring: bool) -> Idle:
    """A pass helps the step if the last step had such passes too, and it is of another model, in
    training mode, or generating."""
    training, helpers, had_helpers = set(found), [], False
    stretches: list[list[Pass]] = [[]]
    for each in due:
        idle = not (each.reached or each in training)
        if idle and (each.training or each.generates or each.root not in counted):
            had_helpers, idle = True, not recurring
            helpers += [each] * recurring
        if idle:
            stretches[-1].append(each)
        else:
            stretches.append([])
    return Idle([(each[0].start, each[-1].end) for each in stretches if each], helpers, had_helpers)
