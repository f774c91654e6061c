"""`Lines` against Python's own splitting and searching."""

import random

import pytest

from flopsight.sources.logs.lines import Lines


@pytest.mark.parametrize("seed", range(5))
def test_lines_are_those_of_a_split(seed):
    draw = random.Random(seed)
    for _ in range(200):
        text = "".join(draw.choices("ab \n\n", k=draw.randrange(30)))
        phrases = ["".join(draw.choices("ab ", k=draw.randint(1, 3))) for _ in range(2)]
        lines, split = Lines(text), [line for line in text.split("\n") if line]
        assert list(lines) == [lines[index] for index in range(len(lines))] == split

        holding = [n for n, line in enumerate(split) if any(each in line for each in phrases)]
        assert lines.holding(*phrases).tolist() == holding
        assert list(lines.select(lines.holding(*phrases))) == [split[n] for n in holding]

        first, end = sorted(draw.choices(range(len(split) + 1), k=2))
        assert list(Lines(lines.text_of(first, end))) == split[first:end]
