"""Refusing layout options that a run could not have, or that nothing used."""

from collections.abc import Collection, Iterable

from flopsight.analysis.planned_run import find_device, plan_run
from flopsight.analysis.run import Run
from flopsight.api.options.unused import refuse_options
from flopsight.core.layout import JobSetup
from flopsight.planner.constraints import check_setup
from flopsight.reports.report import Report


def check_given_layout(given: JobSetup, run: Run) -> None:
    """Only the user's own options are refused. What a job says of itself, it did."""
    if run.model.phase == "train":
        batch = run.speed.global_batch
        is_split = given.tp and given.pp and given.cp
        check_setup(
            given,
            run.model.shape,
            num_devices=run.hardware.num_devices,
            seq_len=round(run.seq_len) if run.seq_len and run.speed_source == "typed" else None,
            global_batch=round(batch) if is_split and batch and batch == round(batch) else None,
        )


def refuse_unused_layout(
    report: Report, run: Run, given: Iterable[str], keywords: Collection[str]
) -> None:
    """`keywords` are the options that have no other use than the prediction."""
    given = [keyword for keyword in given if keyword in keywords]
    if report.expected_mfu or not given:
        return
    if run.model.phase == "train" and run.model.shape and find_device(run):
        plan_run(run)  # Its error names the constraint.
    message = (
        "{option} applies to the expected MFU, which needs a known transformer that trains on a "
        "known accelerator. Give --model and --device, or leave it out."
    )
    refuse_options(given, keywords, message)
