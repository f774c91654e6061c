"""A run as the planner sees it: its job, and its own layout or else the best one."""

from contextlib import suppress
from math import ceil, log2
from typing import NamedTuple

from flopsight.analysis.run import Run
from flopsight.core.errors import InputError
from flopsight.core.layout import RECOMPUTE_WORDS, JobSetup, ParallelLayout
from flopsight.core.ledger import Ledger
from flopsight.core.measures import TOKENS
from flopsight.core.quantities import plural, short
from flopsight.core.shape import TransformerShape
from flopsight.hardware.catalogue import built_in_by_alias, catalogue, find
from flopsight.hardware.device import Device
from flopsight.planner.constraints import check_setup
from flopsight.planner.job import MOST_DEVICES, TrainingJob, describe_job
from flopsight.planner.search import LayoutSearch, Trial
from flopsight.planner.usual_shape import flops_per_token, usual_shape, with_adapters

USUAL_SEQ_LEN = 4096
_USUAL_STEP_TOKENS = 2**22
# An MoE that is known by its active parameters alone is taken to have this many times more.
_USUAL_SPARSITY = 10
_MOST_ADAPTER_SHARE = 0.1
# A traced model is a usual transformer if a token costs between these multiples of one's.
_LEAST_WORK, _MOST_WORK = 0.5, 3
# Adam's state, and the share of each device's memory that a comfortable job gives it.
_STATE_BYTES, _STATE_SHARE = 16, 0.25
_MOST_BATCH_ROUNDING = 1.25


class PlannedRun(NamedTuple):
    """`trial` is of the layout that the run is judged by.

    `flops_per_token` is what one position of a batch adds to the run's own count, in the headline's
    convention. With work beside the trained model, such as a teacher's, the run does `extra_work`
    times that, which is taken to go at the same rate.
    """

    job: TrainingJob
    setup: JobSetup
    trial: Trial
    is_layout_known: bool
    is_shape_assumed: bool
    flops_per_token: float
    extra_work: float
    assumptions: tuple[str, ...]

    def mfu_at(self, step_s: float, peak_flops_per_s: float) -> float:
        return self.job.mfu(self.flops_per_token, step_s, peak_flops_per_s)


def find_device(run: Run) -> Device | None:
    """The catalogue's entry for the run's accelerator."""
    name = run.hardware.device
    if name and name != "cpu":
        with suppress(InputError):
            listed = built_in_by_alias(name, run.devices_file)
            return listed or find(name, catalogue(run.devices_file))
    return None


def plan_run(run: Run) -> PlannedRun:
    """`InputError` has the reason if it is not training of a transformer on a known accelerator."""
    device, dtype = _accelerator(run)
    tokens, model_flops = run.flops.counts.get(TOKENS), run.flops.model_flops
    if run.model.phase not in ("train", "unknown") or _generates(run):
        raise InputError(
            "a plan covers only plain training, but this run generates or serves. For inference, "
            "use `flopsight roofline`."
        )
    shape = _as_trained(run.model.shape, run.model) if run.model.shape else shape_by_size(run.model)
    if not (shape and tokens and model_flops and run.model.phase == "train"):
        raise InputError(
            "the evidence does not show a transformer and its batch. Give --model, --seq-len and "
            "--global-batch."
        )
    assumptions = [] if run.model.shape else [assumed_shape(shape)]
    # The device works on the padding too.
    seq_len = round((run.seq_len or 0) / (1 - (run.speed.padding_share or 0))) or USUAL_SEQ_LEN
    if not run.seq_len:
        assumptions.append(f"sequences of {seq_len:,} tokens")
    work_over_shape = run.flops.by_convention.get("exact", 0) / tokens
    work_over_shape /= flops_per_token(shape, round(run.seq_len or seq_len) or 1)
    if run.model.shape is None and work_over_shape and not _is_transformer(run, work_over_shape):
        raise InputError(
            "a plan covers one transformer, but this run trains another kind of model. For a rough "
            "plan, give the model's size with --params in place of the run."
        )

    num_devices = run.hardware.num_devices or run.setup.replica_devices
    batch = run.speed.global_batch or (run.speed.tokens_per_step or 0) / seq_len
    if not batch:
        batch = usual_batch(seq_len, num_devices, run.setup)
        assumptions.append(f"steps of {short(batch * seq_len)} tokens")
    job = describe_job(
        shape,
        device,
        run.setup,
        dtype=dtype,
        seq_len=seq_len,
        global_batch=whole_batch(batch),
        num_devices=num_devices,
    )
    dividing = _with_dividing_batch(run, _with_known_rates(run, job))
    if dividing.global_batch != job.global_batch:
        assumptions.append(
            f"a batch of {dividing.global_batch:,}, which divides evenly in this layout"
        )
    job, trial = _find_layout(run, dividing)
    is_own_size = job.num_devices == num_devices
    if not is_own_size:
        assumptions.append(
            f"the same speed per device on {job.num_devices:,} devices, where the model fits"
        )
    is_layout_known = is_own_size and _is_layout_known(job, run.setup)
    if is_layout_known:
        assumptions += _guessed_choices(run.setup, trial.layout)
    return PlannedRun(
        job=job,
        setup=run.setup,
        trial=trial,
        is_layout_known=is_layout_known,
        is_shape_assumed=run.model.shape is None,
        flops_per_token=model_flops / tokens / max(1, work_over_shape),
        extra_work=max(1, work_over_shape),
        assumptions=tuple(assumptions),
    )


