"""Lightning's trainer under `flopsight run`, against hand counts of two-layer perceptrons."""

import pytest
from stacks import conformance
from stacks.conformance import assert_total, each_job

pytest.importorskip("lightning")

SCRIPT = "train_lightning.py"
JOBS = [
    "log_in_forward-plain",
    "validation-plain",
    "gan-plain",
    "gan_long-plain",
    "validation-aot_eager",
    "gan_long-inductor",
]


def training_flops(inputs, hidden, outputs):
    """For one row. The first layer's input needs no gradient."""
    return 2 * (2 * inputs * hidden + 3 * hidden * outputs)


def hand_count(job):
    rows = job.metered["rows"]
    if not job.case.startswith("gan"):
        name = "LoggingClassifier" if job.case == "log_in_forward" else "Classifier"
        return {(name, "trained"): rows * training_flops(48, 80, 10)}
    # The critic trains on a real and a fake row. For the generator it only passes a gradient back.
    return {
        ("Sequential", "trained"): rows * training_flops(16, 64, 48),
        ("Sequential 2", "trained"): 2 * rows * training_flops(48, 80, 1),
        ("Sequential 2", "frozen"): 2 * rows * 2 * (48 * 80 + 80 * 1),
    }


@each_job(*JOBS)
def test_total(job):
    assert_total(job.report(), sum(hand_count(job).values()))


@each_job(*JOBS)
def test_component_flops(job):
    conformance.assert_component_flops(job.report(), hand_count(job))


@each_job(*JOBS)
def test_component_names(job):
    conformance.assert_component_names(job.report(), hand_count(job))


@each_job(*JOBS)
def test_job_is_undisturbed(job):
    conformance.assert_undisturbed(job)


@each_job(*JOBS)
def test_report_is_sound(job):
    true_findings = ["evaluation-time"] if job.case == "validation" else []
    conformance.assert_sound(job, true_findings)
