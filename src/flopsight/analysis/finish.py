"""What every report of evidence gains: its peers, the counters' account, and its waterfall."""

from dataclasses import dataclass, field, replace

from flopsight.analysis import benchmarks
from flopsight.analysis.ceiling import Limits
from flopsight.analysis.counters.report import witnessed
from flopsight.analysis.explain import Explained, explained
from flopsight.analysis.peers import placed
from flopsight.core.bench import Benchmark
from flopsight.core.counters import Counters
from flopsight.core.profile import Profile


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
    report = benchmarks.beside(report, beside.benchmarks)
    if beside.counters:
        report = witnessed(report, beside.counters, beside.limits.parts(report.device))
    return explained(report, beside.profile, beside.limits, like_steps, optimizer_share)
