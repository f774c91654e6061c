"""The options that `report` and `compare` share."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Annotated

from flopsight.api.options.declaration import HelpSection, Option
from flopsight.api.options.layout import LayoutKeywords
from flopsight.api.options.shared import (
    File,
    HardwareKeywords,
    MemoryKeywords,
    ModelSource,
    Number,
    RatedClock,
    ShapeKeywords,
    WorkloadKeywords,
)

JOB = HelpSection("the job", "Where the evidence does not say it.")
LOGS = HelpSection("logs")
CEILING = HelpSection("ceiling", "A rate that no kernel could pass.")
TRACES = HelpSection("traces")
COUNTERS = HelpSection("counters", "A figure to check against hardware counters.")


class EvidenceKeywords(
    HardwareKeywords, ShapeKeywords, WorkloadKeywords, MemoryKeywords, LayoutKeywords, total=False
):
    """They fill in, or replace, what a record, a log or a trace says."""

    model: ModelSource
    num_devices: Annotated[Number, Option("N", "devices in the whole job", JOB, aliases=("-n",))]
    tokens: Annotated[Number, Option("N", "tokens in one step, over all ranks", JOB)]
    global_batch: Annotated[
        Number, Option("N", "sequences in one step, over all ranks", JOB, aliases=("--batch",))
    ]
    columns: Annotated[
        str | Sequence[str] | Mapping[str, str] | None,
        Option(
            "ROLE=NAME",
            "which of a table's columns holds what: step_time=Value",
            LOGS,
            takes="several",
        ),
    ]
    plain_steps: Annotated[
        bool,
        Option(
            None,
            "count each step as one pass over text, whatever the log shows of RL, DPO or images",
            LOGS,
        ),
    ]
    run: Annotated[
        Number,
        Option("N", "which run to report, if the file holds several (default: the latest)", LOGS),
    ]
    step_time: Annotated[
        Number, Option("SECONDS", "the time of one step, if the log has no times", LOGS)
    ]
    sustained_tflops: Annotated[Number, Option("X", "the rate that large matmuls sustain", CEILING)]
    clock_mhz: Annotated[Number, Option("MHZ", "the clock that the device sustains", CEILING)]
    rated_clock_mhz: RatedClock
    window: Annotated[
        Number,
        Option(
            "steps|all",
            "the part of a trace to report (default: steps); a number is the size of a "
            "sliding window",
            TRACES,
        ),
    ]
    steps: Annotated[
        Number, Option("N", "steps in a trace that marks none, or in its --time-range", TRACES)
    ]
    step_name: Annotated[
        str | None,
        Option("NAME", "the named range (NVTX or record_function) that is a step", TRACES),
    ]
    time_range: Annotated[
        str | Sequence[float | None] | None,
        Option("START:END", "report only this time from the trace's start: 1.5s:1.8s", TRACES),
    ]
    micro_batches: Annotated[
        Number, Option("M", "micro-batches in a pipeline's step, for its ideal bubble", TRACES)
    ]
    kernels_file: Annotated[File, Option("FILE", "a CSV file of your own kernel classes", TRACES)]
    jobs: Annotated[
        Number,
        Option(
            "N", "processes that read traces (default: the cores, up to 8)", TRACES, aliases=("-j",)
        ),
    ]
    dask: Annotated[
        str | None, Option("ADDRESS", "read traces on this Dask scheduler's workers", TRACES)
    ]
    executor: Executor | None
    claimed_mfu: Annotated[Number, Option("SHARE", "an MFU that was reported elsewhere", COUNTERS)]
    tokens_per_s: Annotated[
        Number,
        Option("N", "the job's speed on all its devices, if you give the model too", COUNTERS),
    ]
    job_name: Annotated[
        str | Sequence[str] | None,
        Option(
            "NAME",
            "the job to report, if the counter dump holds several",
            COUNTERS,
            takes="repeated",
        ),
    ]
    gpus: Annotated[
        str | int | Sequence[int | str] | None,
        Option("0,1", "the indices of the job's own GPUs", COUNTERS),
    ]
