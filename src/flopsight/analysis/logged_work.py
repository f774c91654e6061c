"""The work of a logged job's step, and the bounds on it where the log does not say enough."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import FORWARD, INPUT_GRAD, WEIGHT_GRAD, Ledger, apply_rates
from flopsight.core.measures import TOKENS, Counts
from flopsight.counting.flop_totals import Bounds, is_too_wide
from flopsight.sources.logs.runs import LoggedRun

_MEASURE_IT = (
    "`flopsight run` counts every pass that a step makes. If a step is one plain pass over text, "
    "give --plain-steps."
)


@dataclass(frozen=True, kw_only=True)
class LoggedWork:
    """A count, the measures of a `sample` of sequences like the job's, and its uncertainty."""

    ledger: Ledger
    sample: Counts
    bounds: Bounds | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def is_itemised(self) -> bool:
        """Whether it is counted layer by layer, and not by a rule of thumb."""
        return self.ledger.flops("exact", self.sample) is not None

    def with_uncertainty(self, bounds: Bounds | None, finding: Finding) -> "LoggedWork":
        """The work with one more finding. Its bounds multiply those that there are."""
        if bounds and self.bounds:
            (low, high), (own_low, own_high) = bounds, self.bounds
            bounds = low * own_low, high * own_high if high and own_high else None
        return replace(self, bounds=bounds or self.bounds, findings=(*self.findings, finding))


def uncertainty_finding(code: Code, bounds: Bounds | None, message: str, action: str) -> Finding:
    """A warning if the bounds leave no MFU, and otherwise a note."""
    return code.finding("warning" if bounds and is_too_wide(bounds) else "info", message, action)


class PassFlops(NamedTuple):
    """A token's FLOPs in the forward pass, the inputs' gradients and the weights' gradients."""

    forward: float
    input_grad: float
    weight_grad: float


def pass_flops(work: LoggedWork) -> PassFlops:
    if not work.is_itemised:
        each = 2.0 * (work.ledger.active_params or 1)
        return PassFlops(each, each, each)
    forward, input_grad, weight_grad = (
        apply_rates((term.rate for term in work.ledger.terms if term.stage == stage), work.sample)
        for stage in (FORWARD, INPUT_GRAD, WEIGHT_GRAD)
    )
    tokens = work.sample[TOKENS]
    return PassFlops(
        (forward or 0) / tokens, (input_grad or 0) / tokens, (weight_grad or 0) / tokens
    )


def with_unseen_work(work: LoggedWork, logged: LoggedRun) -> LoggedWork:
    """The work with bounds for what the log shows that a step does, and does not measure."""
    settings = logged.settings
    if settings.objective:
        bounds, message = _objective(work, logged)
        work = work.with_uncertainty(
            bounds, uncertainty_finding(Code.LOG_OBJECTIVE, bounds, message, _MEASURE_IT)
        )
    if settings.is_multimodal:
        message = (
            "The model has a vision or audio tower, and the log does not say what went through "
            "it. The count is that of the language model alone, with any padding."
        )
        work = work.with_uncertainty((1, None), Code.LOG_MULTIMODAL.warning(message, _MEASURE_IT))
    if settings.counts_labels_only:
        finding = Code.LOG_LABELS_ONLY.warning(
            message="The log's rate counts only the tokens that have a loss, so masked prompts are "
            "missing from it. If no token is masked, the range's lower end is the MFU.",
            action="If no token is masked, give --plain-steps. `flopsight run` counts every token.",
        )
        work = work.with_uncertainty((1, None), finding)
    return work


def _objective(work: LoggedWork, logged: LoggedRun) -> tuple[Bounds | None, str]:
    """The bounds that the job's objective sets, and what a step of it does."""
    settings = logged.settings
    passes = pass_flops(work)
    forward = passes.forward / sum(passes)
    if not work.is_itemised and work.bounds:
        # Frozen weights have lowered the work, and not that of the forward pass.
        forward /= work.bounds[0]
    pairs = "A sample is a pair of sequences, and both are counted."
    is_cached = settings.objective == "dpo" and settings.has_cached_reference
    if settings.objective == "reference-free" or is_cached:
        return None, f"The job trains on preferences, with no reference model in its steps. {pairs}"
    if settings.objective == "dpo":
        return (1, 1 + forward), (
            "The job trains on preferences, as DPO does, and the log does not say whether a "
            "reference model runs in each step. If one does, the range's upper end is the MFU. "
            f"{pairs}"
        )
    if settings.objective == "kto":
        return (1, 1 + 3 * forward), (
            "The job trains by KTO, whose steps make up to three more forward passes: the "
            "reference model's, and two for the KL term."
        )
    if settings.objective == "reward-model":
        message = f"The job trains a reward model, which may lack the language-model head. {pairs}"
        return (1 - _head_share(work), 1) if work.is_itemised else None, message
    if settings.objective == "distillation":
        return (1, None), "The job distils a teacher, whose passes the log does not show."
    forward_passes = logged.median("forward_passes")
    epochs = settings.update_epochs or 1
    return (epochs, epochs + forward_passes * forward if forward_passes else None), (
        "The job trains by RL (such as GRPO or PPO), so a step also generates and scores its "
        "samples. The range's lower end counts only training on each token, over the whole step's "
        "time."
    )


def _head_share(work: LoggedWork) -> float:
    rates = [term.rate for term in work.ledger.terms if term.group == "head"]
    return (apply_rates(rates, work.sample) or 0) / work.sample[TOKENS] / sum(pass_flops(work))
