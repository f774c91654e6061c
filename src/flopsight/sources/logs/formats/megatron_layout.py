"""The parallel layout and the kernels that Megatron-LM prints, as do its forks and GPT-NeoX."""

from flopsight.core.layout import AttentionKernel, JobSetup, RecomputePolicy
from flopsight.sources.logs.header import LogHeader


def read_setup(header: LogHeader) -> JobSetup | None:
    """A degree that is not printed beside tensor parallelism's is newer than the release."""
    tp = header.size("tensor_model_parallel_size", "model_parallel_size")
    if tp is None:
        return None
    is_graphed = header.flag("enable_cuda_graph") or header.value("cuda_graph_impl") not in (
        None,
        "none",
    )
    return JobSetup(
        tp=tp,
        pp=header.size("pipeline_model_parallel_size", "pipe_parallel_size") or 1,
        vpp=header.size("virtual_pipeline_model_parallel_size") or 1,
        cp=header.size("context_parallel_size") or 1,
        ep=header.size("expert_model_parallel_size", "moe_expert_parallel_size") or 1,
        zero=_zero_stage(header),
        recompute=_partial_recompute(header),
        recomputed_layers=header.size("recompute_num_layers", "activations_checkpoint_num_layers"),
        sequence_parallel=bool(header.flag("sequence_parallel")),
        framework=_framework(header),
        attention=_attention(header),
        tp_overlap=header.flag("tp_comm_overlap", "ub_tp_comm_overlap"),
        dp_overlap=header.flag("overlap_grad_reduce"),
        cuda_graphs=is_graphed or None,
    )


def _is_old(header: LogHeader) -> bool:
    """Whether it prints all its arguments, and is from before Transformer Engine was a choice."""
    has_choice = header.mentions("transformer_impl", "transformer_engine", "attention_backend")
    return header.mentions("bias_dropout_fusion") and not has_choice


def _framework(header: LogHeader) -> str | None:
    if header.flag("deepspeed"):
        return "megatron-deepspeed"
    return "megatron-lm-2022" if _is_old(header) else None


def _zero_stage(header: LogHeader) -> int | None:
    if header.flag("deepspeed") and header.mentions("zero_stage"):
        # Its default is printed as 1.0.
        stage = (header.value("zero_stage") or "0")[0]
        return int(stage) if stage in "0123" else None
    if any(map(header.flag, ("use_megatron_fsdp", "use_torch_fsdp2", "use_custom_fsdp"))):
        return 3
    is_distributed = header.flag("use_distributed_optimizer")
    return None if is_distributed is None else int(is_distributed)


def _partial_recompute(header: LogHeader) -> RecomputePolicy | None:
    """The policies that `LoggedSettings.recompute` calls unknown."""
    kind = header.value("recompute_granularity", "activations_checkpoint_granularity")
    method = header.value("recompute_method", "activations_checkpoint_method")
    if kind == "full" and method == "block":
        return "layers"
    modules = (header.value("recompute_modules") or "core_attn").strip("[]'\" ")
    return "modules" if kind == "selective" and modules != "core_attn" else None


def _attention(header: LogHeader) -> AttentionKernel | None:
    backend = (header.value("attention_backend") or "").rpartition(".")[2]
    if backend == "unfused":
        return "fused-softmax"
    uses_flash = any(map(header.flag, ("use_flash_attn", "use_flash_attn_v2")))
    if uses_flash or "flash" in (header.value("attention_config") or ""):
        # Transformer Engine picks its own kernel, whatever the switch says.
        return None if header.value("transformer_impl") == "transformer_engine" else "flash2"
    return "fused-softmax" if header.value("transformer_impl") == "local" else None
