import pytest

from flopsight.sources.mfu_units import is_in_percent


@pytest.mark.parametrize(
    ("name", "largest", "cells", "expected"),
    [
        ("mfu", 1.5, ["1.5"], False),
        ("mfu", 1.6, ["1.6"], True),
        ("mfu", 0.9, ["0.9%"], True),
        ("MFU (%)", 0.9, [], True),
        ("mfu_pct", 0.9, [], True),
        ("train/MFU_Percent", 0.9, [], True),
    ],
)
def test_percent_is_told_by_size_or_by_a_mark(name, largest, cells, expected):
    assert is_in_percent(name, largest, cells) is expected
