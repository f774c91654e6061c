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
        "The MFU is below what the [planner expects](reports.md#verdicts); the message gives the "
        "likely causes",
    )
    ABOVE_EXPECTED = ("above-expected", Topic.FIGURE, "The MFU is above what the planner expects")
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
    ABOVE_BAND = (
        "above-band",
        Topic.FIGURE,
        "The MFU is above the [published band](reports.md#published-bands)",
    )
    BELOW_BAND = (
        "below-band",
        Topic.FIGURE,
        "The MFU is below the [published band](reports.md#published-bands)",
    )
    ABOVE_PEERS = (
        "above-peers",
        Topic.FIGURE,
        "A mixture-of-experts or long-context run has a higher MFU than its [published "
        "peers](reports.md#published-peers)",
    )
    BELOW_PEERS = (
        "below-peers",
        Topic.FIGURE,
        "A mixture-of-experts or long-context run has a lower MFU than its [published "
        "peers](reports.md#published-peers)",
    )
    IMPLAUSIBLY_LOW = (
        "implausibly-low",
        Topic.FIGURE,
        "The MFU is so low that an input probably has the wrong unit",
    )
    NO_HFU = (
        "no-hfu",
        Topic.FIGURE,
        "There is no HFU, since selective recompute repeats attention, whose size is not known",
    )

    CLAIM_MATCHES = ("claim-matches", Topic.CLAIM, "The claimed MFU agrees with the computed one")
    CLAIM_CONVENTION = (
        "claim-convention",
        Topic.CLAIM,
        "The claimed MFU matches a different FLOP convention",
    )
    SPARSE_PEAK = (
        "sparse-peak",
        Topic.CLAIM,
        "A claim or a log divides by the 2:4-sparse peak, or `--peak-tflops` is a sparse peak",
    )
    HFU_AS_MFU = ("hfu-as-mfu", Topic.CLAIM, "A claim or a log counts recomputed work")
    TOTAL_VS_ACTIVE = (
        "total-vs-active",
        Topic.CLAIM,
        "A claim or a log counts every expert, not just the active ones",
    )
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
    CLAIM_UNEXPLAINED = (
        "claim-unexplained",
        Topic.CLAIM,
        "No known convention, peak or accounting error gives the claimed MFU",
    )

    SM_COUNT_MISMATCH = (
        "sm-count-mismatch",
        Topic.DEVICE,
        "The card has a different number of SMs from its catalogue entry",
    )
    UNVERIFIED_PEAK = ("unverified-peak", Topic.DEVICE, "No source confirms this peak")
    DEVICE_NOTE = (
        "device-note",
        Topic.DEVICE,
        "Explains what counts as one device on this hardware",
    )

    COUNT_HAS_GAPS = ("count-has-gaps", Topic.COUNT, "Some work is not counted; `gaps` names it")
    COUNT_ESTIMATED = (
        "count-estimated",
        Topic.COUNT,
        "The FLOP count [is a range](live-count.md#how-far-to-trust-it), since a trace only bounds "
        "it, or it is estimated from a sample of a live job's steps",
    )
    OUTSIDE_ENGINE = (
        "outside-engine",
        Topic.COUNT,
        "Rollouts come from a server, whose FLOPs and devices are not in the MFU",
    )
    OTHER_THREAD = (
        "other-thread",
        Topic.COUNT,
        "A thread that does not train keeps calling a model, and those calls are not counted",
    )
    OUTSIDE_WAIT = (
        "outside-wait",
        Topic.COUNT,
        "The process sleeps before its steps, as it does when it waits for an external rollout "
        "engine",
    )
    NO_SEQ_LEN = (
        "no-seq-len",
        Topic.COUNT,
        "The sequence length is not known, so the count uses the `6nd` convention",
    )
    SEQ_LEN_ASSUMED = (
        "seq-len-assumed",
        Topic.COUNT,
        "No sequence length was given, so `flopsight flops` assumed one",
    )
    MEDIA_SIZES = (
        "media-sizes",
        Topic.COUNT,
        "States the image, video or audio sizes that were counted, and which were assumed",
    )
    PAST_MAX_LENGTH = (
        "past-max-length",
        Topic.COUNT,
        "The sequence is longer than the config's limit",
    )
    CONFIG_DEFAULTS = (
        "config-defaults",
        Topic.COUNT,
        "The config omits important sizes, so defaults were used",
    )
    REMOTE_CODE_IGNORED = (
        "remote-code-ignored",
        Topic.COUNT,
        "The config names custom code, which is not run; the standard architecture is counted",
    )
    MTP_NOT_COUNTED = (
        "mtp-not-counted",
        Topic.COUNT,
        "The config declares multi-token prediction, which is not counted",
    )
    SCAN_COUNTED = ("scan-counted", Topic.COUNT, "Explains how a state-space scan is counted")
    COUNTED_AT_ONE_SIZE = (
        "counted-at-one-size",
        Topic.COUNT,
        "The count of some traced matmuls is exact only at the traced size",
    )
    HFU_UPPER_BOUND = (
        "hfu-upper-bound",
        Topic.COUNT,
        "Activation checkpointing keeps some results, but HFU counts them as recomputed",
    )
    VERIFY_MISMATCH = (
        "verify-mismatch",
        Topic.COUNT,
        "The count from the config and the traced count differ",
    )

    DATA_WAIT = ("data-wait", Topic.RUN, "Over 5% of a steady step is spent waiting for data")
    PADDING = ("padding", Topic.RUN, "Over 10% of positions are padding")
    SLOWDOWN = ("slowdown", Topic.RUN, "From some step on, the same work takes over 10% longer")
    STALL = ("stall", Topic.RUN, "Unexplained pauses take over 5% of the time")
    FEW_STEPS = ("few-steps", Topic.RUN, "There are fewer than five steady steps")
    NO_WORK = ("no-work", Topic.RUN, "There is no MFU, since no work was counted")
    NO_MODEL = ("no-model", Topic.RUN, "There is no MFU, since the model is not known")
    NO_PEAK = ("no-peak", Topic.RUN, "There is no MFU, since the device's peak is not known")
    JOB_CHANGED = (
        "job-changed",
        Topic.RUN,
        "The model, precision or devices changed when a run resumed, or midway through a log",
    )
    SEQ_LEN_UNUSED = (
        "seq-len-unused",
        Topic.RUN,
        "`--seq-len` is ignored, since the record has its own sequence lengths",
    )
    LATEST_RUN = ("latest-run", Topic.RUN, "The folder, or the log, holds other runs too")
    UNFINISHED = ("unfinished", Topic.RUN, "The job is running, or was killed")
    RECORD_DAMAGED = ("record-damaged", Topic.RUN, "Lines of the record cannot be read")

    STRAGGLER = ("straggler", Topic.RANKS, "A rank keeps the others waiting")
    MISSING_RANKS = ("missing-ranks", Topic.RANKS, "Some ranks left no record")
    RANKS_DIFFER = (
        "ranks-differ",
        Topic.RANKS,
        "The ranks hold models of different sizes, and no pipeline layout is known",
    )
    SAME_BATCH = (
        "same-batch",
        Topic.RANKS,
        "Ranks that count as data-parallel began with the same batch",
    )
    MIXED_DEVICES = (
        "mixed-devices",
        Topic.RANKS,
        "The ranks run on different devices, so the peak is their mean",
    )
    LAYOUT_UNKNOWN = (
        "layout-unknown",
        Topic.RANKS,
        "A dimension of the device mesh has no known name",
    )
    LAYOUT_UNREAD = (
        "layout-unread",
        Topic.RANKS,
        "The degrees of parallelism do not divide the number of ranks",
    )
    SHARD_SCALED = (
        "shard-scaled",
        Topic.RANKS,
        "The model is sharded by hand and the count is the sum of the shards, so a replicated "
        "layer counts once per rank",
    )

    LAUNCH_BOUND = ("launch-bound", Topic.FIXES, "The device waits for the host to launch kernels")
    IDLE_GAP = (
        "idle-gap",
        Topic.FIXES,
        "The device is idle in a few long gaps while it waits for one thing on the host. At `info` "
        "severity, such a gap at the start or end of the trace was left out",
    )
    HOST_SYNC = ("host-sync", Topic.FIXES, "The host waits for the device, and then falls behind")
    KERNEL_GAPS = (
        "kernel-gaps",
        Topic.FIXES,
        "There are gaps between kernels that were launched in time",
    )
    PIPELINE_BUBBLE = ("pipeline-bubble", Topic.FIXES, "Pipeline stages wait for their neighbours")
    EXPOSED_COMMUNICATION = (
        "exposed-communication",
        Topic.FIXES,
        "Communication does not overlap with compute",
    )
    SLOW_COLLECTIVE = (
        "slow-collective",
        Topic.FIXES,
        "Large transfers that do not overlap with compute run far below the link's bandwidth",
    )
    UNEVEN_RANKS = (
        "uneven-ranks",
        Topic.FIXES,
        "Different ranks are late at different times, which costs over 10% of the time",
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
        "Matmuls are slow, since one of their sizes is not aligned for the tensor cores",
    )
    DECODE_BANDWIDTH = (
        "decode-bandwidth",
        Topic.FIXES,
        "Decode's kernels read memory far below its bandwidth, or their memory traffic is not "
        "known",
    )
    COSTLY_KERNELS = (
        "costly-kernels",
        Topic.FIXES,
        "A few kernels whose FLOPs are not known take much of the time",
    )
    MEMORY_BOUND = ("memory-bound", Topic.FIXES, "Time goes to kernels that only move memory")
    COPIES = ("copies", Topic.FIXES, "Time goes to copies that do not overlap with compute")
    RECOMPUTE = ("recompute", Topic.FIXES, "Time goes to activation checkpointing")
    GENERATION_TIME = (
        "generation-time",
        Topic.FIXES,
        "Generation inside training takes more time than its FLOPs need",
    )
    FROZEN_TIME = ("frozen-time", Topic.FIXES, "Frozen models take more time than their FLOPs need")
    OPTIMIZER_MATMULS = (
        "optimizer-matmuls",
        Topic.FIXES,
        "Time goes to an optimizer's own matmuls",
    )
    SLOW_MATMUL = ("slow-matmul", Topic.FIXES, "Matmul kernels run below the ceiling")
    SLOW_ATTENTION = ("slow-attention", Topic.FIXES, "Attention kernels run below the ceiling")
    CHECKPOINT_TIME = ("checkpoint-time", Topic.FIXES, "Time goes to saving checkpoints")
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
        "The trace does not give the FLOP count to within 5%",
    )
    DTYPE_ASSUMED = (
        "dtype-assumed",
        Topic.TRACES,
        "Neither recorded shapes nor kernel names show the matmuls' dtype, so it is assumed",
    )
    FP32_MATMULS = (
        "fp32-matmuls",
        Topic.TRACES,
        "Much of the time goes to matmuls that do not use the tensor cores",
    )
    GRAPHS_MATCHED = (
        "graphs-matched",
        Topic.TRACES,
        "A replayed CUDA graph is matched to its capture only by the order of its kernels",
    )
    STEPS_INFERRED = (
        "steps-inferred",
        Topic.TRACES,
        "The number of steps is inferred from how often the kernels repeat, or disagrees with that",
    )
    COUNT_MISMATCH = (
        "count-mismatch",
        Topic.TRACES,
        "The trace's FLOP count disagrees with the model's",
    )
    KERNELS_ABOVE_PEAK = (
        "kernels-above-peak",
        Topic.TRACES,
        "Kernels appear to run faster than the peak, so the count or the peak is wrong",
    )
    TRACE_DAMAGED = ("trace-damaged", Topic.TRACES, "A part of a trace could not be read")
    TRACE_UNREAD = ("trace-unread", Topic.TRACES, "A whole trace could not be read")
    DEVICE_INFERRED = (
        "device-inferred",
        Topic.TRACES,
        "The device was identified by its specifications, not by its name",
    )
    DEVICE_OVERRIDDEN = (
        "device-overridden",
        Topic.TRACES,
        "`--device` differs from the device in the trace",
    )
    CEILING_EXCEEDED = (
        "ceiling-exceeded",
        Topic.TRACES,
        "Kernels, or a job, ran faster than the ceiling that was given or measured",
    )
    NO_KERNELS = ("no-kernels", Topic.TRACES, "A trace from a machine with a GPU has no kernel")
    SEVERAL_DEVICES = (
        "several-devices",
        Topic.TRACES,
        "A rank's kernels on an additional device are left out, or ranks share a device",
    )
    PROFILE_SLOWER = (
        "profile-slower",
        Topic.TRACES,
        "The profiled steps were much slower than the steady ones",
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
        "A known FLOP formula and peak reproduce the log's own figure",
    )
    REPORTED_UNEXPLAINED = (
        "reported-unexplained",
        Topic.LOGS,
        "No known FLOP formula and peak reproduce the log's own figure",
    )
    REPORTED_PEAK = (
        "reported-peak",
        Topic.LOGS,
        "The log's MFU uses a different peak from this job's",
    )
    REPORTED_VOCABULARY = (
        "reported-vocabulary",
        Topic.LOGS,
        "NeMo counted with another model's vocabulary",
    )
    LOG_OVERRIDDEN = (
        "log-overridden",
        Topic.LOGS,
        "An option overrides a different value in the log",
    )
    LOG_COUNTS_PADDING = (
        "log-counts-padding",
        Topic.LOGS,
        "The framework's token count includes padding",
    )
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
    LOG_MULTIMODAL = (
        "log-multimodal",
        Topic.LOGS,
        "The model has a vision or audio tower, whose inputs the log does not show",
    )
    LOG_LABELS_ONLY = ("log-labels-only", Topic.LOGS, "The log's rate leaves out masked prompts")
    LOG_PRECISION = ("log-precision", Topic.LOGS, "The log does not settle the matmuls' precision")
    LOG_MISREAD = (
        "log-misread",
        Topic.LOGS,
        "The model in the log's header does not give the log's own FLOP rate",
    )
    FP32_TRAINING = ("fp32-training", Topic.LOGS, "The job trains in 32 bits")
    BATCH_GROWS = (
        "batch-grows",
        Topic.LOGS,
        "The steps get much longer, so the batch size may have grown",
    )
    PARTIAL_TIMER = ("partial-timer", Topic.LOGS, "The framework times only a part of each step")
    LOG_DAMAGED = ("log-damaged", Topic.LOGS, "A compressed file is cut off, or JSON is broken")
    BAR_READ = ("bar-read", Topic.LOGS, "The speed comes only from a progress bar")
    COLUMNS_READ = ("columns-read", Topic.LOGS, "States which columns of a table gave the speed")
    STEP_TIME_INFERRED = (
        "step-time-inferred",
        Topic.LOGS,
        "The step time comes from timestamps, since the log has no batch size",
    )
    PAUSES_IN_STEPS = (
        "pauses-in-steps",
        Topic.LOGS,
        "Most log lines follow a checkpoint or an evaluation, so step times may include them",
    )
    WHOLE_RUN = ("whole-run", Topic.LOGS, "Only the Trainer's final summary has a speed")
    LINES_LEFT_OUT = (
        "lines-left-out",
        Topic.LOGS,
        "Slow log lines are left out of the steady steps, and there are no timestamps to account "
        "for them",
    )
    CLOCK_MISMATCH = (
        "clock-mismatch",
        Topic.LOGS,
        "The timestamps span less time than the logged step times add up to",
    )

    COUNTER_MISMATCH = (
        "counter-mismatch",
        Topic.COUNTERS,
        "An MFU is [far above what the hardware counters show](counters.md#the-rules)",
    )
    COUNTERS_HIGHER = (
        "counters-higher",
        Topic.COUNTERS,
        "An MFU is far below what the hardware counters show",
    )
    BUSY_NOT_COMPUTING = (
        "busy-not-computing",
        Topic.COUNTERS,
        "Kernels run nonstop, but the tensor cores are nearly idle",
    )
    THROTTLED = (
        "throttled",
        Topic.COUNTERS,
        "A device's clock is throttled by power, heat or a hardware slowdown",
    )
    COUNTERS_OTHER_DEVICE = (
        "counters-other-device",
        Topic.COUNTERS,
        "The counters are from a different kind of GPU than the job's",
    )
    SEVERAL_JOBS = (
        "several-jobs",
        Topic.COUNTERS,
        "The counters cover several jobs, and none was chosen",
    )
    COUNTER_OVER_ONE = (
        "counter-over-one",
        Topic.COUNTERS,
        "An activity reading was over 100%, and is taken as 100%",
    )
    IDLE_LEFT_OUT = (
        "idle-left-out",
        Topic.COUNTERS,
        "Idle GPUs, or idle time [around the job](counters.md#the-jobs-samples), are left out of a "
        "counter dump",
    )
    OTHER_WORK_LEFT_OUT = (
        "other-work-left-out",
        Topic.COUNTERS,
        "Work that [does not seem to be the job's](counters.md#the-jobs-samples) is left out of a "
        "counter dump",
    )
    GPUS_INFERRED = (
        "gpus-inferred",
        Topic.COUNTERS,
        "The number of GPUs in a counter dump is [inferred](counters.md#the-number-of-gpus)",
    )
    GPUS_UNNAMED = (
        "gpus-unnamed",
        Topic.COUNTERS,
        "A counter dump does not show how many GPUs it covers",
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
        "A table has too few rows, or too narrow a range of MFU, to fit power against MFU",
    )
    IDLE_ALLOCATION = (
        "idle-allocation",
        Topic.COUNTERS,
        "A job has GPUs allocated and does not use them",
    )
    PARTIAL_DATA = ("partial-data", Topic.COUNTERS, "The samples do not cover the whole time range")
    NO_JOBS = ("no-jobs", Topic.COUNTERS, "No GPU has the label that names a job")
    MFU_UNMATCHED = (
        "mfu-unmatched",
        Topic.COUNTERS,
        "No exported MFU has the label that names a job, or `--mfu-metric` does not exist",
    )

    BELOW_CEILING = (
        "below-ceiling",
        Topic.INFERENCE,
        "Inference runs far below [its ceiling](inference.md#verdicts)",
    )
    ABOVE_CEILING = (
        "above-ceiling",
        Topic.INFERENCE,
        "Inference runs above [its ceiling](inference.md#verdicts), so an input is wrong",
    )
    BATCH_TOO_SMALL = (
        "batch-too-small",
        Topic.INFERENCE,
        "A batch of one sequence is too small to judge the device",
    )
    NO_CEILING = (
        "no-ceiling",
        Topic.INFERENCE,
        "There is no ceiling, since the batch size or the memory bandwidth is not known",
    )
    IDLE_SERVER = ("idle-server", Topic.INFERENCE, "The server computed no tokens")
    IDLE_ENGINES = (
        "idle-engines",
        Topic.INFERENCE,
        "Over a fifth of a server's engines have no request",
    )
    SERVER_AWAY = ("server-away", Topic.INFERENCE, "The server did not answer for a time")
    SERVER_RESTARTED = ("server-restarted", Topic.INFERENCE, "The server's counters were reset")
    SERVER_CHANGED = (
        "server-changed",
        Topic.INFERENCE,
        "The server now has a different model or more engines",
    )

    BELOW_PUBLISHED = (
        "below-published",
        Topic.BENCHMARKS,
        "Matmuls sustain under 85% of the published rate, or memory bandwidth is under 60% of the "
        "datasheet's",
    )
    WRONG_PRODUCT = (
        "wrong-product",
        Topic.BENCHMARKS,
        "A matmul's result is wrong, so it has no rate",
    )
    BADLY_ALIGNED = (
        "badly-aligned",
        Topic.BENCHMARKS,
        "One of a model's matmul sizes is not a multiple of 16 bytes",
    )
    DRIFT = ("drift", Topic.BENCHMARKS, "The rate changed by over 3% while it was measured")
    NOISY = ("noisy", Topic.BENCHMARKS, "The rate's 95% interval is wider than ±10%")
    NOT_SATURATED = (
        "not-saturated",
        Topic.BENCHMARKS,
        "The batch search stopped while the rate was still rising",
    )
    DOES_NOT_FIT = (
        "does-not-fit",
        Topic.BENCHMARKS,
        "The workload needs more memory than the device has",
    )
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
    NO_INTERVAL = (
        "no-interval",
        Topic.COMPARING,
        "One side is a single measurement, so its noise is not known",
    )
    LOG_INCOMPLETE = ("log-incomplete", Topic.COMPARING, "A log gives a speed, but no MFU")

    MODEL_UNREAD = (
        "model-unread",
        Topic.METER,
        "The meter could not count the model. Give it to `flopsight report` later",
    )
    PEAK_UNKNOWN = (
        "peak-unknown",
        Topic.METER,
        "The meter could not identify the device. Give it to `flopsight report` later",
    )
    WORK_UNREAD = ("work-unread", Topic.METER, "A batch could not be read")
    MASK_UNREAD = ("mask-unread", Topic.METER, "A batch's mask could not be read")
    OPTION_UNREAD = (
        "option-unread",
        Topic.METER,
        "An argument of the meter could not be read, and is ignored",
    )
    FLOPS_MIXED = ("flops-mixed", Topic.METER, "Some steps gave `flops=` and others did not")
    STEP_IN_PHASE = ("step-in-phase", Topic.METER, "Steps inside a phase were left out")
    STEP_AFTER_CLOSE = (
        "step-after-close",
        Topic.METER,
        "Steps after the meter was closed were left out",
    )
    PHASE_IN_STEP = (
        "phase-in-step",
        Topic.METER,
        "A phase runs in every step, so its time counts as part of the step",
    )
    RECORD_FAILED = ("record-failed", Topic.METER, "The record could not be written")
    RECORD_UNREAD = ("record-unread", Topic.METER, "The record could not be read back")
    RUN_IN_USE = (
        "run-in-use",
        Topic.METER,
        "Another job was using the run that was to be resumed, so a new run began",
    )
    NO_OPTIMIZER = (
        "no-optimizer",
        Topic.METER,
        "The job has no torch optimizer, so each backward pass counts as a step",
    )
    NO_STEPS = ("no-steps", Topic.METER, "No step was found")
    PROFILE_MISSED = ("profile-missed", Topic.METER, "The job was too short to profile")
    PROFILE_FAILED = ("profile-failed", Topic.METER, "The profiler failed")
    PROFILE_YIELDED = (
        "profile-yielded",
        Topic.METER,
        "The job's own profiler left too few steps free for `--profile`",
    )
    SINK_FAILED = ("sink-failed", Topic.METER, "A metrics sink raised an error")
    TELEMETRY_UNREAD = (
        "telemetry-unread",
        Topic.METER,
        "NVML gave an error, so the device's clock and power are not recorded",
    )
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
# These show by other evidence that the MFU is wrong.
CONTRADICTIONS = (Code.KERNELS_ABOVE_PEAK, Code.COUNTER_MISMATCH)
