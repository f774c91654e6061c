import errno
import os
import signal
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch
from pytest import approx
from support import tiny
from torch import nn

import flopsight
from flopsight import Meter
from flopsight.meter import recorder
from flopsight.sources.record import writer

PEAK = {"peak_tflops": 1e-4}  # 100 MFLOP/s


def run(meter, fake_time, seconds, **work):
    for step_s in seconds:
        fake_time.sleep(step_s)
        meter.step(**work)


def lost(report):
    return {part.name: part.seconds for part in report.lost_time}


def test_mfu_is_of_steady_steps_and_sustained_of_all_time(fake_time, tmp_path, cli):
    with Meter(tiny.CONFIG, tmp_path, seq_len=10, **PEAK) as meter:
        run(meter, fake_time, [5, 2] + [0.5] * 30, tokens=40)
        with meter.phase("checkpoint"):
            fake_time.sleep(8)
    step = 4 * tiny.exact(10)
    report = meter.report()
    assert (report.convention, report.step_time_s, report.tokens_per_s) == ("exact", 0.5, 80)
    assert (report.mfu, report.sustained_mfu) == approx((step / 0.5 / 1e8, 32 * step / 30 / 1e8))
    assert (report.total_steps, report.total_tokens) == (32, 1280)
    assert report.total_model_flops == 32 * step
    assert lost(report) == approx({"checkpoint": 8, "warm-up": 6})
    assert report.sustained_mfu + sum(p.mfu_cost for p in report.lost_time) == approx(report.mfu)
    assert cli("report", tmp_path) == {**report.to_dict(), "codes": ["checkpoint-time"]}


def test_a_second_compilation_is_warm_up_and_a_later_slow_step_is_a_stall(fake_time):
    with Meter(**PEAK) as meter:
        run(meter, fake_time, [9, 1, 7] + [1] * 20 + [5] + [1] * 19, flops=1e7)
    assert meter.report().step_time_s == 1
    assert lost(meter.report()) == approx({"warm-up": 8 + 6, "stall": 4})


def test_large_batches_at_the_start_are_not_warm_up(fake_time):
    with Meter(tiny.CONFIG, seq_len=10, **PEAK) as meter:
        for tokens in [10, 50, 50] + [10] * 20:
            run(meter, fake_time, [tokens / 10], tokens=tokens)
    assert meter.report().steady_steps == 22


def test_the_wait_for_data_is_inside_the_step(fake_time):
    def loader():
        for _ in range(21):
            fake_time.sleep(0.25)
            yield 10

    with Meter(tiny.CONFIG, seq_len=10, **PEAK) as meter:
        for tokens in meter.iter(loader()):
            with meter.phase("forward"):
                fake_time.sleep(0.75)
            meter.step(tokens=tokens)
    report = meter.report()
    assert (report.step_time_s, lost(report)["data"]) == (1, 5)
    assert "data-wait" in tiny.codes(report)


def test_a_step_that_stalls_keeps_its_usual_wait_for_data(fake_time):
    def loader():
        for step in range(41):
            fake_time.sleep(0.25)
            yield step

    with Meter(tiny.CONFIG, seq_len=10, **PEAK) as meter:
        for step in meter.iter(loader()):
            fake_time.sleep(30.75 if step == 20 else 0.75)
            meter.step(tokens=10)
    lost_s = lost(meter.report())
    assert (lost_s["data"], lost_s["stall"]) == pytest.approx((40 * 0.25, 30))


def test_evaluation_is_in_no_total(fake_time):
    with Meter(tiny.CONFIG, seq_len=10, **PEAK) as meter:
        run(meter, fake_time, [1] * 12, tokens=10)
        with meter.phase("evaluation"):
            run(meter, fake_time, [1] * 3, tokens=999)
        run(meter, fake_time, [1] * 12, tokens=10)
    report = meter.report()
    assert (report.total_tokens, report.step_time_s, lost(report)) == (240, 1, {"evaluation": 3})


def test_a_real_loop_with_padding_accumulation_and_varying_lengths():
    model, batches = tiny.model(), [(3, 9), (17, 5), (4, 4), (2, 12)] * 3
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Meter(model) as meter:
        for index, batch in enumerate(meter.iter(tiny.batch(*lengths) for lengths in batches)):
            model(**batch).loss.backward()
            if index % 2:
                optimizer.step()
                meter.step(batch)
            else:
                meter.add(batch)
    report = meter.report()
    assert (report.total_steps, report.total_tokens) == (6, 168)
    assert report.total_model_flops == sum(tiny.exact(*lengths) for lengths in batches)
    assert (report.global_batch, report.micro_batch) == (4, 2)
    assert (report.device, report.dtype, report.peak_basis) == ("cpu", "fp32", "measured")


