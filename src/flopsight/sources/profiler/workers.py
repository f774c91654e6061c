"""Where traces are read: in processes of this machine, or on a Dask cluster."""

import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from flopsight.core.errors import InputError, describe_error

_WORKER_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from flopsight.sources.profiler.workers import serve; serve()"
)
_CONNECT_TIMEOUT_S = 10


class WorkerPool(Executor):
    """Fresh Python processes that take pickled tasks on stdin, and answer on stdout.

    `multiprocessing` would run the caller's script again, or fork a process that holds a GPU.
    loky (3.7) does neither, but its workers share one result pipe, so it hangs if one is killed
    while it sends a result. It also leaves two resource trackers running after shutdown, and its
    workers outlive a caller that is killed. Here, either side's death closes a worker's own pipes.
    """

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count)
        self._workers = [_start_worker() for _ in range(count)]
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._call, (fn, args, kwargs))

    def _call(self, task: object) -> Any:
        worker = self._idle.get()
        try:
            pickle.dump(task, worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise InputError(
                "a process that read a trace has died, perhaps for lack of memory. Try --jobs 1."
            ) from None
        finally:
            self._idle.put(worker)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            # Leaving a Popen's context closes its pipes and reaps it.
            with suppress(OSError), worker:
                pass


def _start_worker() -> Any:
    # In a session of its own it gets no Ctrl-C, so it prints no traceback.
    worker: Any = subprocess.Popen(
        [sys.executable, "-I", "-c", _WORKER_PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,
    )
    pickle.dump(sys.path, worker.stdin)
    return worker


def serve() -> None:
    """Run tasks in a worker, until the caller closes the pipes."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            pickle.dump(function(*args, **kwargs), sys.stdout.buffer)
            sys.stdout.buffer.flush()


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--dask needs Dask. Install it: pip install 'flopsight[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers ({describe_error(error)}). Give one as tcp://HOST:8786."
        ) from None
    with client:
        yield client.get_executor(pure=False)
