"""The lines of DeepSpeed's throughput timer and pipeline engine. Both count all ranks' samples."""

from dataclasses import replace
from math import prod

from flopsight.core.finding_codes import Code
from flopsight.core.layout import AttentionKernel, JobSetup
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import NUMBER, TIMESTAMP, LineField, LogFormat

COUNTS_PADDING = Code.LOG_COUNTS_PADDING.info(
    message="This log counts tokens with their padding. If batches are padded, the true MFU is "
    "lower by that share.",
    action="`flopsight run` counts the real tokens.",
)


TRAINERS_BATCH = r"distributed & accumulation\) = ([\d,]+)"
# The degrees of tensor and sequence parallelism, by the names of accelerate, ms-swift and axolotl.
_DEGREES = (
    ("tp_size", "autotp_size", "tensor_parallel_size"),
    (
        "cp_size",
        "sp_size",
        "sequence_parallel_size",
        "sequence_parallel_degree",
        "context_parallel_size",
    ),
)
_ATTENTION_KERNELS: dict[str, AttentionKernel] = {
    "eager": "eager",
    "flash_attention_2": "flash2",
    "flash_attention_3": "flash3",
    "flash_attention_4": "flash4",
}


def ranks_with_one_batch(header: LogHeader) -> int:
    """How many ranks work on the same samples. vLLM's engine has such degrees of its own."""
    if header.flag("use_vllm"):
        return 1
    return prod(max(header.size(key) or 1 for key in keys) for keys in _DEGREES)


def describe(header: LogHeader) -> LoggedSettings:
    dtype_flags = {"bf16": "bfloat16_enabled", "fp16": "fp16_enabled"}
    device_batch = header.size("per_device_train_batch_size", "per_device_training_batch_size")
    accumulation = header.size("gradient_accumulation_steps") or 1
    shared_by = ranks_with_one_batch(header)
    return LoggedSettings(
        device_sequences=device_batch * accumulation / shared_by if device_batch else None,
        devices=header.find_int(r"dist_world_size=(\d+)", r"\]   world_size \.+ (\d+)"),
        dtype=next((name for name, key in dtype_flags.items() if header.flag(key)), None),
        seq_len=header.size("max_seq_len"),
        sequences=header.size("train_batch_size") or header.find_int(TRAINERS_BATCH),
        micro_batch=header.size("train_micro_batch_size_per_gpu") or device_batch,
        setup=_setup(header),
    )


def _setup(header: LogHeader) -> JobSetup | None:
    """DeepSpeed's stage, and the options of the Hugging Face Trainer that run with it or alone."""
    stage = (
        header.value("zero_optimization_stage") or header.find_text(r"--zero_stage[ =](\d)") or ""
    )
    sharding = (header.value("fsdp") or "").lower()
    zero = int(stage) if stage in ("0", "1", "2", "3") else None
    if "shard" in sharding and "no_shard" not in sharding:
        zero = 2 if "grad_op" in sharding else 3
    kernel = header.value("attn_implementation", "_attn_implementation") or ""
    setup = JobSetup(
        zero=zero,
        framework="deepspeed" if stage else None,
        attention=_ATTENTION_KERNELS.get(kernel),
        fused_kernels=any(map(header.flag, ("use_liger_kernel", "torch_compile"))) or None,
    )
    return None if setup == JobSetup() else setup


def _describe_pipeline(header: LogHeader) -> LoggedSettings:
    """The pipeline engine's `world_size` is that of one stage."""
    return replace(describe(header), devices=None)


TIMER = LogFormat(
    name="DeepSpeed",
    marker="SamplesPerSec=",
    fields=(
        LineField("step", r"global_step=(\d{1,15})"),
        LineField("step", r"\d/(\d{1,15}), \w{0,10}SamplesPerSec"),
        LineField("sequences_per_s", rf"CurrSamplesPerSec={NUMBER}"),
        LineField("mean_sequences_per_s", rf", SamplesPerSec={NUMBER}"),
        TIMESTAMP,
    ),
    requires=("step",),
    describe=describe,
    start_texts=("DeepSpeed info: version",),
    evaluation_texts=("{'eval_", "***** Evaluating"),
    checkpoint_texts=("Saving model checkpoint", "[Torch] Checkpoint ", "[Torch] Saving "),
    # The Trainer's lines, and those of DeepSpeed-Chat's RLHF.
    metrics_texts=("'loss': ", "Generate time", "Average reward score"),
    has_partial_timer=True,
    findings=(COUNTS_PADDING,),
)
PIPELINE = LogFormat(
    name="DeepSpeed",
    marker=" iter time (s): ",
    fields=(
        LineField("step", r"steps: (\d{1,15})"),
        LineField("step_s", rf"iter time \(s\): {NUMBER}"),
        LineField("sequences_per_s", rf"samples/sec: {NUMBER}"),
        TIMESTAMP,
    ),
    requires=("step", "step_s"),
    describe=_describe_pipeline,
    start_texts=TIMER.start_texts,
    checkpoint_texts=TIMER.checkpoint_texts,
    findings=TIMER.findings,
)
