"""Which way of counting turns the same run into someone else's figure.

A claim is tried against every convention, alone and with up to two common accounting errors.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from flopsight.analysis.flop_totals import shown_conventions
from flopsight.analysis.run import Run
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import MAIN_CONVENTIONS
from flopsight.core.measures import TOKENS
from flopsight.core.quantities import percent, short

_MOST_CHANGES = 2


class _ClaimExplanation(NamedTuple):
    """The MFU that the run would have by this convention and with these accounting errors."""

    convention: str
    errors: tuple[Code, ...]
    mfu: float


def explain(claim: float, run: Run) -> list[Finding]:
    """The simplest ways to get `claim`: with no change to the counting, with one, or with two."""
    mfu, convention = run.mfu, run.flops.convention
    assert mfu is not None
    # A claim in whole points stands for anything that rounds to it.
    is_in_whole_points = abs(claim * 100 - round(claim * 100)) < 1e-9
    rounding = min(0.005, 0.05 * claim) if is_in_whole_points else 0.0005
    tolerance = max(0.006 * claim, rounding)
    if abs(mfu - claim) <= tolerance:
        message = f"The claimed {percent(claim)} agrees with {percent(mfu)}."
        action = f"Quote it with its convention, {convention}."
        return [Code.CLAIM_MATCHES.info(message=message, action=action)]

    def changes(explanation: _ClaimExplanation) -> int:
        return len(explanation.errors) + int(explanation.convention != convention)

    fits = [each for each in _explanations(run, mfu) if abs(each.mfu - claim) <= tolerance]
    fits.sort(
        key=lambda fit: (
            changes(fit),
            fit.convention not in MAIN_CONVENTIONS,
            "@" in fit.convention,
        )
    )
    if not fits or changes(fits[0]) > _MOST_CHANGES:
        return [
            Code.CLAIM_UNEXPLAINED.warning(
                message=f"The claimed {percent(claim)} is {claim / mfu:.2f}x this figure, "
                "and no convention, peak or known slip gives it.",
                action="Ask which tokens and which time were used: padding and a timer that omits "
                "the loader both raise a claim. --model lets more conventions be tried.",
            )
        ]
    best = [fit for fit in fits if changes(fit) == 1] or fits[:1]
    findings = [_error_finding(error, fit.mfu, claim, run) for fit in best for error in fit.errors]
    if others := [fit for fit in best if fit.convention != convention]:
        names = ", ".join(f"{fit.convention} ({percent(fit.mfu)})" for fit in others[:4])
        findings.append(
            Code.CLAIM_CONVENTION.info(
                message=f"The claimed {percent(claim)} fits another convention than "
                f"{convention}: {names}.",
                action="Compare figures only under one convention; --convention chooses it.",
            )
        )
    return findings


def _explanations(run: Run, true_mfu: float) -> Iterator[_ClaimExplanation]:
    model, counts, by_convention = run.model, run.flops.counts, run.flops.by_convention
    peak = run.hardware.peak
    is_sparse_peak = peak and any(finding.code == Code.SPARSE_PEAK for finding in peak.findings)
    mfu_vs_16bit_peak = run.mfu_against(run.hardware.peak_16bit_flops_per_s)
    inactive_params = max(0, (model.params or 0) - (model.active_params or 0))
    flops_per_param = 6 if model.phase == "train" else 2
    possible = [Code.SPARSE_PEAK]
    if model.phase == "train":
        possible.append(Code.HFU_AS_MFU)
    if inactive_params:
        possible.append(Code.TOTAL_VS_ACTIVE)
    if mfu_vs_16bit_peak is not None:
        possible.append(Code.CLAIM_16BIT_PEAK)

    for errors in (each for n in range(_MOST_CHANGES + 1) for each in combinations(possible, n)):
        # With so many dated rules, one of them would fit almost any error by chance.
        names = shown_conventions(by_convention) if errors else list(by_convention)
        for name in names:
            flops = by_convention[name]
            if Code.TOTAL_VS_ACTIVE in errors:
                flops += flops_per_param * inactive_params * counts.get(TOKENS, 0)
            mfu = run.share_of_peak(flops) or 0
            if Code.SPARSE_PEAK in errors:
                mfu *= 2 if is_sparse_peak else 0.5
            if Code.CLAIM_16BIT_PEAK in errors:
                mfu *= (mfu_vs_16bit_peak or 0) / true_mfu
            if Code.HFU_AS_MFU in errors:
                # The recompute that was stated is tried first, and then full recompute.
                if recomputed := model.recompute_flops(name, counts):
                    hfu = mfu * (1 + recomputed / by_convention[name])
                    yield _ClaimExplanation(name, errors, hfu)
                mfu *= 4 / 3
            yield _ClaimExplanation(name, errors, mfu)


def _error_finding(code: Code, mfu_with_error: float, claim: float, run: Run) -> Finding:
    cause, action = {
        Code.SPARSE_PEAK: (
            "one of the two figures is divided by the 2:4-sparse peak, twice the dense one",
            "Divide by the dense peak.",
        ),
        Code.HFU_AS_MFU: (
            "recomputed work is counted, which makes it HFU",
            "Quote MFU without recompute, or label the claim as HFU.",
        ),
        Code.TOTAL_VS_ACTIVE: (
            f"all {short(run.model.params or 0)} parameters are charged, though a token visits "
            f"{short(run.model.active_params or 0)}",
            "Count active parameters only.",
        ),
        Code.CLAIM_16BIT_PEAK: (
            f"{run.hardware.dtype} work is divided by the 16-bit peak",
            "State the peak's precision beside the figure.",
        ),
    }[code]
    message = f"The claimed {percent(claim)} comes out, as {percent(mfu_with_error)}, if {cause}."
    return code.warning(message, action)
