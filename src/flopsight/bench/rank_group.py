"""The ranks of a benchmark under torchrun. They talk over Gloo, so that no device is disturbed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import distributed

Item = TypeVar("Item")


class RankGroup:
    """A process group, or a single process if it is given none."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = distributed.get_rank(group) if group else 0
        self.size = distributed.get_world_size(group) if group else 1

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, once all have come this far."""
        values = [value] * self.size
        if self._group:
            distributed.all_gather_object(values, value, self._group)
        return values

    def close(self) -> None:
        """Free the group, which joins its threads.

        One that still releases a tensor when Python exits would abort the process.
        """
        self._group = None


@contextmanager
def join_ranks() -> Iterator[RankGroup]:
    """The ranks of the caller's process group, or those that torchrun started, or this alone."""
    if distributed.is_available() and distributed.is_initialized():
        yield RankGroup(distributed.new_group(backend="gloo"))
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ:
        distributed.init_process_group("gloo")
        # A module that torch imports later keeps the default group alive, with its threads.
        ranks = RankGroup(distributed.new_group(backend="gloo"))
        try:
            yield ranks
        finally:
            distributed.destroy_process_group()
            ranks.close()
    else:
        yield RankGroup()
