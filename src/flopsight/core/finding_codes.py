"""The registry of findings: every code that a result can carry, and what it means.

To add one, list it here, raise it as `Code.MY_CODE.warning(message=..., action=...)`, and run
`python docs/write_findings.py`, which writes docs/findings.md from this file.
"""

from enum import Enum

from flopsight.core.finding import Finding, Severity


class Topic(Enum):
    """A section of docs/findings.md, by its heading."""

    FIGURE = "The figure"
    CLAIM = "A claim"
    DEVICE = "The device"
    COUNT = "The count"
    RUN = "A run"
    RANKS = "Ranks"
    FIXES = "Fixes"
    TRACES = "Traces"
    LOGS = "Logs"
    COUNTERS = "Counters and fleets"
    INFERENCE = "Inference"
    BENCHMARKS = "Benchmarks"
    COMPARING = "Comparing"
    METER = "The meter"


class Code(str, Enum):
    """A kind of finding. It equals the text in `Finding.code`, which no release changes."""

    topic: Topic
    meaning: str

    def __new__(cls, code: str, topic: Topic, meaning: str) -> "Code":
        member = str.__new__(cls, code)
        member._value_, member.topic, member.meaning = code, topic, meaning
        return member

    def __str__(self) -> str:
        return str.__str__(self)

    def finding(self, severity: Severity, message: str, action: str) -> Finding:
        return Finding(code=str(self), severity=severity, message=message, action=action)

    def info(self, message: str, action: str) -> Finding:
        return self.finding("info", message, action)

    def warning(self, message: str, action: str) -> Finding:
        return self.finding("warning", message, action)

    def error(self, message: str, action: str) -> Finding:
        return self.finding("error", message, action)

    ABOVE_PEAK = ("above-peak", Topic.FIGURE, "MFU or HFU is over 100%, so an input is wrong")
    BELOW_EXPECTED = (
        "below-expected",
        Topic.FIGURE,
        "Below what the [planner expects](calc.md#verdicts), with the likely causes",
    )
    ABOVE_EXPECTED = ("above-expected", Topic.FIGURE, "Above what the planner expects")
    FASTER_LAYOUT = (
        "faster-layout",
        Topic.FIGURE,
        "Another [layout](plan.md) should be at least 1.2 times as fast on the same devices",
    )
    MEMORY_UNKNOWN = (
        "memory-unknown",
        Topic.DEVICE,
        "A plan cannot say what fits, since the device's memory is not known",
    )
    ABOVE_BAND = ("above-band", Topic.FIGURE, "Above the [published band](calc.md#published-bands)")
    BELOW_BAND = ("below-band", Topic.FIGURE, "Below the [published band](calc.md#published-bands)")
    ABOVE_PEERS = (
        "above-peers",
        Topic.FIGURE,
        "An MoE or a long context is above its [published peers](peers.md)",
    )
    BELOW_PEERS = (
        "below-peers",
        Topic.FIGURE,
        "An MoE or a long context is below its [published peers](peers.md)",
    )
    IMPLAUSIBLY_LOW = ("implausibly-low", Topic.FIGURE, "So low that a unit is probably wrong")
    NO_HFU = ("no-hfu", Topic.FIGURE, "Selective recompute, with attention's size unknown")

    CLAIM_MATCHES = ("claim-matches", Topic.CLAIM, "The claim agrees")
    CLAIM_CONVENTION = ("claim-convention", Topic.CLAIM, "The claim fits another convention")
    SPARSE_PEAK = (
        "sparse-peak",
        Topic.CLAIM,
        "A claim or a log divides by the sparse peak, or `--peak-tflops` is one",
    )
    HFU_AS_MFU = ("hfu-as-mfu", Topic.CLAIM, "A claim or a log counts recomputed work")
    TOTAL_VS_ACTIVE = ("total-vs-active", Topic.CLAIM, "A claim or a log charges every expert")
    CLAIM_16BIT_PEAK = (
        "claim-16bit-peak",
        Topic.CLAIM,
        "The claim divides 8-bit or 4-bit work by the 16-bit peak",
    )
    CLAIM_OTHER_PEAK = (
        "claim-other-peak",
        Topic.CLAIM,
        "The claim divides by an A100's or an H100's peak, which frameworks fall back on",
    )
    CLAIM_DEVICE_COUNT = (
        "claim-device-count",
        Topic.CLAIM,
        "The claim takes its work from one number of devices, and its peak from another",
    )
    CLAIM_UNEXPLAINED = ("claim-unexplained", Topic.CLAIM, "The claim fits nothing known")

    SM_COUNT_MISMATCH = (
        "sm-count-mismatch",
        Topic.DEVICE,
        "The card has other SMs than its catalogue entry",
    )
    UNVERIFIED_PEAK = ("unverified-peak", Topic.DEVICE, "No source confirms this peak")
    DEVICE_NOTE = ("device-note", Topic.DEVICE, "What counts as one device of this part")

    COUNT_HAS_GAPS = ("count-has-gaps", Topic.COUNT, "Some work is not counted; `gaps` names it")
    COUNT_ESTIMATED = (
        "count-estimated",
        Topic.COUNT,
        "A trace bounds the work, or a sample of a live job's steps estimates it, so it [has a "
        "range](live-count.md#how-far-to-trust-it)",
    )
    OUTSIDE_ENGINE = (
        "outside-engine",
        Topic.COUNT,
        "Rollouts come from a server, whose FLOPs and devices are not in the MFU",
    )
    OUTSIDE_WAIT = (
        "outside-wait",
        Topic.COUNT,
        "The process sleeps before its steps, as it does for an engine outside it",
    )
    NO_SEQ_LEN = ("no-seq-len", Topic.COUNT, "With no length, the figure is by `6nd`")
    SEQ_LEN_ASSUMED = ("seq-len-assumed", Topic.COUNT, "`flops` chose the length")
    MEDIA_SIZES = (
        "media-sizes",
        Topic.COUNT,
        "The sizes at which an image, a video or a sound was counted, and what was assumed",
    )
    PAST_MAX_LENGTH = ("past-max-length", Topic.COUNT, "The length is over the config's limit")
    CONFIG_DEFAULTS = ("config-defaults", Topic.COUNT, "The config omits main sizes")
    REMOTE_CODE_IGNORED = (
        "remote-code-ignored",
        Topic.COUNT,
        "The config names code of its own; the standard architecture is counted",
    )
    MTP_NOT_COUNTED = ("mtp-not-counted", Topic.COUNT, "The config declares multi-token prediction")
    SCAN_COUNTED = ("scan-counted", Topic.COUNT, "How a scan is counted")
    COUNTED_AT_ONE_SIZE = (
        "counted-at-one-size",
        Topic.COUNT,
        "Some traced products hold exactly only at the traced size",
    )
    HFU_UPPER_BOUND = (
        "hfu-upper-bound",
        Topic.COUNT,
        "A checkpoint keeps some results, and HFU counts them as recomputed",
    )
    VERIFY_MISMATCH = ("verify-mismatch", Topic.COUNT, "The reader and the tracer differ")

    DATA_WAIT = ("data-wait", Topic.RUN, "Over 5% of a steady step is spent waiting for data")
    PADDING = ("padding", Topic.RUN, "Over 10% of positions are padding")
    SLOWDOWN = ("slowdown", Topic.RUN, "From some step on, the same work takes over 10% longer")
    STALL = ("stall", Topic.RUN, "Pauses that nothing explains take over 5% of the time")
    FEW_STEPS = ("few-steps", Topic.RUN, "Under five steady steps")
    NO_WORK = ("no-work", Topic.RUN, "There is no MFU, since no work was counted")
    NO_MODEL = ("no-model", Topic.RUN, "There is no MFU, since the model is not known")
    NO_PEAK = ("no-peak", Topic.RUN, "There is no MFU, since the device's peak is not known")
    JOB_CHANGED = (
        "job-changed",
        Topic.RUN,
        "A resumed run, or a log midway, changed its model, precision or devices",
    )
    SEQ_LEN_UNUSED = (
        "seq-len-unused",
        Topic.RUN,
        "`--seq-len` was given, and the record's own lengths are counted",
    )
    LATEST_RUN = ("latest-run", Topic.RUN, "The folder, or the log, holds other runs too")
    UNFINISHED = ("unfinished", Topic.RUN, "The job is running, or was killed")
    RECORD_DAMAGED = ("record-damaged", Topic.RUN, "Lines of the record cannot be read")

    STRAGGLER = ("straggler", Topic.RANKS, "A rank keeps the others waiting")
    MISSING_RANKS = ("missing-ranks", Topic.RANKS, "Some ranks left no record")
    RANKS_DIFFER = (
        "ranks-differ",
        Topic.RANKS,
        "The ranks hold unlike models, and no pipeline is known",
    )
    SAME_BATCH = (
        "same-batch",
        Topic.RANKS,
        "Ranks that count as data-parallel began with the same batch",
    )
    MIXED_DEVICES = ("mixed-devices", Topic.RANKS, "The peak is the mean of unlike devices")
    LAYOUT_UNKNOWN = (
        "layout-unknown",
        Topic.RANKS,
        "A dimension of the device mesh has no known name",
    )
    LAYOUT_UNREAD = (
        "layout-unread",
        Topic.RANKS,
        "The degrees of parallelism do not divide the ranks",
    )
    SHARD_SCALED = (
        "shard-scaled",
        Topic.RANKS,
        "The count is the sum of hand-made slices, so a layer that is whole on every rank "
        "counts once for each",
    )

    LAUNCH_BOUND = ("launch-bound", Topic.FIXES, "The device waits for the host to launch kernels")
    IDLE_GAP = (
        "idle-gap",
        Topic.FIXES,
        "The device waits in a few long gaps for one thing on the host. As `info`, such a gap was "
        "left out at the window's edge",
    )
    HOST_SYNC = ("host-sync", Topic.FIXES, "The host waits for the device, and then falls behind")
    KERNEL_GAPS = (
        "kernel-gaps",
        Topic.FIXES,
        "There are gaps between kernels that were launched in time",
    )
    PIPELINE_BUBBLE = ("pipeline-bubble", Topic.FIXES, "Stages wait for their neighbours")
    EXPOSED_COMMUNICATION = (
        "exposed-communication",
        Topic.FIXES,
        "Transfers are not hidden by compute",
    )
    SLOW_COLLECTIVE = (
        "slow-collective",
        Topic.FIXES,
        "Large transfers that compute does not hide run far below what the link can carry",
    )
    UNEVEN_RANKS = (
        "uneven-ranks",
        Topic.FIXES,
        "Ranks take turns to be late, for over 10% of the time",
    )
    UNFUSED_ATTENTION = (
        "unfused-attention",
        Topic.FIXES,
        "Attention runs as matmuls and a softmax, so its scores go through memory",
    )
    LARGE_LOGITS = ("large-logits", Topic.FIXES, "Time goes to writing and reading the logits")
    MISALIGNED_MATMUL = (
        "misaligned-matmul",
        Topic.FIXES,
        "Matmuls are slow at a size that tensor cores cannot load in whole rows",
    )
    DECODE_BANDWIDTH = (
        "decode-bandwidth",
        Topic.FIXES,
        "Decode's kernels read memory far below its bandwidth, or their bytes are not known",
    )
    COSTLY_KERNELS = (
        "costly-kernels",
        Topic.FIXES,
        "A few kernels whose FLOPs are not known take much of the time",
    )
    MEMORY_BOUND = ("memory-bound", Topic.FIXES, "Time goes to kernels that only move memory")
    COPIES = ("copies", Topic.FIXES, "Time goes to copies that no compute hides")
    RECOMPUTE = ("recompute", Topic.FIXES, "Time goes to activation checkpointing")
    GENERATION_TIME = (
        "generation-time",
        Topic.FIXES,
        "Time goes to generation inside training, beyond its arithmetic",
    )
    OPTIMIZER_MATMULS = (
        "optimizer-matmuls",
        Topic.FIXES,
        "Time goes to an optimizer's own matmuls",
    )
    SLOW_MATMUL = ("slow-matmul", Topic.FIXES, "Matmul kernels run below the ceiling")
    SLOW_ATTENTION = ("slow-attention", Topic.FIXES, "Attention kernels run below the ceiling")
    CHECKPOINT_TIME = ("checkpoint-time", Topic.FIXES, "Time goes to checkpoints")
    EVALUATION_TIME = ("evaluation-time", Topic.FIXES, "Time goes to evaluation")
    RESTART_TIME = ("restart-time", Topic.FIXES, "Time goes to the gaps between restarts")
    BETWEEN_STEPS = (
        "between-steps",
        Topic.FIXES,
        "Time goes to what a framework's own timer leaves out",
    )

    LOW_COVERAGE = (
        "low-coverage",
        Topic.TRACES,
        "The trace does not give the work to within 5%",
    )
    DTYPE_ASSUMED = (
        "dtype-assumed",
        Topic.TRACES,
        "Neither shapes nor names show the matmuls' dtype",
    )
    FP32_MATMULS = (
        "fp32-matmuls",
        Topic.TRACES,
        "Much of the time goes to matmuls off the tensor cores",
    )
    GRAPHS_MATCHED = (
        "graphs-matched",
        Topic.TRACES,
        "A graph is matched to its capture by the order of its kernels alone",
    )
    STEPS_INFERRED = (
        "steps-inferred",
        Topic.TRACES,
        "The number of steps comes from the period of the device's kernels, or disagrees with it",
    )
    COUNT_MISMATCH = ("count-mismatch", Topic.TRACES, "The trace's count and the model's disagree")
    KERNELS_ABOVE_PEAK = (
        "kernels-above-peak",
        Topic.TRACES,
        "The work does not fit in its kernels' time, so the count or the peak is wrong",
    )
    TRACE_DAMAGED = ("trace-damaged", Topic.TRACES, "A part of a trace could not be read")
    TRACE_UNREAD = ("trace-unread", Topic.TRACES, "A whole trace could not be read")
    DEVICE_INFERRED = (
        "device-inferred",
        Topic.TRACES,
        "The device was known by its sizes, not by its name",
    )
    DEVICE_OVERRIDDEN = ("device-overridden", Topic.TRACES, "`--device` is not the trace's own")
    CEILING_EXCEEDED = (
        "ceiling-exceeded",
        Topic.TRACES,
        "Kernels, or a job, ran faster than the ceiling that was given or measured",
    )
    NO_KERNELS = ("no-kernels", Topic.TRACES, "A trace from a machine with a GPU has no kernel")
    SEVERAL_DEVICES = (
        "several-devices",
        Topic.TRACES,
        "A rank's kernels on a further device are left out, or ranks share a device",
    )
    RANKS_UNTRACED = ("ranks-untraced", Topic.TRACES, "Some ranks left no trace")
    TRACES_POOLED = (
        "traces-pooled",
        Topic.TRACES,
        "One rank has several traces, which are added up",
    )

    REPORTED_EXPLAINED = (
        "reported-explained",
        Topic.LOGS,
        "A known rule and peak give the log's own figure",
    )
    REPORTED_UNEXPLAINED = (
        "reported-unexplained",
        Topic.LOGS,
        "No known rule and peak give the log's own figure",
    )
    REPORTED_PEAK = ("reported-peak", Topic.LOGS, "The log divides by another peak than this job's")
    REPORTED_VOCABULARY = (
        "reported-vocabulary",
        Topic.LOGS,
        "NeMo counted with another model's vocabulary",
    )
    LOG_OVERRIDDEN = ("log-overridden", Topic.LOGS, "An option says other than the log")
    LOG_COUNTS_PADDING = ("log-counts-padding", Topic.LOGS, "The framework counts whole rows")
    LOG_LORA = ("log-lora", Topic.LOGS, "The log shows [adapters](logs.md#what-a-step-does)")
    LOG_FROZEN = (
        "log-frozen",
        Topic.LOGS,
        "Some weights are frozen, and the log does not say which",
    )
    LOG_OBJECTIVE = (
        "log-objective",
        Topic.LOGS,
        "A step is [more than one forward and backward pass](logs.md#what-a-step-does)",
    )
    LOG_MULTIMODAL = ("log-multimodal", Topic.LOGS, "The log does not show the images or the audio")
    LOG_LABELS_ONLY = ("log-labels-only", Topic.LOGS, "The log's rate leaves out masked prompts")
    LOG_PRECISION = ("log-precision", Topic.LOGS, "The log leaves the matmuls' precision open")
    LOG_MISREAD = (
        "log-misread",
        Topic.LOGS,
        "The model in the log's header does not give the log's own FLOP rate",
    )
    FP32_TRAINING = ("fp32-training", Topic.LOGS, "The job trains in 32 bits")
    BATCH_GROWS = ("batch-grows", Topic.LOGS, "The steps get much longer, so the batch may grow")
    PARTIAL_TIMER = ("partial-timer", Topic.LOGS, "The framework times only a part of each step")
    LOG_DAMAGED = ("log-damaged", Topic.LOGS, "A compressed file is cut off, or JSON is broken")
    BAR_READ = ("bar-read", Topic.LOGS, "A progress bar alone gave the speed")
    COLUMNS_READ = ("columns-read", Topic.LOGS, "Which columns of a table gave the speed")
    STEP_TIME_INFERRED = (
        "step-time-inferred",
        Topic.LOGS,
        "The step time is from timestamps, since the log has no batch",
    )
    PAUSES_IN_STEPS = (
        "pauses-in-steps",
        Topic.LOGS,
        "Most lines follow a checkpoint or an evaluation",
    )
    WHOLE_RUN = ("whole-run", Topic.LOGS, "Only the Trainer's final summary has a speed")
    LINES_LEFT_OUT = (
        "lines-left-out",
        Topic.LOGS,
        "Slow lines are not steady, and there are no timestamps to account for them",
    )
    CLOCK_MISMATCH = (
        "clock-mismatch",
        Topic.LOGS,
        "The timestamps leave less time than the steps took",
    )

    COUNTER_MISMATCH = (
        "counter-mismatch",
        Topic.COUNTERS,
        "An MFU is [far over the counters](counters.md#the-rules)",
    )
    COUNTERS_HIGHER = ("counters-higher", Topic.COUNTERS, "An MFU is far under the counters")
    BUSY_NOT_COMPUTING = (
        "busy-not-computing",
        Topic.COUNTERS,
        "Kernels always run, and the tensor cores hardly do",
    )
    THROTTLED = (
        "throttled",
        Topic.COUNTERS,
        "Power, heat or the hardware holds a device's clock down",
    )
    COUNTERS_OTHER_DEVICE = (
        "counters-other-device",
        Topic.COUNTERS,
        "The counters are of another kind of GPU than the job",
    )
    SEVERAL_JOBS = (
        "several-jobs",
        Topic.COUNTERS,
        "The counters have several jobs, and none was chosen",
    )
    COUNTER_OVER_ONE = (
        "counter-over-one",
        Topic.COUNTERS,
        "A share was over 100%, and is taken as that",
    )
    IDLE_LEFT_OUT = (
        "idle-left-out",
        Topic.COUNTERS,
        "A dump has idle GPUs, or idle time [around the job](counters.md#the-jobs-samples)",
    )
    OTHER_WORK_LEFT_OUT = (
        "other-work-left-out",
        Topic.COUNTERS,
        "A dump has work that is [not taken for the job's](counters.md#the-jobs-samples)",
    )
    GPUS_INFERRED = (
        "gpus-inferred",
        Topic.COUNTERS,
        "The number of a dump's GPUs is [inferred](counters.md#the-number-of-gpus)",
    )
    GPUS_UNNAMED = (
        "gpus-unnamed",
        Topic.COUNTERS,
        "A dump does not show how many GPUs its readings are of",
    )
    NO_OFU = ("no-ofu", Topic.COUNTERS, "A field that OFU needs is missing")
    OFU_UNVALIDATED = (
        "ofu-unvalidated",
        Topic.COUNTERS,
        "The counters are AMD's, for which OFU is not validated",
    )
    NO_POWER_FIT = (
        "no-power-fit",
        Topic.COUNTERS,
        "A table has too few rows, or too narrow a range, for a fit",
    )
    IDLE_ALLOCATION = ("idle-allocation", Topic.COUNTERS, "A job holds GPUs and does not use them")
    PARTIAL_DATA = ("partial-data", Topic.COUNTERS, "Samples do not cover the range")
    NO_JOBS = ("no-jobs", Topic.COUNTERS, "No GPU has the label that names a job")
    MFU_UNMATCHED = (
        "mfu-unmatched",
        Topic.COUNTERS,
        "No exported MFU has the label that names a job, or `--mfu-metric` does not exist",
    )

    BELOW_CEILING = (
        "below-ceiling",
        Topic.INFERENCE,
        "Far under [its ceiling](inference.md#verdicts)",
    )
    ABOVE_CEILING = (
        "above-ceiling",
        Topic.INFERENCE,
        "Over [its ceiling](inference.md#verdicts), so an input is wrong",
    )
    BATCH_TOO_SMALL = (
        "batch-too-small",
        Topic.INFERENCE,
        "One sequence says nothing about the device",
    )
    NO_CEILING = ("no-ceiling", Topic.INFERENCE, "The batch or the bandwidth is not known")
    IDLE_SERVER = ("idle-server", Topic.INFERENCE, "No token was computed")
    IDLE_ENGINES = (
        "idle-engines",
        Topic.INFERENCE,
        "Over a fifth of a server's engines have no request",
    )
    SERVER_AWAY = ("server-away", Topic.INFERENCE, "The server did not answer for a time")
    SERVER_RESTARTED = ("server-restarted", Topic.INFERENCE, "The server's counters began again")
    SERVER_CHANGED = (
        "server-changed",
        Topic.INFERENCE,
        "The server has another model or more engines",
    )

    BELOW_PUBLISHED = (
        "below-published",
        Topic.BENCHMARKS,
        "Matmuls sustain under 85% of the published rate, or memory moves under 60% of the "
        "datasheet's",
    )
    WRONG_PRODUCT = (
        "wrong-product",
        Topic.BENCHMARKS,
        "A matmul's result is wrong, so it has no rate",
    )
    BADLY_ALIGNED = ("badly-aligned", Topic.BENCHMARKS, "A model's size is no multiple of 16 bytes")
    DRIFT = ("drift", Topic.BENCHMARKS, "The rate moved by over 3% during its window")
    NOISY = ("noisy", Topic.BENCHMARKS, "The rate's interval is wider than ±10%")
    NOT_SATURATED = (
        "not-saturated",
        Topic.BENCHMARKS,
        "The batch stopped growing before the rate did",
    )
    DOES_NOT_FIT = ("does-not-fit", Topic.BENCHMARKS, "The work needs more memory than there is")
    INTERRUPTED = ("interrupted", Topic.BENCHMARKS, "The benchmark was stopped")
    NOT_SAVED = ("not-saved", Topic.BENCHMARKS, "The benchmark's file could not be written")

    COUNTING_DIFFERS = (
        "counting-differs",
        Topic.COMPARING,
        "The two sides count their FLOPs differently",
    )
    WINDOW_DIFFERS = (
        "window-differs",
        Topic.COMPARING,
        "The two sides time different parts of the run",
    )
    PEAK_DIFFERS = ("peak-differs", Topic.COMPARING, "The two sides divide by different peaks")
    PRECISION_DIFFERS = (
        "precision-differs",
        Topic.COMPARING,
        "The two sides run in different dtypes",
    )
    DEVICE_DIFFERS = ("device-differs", Topic.COMPARING, "The two sides run on different devices")
    MODEL_DIFFERS = ("model-differs", Topic.COMPARING, "The two sides have different models")
    BATCH_DIFFERS = ("batch-differs", Topic.COMPARING, "The two sides have different batches")
    NO_INTERVAL = ("no-interval", Topic.COMPARING, "A side is a single measurement")
    LOG_INCOMPLETE = ("log-incomplete", Topic.COMPARING, "A log gives a speed, and no MFU")

    MODEL_UNREAD = (
        "model-unread",
        Topic.METER,
        "The model could not be worked out. `report` can add it",
    )
    PEAK_UNKNOWN = (
        "peak-unknown",
        Topic.METER,
        "The device could not be worked out. `report` can add it",
    )
    WORK_UNREAD = ("work-unread", Topic.METER, "A batch could not be read")
    MASK_UNREAD = ("mask-unread", Topic.METER, "A batch's mask could not be read")
    OPTION_UNREAD = ("option-unread", Topic.METER, "An argument could not be read, and is left out")
    FLOPS_MIXED = ("flops-mixed", Topic.METER, "Some steps gave `flops=` and others did not")
    STEP_IN_PHASE = ("step-in-phase", Topic.METER, "Steps inside a phase were left out")
    STEP_AFTER_CLOSE = ("step-after-close", Topic.METER, "Steps after the close were left out")
    PHASE_IN_STEP = (
        "phase-in-step",
        Topic.METER,
        "A phase comes with every step, so its time stays in the step",
    )
    RECORD_FAILED = ("record-failed", Topic.METER, "The record could not be written")
    RECORD_UNREAD = ("record-unread", Topic.METER, "The record could not be read back")
    RUN_IN_USE = (
        "run-in-use",
        Topic.METER,
        "Another job had the run that was to be resumed, so a new run began",
    )
    NO_OPTIMIZER = ("no-optimizer", Topic.METER, "Each backward pass is taken as a step")
    NO_STEPS = ("no-steps", Topic.METER, "No step was found")
    PROFILE_MISSED = ("profile-missed", Topic.METER, "The job was too short to profile")
    PROFILE_FAILED = ("profile-failed", Topic.METER, "The profiler failed")
    PROFILE_YIELDED = (
        "profile-yielded",
        Topic.METER,
        "The job's own profiler left too few steps free for `--profile`",
    )
    SINK_FAILED = ("sink-failed", Topic.METER, "A sink gave an error")
    TELEMETRY_UNREAD = ("telemetry-unread", Topic.METER, "NVML gave an error")
    METER_STOPPED = ("meter-stopped", Topic.METER, "The meter switched itself off")


# The findings that can say why a report has no MFU.
REASONS_FOR_NO_MFU = frozenset(
    (
        Code.COUNT_ESTIMATED,
        Code.COUNT_HAS_GAPS,
        Code.IDLE_SERVER,
        Code.LOG_FROZEN,
        Code.LOG_LABELS_ONLY,
        Code.LOG_LORA,
        Code.LOG_MISREAD,
        Code.LOG_MULTIMODAL,
        Code.LOG_OBJECTIVE,
        Code.LOG_PRECISION,
        Code.LOW_COVERAGE,
        Code.NO_KERNELS,
        Code.NO_MODEL,
        Code.NO_OFU,
        Code.NO_PEAK,
        Code.NO_POWER_FIT,
        Code.NO_STEPS,
        Code.NO_WORK,
    )
)