def test_the_job_is_bit_identical_with_a_meter_that_observes():
    def losses(metered):
        model, batch = tiny.model(model_type="granite", attention_dropout=0.5), tiny.batch(6, 9)
        optimizer, seen = torch.optim.AdamW(model.parameters()), []
        meter = Meter(model) if metered else None
        for _ in range(3):
            loss = model.train()(**batch).loss
            loss.backward()
            optimizer.step()
            seen.append(loss.item())
            if meter:
                meter.step(batch)
        if meter:
            report = meter.report()
            assert (report.origin, report.total_model_flops) == ("traced", 3 * tiny.exact(6, 9))
        return seen

    assert losses(True) == losses(False)


def test_a_module_without_tokens_is_counted_by_the_sample():
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 2))
    with Meter(model, **PEAK) as meter:
        for rows in (4, 4, 3):
            batch = torch.ones(rows, 5), torch.zeros(rows, dtype=torch.long)
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            meter.step(batch)
    report = meter.report()
    assert (report.total_model_flops, report.total_tokens) == (11 * (4 * 35 + 6 * 14), None)


def test_images_are_patches_for_a_vit():
    with Meter("vit-base-patch16-224", **PEAK) as meter:
        meter.step({"pixel_values": torch.ones(2, 3, 32, 64), "labels": torch.ones(2)})
    assert meter.report().total_tokens == 2 * (8 + 1)


def test_an_encoder_decoder_counts_both_sides():
    batch = {**tiny.batch(5, 3), "labels": torch.tensor([[1, 1, -100], [1, 1, 1]])}
    with Meter("t5-small", **PEAK) as meter:
        meter.step(batch)

    def by_hand(source, target):
        weights = 6 * (12 * 512**2 * source + 14 * 512**2 * target + 2 * 512**2 * source)
        pairs = source**2 + target * (target + 1) // 2 + source * target
        return 6 * (weights + 512 * 32128 * target) + 6 * 12 * 512 * pairs

    assert meter.report().total_model_flops == by_hand(5, 2) + by_hand(3, 3)


def test_the_precision_comes_from_autocast_then_from_the_weights():
    def dtype(model, autocast, **options):
        with Meter(model, device="h100", **options) as meter:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                model(**tiny.batch(4))
            meter.step(tiny.batch(4))
        return meter.report().dtype

    assert dtype(tiny.model(), False) == "fp32"
    assert dtype(tiny.model(), True) == "bf16"
    assert dtype(tiny.model().half(), False) == "fp16"
    assert dtype(tiny.model(), True, dtype="fp8") == "fp8"


def test_a_module_that_never_runs_here_is_counted_by_its_config(fake_time):
    model = tiny.model()
    model.gradient_checkpointing_enable()
    with Meter(model, **PEAK) as meter:
        run(meter, fake_time, [1] * 3, batch=tiny.batch(10))
    report = meter.report()
    assert report.mfu == approx(tiny.exact(10) / 1e8)
    assert report.hfu == approx((tiny.exact(10) + 10 * 4 * 7680 + 55 * 256) / 1e8)


def test_without_a_length_it_says_so_and_report_can_add_one(fake_time, tmp_path, cli):
    with Meter(tiny.CONFIG, tmp_path, **PEAK) as meter:
        run(meter, fake_time, [1] * 9, tokens=20)
    assert (meter.report().convention, tiny.codes(meter.report())) == ("6nd", ["no-seq-len"])
    assert meter.report().total_model_flops == 9 * 20 * 6 * tiny.PARAMS
    assert cli("report", tmp_path, "--seq-len 10")["total_model_flops"] == 18 * tiny.exact(10)


def test_a_record_is_scored_again_under_other_options(fake_time, tmp_path, cli):
    with (
        pytest.warns(RuntimeWarning, match="unknown device"),
        Meter(None, tmp_path, device="h1000") as meter,
    ):
        run(meter, fake_time, [1] * 9, batch=tiny.batch(10, 4))
    assert cli("report", tmp_path)["mfu"] is None
    assert {"no-peak", "no-model"} <= set(cli("report", tmp_path)["codes"])
    shape = "--layers 2 --hidden 32 --heads 4 --kv-heads 2 --ffn 48 --vocab 100 --device a100"
    assert cli("report", tmp_path, shape)["mfu"] == approx(tiny.exact(10, 4) / 312e12)
    by_6nd = cli("report", tmp_path, shape, "--convention 6nd")
    assert by_6nd["total_model_flops"] == 9 * 14 * 6 * tiny.PARAMS


def test_using_out_again_keeps_the_earlier_run(fake_time, tmp_path, cli):
    for steps in (7, 9):
        with Meter(None, tmp_path, **PEAK) as meter:
            run(meter, fake_time, [1] * steps, flops=1)
    latest = cli("report", tmp_path)
    assert (latest["total_steps"], latest["codes"]) == (9, ["latest-run"])
    assert cli("report", tmp_path / "run-0001")["total_steps"] == 7


