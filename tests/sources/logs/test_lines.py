"""Lines and tqdm's counters, against Python's own splitting and searching."""

import random
import re

import numpy as np
import pytest

from flopsight.sources.logs.bar_counters import parse_bar_counters
from flopsight.sources.logs.lines import Lines
from flopsight.sources.logs.step_lines import LineField, parse_fields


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


COUNTERS = re.compile(r"\| (\d{1,15})/(\d{1,15}) \[(?:(\d{1,15}):)?(\d\d?):(\d\d?)<")


@pytest.mark.parametrize("seed", range(5))
def test_the_counters_of_whole_and_broken_frames_are_those_of_a_regex(seed):
    draw = random.Random(seed)

    def frame():
        step, total = (draw.randrange(10 ** draw.randint(1, 17)) for _ in range(2))
        hours = draw.choice(["", "1:", "9905:"])
        text = f"| {step}/{total} [{hours}{draw.randrange(60):02}:{draw.randrange(60):02}<00:01]"
        cut = draw.randrange(len(text))
        return draw.choice([text, text, text[cut:], text[:cut] + text[cut + 1 :]])

    for _ in range(100):
        lines = Lines("\n".join(frame() + draw.choice(["", frame()]) for _ in range(5)))
        expected = np.full((len(lines), 3), np.nan)
        for row, line in enumerate(lines):
            if match := COUNTERS.search(line):
                step, total, hours, minutes, seconds = map(int, match.groups("0"))
                expected[row] = step, total, 3600 * hours + 60 * minutes + seconds
        np.testing.assert_array_equal(
            np.column_stack([*parse_bar_counters(lines).values()]), expected
        )


@pytest.mark.parametrize("value_of", [lambda line: 2048, lambda line: line])
def test_a_sampled_column_has_values_for_a_start_late_in_a_block(value_of):
    lines = Lines("\n".join(f"length: {value_of(line)} |" for line in range(3000)))
    values = parse_fields([LineField("seq_len", r"length: (\d+)")], lines)["seq_len"]
    late = np.flatnonzero(np.isfinite(values[2900:])) + 2900
    assert len(late) and values[late].tolist() == list(map(value_of, late))
