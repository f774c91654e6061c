"""Measuring a command that knows nothing of flopsight."""

import json
import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from flopsight.api.options.declaration import HelpSection, Option, flag, with_options
from flopsight.api.options.shared import (
    ContextParallel,
    DeviceName,
    Dtype,
    ExpertParallel,
    File,
    Number,
    PeakTflops,
    PipelineParallel,
    Recompute,
    SeqLen,
    TensorParallel,
)
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.process_id import this_process
from flopsight.core.quantities import optional
from flopsight.core.streams import print_diagnostic
from flopsight.integrations.injected import VARIABLE
from flopsight.integrations.process import supervise
from flopsight.integrations.sinks import parse_address
from flopsight.meter.options import read_options
from flopsight.sources.record import folder, locks
from flopsight.sources.record.launch import LaunchIndex

# The job waits for every import above. The rest are made when needed, most while it runs.
if TYPE_CHECKING:
    from flopsight.integrations.status import LiveLine
    from flopsight.reports.report import Report

DEFAULT_OUT = "flopsight-runs"
MOST_PROFILED = 100
_JOB = HelpSection("the job", "Give these if flopsight cannot tell them from the job.")
_SINKS = HelpSection("live metrics")
_BOOT = Path(__file__).parent / "boot"
_OTHER_RANKS_S = 5.0
_DETECTED = ("cpu", "local", "cuda", "xpu", "mps")


@dataclass(frozen=True)
class Finished:
    """`returncode` is the command's, and negative for a signal. With no training, no `report`."""

    returncode: int
    report: "Report | None"


@with_options
def run(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    out: Annotated[
        File,
        Option("DIR", "the folder in which to keep the run's record (default: flopsight-runs)"),
    ] = None,
    resume: Annotated[
        bool, Option(None, "add to the latest run in --out, and start no new one")
    ] = False,
    profile: Annotated[
        Number, Option("N", "profile N steady steps, to explain where the time goes")
    ] = None,
    quiet: Annotated[bool, Option(None, "print no status line while the job runs")] = False,
    model: Annotated[
        File,
        Option(
            "MODEL",
            "count FLOPs from this config, Hub id or built-in name, and not from the job's model",
            _JOB,
        ),
    ] = None,
    accumulation: Annotated[
        Number,
        Option("N", "the number of micro-batches whose gradients one step accumulates", _JOB),
    ] = None,
    tokens: Annotated[
        Number,
        Option("N", "the number of tokens in one step over all ranks, without padding", _JOB),
    ] = None,
    seq_len: SeqLen = None,
    recompute: Recompute = None,
    device: DeviceName = None,
    dtype: Dtype = None,
    peak_tflops: PeakTflops = None,
    tp: TensorParallel = None,
    pp: PipelineParallel = None,
    cp: ContextParallel = None,
    ep: ExpertParallel = None,
    tensorboard: Annotated[
        File, Option("DIR", "write TensorBoard events to this folder", _SINKS)
    ] = None,
    wandb: Annotated[
        bool, Option(None, "log to the job's W&B run, or to a new one", _SINKS)
    ] = False,
    mlflow: Annotated[
        bool, Option(None, "log to the job's MLflow run, or to a new one", _SINKS)
    ] = False,
    prometheus: Annotated[
        str | int | None,
        Option(
            "[HOST:]PORT",
            "serve counters to Prometheus, on loopback unless a host is given",
            _SINKS,
        ),
    ] = None,
    on_exit: Callable[[int], None] | None = None,
) -> Finished:
    """Run `command` and measure its PyTorch job, with no change to its code. No shell reads it.

    A bad option raises `InputError` before the command starts. `on_exit` is called with the
    command's status as soon as it has ended, before the report is made.
    """
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise InputError(f"cannot split the command ({error}). Give it as a list.") from None
    if not words:
        raise InputError(
            "no command was given. Put it after --, as in `flopsight run -- python train.py`."
        )
    given = {"seq_len": seq_len, "recompute": recompute, "device": device, "dtype": dtype}
    given |= {"peak_tflops": peak_tflops, "tp": tp, "pp": pp, "cp": cp, "ep": ep}
    options = _meter_options(given, model)
    plan = {
        "accumulation": optional(quantities.count, accumulation, "--accumulation"),
        "tokens": optional(quantities.count, tokens, "--tokens"),
        "profile": optional(quantities.count, profile, "--profile") or 0,
    }
    if (plan["profile"] or 0) > MOST_PROFILED:
        raise InputError(f"--profile is over the limit of {MOST_PROFILED} steps. Three is usual.")
    # The arguments of each class in `sinks` that the job is to make.
    sinks: dict[str, list[object]] = {}
    if wandb:
        sinks["WandB"] = []
    if mlflow:
        sinks["MLflow"] = []
    if tensorboard:
        sinks["TensorBoard"] = [str(Path(tensorboard).expanduser().absolute())]
    if prometheus is not None:
        host, port = parse_address(prometheus)
        sinks["Prometheus"] = [port, host]

    with ExitStack() as cleanup:
        out_folder = _writable_folder(out or DEFAULT_OUT, cleanup)
        index = LaunchIndex(out_folder / f".launch-{os.urandom(8).hex()}", this_process())
        cleanup.callback(index.remove)
        orders = {
            "options": options | {"out": str(out_folder)},
            "plan": plan,
            "sinks": sinks,
            "index": str(index.folder),
            "resume_at": _resume_at(out_folder) if resume else None,
            "launched": time.time(),
            "launcher": index.launcher,
        }
        path = os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, VARIABLE: json.dumps(orders)}
        follower = _RunFollower(index, quiet, cleanup)
        try:
            returncode = supervise(words, env, follower.poll, on_exit)
        except OSError as error:
            print_diagnostic(_why_not_started(words[0], error))
            return Finished(127 if isinstance(error, FileNotFoundError) else 126, None)
        return Finished(returncode, _report(index.records(), returncode))


