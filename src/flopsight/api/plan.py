"""`plan`: the parallel layouts that should train a model fastest, from its shape or from a run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from flopsight.analysis.plan import make_plan
from flopsight.analysis.plan_request import PlanRequest
from flopsight.analysis.planned_run import USUAL_SEQ_LEN
from flopsight.api.given_model import GivenModel
from flopsight.api.hardware_options import HardwareOptions, read_benchmarks
from flopsight.api.options.declaration import HelpSection, Option, parse_option, with_options
from flopsight.api.options.evidence import LOGS, TRACES, Columns
from flopsight.api.options.layout import LayoutKeywords, read_setup
from flopsight.api.options.shared import (
    Convention,
    CountKeywords,
    HardwareKeywords,
    ModelSource,
    Number,
    Unpack,
)
from flopsight.api.options.unused import given_options, refuse_options
from flopsight.api.plan_jobs import Measurements, count_job
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.links import MeasuredRing
from flopsight.counting.framework_rules import convention_name
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.plan import Plan
from flopsight.sources.benchmark_file import is_benchmark
from flopsight.sources.nccl_tests import is_nccl_test, read_nccl_tests

_JOB = HelpSection("the job")
_FOR_A_RUN = ("columns", "run", "step_time", "steps", "step_name")
_NOT_TRAINING = ("context", "target_len", "all_logits")


class PlanKeywords(CountKeywords, HardwareKeywords, LayoutKeywords, total=False):
    """A training job. Beside a run, they fill in what it does not say, or else change it."""

    model: ModelSource
    num_devices: Annotated[
        Number, Option("N", "the number of devices in the whole job", _JOB, aliases=("-n",))
    ]
    global_batch: Annotated[
        Number,
        Option(
            "N",
            "the number of sequences in a step, on all devices (default: about 4M tokens)",
            _JOB,
            aliases=("--batch",),
        ),
    ]
    tokens: Annotated[
        Number, Option("N", "the number of tokens in a step, in place of --global-batch", _JOB)
    ]
    columns: Columns
    run: Annotated[Number, Option("N", "the run to calibrate on, if the log holds several", LOGS)]
    step_time: Annotated[
        Number, Option("SECONDS", "the time of one step, if the log has no times", LOGS)
    ]
    steps: Annotated[Number, Option("N", "the number of steps in a trace that marks none", TRACES)]
    step_name: Annotated[
        str | None,
        Option("NAME", "the name of the NVTX or record_function range that marks a step", TRACES),
    ]


@with_options
def plan(
    *paths: str | os.PathLike[str],
    convention: Convention = None,
    **options: Unpack[PlanKeywords],
) -> Plan:
    """Predict the memory, step time and MFU of a training job, and search for its best layouts.

    `paths` may hold a run's record, log or traces to calibrate on, saved benchmarks, and the output
    of nccl-tests. Bad input, and a layout that is impossible, raise `InputError`.
    """
    given = given_options(options)
    refuse_options(
        given, _NOT_TRAINING, "{option} does not apply to training a decoder. Leave it out."
    )
    if WorkloadOptions.read(options).phase not in (None, "train"):
        raise InputError("a plan covers only training. For inference, use `flopsight roofline`.")
    run_paths, measurements = _sort_files(paths, options.get("bench"))
    convention = None if convention is None else convention_name(convention)
    if run_paths:
        from flopsight.api.plan_from_run import request_from_run

        return make_plan(request_from_run(run_paths, options, measurements, convention))
    refuse_options(given, _FOR_A_RUN, "{option} is for a run's log or traces. Leave it out.")
    return make_plan(_request_from_options(options, measurements, convention))


def _sort_files(paths: Sequence[Any], bench: Any) -> tuple[list[Path], Measurements]:
    """A benchmark or the output of nccl-tests may be among the paths, or follow --bench."""
    if isinstance(bench, Sequence) and not isinstance(bench, str):
        measurement_files = list(bench)
    else:
        measurement_files = [bench] if bench else []
    run_paths = []
    rings: list[MeasuredRing] = []
    for path in (Path(item).expanduser() for item in paths):
        has_nccl_test = is_nccl_test(path)
        if is_benchmark(path) or (has_nccl_test and not _is_training_log(path)):
            measurement_files.append(path)
            continue
        run_paths.append(path)
        if has_nccl_test:
            # A job's script ran the tests first. If they show no link, it is a log all the same.
            with suppress(InputError):
                rings += read_nccl_tests(path)

    benchmarks: list[Benchmark] = []
    for item in measurement_files:
        if isinstance(item, str | os.PathLike) and is_nccl_test(Path(item).expanduser()):
            rings += read_nccl_tests(Path(item).expanduser())
        else:
            benchmarks += read_benchmarks(item)
    return run_paths, Measurements(tuple(benchmarks), tuple(rings))


def _is_training_log(path: Path) -> bool:
    from flopsight.sources.logs.read import has_step_lines
    from flopsight.sources.text_blocks import TextInput

    text = TextInput(path)
    return has_step_lines(text.blocks(), text.name)


def _request_from_options(
    options: Mapping[str, Any], measurements: Measurements, convention: str | None
) -> PlanRequest:
    model = GivenModel(options.get("model"), options)
    if not model.is_known:
        raise InputError("no model was given. Give --model, --params, or a run's log or record.")
    hardware = HardwareOptions.read(*map(options.get, HardwareOptions._fields))
    setup, workload = read_setup(options), WorkloadOptions.read(options)
    assumptions = []
    is_image_model = model.architecture and model.architecture.patch
    if not (workload.seq_len or workload.lengths or is_image_model):
        workload = workload._replace(seq_len=min(USUAL_SEQ_LEN, model.max_len or USUAL_SEQ_LEN))
        assumptions.append(f"sequences of {workload.seq_len:,} tokens")
    one_replica = max(setup.replica_devices, setup.ep or 1)
    request = count_job(
        model,
        workload,
        hardware,
        setup,
        measurements,
        convention=convention,
        num_devices=hardware.count_devices(options.get("num_devices")) or one_replica,
        global_batch=parse_option(options, "global_batch", quantities.count),
        step_tokens=parse_option(options, "tokens", quantities.count),
    )
    return request._replace(assumptions=(*assumptions, *request.assumptions))
