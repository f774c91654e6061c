"""A server that was watched, or metered calls of `generate`, as a `Run`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flopsight.analysis import noise, roofline_verdict
from flopsight.analysis.roofline_verdict import RooflinePosition
from flopsight.analysis.run import Hardware, Run, Speed
from flopsight.analysis.runs.serving_layout import oversized_weights, sharing_devices
from flopsight.analysis.runs.serving_work import (
    InferenceWork,
    context_of,
    prefill_and_decode_work,
    sum_work,
)
from flopsight.analysis.runs.timeline import MOST_CHART_POINTS, chunks
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import CONVENTIONS_BEST_FIRST, Ledger
from flopsight.core.literals import Bound, Phase
from flopsight.core.measures import TOKENS
from flopsight.core.peak import utilization
from flopsight.core.quantities import si
from flopsight.core.record import RankLog, ServingBasis, ServingInterval
from flopsight.counting.flop_totals import FlopTotals, choose_among, count_findings
from flopsight.reports.report import Verdict
from flopsight.reports.results.serving import PhaseFigures, ServingFigures, ServingPoint

GENERATE = "generate"
_MOSTLY_BUSY = 0.8
_RESCORE = "to `flopsight report` or `watch`"
_NO_CEILING = Verdict(status="not-judged", message="There is no ceiling to judge by.")

_PARTIAL_COUNT = Verdict(
    status="not-judged", message="The server's FLOPs are not known well enough."
)


class ServedStretch(NamedTuple):
    """One line of the record, with the work of each phase in it."""

    line: ServingInterval
    prefill: InferenceWork
    decode: InferenceWork


class _ServedLoad:
    """The time and the work of some stretches together."""

    def __init__(self, stretches: Sequence[ServedStretch]) -> None:
        self.stretches = stretches
        self.seconds = sum(each.line.seconds for each in stretches)
        self.prefill = sum_work(each.prefill for each in stretches)
        self.decode = sum_work(each.decode for each in stretches)
        self.both = sum_work([self.prefill, self.decode])
        rows = self.decode.tokens - self.decode.drafts
        self.batch = rows / self.decode.passes if self.decode.passes else None
        self.accept_length = self.decode.tokens / rows if self.decode.drafts and rows else None

    def mean_context(self, basis: ServingBasis) -> float | None:
        """The context of the mean decoded token."""
        if not self.decode.tokens:
            return None
        weighted = (context_of(basis, each.line) * each.decode.tokens for each in self.stretches)
        return sum(weighted) / self.decode.tokens


class _Utilization(NamedTuple):
    """The shares of the peak FLOP rate and of the memory bandwidth that some work uses."""

    mfu: float | None
    mbu: float | None

    @property
    def ceiling_share(self) -> float | None:
        """The share of the ceiling, which is where either MFU or MBU would be 100%."""
        return max(self.mfu, self.mbu) if self.mfu and self.mbu else None

    @property
    def mfu_ceiling(self) -> float | None:
        return self.mfu / self.ceiling_share if self.mfu and self.ceiling_share else None

    @property
    def bound(self) -> Bound | None:
        if not self.ceiling_share:
            return None
        return "compute" if self.ceiling_share == self.mfu else "memory"


def _utilization(
    basis: ServingBasis, work: InferenceWork, seconds: float, convention: str | None = None
) -> _Utilization:
    if not (basis.decode and seconds) or _is_partial(basis):
        return _Utilization(None, None)
    convention = convention or next(
        (name for name in CONVENTIONS_BEST_FIRST if name in work.flops), ""
    )
    device_s, peak, memory = seconds * basis.devices, basis.peak, basis.memory
    return _Utilization(
        utilization(work.flops.get(convention, 0), device_s, peak.flops_per_s if peak else None),
        work.bytes / device_s / memory.bytes_per_s if memory else None,
    )


def _is_partial(basis: ServingBasis) -> bool:
    """Whether `generate` did work that is not counted, so that only a lower bound is known."""
    return basis.engine == GENERATE and bool(basis.decode and basis.decode.gaps)


def _with_all_gaps(basis: ServingBasis, lines: Sequence[ServingInterval]) -> ServingBasis:
    """The decode ledger speaks for the model in a report, so it takes the gaps of every call."""
    if basis.decode is None:
        return basis
    gaps = [*basis.decode.gaps, *(gap for line in lines for gap in line.gaps)]
    gaps += [gap for state in basis.later_states for gap in state.decode.gaps]
    return basis.changed(decode=replace(basis.decode, gaps=tuple(dict.fromkeys(gaps))))


def read_stretch(basis: ServingBasis, line: ServingInterval) -> ServedStretch:
    return ServedStretch(line, *prefill_and_decode_work(basis, line))


def timeline_point(
    basis: ServingBasis, stretches: Sequence[ServedStretch], convention: str | None = None
) -> ServingPoint:
    """Consecutive stretches as one point of the timeline."""
    load, last = _ServedLoad(stretches), stretches[-1].line
    shares = _utilization(basis, load.both, load.seconds, convention)
    return ServingPoint(
        end_s=last.end_s,
        prefill_tokens_per_s=load.prefill.tokens / load.seconds,
        decode_tokens_per_s=load.decode.tokens / load.seconds,
        running=sum(each.line.running * each.line.seconds for each in stretches) / load.seconds,
        waiting=last.waiting,
        mfu=shares.mfu,
        mbu=shares.mbu,
        mfu_ceiling=shares.mfu_ceiling,
    )


def _steady_stretches(basis: ServingBasis, stretches: list[ServedStretch]) -> list[ServedStretch]:
    """The stretches that were busy throughout, if there are any.

    A first call of `generate` warms up. A server that began or ended a stretch idle was idle for
    an unknown part of it.
    """
    busy = [each for each in stretches if each.prefill.tokens or each.decode.tokens]
    if basis.engine == GENERATE:
        return busy[1:] or busy
    loaded = [each for each in stretches if each.line.loaded]
    return loaded if any(each.prefill.tokens or each.decode.tokens for each in loaded) else busy


def _judge(
    basis: ServingBasis, phase: Phase, shares: _Utilization, batch: float
) -> tuple[Verdict | None, list[Finding]]:
    if not (shares.mfu and shares.mfu_ceiling and shares.bound and basis.peak):
        return None, []
    on_cpu = basis.peak.device == "cpu"
    return roofline_verdict.judge(
        phase, shares.bound, shares.mfu, shares.mfu_ceiling, batch, on_cpu
    )


class _JudgedPhase(NamedTuple):
    figures: PhaseFigures
    findings: list[Finding]


def _judge_phase(
    basis: ServingBasis,
    name: Phase,
    work: InferenceWork,
    common_s: float,
    batch: float,
    convention: str | None,
) -> _JudgedPhase:
    """A phase of `generate` has its own time. A server's phases have `common_s` together."""
    seconds = work.seconds if basis.engine == GENERATE else common_s
    shares = _utilization(basis, work, seconds, convention)
    tokens_per_s = work.tokens / seconds if seconds else None
    figures = PhaseFigures(
        tokens=work.tokens, tokens_per_s=tokens_per_s, mfu=shares.mfu, mbu=shares.mbu
    )
    if basis.engine != GENERATE:
        return _JudgedPhase(figures, [])
    verdict, findings = _judge(basis, name, shares, batch)
    figures = replace(
        figures,
        seconds=seconds,
        mfu_ceiling=shares.mfu_ceiling,
        ceiling_share=shares.ceiling_share,
        bound=shares.bound,
        verdict=verdict,
    )
    return _JudgedPhase(figures, findings)


