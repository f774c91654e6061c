"""A framework's printed output: its step lines, and what the text between them tells."""

from collections.abc import Iterator, Sequence
from itertools import compress, pairwise

import numpy as np

from flopsight.core.arrays import Floats, Ints
from flopsight.sources.logs.header import Gap, Header
from flopsight.sources.logs.lines import MARKS, Format, Rows, columns, length, taken
from flopsight.sources.logs.log import CHECKPOINT, EVALUATION, Facts, Log
from flopsight.sources.logs.starts import Starts

_MOST_STAMPS = 2000


class Printed:
    """Follows one format through a log."""

    def __init__(self, form: Format, source: str) -> None:
        self.form, self.found = form, False
        self._source, self._starts = source, Starts(source, form.warm_up)
        self._gap, self._starting, self._mark = Gap(), True, 0

    def feed(self, text: str) -> None:
        form = self.form
        lines: list[str] = []
        rows, places = Rows(), np.zeros(0, np.int64)
        if form.needle in text:
            text = form.prepare(text)
            lines = text.split("\n")
            rows, places = self._step_lines(lines)
        if not len(places):
            self._gap.add(text)
            if self.found:
                self._starting |= any(words in text for words in form.starts)
                seen = (mark for mark, said in self._marks() if any(w in text for w in said))
                self._mark = max(self._mark, *seen, 0)
            return

        # A row's index stands for the text before it, and one more for the text after the last.
        marks = np.zeros(len(places) + 1)
        for mark, said in self._marks():
            marks[np.searchsorted(places, _lines_with(text, said))] = mark
        marks[0], self._mark = max(marks[0], self._mark), int(marks[-1])
        rows["mark"] = marks[:-1]
        for needle, field in form.companions.items():
            if (column := field.column) not in rows and len(own := _lines_with(text, [needle])):
                found = columns([field], [lines[n] for n in own])
                values = np.full(len(places) + 1, np.nan)
                values[np.searchsorted(places, own, "right") - 1] = found.get(column, np.nan)
                rows[column] = values[:-1]
        begins = set(np.searchsorted(places, _lines_with(text, form.starts)).tolist())
        begins |= {0} if self._starting else set()
        cuts = sorted(begins | {0, len(places)})
        for low, high in pairwise(cuts):
            if low in begins:
                gap = Gap() if low else self._gap
                gap.add("\n".join(lines[places[low - 1] + 1 if low else 0 : places[low]]))
                self._starts.begin(*self._described(gap.header()))
            self._starts.add(taken(rows, slice(low, high)))
        self.found, self._starting, self._gap = True, len(places) in begins, Gap()
        self._gap.add("\n".join(lines[places[-1] + 1 :]))

    def _marks(self) -> Iterator[tuple[int, Sequence[str]]]:
        yield MARKS.index(CHECKPOINT), self.form.saves
        yield MARKS.index(EVALUATION), self.form.evaluates

    def _step_lines(self, lines: list[str]) -> tuple[Rows, Ints]:
        form, needle = self.form, self.form.needle
        holds = [needle in line for line in lines]
        places = np.flatnonzero(np.frombuffer(bytes(holds), bool))
        rows = form.derive(columns(form.fields, list(compress(lines, holds))))
        good = np.full(len(places), length(rows) > 0)
        for name in form.requires:
            good &= np.isfinite(rows.get(name, np.nan))
        return (rows, places) if good.all() else (taken(rows, good), places[good])

    def _described(self, header: Header) -> tuple[Facts, Floats]:
        lines = header.text.split("\n", _MOST_STAMPS)[:_MOST_STAMPS]
        lines += header.text.rsplit("\n", _MOST_STAMPS)[1:]
        stamps = columns([each for each in self.form.fields if each.column == "at"], lines)
        return self.form.describe(header).filled(header.common()), stamps.get("at", np.zeros(0))

    def finish(self) -> Log | None:
        starts = self._starts.finish(self._described(self._gap.header())[0])
        if not (starts and (basis := self._starts.basis)):
            return None
        return Log(
            source=self._source,
            framework=self.form.name,
            rule=self.form.rule,
            unit=basis.unit,
            timed=basis.timed,
            numbered=basis.numbered,
            per_step=basis.per_step,
            clocked=basis.clocked,
            starts=starts,
            findings=self.form.findings,
        )


def _lines_with(text: str, said: Sequence[str]) -> Ints:
    numbers = []
    for words in said:
        line = last = 0
        at = text.find(words)
        while at >= 0:
            line, last = line + text.count("\n", last, at), at
            numbers.append(line)
            at = text.find(words, text.find("\n", at) + 1 or len(text))
    return np.array(numbers, np.int64)
