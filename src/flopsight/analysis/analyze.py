"""What every report of evidence gains: its peers, the counters' account, and its waterfall."""

from dataclasses import dataclass, field, replace

from flopsight.analysis import benchmark_findings
from flopsight.analysis.clock_ceiling import Limits
from flopsight.analysis.counters.cross_check import witnessed
from flopsight.analysis.explain import Explained, explained
from flopsight.analysis.peers import placed
from flopsight.core.counters import Counters
from flopsight.reports.results.benchmark import Benchmark
from flopsight.sources.profiler.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Beside:
    """The evidence and the options that stand beside a job's own speed."""

    profile: Profile | None = None
    counters: Counters | None = None
    limits: Limits = field(default_factory=Limits)
    claimed_mfu: float | None = None
    benchmarks: tuple[Benchmark, ...] = ()


def finished(
    report: Explained, beside: Beside, like_steps: float = 0, optimizer_share: float = 0
) -> Explained:
    report = placed(replace(report, claimed_mfu=beside.claimed_mfu))
    report = benchmark_findings.beside(report, beside.benchmarks)
    if beside.counters:
        report = witnessed(report, beside.counters, beside.limits.parts(report.device))
    return explained(report, beside.profile, beside.limits, like_steps, optimizer_share)
