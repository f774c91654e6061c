"""The report of traces that come with no record."""

from dataclasses import replace

from flopsight.analysis import noise
from flopsight.analysis.analyze import Beside, finished
from flopsight.analysis.coverage import Expected, low_coverage, mismatch, uncounted
from flopsight.analysis.utilization import Evidence, score
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.ledger import Ledger, Rate
from flopsight.core.measures import Counts
from flopsight.core.peak import Peak
from flopsight.reports.results.evidence import TraceReport
from flopsight.sources.profiler.profile import Profile

_OWN = ("exact", "unmasked")
_AGAIN = "recomputed"
_WHOLE = 0.995
_SHOWN = 60


def report_traces(
    profile: Profile,
    *,
    peak: Peak | None,
    num_devices: int,
    model: Ledger | None,
    counts: Counts,
    convention: str | None,
    beside: Beside,
    findings: list[Finding],
) -> TraceReport:
    """`counts` are the work of all devices in the window, as far as the user has said."""
    if convention not in (None, *_OWN) and model is None:
        raise InputError(f"the {convention} convention needs to know the model. Give --model.")
    own = profile.counted if convention in (None, *_OWN) else None
    phase = {True: "train", False: "inference", None: "unknown"}[profile.backward]
    ledger = model or Ledger(origin="trace", phase=phase)
    expected = None
    if model:
        flops = (model.flops(name, counts) for name in (*_OWN, "palm", "6nd"))
        known = [count / num_devices for count in flops if count]
        expected = Expected(known[0], max(known[:2])) if known else None
    evidence = Evidence(
        ledger=ledger,
        counts=counts,
        time_s=profile.window_s,
        num_devices=num_devices,
        peak=peak,
        steps=profile.steps,
    )
    if own:
        evidence = _by_operators(evidence, profile, own)
    report = score(evidence, convention if own or model else None)
    if own:
        again = "traced" if profile.recomputed_flops else "none"
        report = replace(report, formula=None, recompute=again)
    findings = [*report.findings, *findings, *low_coverage(profile, model is not None)]
    findings += mismatch(profile, expected, "trace" if own else "model")
    scatter = noise.of([(1, step_s) for step_s in profile.step_s])
    whole = TraceReport(
        **vars(replace(report, findings=tuple(findings), noise=scatter)),
        world_size=profile.world_size,
        missing_ranks=profile.missing_ranks,
        stragglers=(),
    )
    return finished(whole, beside)


def _by_operators(evidence: Evidence, profile: Profile, flops: float) -> Evidence:
    """The trace's own count takes the place of the model's. The rules of thumb stay."""
    work = dict(zip(_OWN, (flops, profile.unmasked_flops), strict=True))
    work[_AGAIN] = profile.recomputed_flops
    gaps = dict.fromkeys(call.name[:_SHOWN] for call in uncounted(profile))
    ledger = replace(
        evidence.ledger,
        origin="trace",
        terms=(),
        recompute="none",
        formulas={**{name: (Rate(name, 1),) for name in _OWN}, **evidence.ledger.formulas},
        gaps=tuple(gaps) if (profile.coverage or 0) < _WHOLE else (),
    )
    counts = {**evidence.counts, **{name: n * evidence.num_devices for name, n in work.items()}}
    return replace(evidence, ledger=ledger, counts=counts, repeated=(Rate(_AGAIN, 1),))
