"""`flops --verify`: the config reader against the tracer, which share no formula."""

from collections import Counter

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import RECOMPUTE, Ledger, apply_rates
from flopsight.core.measures import ELEMENTS, Counts
from flopsight.core.model import GROUPS
from flopsight.core.workload import Workload
from flopsight.counting.count import count_model
from flopsight.counting.source import CountableModel
from flopsight.reports.results.flop_count import VerificationLine


def _figures_by_name(ledger: Ledger, counts: Counts) -> Counter[str]:
    """The FLOPs of each group of components, and the totals that are compared too."""
    figures: Counter[str] = Counter()
    for term in ledger.terms:
        name = RECOMPUTE if term.stage == RECOMPUTE else term.group
        figures[name] += int(apply_rates([term.rate], counts) or 0)
    figures["unmasked total"] = int(ledger.flops("unmasked", counts) or 0)
    figures["parameters"] = ledger.params or 0
    figures["active parameters"] = ledger.active_params or 0
    return figures


def compare(
    source: CountableModel, workload: Workload
) -> tuple[tuple[VerificationLine, ...], list[Finding]]:
    """Both counts of each group of components, and a finding if any differs."""
    assert source.model is not None
    read, traced = count_model(source.model, workload), source.traced(workload)
    counts = dict(workload.counts(read.measures() | traced.measures()))
    if source.sample:
        counts[ELEMENTS] = source.sample[ELEMENTS] * sum(workload.spans.values())
    by_reader, by_tracer = _figures_by_name(read, counts), _figures_by_name(traced, counts)
    names = (*GROUPS, RECOMPUTE, "unmasked total", "parameters", "active parameters")
    lines = tuple(
        VerificationLine(component=name, reader=by_reader[name], tracer=by_tracer[name])
        for name in names
        if by_reader[name] or by_tracer[name]
    )
    differing = [line.component for line in lines if line.reader != line.tracer]
    if not differing:
        return lines, []
    gaps = f" The trace leaves out {'; '.join(traced.gaps)}." if traced.gaps else ""
    finding = Code.VERIFY_MISMATCH.warning(
        message="The count from the config and the traced count differ in: "
        f"{', '.join(differing)}. The installed transformers builds something other than the "
        f"config describes, or one count is wrong.{gaps}",
        action="For the model that you run, pass the module itself to flopsight.flops or Meter.",
    )
    return lines, [finding]
