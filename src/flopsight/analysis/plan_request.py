"""What a plan is made from: a job, how its MFU is counted, and perhaps a measured run."""

from collections.abc import Sequence
from typing import NamedTuple

from flopsight.core.finding import Finding
from flopsight.core.layout import JobSetup
from flopsight.core.ledger import Ledger
from flopsight.core.peak import Peak
from flopsight.planner.calibration import Calibration
from flopsight.planner.job import TrainingJob
from flopsight.planner.search import Trial


class Scoring(NamedTuple):
    """What turns a predicted step into an MFU. `flops_per_token` is by `convention`."""

    model: Ledger
    convention: str
    flops_per_token: float
    attention_share: float
    peak: Peak

    def mfu(self, job: TrainingJob, step_s: float) -> float:
        return job.mfu(self.flops_per_token, step_s, self.peak.flops_per_s)


class MeasuredRun(NamedTuple):
    """The run that a plan is calibrated on. Its `job` has the calibrated constants.

    It took `slowdown` times what was predicted before any calibration.
    """

    source: str
    job: TrainingJob
    trial: Trial
    scoring: Scoring
    calibration: Calibration
    slowdown: float


class PlanRequest(NamedTuple):
    """A job to lay out. `setup` holds what is given, and the rest is searched."""

    job: TrainingJob
    setup: JobSetup
    scoring: Scoring
    assumptions: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    is_shape_assumed: bool = False
    run: MeasuredRun | None = None
