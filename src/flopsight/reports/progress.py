"""A progress bar on standard error, if that is a terminal."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console

from flopsight.reports.blocks import printable

Item = TypeVar("Item")


def counted(items: Iterable[Item], total: int, what: str) -> Iterator[Item]:
    console = Console(stderr=True, force_jupyter=False)
    if not console.is_terminal:
        yield from items
        return
    from rich import progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        what, *columns, console=console, transient=True, redirect_stdout=False
    ) as bar:
        yield from bar.track(items, total)


@contextmanager
def fraction(what: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that is told the share that is done."""
    console = Console(stderr=True, force_jupyter=False)
    if not console.is_terminal:
        yield lambda done: None
        return
    from rich import progress

    columns = progress.BarColumn(), progress.TimeElapsedColumn()
    with progress.Progress(what, *columns, console=console, transient=True) as bar:
        task = bar.add_task(what, total=1)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def status(*, quiet: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a function that is told what goes on. No thread draws it, which would take time."""
    console, start = Console(stderr=True, force_jupyter=False), time.monotonic()
    if quiet or not console.is_terminal:
        yield lambda words: None
        return
    from rich.live import Live
    from rich.text import Text

    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda words: live.update(
            Text(f"{time.monotonic() - start:4.0f} s  {printable(words)}"), refresh=True
        )
