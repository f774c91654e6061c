"""The options of `report`, `compare` and `watch`, parsed."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from flopsight.analysis.clock_ceiling import DeviceLimits
from flopsight.api.given_model import GivenModel
from flopsight.api.hardware_options import HardwareOptions, read_benchmarks
from flopsight.api.memory_options import MemoryOptions
from flopsight.api.options.declaration import flag, parse_option
from flopsight.api.options.layout import read_setup
from flopsight.api.options.unused import given_options
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError, parse_choice
from flopsight.core.layout import JobSetup
from flopsight.counting.framework_rules import convention_name
from flopsight.hardware.catalogue import catalogue
from flopsight.reports.results.benchmark import Benchmark
from flopsight.sources.profiler.profile import WINDOWS, WindowRequest


@dataclass(frozen=True, kw_only=True)
class TraceOptions:
    """How profiler traces are read, and what they do not mark themselves."""

    window: WindowRequest
    steps: int | None
    micro_batches: int | None
    kernels_file: str | os.PathLike[str] | None
    jobs: int | None
    dask: str | None
    executor: Executor | None


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """What the user says of a job, which fills in or replaces what its evidence says.

    `given` lists the keywords that must find a use. `tokens` and `global_batch` are of one step.
    """

    given: list[str]
    model: GivenModel
    workload: WorkloadOptions
    convention: str | None
    hardware: HardwareOptions
    memory: MemoryOptions
    benchmarks: tuple[Benchmark, ...]
    limits: DeviceLimits
    num_devices: int | None
    tp: int | None
    pp: int | None
    ep: int | None
    setup: JobSetup
    tokens: int | None
    global_batch: int | None
    step_s: float | None
    tokens_per_s: float | None
    claimed_mfu: float | None
    columns: str | Sequence[str] | Mapping[str, str] | None
    plain_steps: bool
    run_number: int | None
    traces: TraceOptions
    job_names: list[str]
    gpus: list[str]


def read_report_options(options: Mapping[str, Any]) -> ReportOptions:
    """Parse a command's keywords. Which of them the evidence uses is checked later."""
    # A word is the part of a trace to report. A number is, as in every command, a sliding window.
    window = options.get("window")
    of_model = of_job = options
    if isinstance(window, str) and not window.strip()[:1].isdigit():
        of_model = {**options, "window": None}
    elif window is None or options.get("layers"):
        of_job = {**options, "window": None}
    else:
        raise InputError(
            f"--window cannot be {window}. Choose steps or all. A number is the sliding window of "
            "a model that is given by its shape."
        )
    convention = options.get("convention")
    memory, setup = MemoryOptions.read(options), read_setup(options)
    hardware = HardwareOptions.read(*map(options.get, HardwareOptions._fields))
    return ReportOptions(
        given=given_options(of_job),
        limits=_read_limits(options),
        model=GivenModel(options.get("model"), of_model),
        workload=WorkloadOptions.read(options),
        convention=None if convention is None else convention_name(convention),
        hardware=hardware,
        memory=memory,
        benchmarks=read_benchmarks(options.get("bench")),
        num_devices=hardware.count_devices(options.get("num_devices")),
        tp=memory.tp,
        pp=setup.pp,
        ep=setup.ep,
        setup=setup,
        tokens=parse_option(options, "tokens", quantities.count),
        global_batch=parse_option(options, "global_batch", quantities.count),
        step_s=parse_option(options, "step_time", quantities.seconds),
        tokens_per_s=parse_option(options, "tokens_per_s", quantities.amount),
        claimed_mfu=parse_option(options, "claimed_mfu", quantities.ratio),
        columns=options.get("columns"),
        plain_steps=bool(options.get("plain_steps")),
        run_number=parse_option(options, "run", quantities.count),
        traces=_read_trace_options(of_job),
        job_names=_split_at_commas(options.get("job_name")),
        gpus=_split_at_commas(options.get("gpus")),
    )


def _read_limits(options: Mapping[str, Any]) -> DeviceLimits:
    if options.get("sustained_tflops") is not None and options.get("clock_mhz") is not None:
        raise InputError("--sustained-tflops and --clock-mhz both set the ceiling. Leave out one.")
    devices_file = options.get("devices_file")
    return DeviceLimits(
        sustained_flops_per_s=parse_option(options, "sustained_tflops", quantities.tflops),
        clock_hz=parse_option(options, "clock_mhz", quantities.megahertz),
        rated_clock_hz=parse_option(options, "rated_clock_mhz", quantities.megahertz),
        devices=catalogue(devices_file) if devices_file else None,
    )


def _read_trace_options(options: Mapping[str, Any]) -> TraceOptions:
    readers = given_options({name: options.get(name) for name in ("jobs", "dask", "executor")})
    if len(readers) > 1:
        raise InputError(
            f"{flag(readers[0])} and {flag(readers[1])} both say where traces are read. Leave out "
            "one."
        )
    return TraceOptions(
        window=_read_window(options),
        steps=parse_option(options, "steps", quantities.count),
        micro_batches=parse_option(options, "micro_batches", quantities.count),
        kernels_file=options.get("kernels_file"),
        jobs=parse_option(options, "jobs", quantities.count),
        dask=options.get("dask"),
        executor=options.get("executor"),
    )


def _read_window(options: Mapping[str, Any]) -> WindowRequest:
    window, time_range = options.get("window"), options.get("time_range")
    if window is not None and time_range is not None:
        raise InputError("--window and --time-range both say what part to report. Leave out one.")
    step_name = options.get("step_name")
    if step_name is not None and not str(step_name).strip():
        raise InputError("--step-name is empty. Give the name of a range that is one step.")
    return WindowRequest(
        name="steps" if window is None else parse_choice(window, WINDOWS, "--window"),
        time_range_s=None if time_range is None else _parse_time_range(time_range),
        step_name=step_name and str(step_name).strip(),
    )


def _parse_time_range(given: object) -> tuple[float, float | None]:
    """Two times, of which either may be left out. A unit at the end alone holds for both."""
    ends = given if isinstance(given, list | tuple) else re.split(r":|\.\.|(?<![eE])-", str(given))
    if len(ends) != 2 or str(given).startswith("-"):
        raise InputError(
            f"--time-range cannot be {given!r}. Write it as START:END, like 1.5s:1.8s."
        )
    start, end = ("" if each is None else str(each).strip() for each in ends)
    if start[-1:].isdigit() and (unit := re.search(r"[^\W\d]+$", end)):
        start += unit[0]
    is_zero = re.fullmatch(r"[0.]*\s*[^\W\d]*", start) and not start.isalpha()
    start_s = 0.0 if is_zero else quantities.seconds(start, "--time-range")
    end_s = quantities.seconds(end, "--time-range") if end else None
    if end_s is not None and end_s <= start_s:
        raise InputError(f"--time-range ends before it starts: {given!r}. Swap the two.")
    return start_s, end_s


def _split_at_commas(given: object) -> list[str]:
    if given is None:
        return []
    values = given if isinstance(given, list | tuple) else [given]
    words = (word.strip() for value in values for word in str(value).split(","))
    return [word for word in words if word]