def run_from_serving(
    log: RankLog, basis: ServingBasis, source: str | None, asked: str | None = None
) -> Run:
    """The busy stretches as a run. `source` is the record's folder, and `asked` a convention."""
    basis = _with_all_gaps(basis, log.served)
    stretches = [read_stretch(basis, line) for line in log.served if line.seconds > 0]
    load = _ServedLoad(_steady_stretches(basis, stretches))
    model = replace(basis.decode or Ledger(origin="given"), phase="inference")
    flops = _flop_totals(model, load.both, asked)
    if _is_partial(basis):
        flops = replace(flops, bounds=(1.0, None))
    convention = flops.convention

    prompts = max((each.line.running for each in load.stretches), default=0)
    prefill = _judge_phase(basis, "prefill", load.prefill, load.seconds, prompts, convention)
    decode = _judge_phase(basis, "decode", load.decode, load.seconds, load.batch or 1, convention)
    speed = Speed.of(flops.counts, load.seconds, None, basis.devices)
    pieces = [(s.prefill.tokens + s.decode.tokens, s.line.seconds) for s in load.stretches]
    return Run(
        model=model,
        flops=flops,
        device_s=load.seconds * basis.devices,
        hardware=Hardware.with_peak(basis.peak, basis.devices),
        speed=replace(speed, noise=noise.of(pieces)),
        speed_source="server",
        findings=(*log.findings, *_input_findings(basis, load.both)),
        roofline=_roofline_position(basis, load, prefill, decode, convention),
        serving=_serving_figures(
            log, basis, source, stretches, load, prefill.figures, decode.figures, convention
        ),
    )