def test_a_resumed_run_counts_the_gap(fake_time, tmp_path):
    for _ in range(2):
        with Meter(None, tmp_path, resume=True, **PEAK) as meter:
            run(meter, fake_time, [1] * 10, flops=5e7)
        fake_time.sleep(30)
    report = flopsight.report(tmp_path)
    assert (report.attempts, report.total_steps, report.mfu) == (2, 20, 0.5)
    assert (report.sustained_mfu, lost(report)) == (approx(0.2), approx({"restart": 30}))
    assert report.lost_time[0].mfu_cost == approx(0.3)


def test_a_record_is_read_while_it_is_written_and_after_kill_9(tmp_path):
    script = f"""
        import sys, time, flopsight
        meter = flopsight.Meter({tiny.CONFIG}, sys.argv[1], seq_len=10, device="h100")
        for step in range(10**6):
            time.sleep(0.01)
            meter.step(tokens=10)
            if step == 150:
                assert "torch" not in sys.modules
                print(flush=True)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        live = flopsight.report(tmp_path)
        job.send_signal(signal.SIGKILL)
    dead = flopsight.report(tmp_path)
    assert 10 < live.total_steps <= dead.total_steps
    assert dead.total_model_flops == dead.total_steps * tiny.exact(10)
    assert "unfinished" in tiny.codes(dead)


def test_a_meter_that_has_stopped_does_not_say_that_the_job_was_killed(tmp_path, monkeypatch):
    with flopsight.Meter(None, tmp_path, device="h100") as meter:
        meter.step(flops=10)
        monkeypatch.setattr(meter._recorder, "step", None)
        with pytest.warns(RuntimeWarning, match="switched itself off"):
            meter.step(flops=10)
    codes = tiny.codes(flopsight.report(tmp_path))
    assert "meter-stopped" in codes
    assert "unfinished" not in codes


def test_a_meter_that_is_never_closed_ends_its_record_at_exit(tmp_path):
    script = "import sys, flopsight\nm = flopsight.Meter(None, sys.argv[1], device='h100')\n"
    script += "for _ in range(25): m.step(flops=1)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert flopsight.report(tmp_path).total_steps == 25


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def test_a_full_disk_gives_one_warning(fake_time, tmp_path, monkeypatch, warned):
    def full(descriptor, data):
        if b'"window"' in data:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.write(descriptor, data)

    monkeypatch.setattr(writer.RecordWriter, "_append", staticmethod(full))
    with Meter(None, tmp_path, **PEAK) as meter:
        run(meter, fake_time, [1] * 30, flops=5e7)
    assert ["No space left" in str(warning.message) for warning in warned] == [True]
    assert (meter.report().total_steps, meter.report().mfu) == (30, 0.5)


@pytest.mark.parametrize(
    ("options", "work", "code"),
    [
        ({"model": "no/such/file.json"}, {"tokens": 1}, "model-unread"),
        ({"model": {"model_type": "llama", "hidden_size": -1}}, {"tokens": 1}, "model-unread"),
        ({"dtype": "fp7"}, {"flops": 1}, "option-unread"),
        ({"out": __file__}, {"flops": 1}, "record-failed"),
        ({"out": 5}, {"flops": 1}, "meter-stopped"),
        ({}, {"tokens": -1}, "work-unread"),
        ({}, {"flops": float("nan")}, "work-unread"),
        ({}, {"batch": "text"}, "work-unread"),
    ],
)
def test_any_fault_gives_one_warning_and_the_job_goes_on(options, work, code, warned):
    with Meter(**options, **PEAK) as meter:
        for _ in meter.iter(range(20)):
            with meter.phase("checkpoint"):
                pass
            meter.step(**work)
    assert len(warned) == 1
    assert code in tiny.codes(meter.report())
    assert code in str(meter.report())


def test_a_bug_in_the_meter_does_not_raise_even_with_warnings_as_errors(monkeypatch, capsys):
    monkeypatch.setattr(recorder.Recorder, "cut", lambda *_: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with Meter(**PEAK) as meter:
            for _ in range(3):
                meter.step(flops=1)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_the_jobs_own_exception_passes_through(tmp_path):
    with pytest.raises(KeyError), Meter(None, tmp_path, **PEAK) as meter:
        meter.step(flops=1)
        with meter.phase("checkpoint"):
            raise KeyError
    assert flopsight.report(tmp_path).total_steps == 1


def test_a_long_run_keeps_few_windows_in_memory(fake_time):
    with Meter(**PEAK) as meter:
        run(meter, fake_time, [61] * 10_000, flops=61e7)
    assert len(meter._recorder.log.intervals) <= 2048
    assert (meter.report().total_steps, meter.report().mfu) == (10_000, approx(0.1))
