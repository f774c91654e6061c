"""What makes a layout impossible, whatever the memory."""

from flopsight.core.errors import InputError
from flopsight.core.layout import JobSetup
from flopsight.core.quantities import plural
from flopsight.core.shape import TransformerShape

# The embedding, the head and the loss can each fill a chunk of a pipeline, with no layer in it.
_CHUNKS_WITHOUT_LAYERS = 3
# nanotron may leave whole stages with none.
_NANOTRON_EMPTY_STAGES = 4


def check_setup(
    setup: JobSetup,
    shape: TransformerShape | None,
    *,
    num_devices: int | None,
    seq_len: int | None,
    global_batch: int | None,
) -> None:
    """Raise `InputError` if what is given of a layout breaks a constraint. None is not known."""
    reason = _pipeline_conflict(setup)
    if shape:
        reason = reason or _model_conflict(setup, shape)
    if setup.cp and setup.cp > 1 and seq_len and seq_len % (2 * setup.cp):
        reason = reason or (
            f"--cp {setup.cp} cuts a sequence into {2 * setup.cp} equal parts, two for each rank, "
            f"and {seq_len:,} tokens do not divide evenly. Change --cp or --seq-len."
        )
    pieces = (setup.tp or 1) * (setup.cp or 1)
    if setup.sequence_parallel and seq_len and seq_len % pieces:
        reason = reason or (
            f"sequence parallelism cuts a sequence into {pieces} equal parts, and {seq_len:,} "
            "tokens do not divide evenly. Change --seq-len, or give --no-sequence-parallel."
        )
    if num_devices:
        reason = reason or _device_conflict(setup, num_devices, global_batch)
    if reason:
        raise InputError(reason)


def splits_heads(shape: TransformerShape, tp: int) -> bool:
    """Whether each rank gets whole heads. Ranks may share a KV head, each with its own copy."""
    attention = shape.attention
    if attention is None:
        return shape.hidden % tp == 0
    shares_kv_heads = attention.kv_heads % tp == 0 or tp % attention.kv_heads == 0
    return attention.heads % tp == 0 and shares_kv_heads


def _pipeline_conflict(setup: JobSetup) -> str | None:
    is_interleaved = (setup.vpp or 1) > 1 or setup.schedule == "interleaved"
    if is_interleaved and setup.pp == 1:
        return "chunks are interleaved only in a pipeline. Give --pp over 1, or leave out --vpp."
    if setup.vpp and setup.schedule and (setup.vpp > 1) != (setup.schedule == "interleaved"):
        return (
            f"--schedule {setup.schedule} cannot have --vpp {setup.vpp}: only the interleaved "
            "schedule has several chunks on a stage. Leave out one."
        )
    if (setup.zero or 0) > 1 and (setup.pp or 1) > 1 and "deepspeed" in (setup.framework or ""):
        return f"DeepSpeed's pipelines refuse --zero {setup.zero}. Give --zero 1, or --pp 1."
    return None


def _model_conflict(setup: JobSetup, shape: TransformerShape) -> str | None:
    tp, pp, vpp, ep = setup.tp or 1, setup.pp or 1, setup.vpp or 1, setup.ep or 1
    if not splits_heads(shape, tp):
        sizes = f"width of {shape.hidden:,}"
        if attention := shape.attention:
            sizes = f"{attention.heads} attention heads and {attention.kv_heads} KV heads"
        return f"--tp {tp} does not divide the model's {sizes}. Choose a --tp that does."
    most_stages = shape.layers + (_NANOTRON_EMPTY_STAGES if setup.framework == "nanotron" else 0)
    if pp > most_stages:
        return f"--pp {pp} is more stages than the model's {shape.layers} layers. Lower it."
    if vpp > 1 and max(2, pp) * vpp > shape.layers + _CHUNKS_WITHOUT_LAYERS:
        return (
            f"--vpp {vpp} on {max(2, pp)} stages is more chunks than the model's {shape.layers} "
            "layers. Lower --vpp or --pp."
        )
    if ep > 1 and shape.experts is None:
        return f"--ep {ep} spreads experts, and the model has none. Leave it out."
    if shape.experts and shape.experts.copies % ep:
        return (
            f"--ep {ep} does not divide the model's {shape.experts.copies} experts. Choose an "
            "--ep that does."
        )
    return None


def _device_conflict(setup: JobSetup, num_devices: int, global_batch: int | None) -> str | None:
    tp, pp, cp, ep = setup.tp or 1, setup.pp or 1, setup.cp or 1, setup.ep or 1
    if num_devices % (tp * pp * cp):
        degrees = {"--tp": tp, "--pp": pp, "--cp": cp}
        given = " × ".join(f"{flag} {size}" for flag, size in degrees.items() if size > 1)
        return (
            f"{given} needs a multiple of {tp * pp * cp:,} devices, and the job has "
            f"{num_devices:,}. Change a degree, or --num-devices."
        )
    if (num_devices // pp) % ep:
        return (
            f"--ep {ep} does not divide the {plural(num_devices // pp, 'device')} of a pipeline "
            "stage. Lower --ep or --pp."
        )
    if not global_batch:
        return None
    micro_batch = setup.micro_batch or 1
    # A degree that is not given may still make the replicas fewer.
    dp = num_devices // (tp * pp * cp) if setup.tp and setup.pp and setup.cp else 1
    if global_batch % (dp * micro_batch):
        return batch_conflict(global_batch, dp, micro_batch)
    return None


def batch_conflict(global_batch: int, dp: int, micro_batch: int) -> str:
    return (
        f"a global batch of {global_batch:,} does not divide among "
        f"{plural(dp, 'data-parallel replica')} in micro-batches of {micro_batch:,}. Make "
        f"--global-batch a multiple of {dp * micro_batch:,}, or change the layout."
    )
