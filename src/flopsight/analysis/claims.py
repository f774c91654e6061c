"""Which way of counting turns the same run into someone else's figure.

A claim is tried against every convention, alone and with up to two accounting errors.
"""

from collections.abc import Iterator
from itertools import combinations
from math import prod
from typing import NamedTuple

from flopsight.analysis.claim_errors import AccountingError, possible_errors
from flopsight.analysis.run import Run
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import MAIN_CONVENTIONS
from flopsight.core.quantities import percent
from flopsight.counting.flop_totals import shown_conventions

_MOST_CHANGES = 2
_TOLERANCE = 0.006
_MOST_ROUNDING = 0.05
# A rare error is tried only with these, since with every rule it would often fit by chance.
_USUAL_CONVENTIONS = ("6nd", "palm")


class _ClaimExplanation(NamedTuple):
    """The MFU that the run would have by this convention and with these accounting errors.

    `changes` counts the errors, and the convention if it is not the run's.
    """

    convention: str
    errors: tuple[AccountingError, ...]
    mfu: float
    changes: int

    @property
    def complexity(self) -> tuple[int, bool]:
        return self.changes, any(error.is_rare for error in self.errors)


def explain(claim: float, run: Run) -> list[Finding]:
    """The simplest ways to get `claim`: with no change to the counting, with one, or with two."""
    mfu, convention = run.mfu, run.flops.convention
    assert mfu is not None
    tolerance = _tolerance(claim)
    if abs(mfu - claim) <= tolerance:
        message = f"The claimed {percent(claim)} agrees with {percent(mfu)}."
        action = f"Quote it with its FLOP convention, `{convention}`."
        return [Code.CLAIM_MATCHES.info(message=message, action=action)]

    fits = [each for each in _explanations(run) if abs(each.mfu - claim) <= tolerance]
    if not fits:
        return [
            _unexplained_finding(
                claim, mfu, has_model=run.model.origin in ("config", "shapes", "log")
            )
        ]
    fits.sort(
        key=lambda fit: (
            fit.complexity,
            fit.convention not in MAIN_CONVENTIONS,
            "@" in fit.convention,
        )
    )
    simplest = fits[0].complexity
    best = [fit for fit in fits if fit.complexity == simplest] if fits[0].changes == 1 else fits[:1]
    findings = [
        error.code.warning(
            f"The claimed {percent(claim)} can be reproduced (as {percent(fit.mfu)}) if "
            f"{error.cause}.",
            error.action,
        )
        for fit in best
        for error in fit.errors
    ]
    if others := [fit for fit in best if fit.convention != convention]:
        names = ", ".join(f"{fit.convention} ({percent(fit.mfu)})" for fit in others[:4])
        findings.append(
            Code.CLAIM_CONVENTION.info(
                message=f"The claimed {percent(claim)} matches a different FLOP convention from "
                f"`{convention}`: {names}.",
                action="Compare figures only under one convention; --convention chooses it.",
            )
        )
    return findings


def _tolerance(claim: float) -> float:
    """A claim stands for anything that rounds to it: 40% for 39.5% to 40.5%."""
    points = claim * 100
    decimals = next((n for n in range(6) if abs(points - round(points, n)) < 1e-9), 6)
    rounding = 0.005 / 10**decimals
    return float(max(_TOLERANCE * claim, min(rounding, _MOST_ROUNDING * claim)))


def _explanations(run: Run) -> Iterator[_ClaimExplanation]:
    by_convention = run.flops.by_convention
    for errors in _error_sets(possible_errors(run)):
        # With so many dated rules, one of them would fit almost any error by chance.
        names = shown_conventions(by_convention, run.flops.convention) if errors else by_convention
        if any(error.is_rare for error in errors):
            names = [name for name in names if name in (run.flops.convention, *_USUAL_CONVENTIONS)]
        for name in names:
            changes = len(errors) + int(name != run.flops.convention)
            mfu = run.share_of_peak(by_convention[name])
            if mfu and changes <= _MOST_CHANGES:
                factor = prod(error.factor(name) for error in errors)
                yield _ClaimExplanation(name, errors, mfu * factor, changes)


def _error_sets(errors: list[AccountingError]) -> Iterator[tuple[AccountingError, ...]]:
    """No error, each one alone, and each two common ones that can be made together."""
    yield ()
    yield from ((error,) for error in errors)
    for first, second in combinations([error for error in errors if not error.is_rare], 2):
        # A fallback replaces the peak of any precision.
        is_replaced = {first.code, second.code} == {Code.CLAIM_OTHER_PEAK, Code.CLAIM_16BIT_PEAK}
        if first.term != second.term and not is_replaced:
            yield first, second


def _unexplained_finding(claim: float, mfu: float, *, has_model: bool) -> Finding:
    if claim > mfu:
        causes = "padding and a timer that omits data loading both raise a claim"
    else:
        causes = "start-up, evaluation and parameters counted after sharding all lower a claim"
    action = f"Ask how its tokens and time were counted: {causes}."
    if not has_model:
        action += " Give --model to try more conventions."
    return Code.CLAIM_UNEXPLAINED.warning(
        message=f"The claimed {percent(claim)} is {claim / mfu:.2f}x this figure, and no "
        "convention, peak or known accounting error gives it.",
        action=action,
    )