def _why_not_started(program: str, error: OSError) -> str:
    """The message names the program alone, since a variable or an argument may be a secret."""
    if variable := re.match(r"\s*(\w+)=", program):
        return (
            f"cannot run {variable[1]}=***, since no shell reads the command. Set the variable "
            "before `flopsight run`, or begin the command with `env`."
        )
    if len(parts := program.split()) > 1:
        return (
            f"cannot run {parts[0]} ...: {error.strerror}. If the whole command is in quotes, "
            "leave them out."
        )
    return f"cannot run {program}: {error.strerror}. Give a program, as in `python train.py`."


class _RunFollower:
    """The launcher's work while the job runs. What it takes is given back by `cleanup`."""

    def __init__(self, index: LaunchIndex, quiet: bool, cleanup: ExitStack) -> None:
        self._index, self._quiet, self._cleanup = index, quiet, cleanup
        self._records_seen: set[Path] = set()
        self._live_line: LiveLine | None = None

    def poll(self) -> None:
        if not (records := self._index.records()):
            return
        # A run stays in use between the command's processes, when none of them holds it.
        for record in set(records) - self._records_seen:
            self._records_seen.add(record)
            locks.hold(record.parent)
            self._cleanup.callback(locks.release, record.parent)
            locks.cancel_reservation(record.parent, self._index.launcher)
        import_module("flopsight.api.report")  # Now, so that nobody waits for it at the end.
        if not self._quiet:
            self._show(records)

    def _show(self, records: list[Path]) -> None:
        from flopsight.integrations.status import LiveLine

        if self._live_line is None:
            self._live_line = LiveLine()
            self._cleanup.callback(self._live_line.close)
        self._live_line.update(records)


def _meter_options(given: dict[str, Any], model: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The meter's options, ready for JSON. A bad one raises `InputError`."""

    def refuse(error: InputError) -> NoReturn:
        raise error

    read = read_options(given, refuse, flag)
    if read.device and str(read.device).partition(":")[0].lower() not in _DETECTED:
        from flopsight.bench.peak import resolve_peak

        resolve_peak(read.device, read.dtype, read.peak_tflops)
    if model is not None:
        from flopsight.counting.source import CountableModel

        CountableModel(model)
        # The job may change its working directory.
        model = str(path.absolute() if (path := Path(model).expanduser()).exists() else model)
    return asdict(read) | {"model": model}


def _writable_folder(out: str | os.PathLike[str], cleanup: ExitStack) -> Path:
    """`out`, or if that cannot be written, a temporary folder that lasts until the report."""
    path = Path(out).expanduser().absolute()
    nearest = next(part for part in (path, *path.parents) if os.path.exists(part))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return path
    print_diagnostic(f"cannot write to {out}, so the record will not be kept. The job continues.")
    from tempfile import TemporaryDirectory

    with suppress(OSError):
        scratch = TemporaryDirectory(prefix="flopsight-", ignore_cleanup_errors=True)
        return Path(cleanup.enter_context(scratch), "record")
    return path


def _resume_at(out: Path) -> tuple[str, int] | None:
    """The run and the attempt that `--resume` means now, whatever other jobs add later."""
    with suppress(OSError):
        if place := folder.resume_place(out):
            return str(place.folder), place.attempt
    return None


def _report(records: list[Path], returncode: int) -> "Report | None":
    """The report of the job's latest run. If there is none, the reason is printed."""
    if not records:
        if returncode == 0:
            print_diagnostic(
                "no torch model was trained, and no jitted JAX function took a gradient, so there "
                "is no report. Python's -I, -E and -S, a container or a replaced PYTHONPATH can "
                "hide a job from flopsight. For a Ray cluster that is already running, use "
                "flopsight.integrations.ray.meter_worker. For other frameworks, use "
                "flopsight.Meter."
            )
        return None
    try:
        from flopsight.api.report import report

        if returncode == 0:
            # Other machines' ranks may still be ending. Ours will write no more.
            folder.await_ends(records[-1], _OTHER_RANKS_S, ignored=records)
        result = report(records[-1].parent)
        return result if result.recorded else None
    except Exception as error:
        print_diagnostic(f"there is no report: {error}")
        return None
