"""A meter that learns of its model and its steps from a `Job`, not from the user's loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from flopsight.analysis.live import Figures, Live
from flopsight.core.ledger import FORWARD, INPUT_GRAD, WEIGHT_GRAD, Ledger, Rate, Term
from flopsight.core.measures import ELEMENTS, TOKENS, divide
from flopsight.core.run import Line, Window
from flopsight.meter.batches import Batch
from flopsight.meter.meter import Meter
from flopsight.meter.profiling import Profiling
from flopsight.pytorch.loose import Loose


class DrivenMeter(Meter):
    """It began `since_s` ago. Its job closes it."""

    def __init__(
        self,
        since_s: float,
        on_open: Callable[[Path], None] | None,
        profile: int,
        options: dict[str, Any],
    ) -> None:
        self._since_s, self._on_open, self._hears_calls = since_s, on_open, False
        super().__init__(**options)
        self.recorder, self.faults = self._recorder, self._faults
        self._profiling = Profiling(profile, self.recorder, self.faults, self._record_path)
        self._unlogged: list[Window] | None = None
        self._live: Live | None = None

    def _record_path(self) -> Path | None:
        return self._outputs.path if self._outputs else None

    @property
    def on(self) -> bool:
        return self._on

    def fail(self, error: Exception) -> None:
        self._switch_off(error)

    def waited(self, start: float) -> None:
        self._waited(start)

    def aim(
        self, module: Any, example: Any, reads: list[Batch | Exception | None], loose: Loose | None
    ) -> None:
        """Count the model, and learn all that a first step teaches."""
        self._setting.aim(module)
        if loose:
            sizes = [read for read in reads if isinstance(read, Batch)]
            self._setting.amend = partial(_with_loose, loose, sizes)
        self._example = example
        self._begin(reads[0] if isinstance(reads[0], Batch) else None)

    def count(self, reads: list[Batch | Exception | None], tokens: int | None) -> None:
        """`tokens` are a whole step's, over all ranks."""
        log, share = self.recorder.log, None
        if tokens is not None:
            share = divide(tokens * log.basis.tp * log.basis.pp, log.world_size)
        by_elements = ELEMENTS in self.recorder.recipe.measures
        for read in reads:
            if isinstance(read, Exception) and tokens is None:
                action = "Give --tokens and --seq-len; the figures are too low."
                self.faults.warn("work-unread", "A step's work is not counted", read, action)
            batch = read if isinstance(read, Batch) else None
            if batch and tokens is not None and not (batch.width or by_elements):
                batch = None
            self._take(batch, share, None)
            share = None if tokens is None else 0

    def end_step(self, ended: float) -> None:
        self.recorder.step(ended)
        if self._profiling.left or self.recorder.window.profiled:
            self._profiling.stepped()

    def keep_figures(self) -> None:
        unlogged = self._unlogged = []

        def keep(line: Line) -> None:
            if isinstance(line, Window):
                unlogged.append(line)

        self.recorder.listeners.append(keep)

    def figures(self) -> Figures:
        """Since the last call, as far as the device has come. It is not waited for."""
        self.recorder.cut()
        log = self.recorder.log
        if not self._unlogged:
            return {}
        self._live = self._live or Live(log.rank, log.world_size)
        figures = self._live.add(log.basis, self._unlogged)
        self._unlogged.clear()
        return figures

    def close(self) -> None:
        if self._on and not self._closed:
            self._profiling.close()
        super().close()


def _with_loose(loose: Loose, sizes: list[Batch], ledger: Ledger) -> Ledger:
    """Products outside the modules are taken to grow with the batch."""
    ledger = replace(ledger, gaps=(*ledger.gaps, *loose.gaps))
    units = sum(size.rows * (size.width or prod(size.shape)) for size in sizes)
    if not (units and ledger.terms):
        return ledger
    measure = TOKENS if sizes[0].width else ELEMENTS
    terms = (
        Term(component="outside", group="other", stage=stage, rate=Rate(measure, flops, units))
        for stage, flops in zip((FORWARD, INPUT_GRAD, WEIGHT_GRAD), loose.flops(), strict=True)
        if flops
    )
    return replace(ledger, terms=(*ledger.terms, *terms))
