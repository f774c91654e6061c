"""Each sink against its real library. Twelve steps of 1,000 FLOPs take a second each."""

import json
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from support import fake_cluster, tiny

import flopsight
from flopsight.core import exit_hooks
from flopsight.integrations import sinks

fetch = build_opener(ProxyHandler({})).open


@pytest.fixture
def measure(fake_time, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def measure(*given, wait=True, each=lambda: None):
        with flopsight.Meter(peak_tflops=1, sinks=given) as meter:
            for _ in range(12):
                fake_time.sleep(1)
                meter.step(tokens=10, flops=250e9)
                each()
        assert not wait or meter._outputs._wait_for_sinks(60)
        exit_hooks.cancel(meter._outputs._wait_at_exit)
        return meter.report()

    return measure


def test_any_callable_is_a_sink(measure):
    seen = []
    measure(seen.append)
    assert [figures["total_steps"] for figures in seen] == list(range(1, 13))
    assert {figures["mfu"] for figures in seen} == {0.25}
    assert (seen[-1]["total_tokens"], seen[-1]["total_model_flops"]) == (120, 3e12)


def test_a_stuck_sink_and_a_broken_one_hold_nothing_up(measure):
    release, seen = threading.Event(), []
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        report = measure(lambda _: release.wait(), lambda _: 1 / 0, seen.append, wait=False)
    release.set()
    assert (report.total_steps, len(seen)) == (12, 12)
    assert "sink-failed" in tiny.codes(report)


@pytest.mark.parametrize("own_writer", [False, True])
def test_tensorboard(measure, own_writer):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    target = SummaryWriter("board") if own_writer else "board"
    measure(sinks.TensorBoard(target))
    if own_writer:
        target.close()
    events = EventAccumulator("board").Reload().Scalars("flopsight/mfu")
    assert [(event.step, event.value) for event in events] == [(n, 0.25) for n in range(1, 13)]


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    yield wandb
    wandb.teardown()


def test_wandb_in_a_run_of_its_own(measure, wandb, tmp_path):
    assert "sink-failed" not in tiny.codes(measure(sinks.WandB(project="p")))
    assert wandb.run is None
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert stored.read_bytes().count(b"flopsight/mfu") >= 12


def test_wandb_leaves_the_jobs_step_alone(measure, wandb):
    with wandb.init(settings={"console": "off"}) as run:
        measure(sinks.WandB())
        assert run.step == 0
        run.log({"loss": 1})
        assert (run.summary["flopsight/mfu"], run.summary["flopsight/step"]) == (0.25, 12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("active", [False, True])
def test_mlflow(measure, active, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    if active:
        mlflow.start_run()
    report = measure(sinks.MLflow())
    assert "sink-failed" not in tiny.codes(report), report.findings
    client = mlflow.MlflowClient()
    (run,) = client.search_runs(["0"])
    assert run.info.status == ("RUNNING" if active else "FINISHED")
    mlflow.end_run()
    history = client.get_metric_history(run.info.run_id, "flopsight/mfu")
    assert sorted((m.step, m.value) for m in history) == [(n, 0.25) for n in range(1, 13)]


def test_prometheus_text_on_loopback(measure):
    from prometheus_client.parser import text_string_to_metric_families

    measure(sink := sinks.Prometheus(port=0))
    assert sink.host == "127.0.0.1"
    text = fetch(f"http://127.0.0.1:{sink.port}/metrics").read().decode()
    found = {f.name: (f.type, f.samples[0].value) for f in text_string_to_metric_families(text)}
    assert found["flopsight_model_flops"] == ("counter", 3e12)
    assert found["flopsight_steps"] == ("counter", 12)
    assert found["flopsight_mfu"] == ("gauge", 0.25)


def test_a_port_that_is_taken_gives_a_warning(measure):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.warns(match="Prometheus"):
        assert measure(sinks.Prometheus(taken.getsockname()[1])).total_steps == 12


@fake_cluster.needs_prometheus
def test_a_real_prometheus_scrapes_it(measure, tmp_path):
    measure(sink := sinks.Prometheus(port=0))
    targets = [{"targets": [f"127.0.0.1:{sink.port}"]}]
    scrape = {"job_name": "job", "scrape_interval": "1s", "static_configs": targets}
    mfu = (
        "sum(flopsight_model_flops_total) / "
        "sum(flopsight_step_seconds_total * flopsight_peak_flops_per_second)"
    )
    with fake_cluster.prometheus(tmp_path, scrape_configs=[scrape]) as url:
        (result,) = fake_cluster.until(lambda: fake_cluster.query(url, mfu))
    assert float(result["value"][1]) == 0.25


@pytest.mark.filterwarnings("ignore")
def test_one_rank_reports_to_the_run_that_the_job_has(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    client = mlflow.MlflowClient()
    experiments = {case: client.create_experiment(case) for case in ("on 1", "on 0 and 1")}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = Path(__file__).parents[1] / "jobs/mlflow_ranks.py"
    subprocess.run([*torchrun, job, *experiments], check=True, timeout=200, cwd=tmp_path)

    def has_figures(case):
        runs = client.search_runs([experiments[case]])
        return {run.info.run_name: "flopsight/mfu" in run.data.metrics for run in runs}

    assert has_figures("on 1") == {"rank 1": True}
    assert has_figures("on 0 and 1") == {"rank 0": True, "rank 1": False}
    assert client.search_runs(["0"]) == []


# The ranks that have the job's run, the sink or a late first step, and the steps each is fed.
ELECTIONS = {
    "every rank, with no run": ({"run": [], "every_rank": True}, (5, 5)),
    "every rank, with a run on one": ({"run": [1], "every_rank": True}, (5, 5)),
    "no run": ({"run": []}, (5, 0)),
    "the rank with the run is late": ({"run": [1], "late": [1]}, (0, 5)),
    "rank 0 is late": ({"run": [1], "late": [0]}, (0, 5)),
    "rank 0 is late, and has a run too": ({"run": [0, 1], "late": [0]}, (5, 0)),
    "only the rank with the run has the sink": ({"run": [1], "sink": [1]}, (0, 5)),
    "only rank 0 has the sink": ({"run": [], "sink": [0]}, (5, 0)),
}


def test_which_ranks_feed_a_sink_that_joins_the_jobs_run(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = Path(__file__).parents[1] / "jobs/sink_ranks.py"
    cases = [json.dumps(case) for case, _ in ELECTIONS.values()]
    subprocess.run([*torchrun, job, *cases], check=True, timeout=200, cwd=tmp_path)
    by_rank = [json.loads((tmp_path / f"steps-{rank}.json").read_text()) for rank in (0, 1)]
    steps = dict(zip(ELECTIONS, zip(*by_rank, strict=True), strict=True))
    assert steps == {name: expected for name, (_, expected) in ELECTIONS.items()}
