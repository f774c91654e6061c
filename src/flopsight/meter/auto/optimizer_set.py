"""A set of a job's optimizers that keeps none of them alive."""

from typing import Any
from weakref import WeakValueDictionary


class OptimizerSet:
    """It goes by identity, since an optimizer that is a dataclass has no hash."""

    def __init__(self) -> None:
        self._by_id: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, optimizer: Any) -> bool:
        return id(optimizer) in self._by_id

    def add(self, optimizer: Any) -> None:
        self._by_id[id(optimizer)] = optimizer

    def clear(self) -> None:
        self._by_id.clear()

    def copy(self) -> "OptimizerSet":
        copy = OptimizerSet()
        copy._by_id.update(self._by_id)
        return copy

    def includes(self, other: "OptimizerSet") -> bool:
        return all(key in self._by_id for key in other._by_id)
