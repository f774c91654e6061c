"""What a device holds under load."""

import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypedDict

from flopsight.analysis import benchmark_findings
from flopsight.api.options.declaration import Option, Section, with_options
from flopsight.api.options.shared import (
    DEVICE,
    MODEL,
    DevicesFile,
    File,
    ModelSource,
    Number,
    Unpack,
)
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError, choice, needs_extra
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import optional
from flopsight.core.version import __version__
from flopsight.hardware import peaks
from flopsight.hardware.catalogue import catalogue
from flopsight.hardware.device import Device, LocalDevice
from flopsight.reports.progress import status
from flopsight.reports.results.benchmark import DTYPES, KINDS, Benchmark
from flopsight.sources import benchmark_file as stored

_MATMUL, _SUITE = Section("bench matmul"), Section("bench model")
_DURATION_S = {"matmul": 15.0, "memory": 5.0, "model": 10.0}
_QUICK_S, _SHORTEST_S, _LONGEST_S = 1.0, 0.05, 86400
_OPTIONS = {
    "matmul": ("model", "seq_len", "micro_batch", "phase", "tp"),
    "memory": (),
    "model": ("model", "seq_len", "phase", "noise_band", "max_batch", "max_memory", "only"),
}


class _BenchmarkKeywords(TypedDict, total=False):
    """Those that only some kinds of benchmark take."""

    model: ModelSource
    seq_len: Annotated[
        Number,
        Option("T", "tokens in a sequence (default: 4k for matmul, and 512 for model)", MODEL),
    ]
    phase: Annotated[
        str | None,
        Option("train|inference", "what the model does; matmul also takes decode", MODEL),
    ]
    micro_batch: Annotated[
        Number, Option("N", "sequences in one pass (default: 1)", _MATMUL, aliases=("--batch",))
    ]
    tp: Annotated[Number, Option("N", "the degree of tensor parallelism", _MATMUL)]
    only: Annotated[
        str | Sequence[str] | None,
        Option("NAME", "run only these workloads of the suite", _SUITE, takes="several"),
    ]
    noise_band: Annotated[
        Number, Option("SHARE", "a gain under this counts as none (default: 3%)", _SUITE)
    ]
    max_batch: Annotated[Number, Option("N", "the largest batch to try", _SUITE)]
    max_memory: Annotated[
        Number, Option("SIZE", "the most memory to use: 8GB (default: what is free)", _SUITE)
    ]


@with_options
def benchmark(
    kind: str,
    *,
    out: Annotated[
        File,
        Option("DIR|FILE.json", "where to save the result (command line default: flopsight-bench)"),
    ] = None,
    device: Annotated[
        str | None,
        Option(
            "cuda|cuda:N|cpu", "the device to measure (default: a GPU, if there is one)", DEVICE
        ),
    ] = None,
    dtype: Annotated[
        str | Sequence[str] | None,
        Option(
            "DTYPE",
            "the dtypes to measure (default: all for matmul, and else bf16, or fp32 on a CPU)",
            DEVICE,
            takes="several",
        ),
    ] = None,
    duration: Annotated[
        Number,
        Option(
            "S", "how long to time each figure (default: 15 for matmul, 5 for memory, 10 for model)"
        ),
    ] = None,
    quick: Annotated[bool, Option(None, "search briefly, and time each figure for 1 s")] = False,
    devices_file: DevicesFile = None,
    **options: Unpack[_BenchmarkKeywords],
) -> Benchmark:
    """Measure what this machine's device sustains. `kind` is matmul, memory or model.

    It is saved only if there is an `out`. Ctrl-C returns what has finished, with `complete` false.
    Bad input raises `InputError`.
    """
    kind = choice(kind, KINDS, "the benchmark")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if stray := sorted(given.keys() - _OPTIONS[kind]):
        raise InputError(f"`bench {kind}` has no option --{stray[0].replace('_', '-')}.")
    words = re.findall(
        r"[^\s,]+", " ".join(dtype) if isinstance(dtype, list | tuple) else str(dtype or "")
    )
    dtypes = [*dict.fromkeys(choice(dtype_name(word), DTYPES, "--dtype") for word in words)]
    duration_s = optional(quantities.seconds, duration, "--duration")
    duration_s = duration_s or (_QUICK_S if quick else _DURATION_S[kind])
    if not _SHORTEST_S <= duration_s <= _LONGEST_S:
        raise InputError("--duration must lie between 50 ms and 24 h.")
    if len(dtypes) > 1 and kind != "matmul":
        raise InputError(f"`bench {kind}` runs in one precision. Give one --dtype.")
    needs_extra("`bench`", "torch", *["transformers"] * (kind == "model"))

    from flopsight.api import bench_plans as plans
    from flopsight.bench.device import chosen
    from flopsight.bench.matmul import unsupported
    from flopsight.bench.rank_group import joined
    from flopsight.bench.session import Session

    rig = chosen(device)
    entry, noted = _entry(rig.described, devices_file)
    with joined() as group, status(quiet=group.rank > 0) as tell:
        session = Session(rig=rig, group=group, duration_s=duration_s, quick=quick, tell=tell)
        saver = None if out is None or group.rank else stored.Saver(Path(out).expanduser(), kind)
        usual = ("bf16", "fp16", "fp32") if rig.is_gpu else ("fp32",)
        able = (each for each in usual if not session.objection(unsupported(rig, each)))
        place = f"{socket.gethostname()} {rig.device}"
        ranks, names = zip(*group.gather((place, rig.name)), strict=True)
        # Unlike cards have no one datasheet.
        entry = entry if len(set(names)) == 1 else None
        found = Benchmark(
            kind=kind,
            started=time.time(),
            duration_s=duration_s,
            device=entry.id if entry else None if rig.is_gpu else "cpu",
            device_name=" and ".join(dict.fromkeys(names)),
            num_devices=group.size,
            ranks=ranks,
            software={"flopsight": __version__, **rig.software()},
            dtype=dtypes[0] if dtypes else next(able, "fp32"),
        )
        steps = plans.PLANS[kind](session, found, entry, dtypes, **given)
        return _kept(found, (replace(s, spreads=(*session.spreads,)) for s in steps), saver, noted)


def _entry(
    described: str | LocalDevice, devices_file: str | os.PathLike[str] | None
) -> tuple[Device | None, list[Finding]]:
    """A partition of a card is not the card that the catalogue describes."""
    known = catalogue(devices_file)
    with suppress(InputError):
        if isinstance(described, LocalDevice):
            entry, noted = peaks.identify(described, known)
            return None if noted else entry, noted
    return None, []


def _kept(
    found: Benchmark, steps: Iterator[Benchmark], saver: stored.Saver | None, noted: list[Finding]
) -> Benchmark:
    """Each step is saved as it ends, so even a job that is killed keeps it."""

    def keep(result: Benchmark) -> Benchmark:
        judged = replace(
            result, findings=by_severity([*benchmark_findings.findings(result), *noted])
        )
        if saver is None or not (result.matmuls or result.kernels or result.workloads):
            return judged
        try:
            return saver.save(judged)
        except OSError as error:
            unsaved = Code.NOT_SAVED.warning(
                message=f"The result could not be saved: {error.strerror}.",
                action="Keep this output, or free some space and measure again.",
            )
            return replace(judged, findings=(unsaved, *judged.findings))

    with suppress(KeyboardInterrupt):
        for found in steps:
            keep(found)
        found = replace(found, complete=True)
    return keep(found)
