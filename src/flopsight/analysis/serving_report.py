"""The report of a server that was watched, or of metered calls of `generate`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flopsight.analysis import noise, roofline_verdict
from flopsight.analysis.serving_work import Work, added, context_of, phases
from flopsight.analysis.utilization import Evidence, choose, score
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.footprint import Bytes
from flopsight.core.ledger import Ledger, Rate
from flopsight.core.measures import TOKENS
from flopsight.core.quantities import si
from flopsight.core.record import RankLog, Served, Serving
from flopsight.reports.result import Verdict
from flopsight.reports.results.inference import Moment, Phase, ServingReport

GENERATE = "generate"
_MOST_MOMENTS, _MOSTLY_BUSY = 400, 0.8
_RESCORE = "to `flopsight report` or `watch`"


class Stretch(NamedTuple):
    line: Served
    prefill: Work
    decode: Work


class Shares(NamedTuple):
    mfu: float | None
    mbu: float | None

    @property
    def reached(self) -> float | None:
        """Of the ceiling, which is where either one would be 100%."""
        return max(self.mfu, self.mbu) if self.mfu and self.mbu else None

    @property
    def ceiling(self) -> float | None:
        return self.mfu / self.reached if self.mfu and self.reached else None

    @property
    def bound(self) -> str | None:
        return None if not self.reached else "compute" if self.reached == self.mfu else "memory"


def _shares(basis: Serving, work: Work, seconds: float, convention: str | None = None) -> Shares:
    if not (basis.decode and seconds):
        return Shares(None, None)
    own = convention or next((n for n in ("exact", "palm", "6nd") if n in work.flops), "")
    device_s, peak, memory = seconds * basis.devices, basis.peak, basis.memory
    return Shares(
        work.flops.get(own, 0) / device_s / peak.flops_per_s if peak else None,
        work.bytes / device_s / memory.bytes_per_s if memory else None,
    )


def stretch(basis: Serving, line: Served) -> Stretch:
    return Stretch(line, *phases(basis, line))


def moment(basis: Serving, some: Sequence[Stretch], convention: str | None = None) -> Moment:
    seconds, last = sum(each.line.seconds for each in some), some[-1].line
    prefill, decode = added(each.prefill for each in some), added(each.decode for each in some)
    shares = _shares(basis, added([prefill, decode]), seconds, convention)
    return Moment(
        end_s=last.end_s,
        prefill_tokens_per_s=prefill.tokens / seconds,
        decode_tokens_per_s=decode.tokens / seconds,
        running=sum(each.line.running * each.line.seconds for each in some) / seconds,
        waiting=last.waiting,
        mfu=shares.mfu,
        mbu=shares.mbu,
        mfu_ceiling=shares.ceiling,
    )


def _steady(basis: Serving, stretches: list[Stretch]) -> list[Stretch]:
    """A first call warms up. A stretch that a server began or ended idle was idle in part."""
    busy = [each for each in stretches if each.prefill.tokens or each.decode.tokens]
    if basis.engine == GENERATE:
        return busy[1:] or busy
    loaded = [each for each in stretches if each.line.loaded]
    return loaded if any(each.prefill.tokens or each.decode.tokens for each in loaded) else busy


def _gap(basis: Serving, phase: str, shares: Shares, batch: float) -> roofline_verdict.Gap | None:
    if not (shares.mfu and shares.ceiling and shares.bound and basis.peak):
        return None
    return roofline_verdict.Gap(
        phase, shares.bound, shares.mfu, shares.ceiling, batch, basis.peak.device == "cpu"
    )


def _phase(
    basis: Serving, name: str, work: Work, seconds: float, batch: float, convention: str | None
) -> tuple[Phase, list[Finding]]:
    own_s = work.seconds if basis.engine == GENERATE else seconds
    shares = _shares(basis, work, own_s, convention)
    rate = work.tokens / own_s if own_s else None
    phase = Phase(tokens=work.tokens, tokens_per_s=rate, mfu=shares.mfu, mbu=shares.mbu)
    if basis.engine != GENERATE:
        return phase, []
    own = _gap(basis, name, shares, batch)
    verdict, findings = roofline_verdict.judge(own) if own else (None, [])
    return replace(
        phase,
        seconds=own_s,
        mfu_ceiling=shares.ceiling,
        ceiling_share=shares.reached,
        bound=shares.bound,
        verdict=verdict,
    ), findings


def report_serving(
    log: RankLog, basis: Serving, source: str | None, asked: str | None = None
) -> ServingReport:
    stretches = [stretch(basis, line) for line in log.served if line.seconds > 0]
    steady = _steady(basis, stretches)
    seconds = sum(each.line.seconds for each in steady)
    prefill, decode = added(each.prefill for each in steady), added(each.decode for each in steady)
    both, everything = added([prefill, decode]), added(w for each in stretches for w in each[1:])

    names = basis.decode.conventions() if basis.decode else []
    model = basis.decode or Ledger(origin="given")
    formulas = {name: (Rate(name, 1),) for name in names}
    ledger = replace(model, phase="inference", terms=(), formulas=formulas)
    counts = {TOKENS: both.tokens, **dict.fromkeys(names, 0.0), **both.flops}
    evidence = Evidence(
        ledger=ledger, counts=counts, time_s=seconds, num_devices=basis.devices, peak=basis.peak
    )
    convention = choose(ledger, counts, asked)
    report = replace(score(evidence, convention), formula=None)

    batch = decode.tokens / decode.passes if decode.passes else None
    prompts = max((each.line.running for each in steady), default=0)
    first, of_prefill = _phase(basis, "prefill", prefill, seconds, prompts, convention)
    second, of_decode = _phase(basis, "decode", decode, seconds, batch or 1, convention)
    shares = _shares(basis, both, seconds, convention)
    reached, bound = shares.reached, shares.bound
    if basis.engine == GENERATE:
        # The phases take turns, so their least times add up.
        least_s = sum((each.ceiling_share or 0) * (each.seconds or 0) for each in (first, second))
        lead = max(first, second, key=lambda each: each.seconds or 0)
        reached, bound = least_s / seconds if least_s else None, lead.bound
        verdict, findings = lead.verdict, of_prefill if lead is first else of_decode
    else:
        prompting = (first.mfu or 0) > max(second.mfu or 0, second.mbu or 0)
        own = _gap(basis, "prefill" if prompting else "decode", shares, batch or 2)
        verdict, findings = roofline_verdict.judge(own) if own else (None, [])
        if idle := _idle_engines(basis, steady):
            verdict, findings = Verdict(status="not-judged", message=idle.message), [idle]
    unjudged = Verdict(status="not-judged", message="There is no ceiling to judge by.")
    report = roofline_verdict.with_verdict(report, verdict or unjudged, findings)

    seen_s = sum(each.line.seconds for each in stretches)
    ended_s = max([log.end_s or 0, *(each.line.end_s for each in stretches)])
    began_s = stretches[0].line.end_s - stretches[0].line.seconds if stretches else 0
    wall_s = (
        stretches[-1].line.end_s - began_s if stretches and basis.engine == GENERATE else seen_s
    )
    sustained = _shares(basis, everything, wall_s, convention)
    moments = [] if basis.lumpy else [moment(basis, [each], convention) for each in stretches]
    step = len(stretches) // _MOST_MOMENTS + 1
    decoded = [(context_of(basis, s.line), s.decode.tokens) for s in steady if s.decode.tokens]
    context = sum(length * n for length, n in decoded) / decode.tokens if decoded else None

    def best(name: str) -> float | None:
        return max(filter(None, (getattr(each, name) for each in moments)), default=None)

    rate = report.tokens_per_s
    report = replace(
        report,
        findings=by_severity([*report.findings, *log.findings, *_lacking(basis, both)]),
        mbu=shares.mbu,
        mfu_ceiling=shares.mfu / reached if shares.mfu and reached else None,
        ceiling_share=reached,
        tokens_per_s_ceiling=rate / reached if rate and reached else None,
        bound=bound,
        bandwidth_bytes_per_s=basis.memory.bytes_per_s if basis.memory else None,
        assumptions=tuple(_assumptions(basis, steady, context)),
        noise=noise.of([(s.prefill.tokens + s.decode.tokens, s.line.seconds) for s in steady]),
    )
    return ServingReport(
        **vars(report),
        server=basis.server,
        engine=basis.engine,
        engines=basis.engines,
        tp=basis.tp,
        record=source,
        prefill=first,
        decode=second,
        cached_tokens=sum(each.line.cached_tokens for each in stretches),
        batch=batch,
        context=context,
        sustained_mfu=sustained.mfu,
        sustained_mbu=sustained.mbu,
        sustained_prefill_tokens_per_s=sum(s.prefill.tokens for s in stretches) / (wall_s or 1),
        sustained_decode_tokens_per_s=sum(s.decode.tokens for s in stretches) / (wall_s or 1),
        peak_mfu=best("mfu"),
        peak_mbu=best("mbu"),
        peak_prefill_tokens_per_s=best("prefill_tokens_per_s"),
        peak_decode_tokens_per_s=best("decode_tokens_per_s"),
        total_tokens=everything.tokens,
        total_model_flops=everything.flops.get(convention or ""),
        wall_time_s=wall_s,
        steady_time_s=seconds,
        unseen_s=0 if basis.engine == GENERATE else max(0.0, round(ended_s - seen_s, 1)),
        timeline=tuple(
            moment(basis, stretches[at : at + step], convention)
            for at in range(0, len(stretches), step)
        ),
    )


def _idle_engines(basis: Serving, steady: list[Stretch]) -> Finding | None:
    busy = [each.line.busy_engines for each in steady if each.line.busy_engines]
    if not busy or (share := sum(busy) / len(busy) / basis.engines) > _MOSTLY_BUSY:
        return None
    return Code.IDLE_ENGINES.warning(
        message=f"On average, {1 - share:.0%} of the {basis.engines} engines have no request.",
        action="Check how requests are routed, or run fewer engines.",
    )


def _assumptions(basis: Serving, steady: list[Stretch], context: float | None) -> Iterator[str]:
    lines = [each.line for each in steady if each.decode.tokens]
    if context and not basis.context and any(line.guessed or not line.context for line in lines):
        yield f"The server does not expose its context: {context:,.0f} tokens. Give --context."
    yield from basis.assumptions
    if basis.decode and basis.decode.footprint:
        yield from basis.decode.footprint.assumptions


def _lacking(basis: Serving, work: Work) -> Iterator[Finding]:

    if not work.tokens:
        yield Code.IDLE_SERVER.warning(
            "No token was computed in this time.", "Watch it under load."
        )
    if basis.decode is None:
        name = f" The server calls it {basis.served_name[:100]}." if basis.served_name else ""
        yield Code.NO_MODEL.warning(f"The model is not known.{name}", f"Give --model {_RESCORE}.")
    elif basis.decode.footprint and basis.storage and basis.memory and basis.memory.size_bytes:
        held = Bytes(basis.decode.footprint, basis.storage, basis.tp).weights_held()
        if held > basis.memory.size_bytes:
            message = f"Weights of {si(held, 'B')} on each device cannot be, so MBU is wrong."
            yield Code.DOES_NOT_FIT.warning(message, f"Give --tp or --weight-dtype {_RESCORE}.")
    if basis.peak is None:
        yield Code.NO_PEAK.warning("The device is not known.", f"Give --device {_RESCORE}.")
    elif basis.memory is None:
        yield roofline_verdict.NO_BANDWIDTH
