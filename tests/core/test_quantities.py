import random

import pytest

from flopsight import InputError
from flopsight.core import quantities as q


@pytest.mark.parametrize(
    ("read", "typed", "meant"),
    [
        (q.count, "70.6B", 70_600_000_000),
        (q.count, "70.6b", 70_600_000_000),
        (q.count, "7.06e10", 70_600_000_000),
        (q.count, 70.6e9, 70_600_000_000),
        (q.count, "4M", 4_000_000),
        (q.count, "4Mi", 4_194_304),
        (q.count, "778,240", 778_240),
        (q.count, " 1_024 ", 1024),
        (q.length, "8k", 8192),
        (q.length, "8K", 8192),
        (q.amount, "238.3k", 238_300),
        (q.seconds, "6.2", 6.2),
        (q.seconds, "6200ms", 6.2),
        (q.seconds, "2 min", 120),
        (q.tflops, "1,979", 1.979e15),
        (q.ratio, "40%", 0.4),
        (q.ratio, "0.4", 0.4),
        (q.ratio, "40", 0.4),
    ],
)
def test_reads_what_people_type(read, typed, meant):
    assert read(typed, "x") == meant


@pytest.mark.parametrize(
    ("read", "typed", "cause"),
    [
        (q.seconds, "6,2", "ambiguous"),
        (q.seconds, "0,500", "ambiguous"),
        (q.ratio, "1.5", "ambiguous"),
        (q.seconds, "0", "greater than zero"),
        (q.seconds, "-1", "greater than zero"),
        (q.seconds, "nan", "cannot read"),
        (q.seconds, "inf", "cannot read"),
        (q.count, "1.5", "whole number"),
        (q.count, "1e999", "range"),
        (q.count, "", "cannot read"),
        (q.tflops, "989e12", "TFLOP/s"),
    ],
)
def test_refuses_with_the_cause(read, typed, cause):
    with pytest.raises(InputError, match=cause):
        read(typed, "x")


def test_any_spelling_of_a_count_reads_back():
    draw = random.Random(0)
    for _ in range(500):
        n = draw.randrange(1, 10 ** draw.randrange(1, 16))
        for typed in (f"{n}", f"{n:,}", f"{n:_}", f"{n // 1000}.{n % 1000:03}k", f"{n}e0"):
            assert q.count(typed, "x") == n


def test_any_text_is_read_or_refused(monkeypatch):
    # Each refusal would look through the environment for secrets.
    monkeypatch.setattr("flopsight.core.safe_text._own_secrets", tuple)
    draw = random.Random(1)
    for _ in range(5000):
        typed = "".join(draw.choices("0019.,_ e+-kMi%s'", k=draw.randrange(8)))
        for read in (q.count, q.length, q.amount, q.seconds, q.tflops, q.ratio):
            try:
                assert read(typed, "x") > 0
            except InputError as error:
                assert str(error).startswith("x")


@pytest.mark.parametrize("rate", ["800 Gb/s", "800Gbps", "3.2 Tbit/s"])
def test_bits_are_not_taken_for_bytes(rate):
    with pytest.raises(InputError, match="is in bits"):
        q.bandwidth(rate, "link_gbs")


@pytest.mark.parametrize(
    ("bounds", "words"),
    [
        ((0.18, None), "at least 18.0%"),
        ((0, 0.4), "at most 40.0%"),
        ((0.312, 0.348), "31.2% to 34.8%"),
        ((0.03102, 0.03104), "about 3.1%"),
    ],
)
def test_a_range_of_shares_in_words(bounds, words):
    assert q.percent_range(bounds) == words
