"""Timing how long a job sleeps before a step's first call, as when it waits for a server."""

import time


class SleepWatch:
    """Sleep is wall-clock time in which the job's thread uses no CPU."""

    def __init__(self) -> None:
        self.is_running = False
        self._wall_s = self._cpu_s = 0.0

    def start(self) -> None:
        self.is_running = True
        self._wall_s, self._cpu_s = time.perf_counter(), time.thread_time()

    def stop(self) -> float:
        """The seconds of sleep since the start."""
        self.is_running = False
        return time.perf_counter() - self._wall_s - (time.thread_time() - self._cpu_s)
