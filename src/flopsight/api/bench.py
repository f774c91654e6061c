"""`benchmark`: the rates that this machine's device sustains under load."""

import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from flopsight.analysis import benchmark_findings
from flopsight.api.options.declaration import HelpSection, Option, parse_option, with_options
from flopsight.api.options.shared import (
    DEVICE,
    MODEL,
    DevicesFile,
    File,
    ModelSource,
    Number,
    Unpack,
)
from flopsight.api.options.unused import given_options, refuse_options
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError, needs_extra, parse_choice
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import optional
from flopsight.core.version import __version__
from flopsight.hardware import peaks
from flopsight.hardware.catalogue import catalogue
from flopsight.hardware.device import Device, LocalDevice
from flopsight.reports.progress import status_line
from flopsight.reports.results.benchmark import DTYPES, KINDS, Benchmark
from flopsight.sources import benchmark_file

if TYPE_CHECKING:
    from flopsight.bench.session import BenchSession

_MATMUL = HelpSection("bench matmul")
_SUITE = HelpSection("bench model")
_DEFAULT_DURATION_S = {"matmul": 15.0, "memory": 5.0, "model": 10.0}
_QUICK_DURATION_S = 1.0
_SHORTEST_DURATION_S = 0.05
_LONGEST_DURATION_S = 86400
_OPTIONS_BY_KIND = {
    "matmul": ("model", "seq_len", "micro_batch", "phase", "tp"),
    "memory": (),
    "model": ("model", "seq_len", "phase", "noise_band", "max_batch", "max_memory", "only"),
}


class _BenchmarkKeywords(TypedDict, total=False):
    """Those that only some kinds of benchmark take."""

    model: ModelSource
    seq_len: Annotated[
        Number,
        Option(
            "T",
            "the number of tokens in a sequence (default: 4k for matmul, and 512 for model)",
            MODEL,
        ),
    ]
    phase: Annotated[
        str | None,
        Option(
            "train|inference",
            "whether the model trains or runs inference; `bench matmul` also takes decode",
            MODEL,
        ),
    ]
    micro_batch: Annotated[
        Number,
        Option(
            "N", "the number of sequences in one pass (default: 1)", _MATMUL, aliases=("--batch",)
        ),
    ]
    tp: Annotated[Number, Option("N", "the degree of tensor parallelism", _MATMUL)]
    only: Annotated[
        str | Sequence[str] | None,
        Option("NAME", "run only these workloads of the suite", _SUITE, takes="several"),
    ]
    noise_band: Annotated[
        Number,
        Option(
            "SHARE", "stop growing the batch once it gains less than this (default: 3%)", _SUITE
        ),
    ]
    max_batch: Annotated[Number, Option("N", "the largest batch to try", _SUITE)]
    max_memory: Annotated[
        Number,
        Option(
            "SIZE", "the most device memory to use, such as 8GB (default: what is free)", _SUITE
        ),
    ]