def _flop_totals(model: Ledger, work: InferenceWork, asked: str | None) -> FlopTotals:
    by_convention = {name: work.flops.get(name, 0.0) for name in model.conventions()}
    convention = choose_among(by_convention, model, asked)
    return FlopTotals(
        counts={TOKENS: work.tokens},
        by_convention=by_convention,
        convention=convention,
        hardware_flops=by_convention[convention] if convention else None,
        findings=tuple(count_findings(model, convention, convention)),
    )


def _roofline_position(
    basis: ServingBasis,
    load: _ServedLoad,
    prefill: _JudgedPhase,
    decode: _JudgedPhase,
    convention: str | None,
) -> RooflinePosition:
    shares = _utilization(basis, load.both, load.seconds, convention)
    if basis.engine == GENERATE:
        # The phases take turns, so their least times add up. The longer one gives the verdict.
        phases = prefill.figures, decode.figures
        least_s = sum((each.ceiling_share or 0) * (each.seconds or 0) for each in phases)
        ceiling_share = least_s / load.seconds if least_s else None
        longer = max(prefill, decode, key=lambda each: each.figures.seconds or 0)
        bound, verdict, findings = longer.figures.bound, longer.figures.verdict, longer.findings
    else:
        ceiling_share, bound = shares.ceiling_share, shares.bound
        verdict, findings = _judge_server(basis, load, shares, prefill.figures, decode.figures)
    tokens = load.both.tokens
    return RooflinePosition(
        mbu=shares.mbu,
        mfu_ceiling=shares.mfu / ceiling_share if shares.mfu and ceiling_share else None,
        ceiling_share=ceiling_share,
        tokens_per_s_ceiling=tokens / load.seconds / ceiling_share
        if tokens and ceiling_share
        else None,
        bound=bound,
        bandwidth_bytes_per_s=basis.memory.bytes_per_s if basis.memory else None,
        assumptions=tuple(_assumptions(basis, load.stretches, load.mean_context(basis))),
        verdict=verdict or (_PARTIAL_COUNT if _is_partial(basis) else _NO_CEILING),
        findings=tuple(findings),
    )


def _judge_server(
    basis: ServingBasis,
    load: _ServedLoad,
    shares: _Utilization,
    prefill: PhaseFigures,
    decode: PhaseFigures,
) -> tuple[Verdict | None, list[Finding]]:
    """A server mixes the phases, so it is judged as the one that uses more of the device."""
    if idle := _idle_engines(basis, load.stretches):
        return Verdict(status="not-judged", message=idle.message, finding_code=idle.code), [idle]
    is_mostly_prefill = (prefill.mfu or 0) > max(decode.mfu or 0, decode.mbu or 0)
    return _judge(basis, "prefill" if is_mostly_prefill else "decode", shares, load.batch or 2)


