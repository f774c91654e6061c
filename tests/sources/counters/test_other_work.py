"""Dumps with other work than the job's. The clock is the rated one, so OFU is tensor activity."""

import random

import pytest
from pytest import approx

# 6 × 10^9 × 65,960 FLOP/s are 40% of one H100's 989.4 TFLOP/s.
AT_40 = "--params 1B --tokens-per-s 65960"


@pytest.fixture
def dump(tmp_path):
    def dump(*gpus, label=lambda gpu, poll: "", per_host=8):
        """Each GPU is a list of its tensor activity in percent."""
        lines = []
        for poll, readings in enumerate(zip(*gpus, strict=True)):
            for gpu, tensor in enumerate(readings):
                labels = (
                    f'gpu="{gpu % per_host}",Hostname="h{gpu // per_host}",'
                    f'modelName="NVIDIA H100 80GB HBM3"{label(gpu, poll)}'
                )
                lines.append(f"DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{{{labels}}} {tensor / 100}\n")
                lines.append(f"DCGM_FI_DEV_SM_CLOCK{{{labels}}} 1830\n")
        (path := tmp_path / "dump.prom").write_text("".join(lines))
        return path

    return dump


def said(result, code):
    return " ".join(f["message"] for f in result["findings"] if f["code"] == code)


@pytest.mark.parametrize("per_host", [8, 3])
@pytest.mark.parametrize("seed", range(8))
def test_a_light_stranger_is_left_out_however_long_the_dump(seed, per_host, cli, dump):
    draw = random.Random(seed)
    before, length = draw.choice([0, 7, 90]), draw.randrange(6, 40)
    after = draw.choice([30, 400])
    works = [[draw.randrange(35, 60) for _ in range(length)] for _ in range(3)]
    job = [[0] * before + work + [0] * after for work in works]
    stranger = [draw.randrange(4, 15) for _ in job[0]]
    result = cli("report", dump(*job, stranger, per_host=per_host), AT_40)
    assert result["ofu"] == approx(sum(map(sum, works)) / 300 / length)
    assert (result["num_devices"], result["mfu"]) == (3, approx(0.4 / 3))
    assert "leave out the work of h" in said(result, "other-work-left-out")


@pytest.mark.parametrize("seed", range(10))
def test_a_smoke_test_before_or_after_the_job_is_left_out(seed, cli, dump):
    draw = random.Random(seed)
    smoke = [draw.randrange(10, 51)] * draw.randrange(1, 12)
    gpu = (smoke + [0] * draw.randrange(15, 200) + [50] * 50)[:: draw.choice([1, -1])]
    result = cli("report", dump(gpu, gpu))
    assert result["ofu"] == approx(0.5)
    assert f"{len(smoke)} busy sample" in said(result, "other-work-left-out")


ONE_JOB = {
    "a stall": ([[50] * 20 + [0] * 40 + [50] * 20] * 2, 0.25),
    "bursts": ([([50] * 6 + [0] * 24) * 5 + [50] * 6] * 2, 0.5 * 36 / 156),
    "a GPU that fails": ([[50] * 40, [50] * 20 + [0] * 20], 0.375),
    "a slow GPU": ([[0] * 9 + [50] * 40] * 3 + [[0] * 9 + [10] * 40], 0.4),
    "a first rank that prepares": ([[5] * 60 + [50] * 30] + [[0] * 60 + [50] * 30] * 2, 0.5),
    "ranks that start a sample apart": ([[50] * 10, [0] + [50] * 9], 0.475),
}


@pytest.mark.parametrize("name", ONE_JOB)
def test_the_jobs_own_troubles_stay_in(name, cli, dump):
    gpus, ofu = ONE_JOB[name]
    result = cli("report", dump(*gpus))
    assert (result["ofu"], result["num_devices"]) == (approx(ofu), len(gpus))


@pytest.mark.parametrize("seed", range(8))
def test_a_starved_job_whose_gpus_are_busy_by_chance_is_one_job(seed, cli, dump):
    draw = random.Random(seed)
    gpus = [[draw.choice([0, 0, 50]) for _ in range(60)] for _ in range(6)]
    result = cli("report", dump(*gpus))
    assert (result["num_devices"], result["counters"]["busy_ofu"]) == (6, approx(0.5))
    assert result["ofu"] == approx(sum(map(sum, gpus)) / 100 / 360, rel=0.1)


def test_two_jobs_in_turn_give_no_ofu(cli, dump):
    path = dump([25] * 30 + [0] * 50 + [60] * 30)
    result = cli("report", path, AT_40)
    assert (result["ofu"], result["mfu"]) == (None, approx(0.4))
    assert "samples 1 to 30; h0 GPU 0 in samples 81 to 110" in said(result, "several-jobs")


def test_two_jobs_side_by_side_are_asked_about(cli, dump):
    path = dump([30] * 60, [0] * 20 + [55] * 30 + [0] * 10)
    assert cli("report", path)["ofu"] is None
    assert "--gpus" in cli.error("report", path, AT_40)
    result = cli("report", path, AT_40, "--gpus 1")
    assert (result["ofu"], result["mfu"]) == approx((0.55, 0.4))


@pytest.mark.parametrize("option", ["", "--gpus 0"])
def test_labelled_jobs_are_named_and_their_mean_is_no_headline(option, cli, dump):
    path = dump([15] * 10 + [55] * 10, label=lambda gpu, poll: f',hpc_job="{7 + poll // 10}"')
    result = cli("report", path, option)
    assert (result["ofu"], result["counters"]["ofu"]) == (None, approx(0.35))
    assert "job 7 at an OFU of 15.0%, job 8 at an OFU of 55.0%" in said(result, "several-jobs")
    assert cli("report", path, "--job-name 8")["ofu"] == approx(0.55)


def test_pods_may_be_one_job_and_slurm_jobs_are_not(cli, dump):
    gpus = [50] * 6, [48] * 6
    pods = dump(*gpus, label=lambda gpu, poll: f',namespace="ml",pod="train-{gpu}"')
    result = cli("report", pods, AT_40)
    assert (result["ofu"], result["mfu"]) == approx((0.49, 0.2))
    jobs = dump(*gpus, label=lambda gpu, poll: f',hpc_job="{gpu}"')
    assert "--job-name" in cli.error("report", jobs, AT_40)


def test_minor_unlabelled_work_is_not_the_labelled_jobs(cli, dump):
    def label(gpu, poll):
        return ',hpc_job="7"' if gpu == 0 and poll < 20 else ""

    result = cli("report", dump([50] * 20 + [9], [8] * 21, label=label))
    assert (result["ofu"], result["num_devices"]) == (approx(0.5), 1)
    assert "several-jobs" not in result["codes"]


@pytest.mark.parametrize(("labelled", "severity"), [(2, "info"), (4, "warning")])
def test_idle_gpus_that_the_job_holds_are_a_warning(labelled, severity, cli, dump):
    gpus = [[60] * 5] * 2 + [[0] * 5] * 2
    path = dump(*gpus, label=lambda gpu, poll: ',hpc_job="7"' if gpu < labelled else "")
    findings = cli("report", path)["findings"]
    assert [f["severity"] for f in findings if f["code"] == "idle-left-out"] == [severity]
