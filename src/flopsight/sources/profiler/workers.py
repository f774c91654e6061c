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

from flopsight.core.errors import InputError, brief

_SERVE = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from flopsight.sources.profiler.workers import serve; serve()"
)
_CONNECT_S = 10


class Processes(Executor):
    """`multiprocessing` would run the caller's script again, or fork a process that holds a GPU."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count)
        self._free: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._all: list[Any] = []
        for _ in range(count):
            worker: Any = subprocess.Popen(
                [sys.executable, "-I", "-c", _SERVE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
            pickle.dump(sys.path, worker.stdin)
            self._all.append(worker)
            self._free.put(worker)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._call, (fn, args, kwargs))

    def _call(self, task: object) -> Any:
        worker = self._free.get()
        try:
            pickle.dump(task, worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise InputError(
                "a process that read a trace has died, perhaps for lack of memory. Try --jobs 1."
            ) from None
        finally:
            self._free.put(worker)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for worker in self._all:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._all:
            with suppress(OSError), worker:
                pass


def serve() -> None:
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            pickle.dump(function(*args, **kwargs), sys.stdout.buffer)
            sys.stdout.buffer.flush()


@contextmanager
def cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--dask needs Dask. Install it: pip install 'flopsight[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers ({brief(error)}). Give one as tcp://HOST:8786."
        ) from None
    with client:
        yield client.get_executor(pure=False)