def _serving_figures(
    log: RankLog,
    basis: ServingBasis,
    source: str | None,
    stretches: list[ServedStretch],
    load: _ServedLoad,
    prefill: PhaseFigures,
    decode: PhaseFigures,
    convention: str | None,
) -> ServingFigures:
    whole = _ServedLoad(stretches)
    wall_s, unseen_s = whole.seconds, 0.0
    if basis.engine != GENERATE:
        ended_s = max([log.end_s or 0, *(each.line.end_s for each in stretches)])
        unseen_s = max(0.0, round(ended_s - whole.seconds, 1))
    elif stretches:
        first, last = stretches[0].line, stretches[-1].line
        wall_s = last.end_s - (first.end_s - first.seconds)
    sustained = _utilization(basis, whole.both, wall_s, convention)
    points = []
    if not basis.lumpy:
        points = [timeline_point(basis, [each], convention) for each in stretches]
    group_size = len(stretches) // MOST_CHART_POINTS + 1
    return ServingFigures(
        server=basis.server,
        engine=basis.engine,
        engines=basis.engines,
        tp=basis.tp,
        ep=sharing_devices(basis),
        record=source,
        prefill=prefill,
        decode=decode,
        cached_tokens=sum(each.line.cached_tokens for each in stretches),
        batch=load.batch,
        accept_length=load.accept_length,
        context=load.mean_context(basis),
        sustained_mfu=sustained.mfu,
        sustained_mbu=sustained.mbu,
        sustained_prefill_tokens_per_s=whole.prefill.tokens / (wall_s or 1),
        sustained_decode_tokens_per_s=whole.decode.tokens / (wall_s or 1),
        peak_mfu=_highest(each.mfu for each in points),
        peak_mbu=_highest(each.mbu for each in points),
        peak_prefill_tokens_per_s=_highest(each.prefill_tokens_per_s for each in points),
        peak_decode_tokens_per_s=_highest(each.decode_tokens_per_s for each in points),
        total_tokens=whole.both.tokens,
        total_model_flops=whole.both.flops.get(convention or ""),
        wall_time_s=wall_s,
        steady_time_s=load.seconds,
        unseen_s=unseen_s,
        timeline=tuple(
            timeline_point(basis, group, convention) for group in chunks(stretches, group_size)
        ),
    )


def _highest(values: Iterable[float | None]) -> float | None:
    return max(filter(None, values), default=None)


def _idle_engines(basis: ServingBasis, steady: Sequence[ServedStretch]) -> Finding | None:
    busy = [each.line.busy_engines for each in steady if each.line.busy_engines]
    if not busy or (share := sum(busy) / len(busy) / basis.engines) > _MOSTLY_BUSY:
        return None
    return Code.IDLE_ENGINES.warning(
        message=f"On average, {1 - share:.0%} of the {basis.engines} engines have no request.",
        action="Check how requests are routed, or run fewer engines.",
    )


def _assumptions(
    basis: ServingBasis, steady: Sequence[ServedStretch], context: float | None
) -> Iterator[str]:
    lines = [each.line for each in steady if each.decode.tokens]
    if context and not basis.context and any(line.guessed or not line.context for line in lines):
        yield (
            f"The server does not expose its context length, so {context:,.0f} tokens are assumed. "
            "Give --context."
        )
    if any(line.accepted_drafts or line.rejected_drafts for line in lines):
        yield "The draft model's FLOPs and bytes are not counted, nor the FLOPs of rejected drafts."
    if basis.engines > 1 and sharing_devices(basis) == basis.devices:
        yield f"No more than these {basis.devices} devices share weights. Give --ep if more do."
    yield from basis.assumptions
    if basis.decode and basis.decode.footprint:
        yield from basis.decode.footprint.assumptions


def _input_findings(basis: ServingBasis, work: InferenceWork) -> Iterator[Finding]:
    if not work.tokens:
        yield Code.IDLE_SERVER.warning(
            "No token was computed in this time.", "Watch the server while it is under load."
        )
    if basis.decode is None:
        name = f" The server calls it {basis.served_name[:100]}." if basis.served_name else ""
        yield Code.NO_MODEL.warning(f"The model is not known.{name}", f"Give --model {_RESCORE}.")
    elif weight_bytes := oversized_weights(basis):
        message = f"Weights of {si(weight_bytes, 'B')} cannot fit on each device, so MBU is wrong."
        yield Code.DOES_NOT_FIT.warning(message, f"Give --tp or --weight-dtype {_RESCORE}.")
    if basis.peak is None:
        yield Code.NO_PEAK.warning("The device is not known.", f"Give --device {_RESCORE}.")
    elif basis.memory is None:
        yield roofline_verdict.NO_BANDWIDTH
