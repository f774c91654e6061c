"""A call's cost, as FLOPs for each unit of a measure such as tokens or causal pairs."""

from typing import Literal, NamedTuple

Use = Literal["needed", "masked", "recompute", "repeated", "teacher"]


class RateKey(NamedTuple):
    """FLOPs of one `group` for each unit of `measure`.

    Those `needed` are the call's model FLOPs. A `teacher`'s are a frozen model's, which ran in this
    call's loss.
    """

    group: str
    measure: str
    use: Use = "needed"


Rates = dict[RateKey, float]
