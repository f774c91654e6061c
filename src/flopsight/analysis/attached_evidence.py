"""The evidence that stands beside a run's own work and time."""

from dataclasses import dataclass, field

from flopsight.analysis.clock_ceiling import DeviceLimits
from flopsight.analysis.log_audit import PrintedFigures
from flopsight.core.counters import Counters
from flopsight.sources.profiler.profile import Profile


@dataclass(frozen=True, kw_only=True)
class AttachedEvidence:
    """A profile, hardware counters, what the framework printed, and the device's limits."""

    profile: Profile | None = None
    counters: Counters | None = None
    printed: PrintedFigures | None = None
    limits: DeviceLimits = field(default_factory=DeviceLimits)
