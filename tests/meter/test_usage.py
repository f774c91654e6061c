"""The meter in loops that are not written as the manual's is."""

import pytest
import torch
from pytest import approx
from support import tiny

import flopsight
from flopsight import Meter

PEAK = {"peak_tflops": 1e-4}


def test_flops_may_come_with_the_last_micro_batch_alone(fake_time):
    with Meter(**PEAK) as meter:
        for _ in range(9):
            fake_time.sleep(1)
            meter.add(tokens=5)
            meter.step(tokens=5, flops=5e7)
    assert (meter.report().mfu, tiny.codes(meter.report())) == (0.5, [])


def test_one_odd_step_does_not_erase_the_run(fake_time):
    with Meter(**PEAK) as priced, Meter(tiny.CONFIG, **PEAK) as counted:
        for step in range(9):
            fake_time.sleep(1)
            priced.step(tokens=5, flops=None if step == 4 else 5e7)
            counted.step(**{"tokens": 20} if step == 4 else {"batch": tiny.batch(10, 10)})
    assert (priced.report().total_model_flops, tiny.codes(priced.report())) == (
        4e8,
        ["flops-mixed"],
    )
    assert counted.report().total_model_flops == 18 * tiny.exact(10)


def test_flops_may_begin_after_a_first_step_that_found_them(fake_time):
    with Meter(**PEAK) as meter:
        for step in range(9):
            fake_time.sleep(1)
            meter.step(flops=5e7 if step else None)
    assert meter.report().mfu == 0.5


@pytest.mark.parametrize("name", ["dataloader", "Data", "fwd_bwd", "optimizer_step", "augment"])
def test_a_phase_that_comes_with_every_step_does_not_flatter_the_mfu(name, fake_time):
    with Meter(**PEAK) as meter:
        for _ in range(20):
            with meter.phase(name):
                fake_time.sleep(0.75)
            fake_time.sleep(0.25)
            meter.step(flops=5e7)
    assert meter.report().mfu == 0.5


def test_a_report_in_the_middle_has_the_last_phase_and_no_shutdown(fake_time, tmp_path):
    with Meter(None, tmp_path, **PEAK) as meter:
        for _ in range(9):
            fake_time.sleep(1)
            meter.step(flops=5e7)
        with meter.phase("checkpoint"):
            fake_time.sleep(3)
        fake_time.sleep(0.5)
        assert [(part.name, part.seconds) for part in meter.report().lost_time] == [
            ("checkpoint", approx(3))
        ]


def test_a_run_that_died_before_its_first_step_is_the_latest(tmp_path):
    with Meter(None, tmp_path, **PEAK) as meter:
        meter.step(flops=1)
    with Meter(None, tmp_path / "run-0001", **PEAK) as meter:
        meter.report()
        latest = flopsight.report(tmp_path)
    assert (latest.total_steps, latest.record) == (0, str(tmp_path / "run-0002"))


def test_one_bad_argument_loses_no_other(tmp_path, cli):
    with (
        pytest.warns(RuntimeWarning, match="fp7"),
        Meter(tiny.CONFIG, tmp_path, dtype="fp7", seq_len="abc", num_devices=8) as meter,
    ):
        meter.step(tiny.batch(5))
    assert (meter.report().num_devices, meter.report().total_model_flops) == (8, tiny.exact(5))
    assert cli("report", tmp_path, "-n 4 --device h100")["num_devices"] == 4
    assert "seq-len-unused" in cli("report", tmp_path, "--seq-len 9")["codes"]


def test_a_peak_with_no_device_is_not_the_cpus():
    with Meter("llama-3-8b", peak_tflops=1979, seq_len=8) as meter:
        meter.step(tokens=8)
    report = meter.report()
    assert (report.device, report.dtype, "sparse-peak" in tiny.codes(report)) == (
        None,
        "bf16",
        True,
    )


def test_an_evaluation_before_training_does_not_set_the_precision():
    with Meter(tiny.model(), device="h100") as meter:
        with meter.phase("evaluation"), torch.autocast("cpu", torch.bfloat16):
            pass
        meter.step(tiny.batch(4))
    assert meter.report().dtype == "fp32"


def test_recompute_none_overrides_the_module():
    model = tiny.model()
    model.gradient_checkpointing_enable()
    with Meter(model, recompute="none", **PEAK) as meter:
        meter.step(tiny.batch(4))
    assert meter.report().recompute == "none"
    assert flopsight.flops(model, seq_len=4, recompute="none").recompute == "none"


def test_a_timed_loader_keeps_its_length_and_can_be_walked_again():
    with Meter(**PEAK) as meter:
        loader = meter.iter([1, 2, 3])
        assert (len(loader), list(loader), list(loader)) == (3, [1, 2, 3], [1, 2, 3])
        assert (next(loader), list(loader)) == (1, [2, 3])
    meter.step(flops=1)
    assert "step-after-close" in tiny.codes(meter.report())
