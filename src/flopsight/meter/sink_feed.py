"""Handing figures to a sink from a thread, so that a slow or broken one never holds up a step."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

from flopsight.analysis.records.live_figures import Figures
from flopsight.meter.distributed import ranks

Sink = Callable[[Figures], object]

_MOST_WAITING = 256
_POLL_S = 0.05
# A rank that has not voted is taken to have no such sink once this rank has waited so long, and has
# had so many points. Ranks that train together cannot be several steps apart, however slow a step.
_PATIENCE_S = 60.0
_PATIENCE_POINTS = 4
# If the meter has closed, the job is waiting to exit.
_PATIENCE_AFTER_CLOSE_S = 3.0

_elections_held: Counter[str] = Counter()


class SinkElection:
    """Picks the one rank that feeds a sink which joins the job's own W&B or MLflow run.

    The winner is rank 0 if it has the job's run, else the first other rank that has one, else
    rank 0. Ranks vote through the process group's store, in any order and at any time.
    """

    def __init__(self, who: ranks.Identity, sink_name: str, has_job_run: bool) -> None:
        _elections_held[sink_name] += 1
        self._key = f"flopsight/{ranks.restarts()}/{_elections_held[sink_name]}/sink/{sink_name}"
        self._who, self._has_job_run = who, has_job_run
        self.can_win = who.rank == 0 or has_job_run

    def vote(self) -> None:
        """Tell the others that this rank has no run. One that has a run just claims the sink."""
        if self._has_job_run:
            return
        self._add("without-run", 1)
        if self._who.rank == 0:
            self._add("rank-0-without-run", 1)

    def abstain(self) -> None:
        """The vote of a rank that cannot win, and so has no feed with a thread to vote from."""

        def vote() -> None:
            with suppress(Exception):  # Rank 0 may have gone, and the store with it.
                self.vote()

        threading.Thread(target=vote, name="flopsight-vote", daemon=True).start()

    def can_be_decided(self) -> bool:
        """Whether every rank that would come before this one has been heard from."""
        if self._who.rank != 0:
            return bool(self._add("rank-0-without-run", 0) or self._add("claims", 0))
        if self._has_job_run:
            return True
        return self._add("without-run", 0) == self._who.world_size or self._add("claims", 0) > 0

    def claim(self) -> bool:
        """True for the first rank that asks."""
        return self._add("claims", 1) == 1

    def _add(self, counter: str, amount: int) -> int:
        """Adding 0 reads without blocking the connection, which the job shares."""
        return int(self._who.store.add(f"{self._key}/{counter}", amount))


class SinkFeed:
    """A sink that falls behind loses its oldest figures. One that fails is tried again.

    With an `election`, figures are kept until it is decided. If it is lost, the sink gets none.
    """

    def __init__(
        self,
        sink: Sink,
        on_fault: Callable[[Exception], None],
        election: SinkElection | None = None,
    ) -> None:
        self.sink, self._on_fault, self._election = sink, on_fault, election
        self._waiting: deque[Figures] = deque(maxlen=_MOST_WAITING)
        self._wake = threading.Semaphore(0)
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="flopsight-sink", daemon=True)
        self._thread.start()

    def put(self, figures: Figures) -> None:
        self._waiting.append(dict(figures))
        self._wake.release()

    def close(self) -> None:
        self._closed = True
        self._wake.release()

    def ended(self, within_s: float) -> bool:
        self._thread.join(max(0.0, within_s))
        return not self._thread.is_alive()

    def _work(self) -> None:
        try:
            if self._election and not self._wins(self._election):
                return
        except Exception as error:
            self._on_fault(error)
            return
        while self._waiting or not self._closed:
            if self._waiting:
                self._try(self.sink, self._waiting.popleft())
            else:
                self._wake.acquire()
        if close := getattr(self.sink, "close", None):
            self._try(close)

    def _wins(self, election: SinkElection) -> bool:
        election.vote()
        began = time.monotonic()
        while not (election.can_be_decided() or self._has_waited_enough(time.monotonic() - began)):
            time.sleep(_POLL_S)
        return election.claim()

    def _has_waited_enough(self, waited_s: float) -> bool:
        if self._closed:
            return waited_s > _PATIENCE_AFTER_CLOSE_S
        return waited_s > _PATIENCE_S and len(self._waiting) >= _PATIENCE_POINTS

    def _try(self, action: Callable[..., object], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._on_fault(error)
