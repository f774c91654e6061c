"""The shipped rules, by promtool's own unit tests."""

import json
import subprocess

import pytest
from support import fake_cluster

import flopsight

pytestmark = fake_cluster.needs_prometheus


@pytest.fixture
def check(cli, tmp_path):
    (tmp_path / "rules.yml").write_text(cli.text("fleet --print rules"))

    def check(series, expected, at="45m"):
        """`expected` has each expression's samples, as values by their labels."""
        inputs = [{"series": name, "values": f"{value}+0x120"} for name, value in series]
        tests = [
            {
                "expr": expression,
                "eval_time": at,
                "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()],
            }
            for expression, samples in expected.items()
        ]
        case = {"interval": "30s", "input_series": inputs, "promql_expr_test": tests}
        order = ["flopsight-figures", "flopsight-alerts"]
        file = {"rule_files": ["rules.yml"], "group_eval_order": order, "tests": [case]}
        (tmp_path / "test.yml").write_text(json.dumps(file))
        for words in ("check rules rules.yml", "test rules test.yml"):
            done = subprocess.run(["promtool", *words.split()], cwd=tmp_path, capture_output=True)
            assert done.returncode == 0, (done.stdout + done.stderr).decode()

    return check


def gpu(labels, util=98, tensor=0.5, clock=1830, names=fake_cluster.OLD, model=fake_cluster.H100):
    for name, value in zip(names, (util, tensor, clock, 600), strict=True):
        yield f'DCGM_FI_{name}{{modelName="{model}",{labels}}}', value


def test_ofu_by_workload(check):
    own = 'namespace="ops",pod="dcgm-exporter-1"'
    amd = 'card_model="AMD Instinct MI300X",job_id="9",gpu_id="0"'
    series = [
        *gpu('gpu="0",hpc_job="1"'),
        *gpu('gpu="0",hpc_job="2"'),
        *gpu('gpu="1",hpc_job="1"', tensor=9223372036854775794),
        *gpu(
            f'gpu="2",exported_namespace="a",exported_pod="b",{own}',
            clock=915,
            names=fake_cluster.NEW,
        ),
        *gpu('gpu="3",namespace="c",pod="d"', tensor=0.125),
        *gpu(f'gpu="4",{own}'),
        *gpu('gpu="5"'),
        (f'amd_gpu_clock{{{amd},clock_type="system",clock_index="0"}}', 1050),
        (f'amd_gpu_clock{{{amd},clock_type="memory",clock_index="8"}}', 900),
        (f"amd_gpu_prof_tensor_active_percent{{{amd}}}", 75),
    ]
    ofu = {"1": 0.5, "2": 0.5, "a/b": 0.25, "c/d": 0.125, "9": 0.375}
    check(series, {"workload:ofu:ratio + 0": {f'{{workload="{k}"}}': v for k, v in ofu.items()}})


def test_each_alert_fires_for_its_fault_alone(check):
    series = [
        *gpu('gpu="0",hpc_job="healthy"'),
        ('flopsight_mfu{hpc_job="healthy"}', 0.55),
        ('DCGM_FI_DEV_CLOCKS_EVENT_REASONS{gpu="0",hpc_job="healthy"}', 0x4),
        ('DCGM_FI_DEV_CLOCKS_EVENT_REASONS{gpu="9",hpc_job="blank"}', 9223372036854775794),
        *gpu('gpu="1",hpc_job="miscounts"', tensor=0.1556),
        ('flopsight_mfu{hpc_job="miscounts"}', 0.2451),
        *gpu('gpu="2",hpc_job="hangs"', util=100, tensor=0.01),
        *gpu('gpu="3",hpc_job="idles"', util=0, tensor=0),
        *gpu('gpu="4",hpc_job="straggles"', clock=1400),
        *gpu('gpu="5",hpc_job="straggles"'),
        *gpu('gpu="6",hpc_job="straggles"'),
        ('DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{gpu="4"}', 0x44),
        *gpu('gpu="7"', util=0, tensor=0),
    ]
    firing = {
        '{alertname="GpuCounterMismatch",workload="miscounts"}': 1,
        '{alertname="GpuBusyNotComputing",workload="hangs"}': 1,
        '{alertname="GpuIdleAllocation",workload="idles"}': 1,
        '{alertname="GpuStraggler",workload="straggles",gpu="4"}': 1,
        '{alertname="GpuThrottled",gpu="4"}': 1,
    }
    check(series, {'sum by (alertname, workload, gpu) (ALERTS{alertstate="firing"})': firing})


def test_rated_clocks_are_the_catalogues(check):
    """Of every data-centre part, since the others have no counter of tensor activity."""
    clocks = {
        name: (device.rated_clock_hz or device.boost_clock_hz) / 1e6
        for device in flopsight.list_devices().devices
        for name in device.driver_names
        if device.boost_clock_hz and "RTX" not in name and "Gaudi" not in device.name
    }
    assert len(clocks) > 30
    series = [(f'DCGM_FI_DEV_SM_CLOCK{{modelName="{name}"}}', 1000) for name in clocks]
    rated = {f'{{modelName="{name}"}}': mhz for name, mhz in clocks.items()}
    check(series, {"gpu:rated_clock:mhz + 0": rated}, at="1m")
