"""What a test of a collective shows of the links under it."""

from typing import NamedTuple


class MeasuredRing(NamedTuple):
    """One pass of a ring over `ranks` on `nodes`: its fixed time, and its best bus bandwidth.

    A test with large messages alone does not show the fixed time.
    """

    ranks: int
    nodes: int
    latency_s: float | None
    bytes_per_s: float
    is_all_reduce: bool
