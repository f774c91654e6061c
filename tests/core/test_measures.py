import random

import pytest

from flopsight.core.measures import Span, measure_of

MASKS = {
    "full": lambda q, k, w: True,
    "causal": lambda q, k, w: k <= q,
    "window": lambda q, k, w: q - w < k <= q,
    "chunk": lambda q, k, w: k <= q and k // w == q // w,
    "band": lambda q, k, w: abs(q - k) <= w,
}


@pytest.mark.parametrize("mask", MASKS)
def test_pairs_equal_a_brute_force_count(mask):
    draw = random.Random(mask)
    for _ in range(200):
        new, width = draw.randint(1, 30), draw.randint(1, 35)
        past = 0 if mask == "band" else draw.randint(0, 30)
        end = past + new
        pairs = sum(MASKS[mask](q, k, width) for q in range(past, end) for k in range(end))
        name = f"pairs.{mask}" + f".{width}" * (mask not in ("full", "causal"))
        assert measure_of(name, Span(new, past)) == pairs
