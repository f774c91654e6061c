"""Which options of `report`, `compare` and `watch` each kind of evidence has a use for."""

from collections.abc import Collection
from enum import Flag, auto
from typing import NamedTuple

from flopsight.api.options.layout import LAYOUT_KEYWORDS
from flopsight.api.options.shared import MemoryKeywords, WorkloadKeywords
from flopsight.api.options.unused import refuse_options


class EvidenceKind(Flag):
    """What is known of a job. One job usually has several of these.

    The evidence that gives the headline figure leads: a record, else a log, else traces, else
    counters. `job_evidence.py` and `served.py` say which kinds a job has.
    """

    TRAINING_RECORD = auto()
    INFERENCE_RECORD = auto()
    INFERENCE_WITH_PEAK = auto()
    SERVING_BENCHMARK = auto()
    LOG = auto()
    TABLE = auto()
    LEADING_LOG = auto()
    LEADING_LOG_WITHOUT_TIME = auto()
    TRACES = auto()
    LEADING_TRACES = auto()
    LEADING_TRACES_WITH_MODEL = auto()
    NSIGHT_TRACES = auto()  # These may hold counters.
    COUNTERS = auto()
    # Counters lead, and the user gave a model or a speed. One without the other is refused later.
    COUNTERS_WITH_SPEED = auto()
    COUNTERS_WITH_INFERENCE_SPEED = auto()
    # The user gave a model, beside anything but a record of inference.
    GIVEN_MODEL = auto()
    GIVEN_CLOCK = auto()


class _OptionUse(NamedTuple):
    """`options` are refused with `message`, unless the job has one of the kinds in `used_by`."""

    options: Collection[str]
    used_by: EvidenceKind
    message: str


_Kind = EvidenceKind
_WORKLOAD = WorkloadKeywords.__annotations__.keys()
_TIMED_STEPS = _Kind.TRAINING_RECORD | _Kind.LOG | _Kind.TRACES
_NOT_INFERENCE = _TIMED_STEPS | _Kind.COUNTERS
_COUNTED_MODEL = _Kind.GIVEN_MODEL | _Kind.LEADING_LOG
_PREDICTED = (
    _Kind.TRAINING_RECORD
    | _Kind.LEADING_LOG
    | _Kind.LEADING_TRACES_WITH_MODEL
    | _Kind.COUNTERS_WITH_SPEED
)
_NEEDS_MODEL = "{option} counts the model again, so it needs --model too."

