"""The accounting errors that turn a run's MFU into another figure."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from flopsight.analysis.run import Run
from flopsight.core.finding_codes import Code
from flopsight.core.measures import TOKENS
from flopsight.core.peak import A100_PEAK
from flopsight.core.quantities import short, speed

# The peaks that frameworks take for a device that they do not know.
_FALLBACK_PEAKS = {"an A100": A100_PEAK, "an H100": 989.4e12}
_SAME_PEAK_TOLERANCE = 0.01
# Parts with no 2:4-sparse peak, whose cores or dies are often counted in place of chips.
_TWO_TO_A_CHIP = ("tpu-v2", "tpu-v3", "tpu-v4", "tpu-v5p", "tpu-v7", "mi250", "trainium1")
_USUAL_DEVICE_COUNTS = tuple(2**power for power in range(1, 15))
_MOST_DEVICES_IN_A_GROUP = 4096
# The conventions whose weights' work is six times a count of parameters.
_BY_PARAMS_WITH_ATTENTION = ("palm", "nanogpt", "llm-foundry", "torchtitan")


class AccountingError(NamedTuple):
    """A mistake that multiplies an MFU by `factor`, which may depend on the convention.

    A claim has at most one error in each `term`. One that `is_rare` is tried by itself, and named
    only where no common error fits as simply.
    """

    code: Code
    term: Literal["weights", "recompute", "peak", "precision", "devices"]
    factor: Callable[[str], float]
    cause: str
    action: str
    is_rare: bool = False


def possible_errors(run: Run) -> list[AccountingError]:
    """The errors that could have been made about this run."""
    return [*_peak_errors(run), *_work_errors(run), *_device_count_errors(run)]


def _always(factor: float) -> Callable[[str], float]:
    return lambda _convention: factor


def _has_two_to_a_chip(run: Run) -> bool:
    return (run.hardware.device or "").startswith(_TWO_TO_A_CHIP)


def _peak_errors(run: Run) -> Iterator[AccountingError]:
    peak = run.hardware.peak
    assert peak
    is_sparse_peak = any(finding.code == Code.SPARSE_PEAK for finding in peak.findings)
    if is_sparse_peak or not _has_two_to_a_chip(run):
        yield AccountingError(
            Code.SPARSE_PEAK,
            "peak",
            _always(2 if is_sparse_peak else 0.5),
            "one of the two figures is divided by the 2:4-sparse peak, twice the dense one",
            "Divide by the dense peak.",
        )
    peak_16bit = run.hardware.peak_16bit_flops_per_s
    if peak_16bit:
        yield AccountingError(
            Code.CLAIM_16BIT_PEAK,
            "precision",
            _always(peak.flops_per_s / peak_16bit),
            f"{peak.dtype} work is divided by the 16-bit peak",
            "State the peak's precision beside the figure.",
        )
    for owner, fallback in _FALLBACK_PEAKS.items():
        if abs(fallback / (peak_16bit or peak.flops_per_s) - 1) > _SAME_PEAK_TOLERANCE:
            yield AccountingError(
                Code.CLAIM_OTHER_PEAK,
                "peak",
                _always(peak.flops_per_s / fallback),
                f"it is divided by {owner}'s peak of {speed(fallback)}, which frameworks fall "
                "back on for a device that they do not know",
                f"Divide by this device's own peak, {speed(peak.flops_per_s)}.",
                is_rare=fallback != A100_PEAK,
            )


def _work_errors(run: Run) -> Iterator[AccountingError]:
    model, counts, by_convention = run.model, run.flops.counts, run.flops.by_convention
    flops_per_param = (6 if model.phase == "train" else 2) * counts.get(TOKENS, 0)
    params, active = model.params or 0, model.active_params or 0
    devices = run.hardware.num_devices or 1

    def with_stated_recompute(convention: str) -> float:
        return 1 + (model.recompute_flops(convention, counts) or 0) / by_convention[convention]

    def with_every_expert(convention: str) -> float:
        return 1 + flops_per_param * (params - active) / by_convention[convention]

    def with_one_shard(convention: str) -> float:
        if convention not in _BY_PARAMS_WITH_ATTENTION:
            return 1
        return 1 - flops_per_param * active * (1 - 1 / devices) / by_convention[convention]

    if model.phase == "train":
        cause = "recomputed work is counted, which makes it HFU"
        action = "Quote MFU without recompute, or label the claim as HFU."
        for factor in (with_stated_recompute, _always(4 / 3)):
            yield AccountingError(Code.HFU_AS_MFU, "recompute", factor, cause, action)
    if params > active:
        yield AccountingError(
            Code.TOTAL_VS_ACTIVE,
            "weights",
            with_every_expert,
            f"all {short(params)} parameters are counted, though a token uses only {short(active)}",
            "Count active parameters only.",
        )
    if model.phase == "train" and devices > 1:
        yield AccountingError(
            Code.CLAIM_DEVICE_COUNT,
            "weights",
            with_one_shard,
            f"only one device's shard of the parameters is counted, 1/{devices:,} of them",
            "Count the parameters before FSDP or ZeRO shards them.",
            is_rare=True,
        )


def _device_count_errors(run: Run) -> Iterator[AccountingError]:
    """The tokens and the peak are of different numbers of devices: all, one, a node or a group."""
    devices = run.hardware.num_devices or 1

    def error(factor: float, cause: str, is_rare: bool = False) -> AccountingError:
        action = "Divide the work of all devices by the peak of all of them."
        return AccountingError(
            Code.CLAIM_DEVICE_COUNT, "devices", _always(factor), cause, action, is_rare
        )

    rare_error = partial(error, is_rare=True)
    if _has_two_to_a_chip(run):
        yield error(1 / 2, "each of a chip's two cores or dies is given the whole chip's peak")
        yield error(2, "each chip is given the peak of one of its two cores or dies")
    if devices == 1:
        # The user may have given the speed of one device of a larger job.
        for n in _USUAL_DEVICE_COUNTS:
            yield rare_error(n, f"the tokens of {n:,} devices are divided by the peak of one")
            yield rare_error(1 / n, f"one device's tokens are divided by the peak of {n:,}")
        return
    yield error(devices, f"the tokens of all {devices:,} devices are divided by the peak of one")
    yield error(1 / devices, f"one device's tokens are divided by the peak of all {devices:,}")
    for n in range(2, min(devices, _MOST_DEVICES_IN_A_GROUP + 1)):
        if devices % n == 0:
            counted = f"{devices // n:,} of the {devices:,} devices"
            yield rare_error(
                n,
                f"the peak covers only {counted}, or each token is counted {n:,} times, once by "
                "each rank that shares one model",
            )
            yield rare_error(1 / n, f"only the tokens of {counted} are counted")
