"""Unmodified JAX jobs under `flopsight run`: 12 steps of 8 rows of 48 tokens."""

import json
import socket
import subprocess
import sys
from functools import cache

import pytest
from pytest import approx
from stacks import conformance

import flopsight

SCRIPT = conformance.SCRIPTS / "train_jax.py"
STEPS, ROWS, LENGTH, WIDTH, LAYERS, VOCAB = 12, 8, 48, 64, 3, 96
RUN = [sys.executable, "-m", "flopsight", "run", "--quiet", "--peak-tflops", "1"]
LIBRARIES = ["linen", "nnx", "equinox", "keras", "ahead_of_time", "shard_map", "pmap"]
ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}


def step_flops(length=LENGTH):
    """6 for each weight that a token meets, and 12 for each causal pair and channel."""
    weights = LAYERS * 12 * WIDTH**2 + WIDTH * VOCAB
    return ROWS * (6 * length * weights + 12 * LAYERS * WIDTH * length * (length + 1) // 2)


@pytest.fixture(scope="module")
def metered(tmp_path_factory):
    """What a case printed under the meter, and its record's folder."""

    @cache
    def run(case, *options):
        folder = tmp_path_factory.mktemp(case)
        command = [*RUN, *options, "--out", "runs", "--", sys.executable, SCRIPT, case]
        return json.loads(conformance.run(command, folder, **ON_THE_CPU)), folder / "runs"

    return run


@pytest.mark.parametrize("case", LIBRARIES)
def test_the_count_is_the_derived_one(case, metered):
    report = flopsight.report(metered(case, "--profile", "3")[1])
    assert (report.total_steps, report.total_tokens) == (STEPS, STEPS * ROWS * LENGTH)
    assert (report.total_model_flops, report.gaps) == (STEPS * step_flops(), ())
    assert (report.num_devices, report.seq_len) == (1 if case == "keras" else 4, LENGTH)
    assert report.mfu and not report.mfu_range


@pytest.mark.parametrize(
    "case", ["linen", "linen_data_parallel", "nnx", "equinox", "ahead_of_time", "pmap"]
)
def test_the_profile_counts_what_the_jaxpr_does(case, metered):
    (profile,) = metered(case, "--profile", "3")[1].rglob("*.xplane.pb")
    report = flopsight.report(profile, peak_tflops=1)
    assert (report.profiled_steps, report.num_devices) == (3, 4)
    # Under linen's tensor parallelism, XLA has both devices of a pair do some of the same work.
    most = 2 if case == "linen" else 1.0001
    assert 0.9999 < 4 * report.trace_flops / (3 * step_flops()) < most


@pytest.mark.parametrize("case", ["linen", "nnx", "equinox", "pmap"])
def test_the_job_computes_and_compiles_as_it_does_alone(case, metered, tmp_path):
    alone = conformance.run([sys.executable, SCRIPT, case], tmp_path, **ON_THE_CPU)
    assert metered(case, "--profile", "3")[0] == json.loads(alone)


@pytest.mark.parametrize(
    ("case", "least", "most"), [("equinox", 1.15, 4 / 3), ("shard_map", 2, 2.1)]
)
def test_recompute_and_repeated_work_are_in_hfu_alone(case, least, most, metered):
    report = flopsight.report(metered(case, "--profile", "3")[1])
    assert least <= report.hfu / report.mfu <= most


def test_a_backward_pass_repeats_what_its_forward_pass_does(metered):
    assert (
        flopsight.report(metered("around_shard_map")[1]).total_model_flops == STEPS * step_flops()
    )


def test_each_call_is_counted_at_its_own_shape(metered):
    report = flopsight.report(metered("two_lengths")[1])
    assert report.total_model_flops == STEPS // 2 * (step_flops() + step_flops(LENGTH // 2))


def test_accumulated_calls_are_one_step(metered):
    report = flopsight.report(metered("pmap", "--accumulation", "3")[1])
    assert (report.total_steps, report.total_model_flops) == (STEPS // 3, STEPS * step_flops())


def test_a_teacher_is_in_the_step_and_pauses_are_not(metered):
    report = flopsight.report(metered("pauses")[1])
    flops = {each.role: each.model_flops for each in report.components}
    # Its first call is part of the start-up.
    assert flops == {"trained": STEPS * step_flops(), "frozen": (STEPS - 1) * step_flops() // 3}
    lost_s = {each.name: each.seconds for each in report.lost_time}
    assert lost_s["evaluation"] > 0.2 and lost_s["checkpoint"] > 0 and lost_s["compilation"] > 0


def test_an_optimizer_in_a_call_of_its_own_is_in_hfu_alone(metered):
    report = flopsight.report(metered("separate_update")[1])
    assert report.total_model_flops == 25 * 6 * 768**3
    assert report.hfu / report.mfu == approx(4 / 3, rel=0.05)


def test_an_evaluation_that_takes_a_gradient_of_its_inputs_is_no_step(metered):
    report = flopsight.report(metered("force_field")[1])
    assert report.total_steps == STEPS
    assert [each.name for each in report.components] == ["step"]


def test_a_cpus_peak_is_measured_with_jax_and_compiles_nothing_in_the_job(tmp_path):
    job = [sys.executable, SCRIPT, "force_field"]
    command = [sys.executable, "-m", "flopsight", "run", "--quiet", "--out", "runs", "--", *job]
    printed = conformance.run(command, tmp_path, **ON_THE_CPU)
    assert json.loads(printed) == json.loads(conformance.run(job, tmp_path, **ON_THE_CPU))
    assert "JAX" in flopsight.report(tmp_path / "runs").peak_source


def test_a_method_that_writes_to_a_reference_is_a_step(metered):
    assert flopsight.report(metered("unusual_uses")[1]).total_model_flops == STEPS * 6 * WIDTH**3


@pytest.mark.parametrize("case", ["donated_and_queued", "separate_update"])
def test_queued_steps_have_the_devices_time(case, metered):
    """The host gives all the steps in under a hundredth of that."""
    printed, runs = metered(case)
    assert flopsight.report(runs).step_time_s == approx(printed["step_s"], rel=0.5)


def test_two_processes_share_one_record(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    job = f'"{sys.executable}" "{SCRIPT}" two_processes {address}'
    command = [*RUN, "--out", "runs", "--", "sh", "-c", f"{job} 1 & {job} 0 && wait $!"]
    conformance.run(command, tmp_path, **ON_THE_CPU)
    report = flopsight.report(tmp_path / "runs")
    assert (report.num_devices, report.world_size, report.total_steps) == (8, 2, STEPS)
    assert report.total_model_flops == STEPS * step_flops()
    assert report.total_tokens == STEPS * ROWS * LENGTH


def test_a_jax_that_is_not_understood_gives_one_warning(tmp_path):
    (tmp_path / "jax.py").write_text('__version__ = "9.0"\ndef jit(function): return function')
    job = [sys.executable, "-c", "import jax; print(jax.jit(len)('four'))"]
    finished = subprocess.run([*RUN, "--", *job], cwd=tmp_path, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (0, "4\n")
    assert finished.stderr.count("JAX 9.0 is not metered") == 1
