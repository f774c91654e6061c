"""Counting a job that its log shows to train only some weights: adapters, or a part of the model.

In the formulas, a token's FLOPs in full training are `forward + input_grad + weight_grad`, and
each of the three is about 2 for every weight.
"""

from contextlib import suppress
from dataclasses import replace

from flopsight.analysis.logged_work import LoggedWork, pass_flops, uncertainty_finding
from flopsight.api.given_model import GivenModel
from flopsight.api.logs.doubtful_signs import with_doubtful_frozen_weights
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import short
from flopsight.core.workload import ALL_LINEAR, Workload
from flopsight.counting.flop_totals import Bounds
from flopsight.sources.logs.log import LoggedSettings

# A model with no fewer of its weights trained counts as trained in full.
_FULL_SHARE = 0.97
_USUAL_TARGETS = (
    (ALL_LINEAR,),
    ("q_proj", "v_proj"),
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj", "down_proj"),
)
_USUAL_RANK, _HIGHEST_RANK = 8, 256
# Adapters of rank 1 to 256 lie between these shares of a model. A classifier's head is smaller.
_LEAST_ADAPTER_SHARE, _MOST_ADAPTER_SHARE = 1e-5, 0.1
_MOST_QUANTISED_SHARE = 0.75
# Two sizes of a model are the same within this share of the trainable count.
_SAME_COUNT_TOLERANCE = 0.05
# Adapters of an unknown size are taken to be at most this share of the model.
_LIKELY_ADAPTER_SHARE = 0.015
# ms-swift prints its counts to the nearest hundred.
_COUNT_ROUNDING = 50
_SHARD_TOLERANCE, _HALF_TOLERANCE = 0.005, 1e-7
_ASK_FOR_LORA = "If the job's adapters differ, give --lora-rank and --lora-targets."


def with_frozen_weights(
    full: LoggedWork,
    model: GivenModel,
    workload: Workload,
    settings: LoggedSettings,
    devices: int | None,
) -> LoggedWork:
    """The work of the job, given that of training every weight."""
    work = _count_by_signs(full, model, workload, settings, devices)
    if settings.doubtful_signs is None or settings.trainable_params:
        return work
    with_doubtful = settings.with_fallback(settings.doubtful_signs)
    if_frozen = _count_by_signs(full, model, workload, with_doubtful, devices)
    return with_doubtful_frozen_weights(work, if_frozen)


def _count_by_signs(
    full: LoggedWork,
    model: GivenModel,
    workload: Workload,
    settings: LoggedSettings,
    devices: int | None,
) -> LoggedWork:
    params = full.ledger.params or full.ledger.active_params or 0
    trainable = settings.trainable_params
    if settings.lora and not trainable and (settings.params or 0) > params and model.has_layers:
        trainable = (settings.params or 0) - params
    if trainable:
        settings = replace(settings, lora=_has_adapters(settings, trainable, params))
        is_full = trainable >= _FULL_SHARE * params
        if is_full or (not settings.lora and _is_one_shard(trainable, params, devices)):
            return full
    elif settings.trains_some_layers:
        return _bound_frozen_weights(full, None, params)
    elif settings.lora is None and settings.lora_rank:
        return _bound_possible_adapters(full)
    elif not settings.lora:
        return full

    if settings.trains_some_layers or settings.lora is False:
        return _bound_frozen_weights(full, trainable, params)
    if settings.lora is None and not _fits_logged_rank(full, model, workload, settings):
        # A count alone cannot tell. Llama 3 8B's last attention is as large as adapters of rank 16.
        may_be_adapters = (trainable or 0) < _MOST_ADAPTER_SHARE * params
        return _bound_frozen_weights(full, trainable, params, may_be_adapters=may_be_adapters)
    if full.is_itemised and (work := _count_adapters(full, model, workload, settings, trainable)):
        return work
    return _bound_adapters(full, trainable or _LIKELY_ADAPTER_SHARE * params)


def _has_adapters(settings: LoggedSettings, trainable: int, params: int) -> bool | None:
    """Adapters add to the count of all parameters, and the model's own weights do not."""
    if settings.lora is not None or settings.all_params is None:
        return settings.lora
    tolerance = _SAME_COUNT_TOLERANCE * trainable
    if abs(settings.all_params - params) <= tolerance:
        return False
    is_added = abs(settings.all_params - trainable - params) <= tolerance
    # 4-bit weights count half, and cannot be trained themselves.
    is_quantised = settings.all_params - trainable < _MOST_QUANTISED_SHARE * params
    is_adapter_sized = _LEAST_ADAPTER_SHARE < trainable / params < _MOST_ADAPTER_SHARE
    return True if (is_added or is_quantised) and (is_adapter_sized or settings.lora_rank) else None


def _is_one_shard(trainable: int, params: int, devices: int | None) -> bool:
    """Under FSDP, the Trainer counts only its own rank's share of the parameters."""
    shards = round(params / trainable)
    # The top half of a model is very nearly half of its parameters.
    tolerance = _HALF_TOLERANCE if shards == 2 else _SHARD_TOLERANCE
    is_even_share = abs(params / trainable / shards - 1) < tolerance
    return is_even_share and shards > 1 and (devices or 1) % shards == 0


def _fits_logged_rank(
    full: LoggedWork, model: GivenModel, workload: Workload, settings: LoggedSettings
) -> bool:
    """Whether adapters of the rank that the log prints give its trainable count."""
    if not (full.is_itemised and settings.lora_rank and settings.trainable_params):
        return False
    sizes = _adapter_sizes(model, workload, settings)
    fits = _settings_that_fit(sizes, settings.trainable_params, settings.lora_rank)
    return any(rank == settings.lora_rank for _, rank in fits)