@with_options
def benchmark(
    kind: str,
    *,
    out: Annotated[
        File,
        Option("DIR|FILE.json", "where to save the result (the command uses flopsight-bench)"),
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
    kind = parse_choice(kind, KINDS, "the benchmark")
    _refuse_unused(kind, options)
    dtypes = _parse_dtypes(dtype)
    if len(dtypes) > 1 and kind != "matmul":
        raise InputError(f"`bench {kind}` runs in one precision. Give one --dtype.")
    duration_s = optional(quantities.seconds, duration, "--duration")
    if duration_s is None:
        duration_s = _QUICK_DURATION_S if quick else _DEFAULT_DURATION_S[kind]
    if not _SHORTEST_DURATION_S <= duration_s <= _LONGEST_DURATION_S:
        raise InputError("--duration must lie between 50 ms and 24 h.")
    packages = ["torch", "transformers"] if kind == "model" else ["torch"]
    needs_extra("`bench`", *packages)

    from flopsight.api.bench_plans import PLANS, PlanOptions
    from flopsight.bench.device import select_device
    from flopsight.bench.rank_group import join_ranks
    from flopsight.bench.session import BenchSession

    plan_options = PlanOptions(
        dtypes=dtypes,
        model=options.get("model"),
        seq_len=parse_option(options, "seq_len", quantities.length),
        phase=options.get("phase"),
        micro_batch=parse_option(options, "micro_batch", quantities.count),
        tp=parse_option(options, "tp", quantities.count),
        only=options.get("only"),
        noise_band=parse_option(options, "noise_band", quantities.margin),
        max_batch=parse_option(options, "max_batch", quantities.count),
        max_memory=parse_option(options, "max_memory", quantities.size),
    )
    rig = select_device(device)
    entry, device_findings = _catalogue_entry(rig.described, devices_file)
    with join_ranks() as group, status_line(quiet=group.rank > 0) as tell:
        session = BenchSession(rig=rig, group=group, duration_s=duration_s, quick=quick, tell=tell)
        saver = None
        if out is not None and group.rank == 0:
            saver = benchmark_file.BenchmarkSaver(Path(out).expanduser(), kind)
        place = f"{socket.gethostname()} {rig.device}"
        ranks, names = zip(*group.gather((place, rig.name)), strict=True)
        if len(set(names)) > 1:
            entry = None  # Unlike cards have no one datasheet.
        unlisted_id = None if rig.is_gpu else "cpu"
        empty = Benchmark(
            kind=kind,
            started=time.time(),
            duration_s=duration_s,
            device=entry.id if entry else unlisted_id,
            device_name=" and ".join(dict.fromkeys(names)),
            num_devices=group.size,
            ranks=ranks,
            software={"flopsight": __version__, **rig.software()},
            dtype=dtypes[0] if dtypes else _default_dtype(session),
        )
        plan = PLANS[kind](session, empty, entry, plan_options)
        steps = (replace(step, spreads=tuple(session.spreads)) for step in plan)
        return _run_and_save(empty, steps, saver, device_findings)


def _refuse_unused(kind: str, options: _BenchmarkKeywords) -> None:
    given = given_options(options)
    of_other_kinds = options.keys() - _OPTIONS_BY_KIND[kind]
    refuse_options(given, of_other_kinds, f"`bench {kind}` has no option {{option}}. Leave it out.")
    if kind == "matmul" and "model" not in given:
        refuse_options(given, options, "{option} applies to a model's matmul shapes. Give --model.")


def _parse_dtypes(given: str | Sequence[str] | None) -> list[str]:
    text = " ".join(given) if isinstance(given, list | tuple) else str(given or "")
    dtypes = (
        parse_choice(dtype_name(word), DTYPES, "--dtype") for word in re.findall(r"[^\s,]+", text)
    )
    return list(dict.fromkeys(dtypes))


def _default_dtype(session: "BenchSession") -> str:
    """The first of the usual dtypes that every rank can run."""
    from flopsight.bench.matmul import unsupported

    usual = ("bf16", "fp16", "fp32") if session.rig.is_gpu else ("fp32",)
    for dtype in usual:
        if not session.objection(unsupported(session.rig, dtype)):
            return dtype
    return "fp32"


def _catalogue_entry(
    device: str | LocalDevice, devices_file: File
) -> tuple[Device | None, list[Finding]]:
    """The device's datasheet. A partition of a card is not the card that it describes."""
    known = catalogue(devices_file)
    if isinstance(device, LocalDevice):
        with suppress(InputError):
            entry, findings = peaks.identify(device, known)
            return (None, findings) if findings else (entry, [])
    return None, []


def _run_and_save(
    result: Benchmark,
    steps: Iterator[Benchmark],
    saver: benchmark_file.BenchmarkSaver | None,
    device_findings: list[Finding],
) -> Benchmark:
    """Each step is saved as it ends, so even a job that is killed keeps it."""
    with suppress(KeyboardInterrupt):
        for result in steps:
            _judge_and_save(result, saver, device_findings)
        result = replace(result, complete=True)
    return _judge_and_save(result, saver, device_findings)


def _judge_and_save(
    result: Benchmark, saver: benchmark_file.BenchmarkSaver | None, device_findings: list[Finding]
) -> Benchmark:
    findings = by_severity([*benchmark_findings.findings(result), *device_findings])
    result = replace(result, findings=findings)
    if saver is None or not (result.matmuls or result.kernels or result.workloads):
        return result
    try:
        return saver.save(result)
    except OSError as error:
        not_saved = Code.NOT_SAVED.warning(
            message=f"The result could not be saved: {error.strerror}.",
            action="Keep this output, or free some disk space and measure again.",
        )
        return replace(result, findings=(not_saved, *findings))