# An option must pass every row that names it, and the first that fails gives the message. An option
# that no row names is used by all evidence.
_USES = (
    _OptionUse(
        {*(_WORKLOAD - {"context"}), "tokens", "global_batch", "pp", "claimed_mfu"}
        | {"sustained_tflops", "clock_mhz", "rated_clock_mhz"},
        _NOT_INFERENCE,
        "{option} does not apply to a record of inference. Leave it out, or use `flopsight calc`.",
    ),
    _OptionUse(
        {"lengths", "packed"},
        _Kind.LEADING_LOG | _Kind.LEADING_TRACES | _Kind.COUNTERS_WITH_SPEED,
        "{option} is for a log, for traces, or for counters with a model and its speed. A record "
        "has its own lengths, or takes --seq-len. Leave it out.",
    ),
    _OptionUse(_WORKLOAD - {"seq_len", "context"}, _COUNTED_MODEL, _NEEDS_MODEL),
    _OptionUse({"seq_len"}, _COUNTED_MODEL | _Kind.TRAINING_RECORD, _NEEDS_MODEL),
    _OptionUse({"context"}, _COUNTED_MODEL | _Kind.INFERENCE_RECORD, _NEEDS_MODEL),
    _OptionUse(
        MemoryKeywords.__annotations__.keys(),
        _Kind.INFERENCE_RECORD | _Kind.COUNTERS_WITH_INFERENCE_SPEED | _Kind.LEADING_TRACES,
        "{option} applies only to the memory traffic of inference. Give a record of `watch` or of "
        "a meter around generate(), or a trace of decode.",
    ),
    _OptionUse(
        {"dtype"},
        _NOT_INFERENCE | _Kind.INFERENCE_WITH_PEAK,
        "{option} chooses among a device's peaks, and the device is not known. Give --device.",
    ),
    _OptionUse(
        {"peak_tflops", "convention"},
        _TIMED_STEPS | _Kind.INFERENCE_RECORD | _Kind.COUNTERS_WITH_SPEED,
        "{option} applies to an MFU, which counters alone do not give. Give the model and its "
        "speed too, or leave it out.",
    ),
    _OptionUse(
        {"tokens", "global_batch"},
        _Kind.LEADING_LOG | _Kind.LEADING_TRACES | _Kind.COUNTERS_WITH_SPEED,
        "a record already has its batch size, and counters need one only with a model and "
        "--step-time. Leave out {option}.",
    ),
    _OptionUse(
        {"tp"},
        _PREDICTED | _Kind.INFERENCE_RECORD,
        "{option} needs the model. Give --model, or leave it out.",
    ),
    _OptionUse({"pp"}, _PREDICTED | _Kind.TRACES, "{option} needs the model. Give --model."),
    _OptionUse(
        LAYOUT_KEYWORDS - {"tp", "pp", "ep"},
        _PREDICTED,
        "{option} is for the expected MFU of training. Give a job's record or log, or --model, or "
        "leave it out.",
    ),
    _OptionUse(
        {"window", "time_range", "steps", "step_name", "micro_batches", "kernels_file"}
        | {"jobs", "dask", "executor"},
        _Kind.TRACES,
        "{option} applies to traces, and no trace was given. Leave it out, or record one with "
        "`flopsight run --profile 3`.",
    ),
    _OptionUse(
        {"job_name", "gpus"},
        _Kind.COUNTERS,
        "{option} applies to hardware counters, and none were given. Give a dump of them, or leave "
        "it out.",
    ),
    _OptionUse(
        {"tokens_per_s"},
        _Kind.COUNTERS_WITH_SPEED,
        "the job's speed is already known. Leave out {option}.",
    ),
    _OptionUse(
        {"claimed_mfu"},
        _Kind.COUNTERS | _Kind.NSIGHT_TRACES | _Kind.TRAINING_RECORD,
        "{option} is checked against hardware counters, and none were given. Give a dump of them, "
        "or check the claim with `flopsight calc`.",
    ),
    _OptionUse(
        {"run"},
        _Kind.LOG | _Kind.SERVING_BENCHMARK,
        "{option} applies to logs, and no log was given. Leave it out.",
    ),
    _OptionUse(
        {"ep"}, _PREDICTED | _Kind.INFERENCE_RECORD, "{option} needs the model. Give --model."
    ),
    _OptionUse({"plain_steps"}, _Kind.LEADING_LOG, "{option} is for a log. Leave it out."),
    _OptionUse(
        {"columns"},
        _Kind.TABLE,
        "{option} applies to logs in table form. Give a table, or leave it out.",
    ),
    _OptionUse(
        {"step_time"},
        _Kind.LEADING_LOG_WITHOUT_TIME | _Kind.COUNTERS_WITH_SPEED,
        "the job's step time is already known, or follows from its rate and batch. Leave out "
        "{option}.",
    ),
    _OptionUse(
        {"sustained_tflops"},
        _TIMED_STEPS,
        "{option} sets the ceiling of a waterfall, which counters alone do not give. Give the "
        "job's record, log or traces too, or leave it out.",
    ),
    _OptionUse(
        {"rated_clock_mhz"},
        _Kind.COUNTERS | _Kind.NSIGHT_TRACES | _Kind.TRAINING_RECORD | _Kind.GIVEN_CLOCK,
        "{option} is compared with the job's own clock, which is not known. Give --clock-mhz too, "
        "or leave it out.",
    ),
)


def refuse_unused(given: Collection[str], kinds: EvidenceKind) -> None:
    """Raise `InputError` if none of the `kinds` of evidence has a use for a `given` keyword."""
    for use in _USES:
        if not use.used_by & kinds:
            refuse_options(given, use.options, use.message)