def _accelerator(run: Run) -> tuple[Device, str]:
    """The device, and the dtype of most of its matmuls."""
    device = find_device(run)
    dtype = (run.hardware.dtype or "").partition("+")[0]
    if not (device and dtype in device.peak_flops_per_s):
        raise InputError(
            "a plan is for accelerators, but the run was on a CPU or an unknown device. Give the "
            "model and --device in place of the run."
        )
    return device, dtype


def _with_known_rates(run: Run, job: TrainingJob) -> TrainingJob:
    peak = run.hardware.peak
    if peak and peak.basis == "user":
        job = job.under_peak(peak.flops_per_s)
    if run.benchmarks:
        from flopsight.analysis.benchmark_findings import with_benchmarks

        job = with_benchmarks(job, run.benchmarks)
    return job


def shape_by_size(model: Ledger) -> TransformerShape | None:
    """A usual transformer with the model's parameters, if those are known."""
    active = model.active_params or model.params
    if not active:
        return None
    params = model.params or _USUAL_SPARSITY * active
    return _as_trained(usual_shape(params, active), model)


def _as_trained(shape: TransformerShape, model: Ledger) -> TransformerShape:
    """A live job shows how many weights it trains, and not which. Very few are adapters."""
    trainable = model.trainable_params
    says_what_trains = shape.lora_rank or any(kind.is_frozen for kind in shape.kinds)
    if says_what_trains or not trainable or trainable > _MOST_ADAPTER_SHARE * (model.params or 0):
        return shape
    return with_adapters(shape, trainable)


def assumed_shape(shape: TransformerShape) -> str:
    return f"a transformer with {plural(shape.layers, 'layer')} of width {shape.hidden:,}"


def usual_batch(seq_len: int, num_devices: int, setup: JobSetup) -> int:
    """About 4M tokens, in whole micro-batches for each device."""
    unit = num_devices * (setup.micro_batch or 1) // (setup.cp or 1) or 1
    return unit * max(1, round(_USUAL_STEP_TOKENS / seq_len / unit))


def _generates(run: Run) -> bool:
    """Whether a step generates, which goes at the pace of memory and not of training."""
    components = run.recorded.components if run.recorded else ()
    return run.has_generation or any(each.role == "generation" for each in components)


def _is_transformer(run: Run, work_over_shape: float) -> bool:
    has_attention = "attention_core" in run.flops.share_by_group
    return has_attention and _LEAST_WORK < work_over_shape < _MOST_WORK


def whole_batch(batch: float) -> int:
    """A batch that is no whole number comes from rounded tokens, so it gets three binary digits."""
    if abs(batch - round(batch)) < 1e-3 or batch < 8:
        return max(1, round(batch))
    unit = 1 << (int(log2(batch)) - 2)
    return unit * round(batch / unit)


def _is_layout_known(job: TrainingJob, setup: JobSetup) -> bool:
    is_split_known = bool(setup.tp or setup.pp) or not job.framework.degrees or job.num_devices == 1
    return bool(setup.micro_batch) and is_split_known


def _guessed_choices(setup: JobSetup, layout: ParallelLayout) -> list[str]:
    """What the search chose of a layout that is otherwise known."""
    guessed = []
    if setup.zero is None and layout.dp * layout.cp > 1:
        guessed.append(f"ZeRO-{layout.zero}" if layout.zero else "no ZeRO")
    if setup.recompute is None:
        guessed.append(RECOMPUTE_WORDS[layout.recompute])
    return guessed


def _with_dividing_batch(run: Run, job: TrainingJob) -> TrainingJob:
    """A batch that is a mean, or is from a count of tokens, is rounded up until a layout has it."""
    setup = run.setup
    check_setup(setup, job.shape, num_devices=job.num_devices, seq_len=None, global_batch=None)
    search = LayoutSearch(job, setup)
    if search.has_layouts():
        return job
    unit = job.num_devices // setup.replica_devices * (setup.micro_batch or 1)
    if (setup.vpp or 1) > 1:
        unit *= setup.pp or 1
    rounded = job._replace(global_batch=unit * ceil(job.global_batch / unit))
    is_typed = run.speed_source == "typed" and run.speed.global_batch == job.global_batch
    is_far = rounded.global_batch > _MOST_BATCH_ROUNDING * job.global_batch
    if (is_typed and is_far) or not LayoutSearch(rounded, setup).has_layouts():
        raise InputError(search.why_no_layout())
    return rounded


def _find_layout(run: Run, job: TrainingJob) -> tuple[TrainingJob, Trial]:
    """The fastest layout that agrees with what is known of the run, and the job that it is of."""
    search = LayoutSearch(job, run.setup)
    if trial := search.fastest():
        return job, trial
    # People quote a speed for each device, of a model that one device could not train.
    if run.speed_source == "typed" or run.hardware.num_devices is None:
        larger = _with_room(job, run.model)
        if trial := LayoutSearch(larger, run.setup).fastest():
            return larger, trial
    # It ran, so it saves memory in some way that is not modelled, such as offloading.
    trial = search.smallest()
    assert trial
    return job, trial


def _with_room(job: TrainingJob, model: Ledger) -> TrainingJob:
    """The same work for each device, on enough of them to hold the model with ease."""
    params = model.params or _USUAL_SPARSITY * (model.active_params or 0)
    state_bytes = params * (2 if job.shape.lora_rank else _STATE_BYTES)
    needed = state_bytes / (_STATE_SHARE * (job.chip.capacity_bytes or state_bytes))
    factor = 1 << max(1, ceil(log2(min(needed, MOST_DEVICES) / job.num_devices)))
    return job._replace(
        num_devices=factor * job.num_devices, global_batch=factor * job.global_batch
    )
