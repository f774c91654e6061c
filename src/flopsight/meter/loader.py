"""A loader whose waits are timed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class TimedLoader(Generic[Item]):
    """It has the loader's length and attributes, and can be walked again."""

    def __init__(
        self, loader: Iterable[Item], now: Callable[[], float], waited: Callable[[float], None]
    ) -> None:
        self._loader, self._now, self._waited = loader, now, waited
        self._items: Iterator[Item] | None = None

    def __iter__(self) -> Iterator[Item]:
        return self._items or self._timed()

    def __next__(self) -> Item:
        self._items = iter(self)
        return next(self._items)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # A copy is being made, and has none yet.
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _timed(self) -> Iterator[Item]:
        start = self._now()
        for item in self._loader:
            self._waited(start)
            yield item
            start = self._now()
