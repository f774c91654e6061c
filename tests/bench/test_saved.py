"""What saved benchmarks give the other commands. These files' figures are made up."""

import json
from pathlib import Path

import pytest
from pytest import approx
from support import fake_logs

from flopsight.sources import benchmark_file

GOLDEN = Path(__file__).parents[1] / "golden"
CALC = "calc --tflops 400"


def held(rate):
    noise = {"relative_error": 0.002, "stretches": 10}
    return {"rate": rate, "seconds": 15, "iterations": 9000, "noise": noise}


@pytest.fixture
def saved(tmp_path):
    def save(name="a", rate=760e12, samples=(), **changes):
        rates = {"burst_flops_per_s": 850e12, "sustained_flops_per_s": rate, "window": held(rate)}
        blank = {"phase": "train", "dtype": "bf16", "noise_band": 0.03, "stopped": "saturated"}
        blank |= {"seq_len": 8, "params": 9, "flops_per_sample": 9}
        data = {
            "format": "flopsight-bench",
            "version": 1,
            "kind": "model" if samples else "matmul",
            "started": 0,
            "duration_s": 15,
            "device": "h100-sxm",
            "device_name": "NVIDIA H100 80GB HBM3",
            "dtype": "bf16",
            "suite_version": 1 if samples else None,
            "matmuls": [] if samples else [{"dtype": "bf16", "status": "measured", **rates}],
            "workloads": [
                {"name": f"w{n}", "window": held(s), **blank} for n, s in enumerate(samples)
            ],
        }
        (path := tmp_path / f"{name}.json").write_text(json.dumps(data | changes))
        return path

    return save


def test_calc_sets_the_measured_rate_beside_the_datasheets(cli, saved):
    result = cli(CALC, "--bench", saved())
    assert (result["mfu"], result["mfu_vs_sustained_peak"]) == approx((400 / 989.4, 400 / 760))
    assert (result["device"], result["sustained_peak_basis"]) == ("h100-sxm", "measured")
    assert "was measured on h100-sxm" in cli.error(CALC, "--device b200 --bench", saved())
    assert "--dtype fp8" in cli.error(CALC, "--dtype fp8 --bench", saved())
    assert "was measured on NVIDIA" in cli.error(CALC, "--device h100 --bench", saved(device=None))
    unknown = cli(CALC, "--bench", saved(device=None))
    assert (unknown["mfu"], unknown["peak_basis"]) == (approx(400 / 850), "measured")


def test_report_takes_it_as_the_ceiling(cli, saved, tmp_path):
    log = fake_logs.save(
        tmp_path, fake_logs.megatron_header() + fake_logs.printed(fake_logs.megatron)
    )
    for result in (cli("report", log, saved()), cli("report", log, "--bench", saved())):
        assert result["mfu"] == approx(fake_logs.mfu(2.5))
        assert (result["ceiling"]["flops_per_s"], result["ceiling"]["basis"]) == (
            760e12,
            "measured",
        )


def test_roofline_sets_the_measured_ceiling_beside_the_datasheets(cli, saved):
    """8B weights in bf16 are 16 GFLOP for a token, and 16 GB for a pass."""
    words = "roofline --params 8B --bench"
    memory = saved("m", kind="memory", matmuls=[], bandwidth_bytes_per_s=3e12)
    large = cli(words, saved(), "--batch 1024")
    assert (large["mfu_ceiling"], large["measured_mfu_ceiling"]) == approx((1, 760 / 989.4))
    assert large["measured_tokens_per_s_ceiling"] == approx(760e12 / 16e9)
    one = cli(words, saved(), "--bench", memory)
    assert one["tokens_per_s_ceiling"] == approx(3.35e12 / 16e9)
    assert one["measured_tokens_per_s_ceiling"] == approx(3e12 / 16e9)
    assert "at the benchmark's rates, 76.8%" in cli.text(words, saved(), "--batch 1024")
    assert "was measured on h100-sxm" in cli.error(words, saved(), "--device b200")


def test_two_devices_side_by_side(cli, saved):
    result = cli("compare", saved(), saved("b", 380e12, device_name="other"))
    assert (result["metric"], result["outcome"]) == ("sustained_flops_per_s.bf16", "worse")
    assert result["interval"][0] < result["change"] == approx(-0.5)
    sides = saved(samples=[10, 100]), saved("b", samples=[40, 100])
    assert [each["change"] for each in cli("compare", *sides)["changes"]] == approx([1, 3, 0])
    assert "geometric mean samples/s" in cli.text("compare", *sides)


def test_the_gate_judges_every_figure(cli, saved):
    sides = saved(samples=[10, 100]), saved("b", samples=[40, 90])
    status, printed, _ = cli._run(["compare", *sides, "--max-regression 2%"])
    assert (status, "w1: The loss of 10.0%" in printed) == (1, True)


def test_two_benchmarks_at_once_get_a_file_each(saved, tmp_path):
    savers, found = (
        [benchmark_file.BenchmarkSaver(tmp_path / "out", "matmul") for _ in range(2)],
        benchmark_file.read(saved()),
    )
    assert len({saver.save(found).saved for saver in savers * 2}) == 2


def test_unlike_benchmarks_are_refused(cli, saved, tmp_path):
    first = saved(samples=[1])
    assert "versions 1 and 2" in cli.error(
        "compare", first, saved("b", samples=[1], suite_version=2)
    )
    assert "one kind" in cli.error("compare", first, saved("b"))
    assert "only one side" in cli.error("compare", first, fake_logs.save(tmp_path, "x"))
    assert "Upgrade" in cli.error("report", saved(version=2))
    assert "damaged" in cli.error("report", saved(matmuls=[{"dtype": 5}]))


@pytest.mark.parametrize("kind", ["matmul", "memory", "model"])
def test_version_1_opens_whole(kind, cli):
    def holds(found, stored):
        if isinstance(stored, dict):
            return all(holds(found[key], stored[key]) for key in stored.keys() - {"saved"})
        if isinstance(stored, list):
            return all(holds(*pair) for pair in zip(found, stored, strict=True))
        return found == stored

    path = GOLDEN / f"bench-1-{kind}.json"
    assert holds(cli("report", path), json.loads(path.read_text()))
