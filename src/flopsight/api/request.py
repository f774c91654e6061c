"""The options of `report` and `compare`, read and checked."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from flopsight.analysis.clock_ceiling import Limits
from flopsight.api.hardware_options import GivenBenchmarks, HardwareOptions
from flopsight.api.options.declaration import flag
from flopsight.api.storage import ByteOptions
from flopsight.api.subject import Subject
from flopsight.api.workload import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError, choice
from flopsight.core.quantities import Quantity, optional
from flopsight.counting.framework_rules import convention_name
from flopsight.hardware.catalogue import catalogue
from flopsight.sources.profiler.profile import WINDOWS

_SIZES = (
    "tp",
    "pp",
    "num_devices",
    "global_batch",
    "tokens",
    "steps",
    "micro_batches",
    "jobs",
    "run",
)
_LIMITS = ("sustained_tflops", "clock_mhz", "rated_clock_mhz")
_AS_GIVEN = ("kernels_file", "dask", "executor", "columns", "bench", "job_name", "gpus")


@dataclass(frozen=True, kw_only=True)
class Request:
    """`sizes` has the counts that were given. `counting` names the options that need a model."""

    subject: Subject
    workload: WorkloadOptions
    counting: tuple[str, ...]
    seq_len: int | None
    sizes: Mapping[str, int]
    step_s: float | None
    rate: Quantity | None
    claimed_mfu: float | None
    hardware: HardwareOptions
    convention: str | None
    limits: Limits
    window: str | None
    kernels_file: str | os.PathLike[str] | None
    dask: str | None
    executor: Executor | None
    columns: str | Sequence[str] | Mapping[str, str] | None
    bench: GivenBenchmarks
    bytes: ByteOptions
    job_name: object
    gpus: object

    def refuse_strays(self, *, record: bool, log: bool, traces: bool, counters: bool) -> None:
        """An option that this evidence has no use for is a mistake."""
        self.bytes.refuse("Give a record of `watch`, or of a meter around generate().")
        if self.counting and not self.subject.known and (record or not log):
            raise InputError(
                f"{flag(self.counting[0])} counts the model again, so it needs --model too."
            )
        if record and (
            stray := [name for name in ("tokens", "global_batch") if name in self.sizes]
        ):
            raise InputError(f"the record has the size of its steps. Leave out {flag(stray[0])}.")
        of_traces = (
            self.window or self.kernels_file or self.sizes.keys() & {"steps", "micro_batches"}
        )
        if of_traces and not traces:
            raise InputError(
                "--window, --steps, --micro-batches and --kernels-file are for traces, and there "
                "is none. Record one with `flopsight run --profile 3`."
            )
        if (self.job_name or self.gpus) and not counters:
            raise InputError("--job-name and --gpus choose from counters, and there are none.")
        alone = counters and not (record or log or traces)
        if self.rate is not None and not alone:
            raise InputError("the job has a speed of its own. Leave out --tokens-per-s.")
        if self.claimed_mfu and not (counters or record):
            raise InputError(
                "--claimed-mfu is set against counters, and there are none. Give a dump of them, "
                "or check the claim with `flopsight calc`."
            )
        if (self.columns or (self.step_s and not alone) or "run" in self.sizes) and not log:
            raise InputError("--columns, --step-time and --run are for logs, and there is none.")


def read_request(given: Mapping[str, Any]) -> Request:
    options = dict(given)

    def take(*names: str) -> list[Any]:
        return [options.pop(name, None) for name in names]

    model, seq_len, step_time, convention, window = take(
        "model", "seq_len", "step_time", "convention", "window"
    )
    rate, claim = take("tokens_per_s", "claimed_mfu")
    sizes = dict(zip(_SIZES, take(*_SIZES), strict=True))
    hardware = HardwareOptions(*take(*HardwareOptions._fields))
    limits = _limits(hardware.devices_file, *take(*_LIMITS))
    of_bytes = ByteOptions.among(options)
    take(*vars(of_bytes))
    others = dict(zip(_AS_GIVEN, take(*_AS_GIVEN), strict=True))
    # A word is the stretch of a trace. A number is, as in every command, a sliding window.
    stretch = isinstance(window, str) and not window.strip()[:1].isdigit()
    if window is not None and not stretch and not options.get("layers"):
        raise InputError(
            f"--window cannot be {window}. Choose steps or all. A number is the sliding window of "
            "a model that is given by its shape."
        )
    workload = WorkloadOptions.among(options)
    length = optional(quantities.length, seq_len, "--seq-len")
    return Request(
        subject=Subject(model, options | {"window": None if stretch else window}),
        workload=replace(workload, seq_len=length),
        counting=tuple(name for name, value in options.items() if value),
        seq_len=length,
        sizes={name: quantities.count(n, flag(name)) for name, n in sizes.items() if n is not None},
        step_s=optional(quantities.seconds, step_time, "--step-time"),
        rate=rate,
        claimed_mfu=optional(quantities.ratio, claim, "--claimed-mfu"),
        hardware=hardware,
        convention=None if convention is None else convention_name(convention),
        limits=limits,
        bytes=of_bytes,
        window=choice(window, WINDOWS, "--window") if stretch else None,
        **others,
    )


def _limits(
    devices_file: str | os.PathLike[str] | None,
    sustained_tflops: Quantity | None,
    clock_mhz: Quantity | None,
    rated_clock_mhz: Quantity | None,
) -> Limits:
    if sustained_tflops is not None and clock_mhz is not None:
        raise InputError("--sustained-tflops and --clock-mhz each give the ceiling. Leave out one.")
    return Limits(
        sustained_flops_per_s=optional(quantities.tflops, sustained_tflops, "--sustained-tflops"),
        clock_hz=optional(quantities.megahertz, clock_mhz, "--clock-mhz"),
        rated_clock_hz=optional(quantities.megahertz, rated_clock_mhz, "--rated-clock-mhz"),
        devices=catalogue(devices_file) if devices_file else None,
    )