def _count_adapters(
    full: LoggedWork,
    model: GivenModel,
    workload: Workload,
    settings: LoggedSettings,
    trainable: int | None,
) -> LoggedWork | None:
    """The count with adapters, of the rank and the targets that give the trainable count."""
    sizes = _adapter_sizes(model, workload, settings)
    fits = _settings_that_fit(sizes, trainable or 0, settings.lora_rank)
    if fits:
        targets, rank = fits[0]
    elif sizes:
        targets, size = next(iter(sizes.items()))
        rank = settings.lora_rank or _USUAL_RANK
        rank = max(1, min(rank, trainable // size)) if trainable else rank
    else:
        return None

    ledger = model.ledger(replace(workload, lora_rank=rank, lora_targets=targets))
    other_params = 0.0
    if not fits and trainable:
        other_params = max(0, trainable - (ledger.trainable_params or 0))
    elif not (fits or settings.lora_rank):
        other_params = _LIKELY_ADAPTER_SHARE * (ledger.active_params or 0)
    work = replace(
        full, ledger=replace(ledger, trainable_params=trainable or ledger.trainable_params)
    )
    bounds = _bounds_of_other_weights(work, model, other_params)
    message = (
        f"The log shows that the job trains adapters, so it is counted as LoRA of rank {rank} on "
        f"{', '.join(targets)}, with no gradients for the frozen weights."
    )
    if other_params and trainable:
        message += f" The log counts {short(round(other_params))} more trainable parameters."
    return work.with_uncertainty(
        bounds, uncertainty_finding(Code.LOG_LORA, bounds, message, _ASK_FOR_LORA)
    )


def _settings_that_fit(
    sizes: dict[tuple[str, ...], int], trainable: int, logged_rank: int | None
) -> list[tuple[tuple[str, ...], int]]:
    """The targets and ranks that give the trainable count, those with the log's rank first."""
    fits = []
    for targets, size in sizes.items():
        rank = round(trainable / size)
        if 1 <= rank <= _HIGHEST_RANK and abs(rank * size - trainable) <= _COUNT_ROUNDING:
            fits.append((targets, rank))
    return sorted(fits, key=lambda fit: fit[1] != logged_rank)


def _adapter_sizes(
    model: GivenModel, workload: Workload, settings: LoggedSettings
) -> dict[tuple[str, ...], int]:
    """The parameters of adapters of rank 1, for the log's own targets and for the usual ones."""
    # A model that no config reader covers is traced for each count, which is slow.
    usual = _USUAL_TARGETS if model.architecture else _USUAL_TARGETS[:1]
    sizes = {}
    for targets in filter(None, (settings.lora_targets, *usual)):
        with suppress(InputError):
            ledger = model.ledger(replace(workload, lora_rank=1, lora_targets=targets))
            if ledger.trainable_params:
                sizes[targets] = ledger.trainable_params
    return sizes


def _bounds_of_other_weights(work: LoggedWork, model: GivenModel, params: float) -> Bounds | None:
    """Further trainable weights cost up to 6 FLOPs each. The embeddings and the head cost less."""
    if not params:
        return None
    flops = 6 * params
    if model.architecture:
        head_params = model.architecture.vocab * model.architecture.hidden
        if params in (head_params, 2 * head_params):
            flops = 2 * head_params
    return 1, 1 + flops / sum(pass_flops(work))


def _bound_adapters(full: LoggedWork, adapter_params: float) -> LoggedWork:
    """Adapters in a model whose layers are not counted one by one."""
    forward, input_grad, weight_grad = pass_flops(full)
    total = forward + input_grad + weight_grad
    bounds = (forward + input_grad) / total, (forward + input_grad + 6 * adapter_params) / total
    finding = Code.LOG_LORA.warning(
        message="The log shows that the job trains adapters, which is about two thirds of the work "
        "of training every weight.",
        action="For a single figure in place of a range, give --model and --seq-len.",
    )
    return full.with_uncertainty(bounds, finding)


def _bound_possible_adapters(full: LoggedWork) -> LoggedWork:
    passes = pass_flops(full)
    finding = Code.LOG_LORA.warning(
        message="The log has a LoRA rank, but does not say whether the job uses it. With adapters, "
        "the range's lower end is the MFU.",
        action="Give --lora-rank, or --frozen-layers 0 if every weight is trained.",
    )
    return full.with_uncertainty((1 - passes.weight_grad / sum(passes), 1), finding)


def _bound_frozen_weights(
    full: LoggedWork, printed: int | None, params: int, *, may_be_adapters: bool = False
) -> LoggedWork:
    """The backward pass stops early if the top layers are trained, and not if the bottom are."""
    trainable = printed or 0
    how_many = short(printed) if printed else "only some"
    forward, input_grad, weight_grad = pass_flops(full)
    total = forward + input_grad + weight_grad
    visited = trainable * (full.ledger.active_params or params) / params
    # A trained weight costs 2 FLOPs for its own gradient, and 2 for its input's.
    least_of_top = 4 * visited
    least_of_bottom = input_grad + max(0, weight_grad - 2 * (params - trainable))
    least = forward + min(least_of_top, least_of_bottom)
    # An adapter's weight adds to the forward pass and to the inputs' gradients too.
    most_per_weight = 6 if may_be_adapters else 2
    most = min(total, forward + input_grad + most_per_weight * trainable) if printed else total
    bounds = least / total, most / total
    finding = uncertainty_finding(
        Code.LOG_FROZEN,
        bounds,
        f"The log says that {how_many} of the {short(params)} parameters are trained, but not "
        "which. That decides how much of the backward pass runs.",
        "Give --frozen-layers, or --lora-rank and --lora-targets.",
    )
    work = replace(full, ledger=replace(full.ledger, trainable_params=printed))
    return work.with_uncertainty(bounds, finding)
