"""Which way of counting turns the same run into someone else's figure."""

from itertools import combinations
from typing import NamedTuple

from flopsight.analysis.flop_totals import shown_conventions
from flopsight.analysis.run import Run
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import SHOWN
from flopsight.core.measures import TOKENS
from flopsight.core.quantities import percent, short


class _Reading(NamedTuple):
    convention: str
    slips: tuple[Code, ...]
    mfu: float


def explain(claim: float, run: Run) -> list[Finding]:
    """The simplest readings that give `claim`: none, one change, or two."""
    mfu, convention = run.mfu, run.flops.convention
    assert mfu is not None
    # A claim in whole points stands for anything that rounds to it.
    whole = abs(claim * 100 - round(claim * 100)) < 1e-9
    tolerance = max(0.006 * claim, min(0.005, 0.05 * claim) if whole else 0.0005)
    if abs(mfu - claim) <= tolerance:
        message = f"The claimed {percent(claim)} agrees with {percent(mfu)}."
        action = f"Quote it with its convention, {convention}."
        return [Code.CLAIM_MATCHES.info(message=message, action=action)]

    def changes(reading: _Reading) -> int:
        return len(reading.slips) + (reading.convention != convention)

    fits = [r for r in _readings(run, mfu) if abs(r.mfu - claim) <= tolerance]
    fits.sort(key=lambda r: (changes(r), r.convention not in SHOWN, "@" in r.convention))
    if not fits or changes(fits[0]) > 2:
        return [
            Code.CLAIM_UNEXPLAINED.warning(
                message=f"The claimed {percent(claim)} is {claim / mfu:.2f}x this figure, "
                "and no convention, peak or known slip gives it.",
                action="Ask which tokens and which time were used: padding and a timer that omits "
                "the loader both raise a claim. --model lets more conventions be tried.",
            )
        ]
    best = [r for r in fits if changes(r) == 1] or fits[:1]
    findings = [_slip(slip, r, claim, run) for r in best for slip in r.slips]
    if others := [r for r in best if r.convention != convention]:
        names = ", ".join(f"{r.convention} ({percent(r.mfu)})" for r in others[:4])
        findings.append(
            Code.CLAIM_CONVENTION.info(
                message=f"The claimed {percent(claim)} fits another convention than "
                f"{convention}: {names}.",
                action="Compare figures only under one convention; --convention chooses it.",
            )
        )
    return findings


def _readings(run: Run, own_mfu: float) -> list[_Reading]:
    ledger, counts, by_convention = run.model, run.flops.counts, run.flops.by_convention
    peak = run.hardware.peak
    mfu_vs_16bit_peak = run.mfu_against(run.hardware.peak_16bit_flops_per_s)
    idle = max(0, (ledger.params or 0) - (ledger.active_params or 0))
    sparse_given = peak and any(finding.code == Code.SPARSE_PEAK for finding in peak.findings)
    slips = [Code.SPARSE_PEAK]
    if ledger.phase == "train":
        slips.append(Code.HFU_AS_MFU)
    if idle > 0:
        slips.append(Code.TOTAL_VS_ACTIVE)
    if mfu_vs_16bit_peak is not None:
        slips.append(Code.CLAIM_16BIT_PEAK)

    readings = []
    for chosen in (combo for n in range(3) for combo in combinations(slips, n)):
        # With so many dated rules, one of them would fit almost any slip by chance.
        for name in shown_conventions(by_convention) if chosen else by_convention:
            own = flops = by_convention[name]
            if Code.TOTAL_VS_ACTIVE in chosen:
                flops += (6 if ledger.phase == "train" else 2) * idle * counts.get(TOKENS, 0)
            mfu = run.share_of_peak(flops) or 0
            if Code.SPARSE_PEAK in chosen:
                mfu *= 2 if sparse_given else 0.5
            if Code.CLAIM_16BIT_PEAK in chosen:
                mfu *= (mfu_vs_16bit_peak or 0) / own_mfu
            factors = [1.0]
            if Code.HFU_AS_MFU in chosen:
                stated = ledger.recompute_flops(name, counts) or 0
                factors = [1 + stated / own, 4 / 3] if stated else [4 / 3]
            readings += [_Reading(name, chosen, mfu * factor) for factor in factors]
    return readings


def _slip(code: Code, reading: _Reading, claim: float, run: Run) -> Finding:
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
    message = f"The claimed {percent(claim)} comes out, as {percent(reading.mfu)}, if {cause}."
    return code.warning(message, action)
