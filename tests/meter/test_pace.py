"""Slowdowns, stalls and stragglers, on clocks that the tests set."""

import random

import pytest
from pytest import approx
from support import tiny

import flopsight
from flopsight.core.counters import CLOCK, TENSOR
from flopsight.core.peak import Peak
from flopsight.core.record import EndLine, Interval, RankLog, TrainingBasis
from flopsight.core.work import WorkTotals
from flopsight.sources.record import format


def metered(fake_time, times, out=None):
    with flopsight.Meter(out=out, peak_tflops=1) as meter:
        for seconds in times:
            fake_time.sleep(seconds)
            meter.step(flops=10**11)
    return meter.report()


@pytest.mark.parametrize("seed", range(12))
def test_a_slowdown_is_placed_at_its_step(fake_time, seed):
    draw = random.Random(seed)
    steps = draw.choice([60, 400, 5000])
    first, factor = draw.randrange(steps // 3, 2 * steps // 3), draw.uniform(1.2, 2)
    times = [
        0.5 * draw.uniform(0.98, 1.02) * (factor if step >= first else 1)
        for step in range(1, steps + 1)
    ]
    report = metered(fake_time, times)
    assert report.slowdown_step == approx(first, abs=2)
    assert f"From step {report.slowdown_step:,} on" in str(report)


@pytest.mark.parametrize("seed", range(12))
def test_noise_is_no_slowdown(fake_time, seed):
    draw = random.Random(seed)
    times = [0.5 * draw.lognormvariate(0, 0.15) for _ in range(draw.choice([30, 300, 3000]))]
    report = metered(fake_time, times)
    assert report.slowdown_step is None
    assert not {"slowdown", "stall"} & set(tiny.codes(report))


def test_a_stall_passes(fake_time):
    report = metered(fake_time, [0.5] * 70 + [20.5] + [0.5] * 70)
    (stall,) = (finding for finding in report.findings if finding.code == "stall")
    assert report.slowdown_step is None
    assert "20 s" in stall.message
    assert report.mfu == approx(0.1 / 0.5)
    assert report.sustained_mfu == approx(141 * 0.1 / 90.5)
    assert [(fix.code, fix.seconds) for fix in report.fixes] == [("stall", approx(20))]


@pytest.mark.parametrize("seed", range(20))
def test_a_record_and_a_log_of_the_same_steps_have_one_steady_pace(fake_time, tmp_path, seed):
    draw = random.Random(seed)
    step_s = draw.uniform(1, 5)
    warm_up = [draw.uniform(1.1, 10) * step_s for _ in range(draw.randint(1, 4))]
    later = [step_s] * draw.randint(40, 200)
    stall_s = draw.choice([0, draw.uniform(10, 50) * step_s])
    later[draw.randrange(15, len(later))] += stall_s
    rows = (f"{step},{seconds}\n" for step, seconds in enumerate(warm_up + later, 1))
    (tmp_path / "steps.csv").write_text("step,step_time\n" + "".join(rows))

    recorded = metered(fake_time, warm_up + later)
    logged = flopsight.report(
        tmp_path / "steps.csv", params="1M", tokens=1000, num_devices=1, peak_tflops=1
    )
    assert (recorded.step_time_s, logged.step_time_s) == approx((step_s, step_s))
    lost = {part.name: part.seconds for part in recorded.lost_time}
    assert lost["warm-up"] == approx(sum(warm_up) - len(warm_up) * step_s)
    assert lost.get("stall", 0) == approx(stall_s)


def test_a_fast_step_is_no_stall(fake_time):
    report = metered(fake_time, [60] * 20 + [6] + [60] * 20)
    assert report.step_time_s == approx((39 * 60 + 6) / 40)


def test_a_claim_that_a_record_cannot_check_is_said_to_be_unchecked(fake_time, tmp_path):
    metered(fake_time, [0.5] * 12, out=tmp_path)
    assert "claim-unexplained" in tiny.codes(flopsight.report(tmp_path, claimed_mfu=0.5))


def record(folder, busy, draw, stage_work=()):
    """Each of 40 steps lasts as long as its slowest rank, and the others wait.

    With `stage_work`, each rank is a pipeline stage with so many times 1e11 FLOPs in a step.
    """
    steps = [[seconds * draw.uniform(0.97, 1.03) for seconds in busy] for _ in range(40)]
    peak = Peak(
        device=None, device_name=None, dtype="bf16", flops_per_s=1e12, basis="user", source="a test"
    )
    for rank in range(len(busy)):
        lines, now = [TrainingBasis(peak=peak)], 0.0
        own_work, readings = {}, None
        if stage_work:
            lines[0] = lines[0].changed(pp=len(busy), pipeline_rank=rank)
            own_work = {"model/trained": WorkTotals(flops={"mlp": stage_work[rank] * 1e11})}
            readings = {TENSOR: 0.2 * stage_work[rank], CLOCK: 1.8e9}
        for times in steps:
            now += (step_s := max(times))
            work = {"counts": {"flops": 10**11}, "blocked_s": step_s - times[rank]}
            lines.append(
                Interval(end_s=now, steps=1, step_s=step_s, work=own_work, device=readings, **work)
            )
        head = format.header(RankLog(rank=rank, world_size=len(busy), started=0))
        body = b"".join(map(format.encode, [*lines, EndLine(end_s=now)]))
        (folder / f"attempt-1.rank-{rank}.jsonl").write_bytes(head + body)
    return flopsight.report(folder)


@pytest.mark.parametrize("seed", range(8))
def test_a_straggler_costs_what_the_job_would_gain_without_it(tmp_path, seed):
    draw = random.Random(seed)
    busy = [0.5] * draw.choice([2, 3, 8, 32])
    assert record(tmp_path, busy, draw).stragglers == ()
    slow, delay = draw.randrange(len(busy)), draw.uniform(0.1, 0.5)
    busy[slow] += delay
    (found,) = record(tmp_path, busy, draw).stragglers
    assert (found.rank, found.delay_s) == (slow, approx(delay, abs=0.01))
    assert found.mfu_cost == approx(0.1 / 0.5 - 0.1 / (0.5 + delay), abs=0.005)


def test_a_pipeline_stage_is_no_straggler_for_having_more_layers(tmp_path):
    draw = random.Random(0)
    assert record(tmp_path, [0.3, 0.6], draw, stage_work=(1, 2)).stragglers == ()
    report = record(tmp_path, [0.3, 0.9], draw, stage_work=(1, 2))
    assert [(each.rank, each.delay_s) for each in report.stragglers] == [(1, approx(0.3, abs=0.02))]
    assert "batches are no larger" in str(report).replace("\n", " ")


def test_the_telemetry_of_unequal_stages_is_one_jobs_and_names_no_slow_gpu(tmp_path):
    report = record(tmp_path, [0.3, 0.6, 0.6], random.Random(0), stage_work=(1, 2, 2))
    assert not {"straggler", "several-jobs"} & set(tiny.codes(report))
