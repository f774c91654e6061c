"""Noticing model calls in threads that do not train. The meter follows only the one that does."""

import threading
from typing import Any

# A thread that streams one sample or saves one checkpoint is not worth a warning.
_FEWEST_STEPS_WITH_CALLS = 8
# A baseline evaluation in the background may overlap the first steps.
_FEWEST_STEPS_OF_A_TEACHER = 32


class OtherThreads:
    """Counts the steps in which another thread has called a model."""

    def __init__(self) -> None:
        self._steps_with_calls = self._latest_step = 0
        self._loading_threads: set[int] = set()
        # Those that have called a trainable module with gradients on.
        self._may_train: set[int] = set()

    @property
    def keep_calling(self) -> bool:
        return self._steps_with_calls >= _FEWEST_STEPS_WITH_CALLS

    def keep_pace_with_training(self, steps: int) -> bool:
        """Whether they have called in half of the `steps` so far, as a teacher or an actor does."""
        return self._steps_with_calls >= max(_FEWEST_STEPS_OF_A_TEACHER, steps / 2)

    def note_trainable_call(self) -> bool:
        """Returns whether it is this thread's first. Two threads then cannot keep taking turns."""
        thread = threading.get_ident()
        if thread in self._may_train or thread in self._loading_threads:
            return False
        self._may_train.add(thread)
        return True

    def this_one_may_train(self) -> bool:
        return threading.get_ident() in self._may_train

    def loading_begins(self) -> None:
        """A dataset's calls are the loader's work, in any thread."""
        self._loading_threads.add(threading.get_ident())

    def loading_ends(self) -> None:
        self._loading_threads.discard(threading.get_ident())

    def note_call(self, model: Any, training_thread: int, step: int) -> None:
        """`DataParallel` runs its replicas in threads, and they are counted as its own call."""
        if threading.get_ident() == training_thread or getattr(model, "_is_replica", False):
            return
        if step != self._latest_step and threading.get_ident() not in self._loading_threads:
            self._latest_step = step
            self._steps_with_calls += 1
