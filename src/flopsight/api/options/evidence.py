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

JOB = HelpSection("the job", "Give these if the record, the log or the traces do not say.")
LOGS = HelpSection("logs")
CEILING = HelpSection("ceiling", "Give one if the device cannot hold its datasheet's peak.")
TRACES = HelpSection("traces")
COUNTERS = HelpSection("counters", "These apply to a dump of hardware counters.")

Columns = Annotated[
    str | Sequence[str] | Mapping[str, str] | None,
    Option(
        "ROLE=NAME",
        "the column of a table that holds a quantity, such as step_time=Value",
        LOGS,
        takes="several",
    ),
]


class EvidenceKeywords(
    HardwareKeywords, ShapeKeywords, WorkloadKeywords, MemoryKeywords, LayoutKeywords, total=False
):
    """They fill in, or replace, what a record, a log or a trace says."""

    model: ModelSource
    num_devices: Annotated[
        Number, Option("N", "the number of devices in the whole job", JOB, aliases=("-n",))
    ]
    tokens: Annotated[Number, Option("N", "the number of tokens in one step, over all ranks", JOB)]
    global_batch: Annotated[
        Number,
        Option(
            "N", "the number of sequences in one step, over all ranks", JOB, aliases=("--batch",)
        ),
    ]
    columns: Columns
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
        Option("N", "the run to report, if the file holds several (default: the latest)", LOGS),
    ]
    step_time: Annotated[
        Number, Option("SECONDS", "the time of one step, if the log has no times", LOGS)
    ]
    sustained_tflops: Annotated[
        Number, Option("X", "the TFLOP/s that large matmuls sustain on one device", CEILING)
    ]
    clock_mhz: Annotated[
        Number, Option("MHZ", "the clock that the device holds under load", CEILING)
    ]
    rated_clock_mhz: RatedClock
    window: Annotated[
        Number,
        Option(
            "steps|all",
            "the part of a trace to report (default: steps). With --layers, a number sets the "
            "model's sliding window, as in calc",
            TRACES,
        ),
    ]
    steps: Annotated[
        Number,
        Option(
            "N", "the number of steps in a trace that marks none, or in its --time-range", TRACES
        ),
    ]
    step_name: Annotated[
        str | None,
        Option("NAME", "the name of the NVTX or record_function range that marks a step", TRACES),
    ]
    time_range: Annotated[
        str | Sequence[float | None] | None,
        Option(
            "START:END",
            "report only this stretch of a trace, timed from its start, such as 1.5s:1.8s",
            TRACES,
        ),
    ]
    micro_batches: Annotated[
        Number,
        Option(
            "M",
            "the number of micro-batches in a pipeline's step, which gives its ideal bubble",
            TRACES,
        ),
    ]
    kernels_file: Annotated[
        File, Option("FILE", "a CSV file that says which class your own kernels belong to", TRACES)
    ]
    jobs: Annotated[
        Number,
        Option(
            "N",
            "the number of processes that read traces (default: one for each core, up to 8)",
            TRACES,
            aliases=("-j",),
        ),
    ]
    dask: Annotated[
        str | None, Option("ADDRESS", "read traces on this Dask scheduler's workers", TRACES)
    ]
    executor: Executor | None
    claimed_mfu: Annotated[
        Number,
        Option(
            "SHARE",
            "an MFU that was reported elsewhere, to check against the hardware counters",
            COUNTERS,
        ),
    ]
    tokens_per_s: Annotated[
        Number,
        Option(
            "N",
            "the job's tokens a second on all its devices, to check against the hardware "
            "counters; needs the model too",
            COUNTERS,
        ),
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
        Option("0,1", "the indices of the job's own GPUs in the counter dump", COUNTERS),
    ]
