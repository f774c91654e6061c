"""Measuring a command that knows nothing of flopsight."""

import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from flopsight.api.report import report
from flopsight.bench.peak import resolve_peak
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.evidence import RunReport
from flopsight.core.quantities import Quantity, optional
from flopsight.integrations.injected import VARIABLE
from flopsight.integrations.process import supervise
from flopsight.integrations.sinks import address
from flopsight.integrations.status import Status, records_in
from flopsight.meter.options import read_options
from flopsight.pytorch.source import Source
from flopsight.record import folder

DEFAULT_OUT = "flopsight-runs"
MOST_PROFILED = 100
_BOOT = Path(__file__).parent / "boot"
_OTHER_RANKS_S = 5.0
_DETECTED = ("cpu", "local", "cuda", "xpu", "mps")


@dataclass(frozen=True)
class Finished:
    """`returncode` is the command's, and negative for a signal. With no training, no `report`."""

    returncode: int
    report: RunReport | None


def run(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    model: str | os.PathLike[str] | None = None,
    seq_len: Quantity | None = None,
    recompute: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    peak_tflops: Quantity | None = None,
    tp: Quantity | None = None,
    pp: Quantity | None = None,
    cp: Quantity | None = None,
    ep: Quantity | None = None,
    accumulation: Quantity | None = None,
    tokens: Quantity | None = None,
    profile: Quantity | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    wandb: bool = False,
    mlflow: bool = False,
    prometheus: str | int | None = None,
    quiet: bool = False,
) -> Finished:
    """What `flopsight run` does, but for printing the report. No shell reads `command`.

    A bad option raises `InputError` before the command starts.
    """
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    if not words:
        raise InputError("no command. Put it after --, as in `flopsight run -- python train.py`.")
    given = {"seq_len": seq_len, "recompute": recompute, "device": device, "dtype": dtype}
    given |= {"peak_tflops": peak_tflops, "tp": tp, "pp": pp, "cp": cp, "ep": ep}
    options = _checked(given, model) | {"resume": resume}
    plan = {
        "accumulation": optional(quantities.count, accumulation, "--accumulation"),
        "tokens": optional(quantities.count, tokens, "--tokens"),
        "profile": optional(quantities.count, profile, "--profile") or 0,
    }
    if (plan["profile"] or 0) > MOST_PROFILED:
        raise InputError(f"--profile is over the limit of {MOST_PROFILED} steps. Three is usual.")
    sinks: dict[str, Any] = {"WandB": [] if wandb else None, "MLflow": [] if mlflow else None}
    sinks["TensorBoard"] = tensorboard and [str(Path(tensorboard).expanduser().absolute())]
    sinks["Prometheus"] = None if prometheus is None else address(prometheus)[::-1]

    with tempfile.TemporaryDirectory(prefix="flopsight-") as scratch:
        (markers := Path(scratch, "markers")).mkdir()
        orders = {
            "options": options | {"out": str(_writable(out or DEFAULT_OUT, scratch))},
            "plan": plan,
            "sinks": {name: args for name, args in sinks.items() if args is not None},
            "markers": str(markers),
            "launched": time.time(),
        }
        path = os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, VARIABLE: json.dumps(orders)}
        status = Status(markers)
        try:
            returncode = supervise(words, env, (lambda: None) if quiet else status.update)
        except OSError as error:
            _say(
                f"cannot run {words[0]}: {error.strerror}. Give a program, as in `python train.py`."
            )
            return Finished(127 if isinstance(error, FileNotFoundError) else 126, None)
        finally:
            status.close()
        return Finished(returncode, _report(records_in(markers), returncode))


def _checked(given: dict[str, Any], model: str | os.PathLike[str] | None) -> dict[str, Any]:
    def refuse(error: InputError) -> NoReturn:
        raise error

    read = read_options(given, refuse, lambda name: f"--{name.replace('_', '-')}")
    if read.device and str(read.device).partition(":")[0].lower() not in _DETECTED:
        resolve_peak(read.device, read.dtype, read.peak_tflops)
    if model is not None:
        Source(model)
        # The job may change its working directory.
        model = str(path.absolute() if (path := Path(model).expanduser()).exists() else model)
    return asdict(read) | {"model": model}


def _writable(out: str | os.PathLike[str], scratch: str) -> Path:
    path = Path(out).expanduser().absolute()
    nearest = next(part for part in (path, *path.parents) if os.path.exists(part))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return path
    _say(f"cannot write to {out}, so the record will not be kept. The job goes on.")
    return Path(scratch, "record")


def _report(records: list[Path], returncode: int) -> RunReport | None:
    if not records:
        if returncode == 0:
            _say(
                "no torch model was trained, so there is no report. Python's -I, -E and -S, a "
                "container or a replaced PYTHONPATH hide a job. For other frameworks, use "
                "flopsight.Meter."
            )
        return None
    try:
        # Other machines' ranks may still be ending.
        folder.await_ends(records[-1], _OTHER_RANKS_S * (returncode == 0))
        found = report(records[-1].parent)
        return found if isinstance(found, RunReport) else None
    except Exception as error:
        _say(f"there is no report: {error}")
        return None


def _say(message: str) -> None:
    print(f"flopsight: {message}", file=sys.stderr)
