"""`report` on counter dumps. Every expected figure is worked out by hand."""

import io
import random

import pytest
from pytest import approx
from support import fake_logs

H100 = "NVIDIA H100 80GB HBM3"
FIELDS = {
    "util": "DEV_GPU_UTIL",
    "sms": "PROF_SM_ACTIVE",
    "tensor": "PROF_PIPE_TENSOR_ACTIVE",
    "clock": "DEV_SM_CLOCK",
    "power": "DEV_POWER_USAGE",
    "reasons": "DEV_CLOCKS_EVENT_REASONS",
}
HEALTHY = {"util": 99, "sms": 0.9, "tensor": 0.5, "clock": 1830, "power": 600}
# 6 × 10^9 × 65,960 FLOP/s are 40% of one H100's 989.4 TFLOP/s.
AT_40 = "--params 1B --tokens-per-s 65960"


def exported(*gpus, model=H100, labels=""):
    return "".join(
        f'DCGM_FI_{FIELDS[name]}{{gpu="{n}",UUID="GPU-{n}",modelName="{model}",Hostname="a"'
        f"{labels}}} {value}\n"
        for n, own in enumerate(gpus)
        for name, value in (HEALTHY | own).items()
        if value is not None
    )


@pytest.fixture
def report(cli, tmp_path):
    def report(text, *words):
        (path := tmp_path / "counters.txt").write_text(text, newline="")
        return cli("report", path, *words)

    return report


def message(result, code):
    return " ".join(f["message"] + f["action"] for f in result["findings"] if f["code"] == code)


DUMPS = {
    "exporter": exported({"clock": 1647}),
    "new names": exported({"clock": 1647})
    .replace("PIPE_TENSOR_ACTIVE", "TENSOR_UTIL_RATIO")
    .replace("GPU_UTIL", "GPU_UTIL_RATIO")
    .replace("POWER_USAGE", "BOARD_POWER_WATTS")
    .replace("Hostname", "hostname"),
    "repeated for each job": "".join(
        exported({"clock": 1647}, labels=f',hpc_job="{job}"') for job in (1, 2)
    ),
    "dcgmi": "#Entity   GPUTL  TENSO  SMCLK  POWER\nID                    MHZ   W\n"
    + "GPU 0     99     0.500  1647   600.000\nGPU 0     99     N/A    1647   600.000\n" * 2,
    "dmon": "# gpu  pwr  sm  pclk  mmaact\n# Idx  W  %  MHz  GPM:%\n"
    "    0  600  99  1647  -\n    0  600  99  1647  50\n",
}


@pytest.mark.parametrize("ends", ["\n", "\r\n"])
@pytest.mark.parametrize("name", DUMPS)
def test_every_format_gives_the_same_ofu(name, ends, report):
    result = report(DUMPS[name].replace("\n", ends), "--device h100")
    assert result["ofu"] == approx(0.5 * 1647 / 1830)
    assert (result["counters"]["gpu_util"], result["power_w"]) == approx((0.99, 600))
    assert (result["num_devices"], result["mfu"]) == (1, None)


def test_amd(report):
    own = 'card_model="AMD Instinct MI300X",gpu_id="0",hostname="a"'
    result = report(
        f"amd_gpu_prof_tensor_active_percent{{{own}}} 40\n"
        f'amd_gpu_clock{{{own},clock_type="system",clock_index="0"}} 1890\n'
        f'amd_gpu_clock{{{own},clock_type="memory",clock_index="8"}} 900\n'
    )
    assert result["ofu"] == approx(0.4 * 1890 / 2100)
    assert "ofu-unvalidated" in result["codes"]


@pytest.mark.parametrize("seed", range(5))
def test_ofu_is_the_mean_of_the_products(seed, report):
    draw = random.Random(seed)
    rows = [
        (gpu, draw.randrange(1001) / 1000, draw.randrange(300, 1981))
        for _ in range(draw.randrange(1, 40))
        for gpu in (2, 1, 0)
    ]
    text = "#Entity TENSO SMCLK\nID\n" + "".join(f"GPU {g} {t:.3f} {c}\n" for g, t, c in rows)
    expected = sum(tensor * clock for _, tensor, clock in rows) / len(rows)
    assert report(text, "--device h100")["ofu"] == approx(expected / 1830)
    assert report(text, "--rated-clock-mhz 1980")["ofu"] == approx(expected / 1980)


def test_blanks_and_mig(report):
    assert report(exported({}, {"tensor": 9223372036854775794}))["ofu"] == approx(0.5)
    parts = (
        exported({"tensor": tensor}, labels=f',GPU_I_ID="{n}",GPU_I_PROFILE="{n}g.40gb"')
        for n, tensor in ((3, 0.7), (4, 0.35))
    )
    assert report("".join(parts))["ofu"] == approx(0.7 * 3 / 7 + 0.35 * 4 / 7)


def test_no_tensor_activity_gives_no_ofu_and_names_the_field(report):
    result = report(exported({"tensor": None}))
    assert result["ofu"] is None
    assert "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE" in message(result, "no-ofu")
    table = "index, name, utilization.gpu [%], power.draw [W]\n0, NVIDIA H200, 100 %, 650.5 W\n"
    result = report(table + "0, NVIDIA H200, [N/A], [Unknown Error]\n")
    assert (result["ofu"], result["power_w"], result["device"]) == (None, 650.5, "h200-sxm")
    assert "mmaact" in message(result, "no-ofu")


@pytest.mark.parametrize(
    ("claimed", "ofu", "fires"),
    [(54.27, 0.2558, True), (24.51, 0.1556, True), (51, 0.4, False), (9, 0.05, False)],
)
def test_a_figure_that_the_counters_rule_out(claimed, ofu, fires, report):
    result = report(exported({"tensor": ofu}), f"--claimed-mfu {claimed}%")
    assert ("counter-mismatch" in result["codes"]) == fires


def test_the_ladder_down_to_mfu_with_recompute(report, cli, tmp_path):
    result = report(exported({"tensor": 0.54}), AT_40, "--recompute full")
    assert (result["mfu"], result["hfu"], result["ofu"]) == approx((0.4, 0.4 * 4 / 3, 0.54))
    assert not {"counter-mismatch", "counters-higher"} & set(result["codes"])
    assert result["energy_per_token_j"] == approx(600 / 65960)
    text = cli.text("report", tmp_path / "counters.txt", AT_40, "--recompute full")
    rungs = "GPU utilisation", "SM activity", "tensor activity", "OFU ", "HFU ", "MFU "
    ladder = text[text.index("from 100% down") :]
    assert sorted(rungs, key=ladder.index) == list(rungs)
    assert "counter-mismatch" in report(exported({"tensor": 0.25}), AT_40)["codes"]
    assert "counters-higher" in report(exported({"tensor": 0.85}), AT_40)["codes"]


def test_counters_beside_a_log(report, tmp_path):
    (log := tmp_path / "train.log").write_text(
        fake_logs.megatron_header() + fake_logs.printed(fake_logs.megatron)
    )
    mfu = report(exported({}), log)["mfu"]
    assert "counter-mismatch" not in report(exported({"tensor": mfu}), log)["codes"]
    assert "counter-mismatch" in report(exported({"tensor": mfu / 2}), log)["codes"]
    other = report(exported({"tensor": mfu / 2}), log, "--device a100")["codes"]
    assert ("counters-other-device" in other, "counter-mismatch" in other) == (True, False)


@pytest.mark.parametrize(
    ("readings", "codes"),
    [
        ({}, []),
        ({"util": 100, "sms": 0.01, "tensor": 0.002}, ["busy-not-computing"]),
        ({"tensor": 0.15}, ["memory-bound"]),
        ({"util": 100, "sms": 0.9, "tensor": 0.05}, ["memory-bound"]),
        ({"util": 100, "sms": 0.9, "tensor": 0.002}, ["memory-bound"]),
        ({"reasons": 0x4, "clock": 1830}, []),
        ({"reasons": 0x4, "clock": 1464}, ["throttled"]),
        ({"reasons": 0x40, "clock": 1464}, ["throttled"]),
        ({"util": 0, "sms": 0, "tensor": 0, "clock": 345, "reasons": 1}, []),
    ],
)
def test_faults_of_one_gpu(readings, codes, report):
    result = report(exported(readings))
    assert result["codes"] == codes
    if "throttled" in codes:
        assert "80.0% of the peak: 791.5 TFLOP/s" in message(result, "throttled")


def test_counters_that_leave_room_to_gain_say_how_to_profile(report):
    assert "flopsight run --profile 3" in report(exported({"tensor": 0.25}))["profile_advice"]
    assert report(exported({"tensor": 0.6}))["profile_advice"] is None


def test_a_slow_gpu_and_its_cost(report):
    result = report(exported({}, {}, {"clock": 1464, "tensor": 0.625}, {}))
    assert [gpu["slower_by"] for gpu in result["gpus"]] == [None, None, approx(0.2), None]
    assert "a GPU 2 is slower" in message(result, "straggler")
    assert "20.0% of its time" in message(result, "straggler")


def test_a_slow_gpu_that_nobody_waits_for_costs_only_its_own_work(report):
    """Three GPUs have an OFU of 50% and one of 40%. Its fault costs a quarter of 10 points."""
    result = report(exported({}, {}, {"clock": 1464}, {}))
    assert "loses 5.0% of its work, or 2.5 points of OFU" in message(result, "straggler")


def test_slow_gpus_add_up_unless_one_holds_all_the_others_back(report):
    loose, waited_for = {"clock": 1281}, {"clock": 1464, "tensor": 0.625}
    assert "loses 12.0% of its work" in message(
        report(exported(loose, loose, {}, {}, {})), "straggler"
    )
    said = message(report(exported(loose, waited_for, {}, {}, {})), "straggler")
    assert "a GPU 1 is slower" in said
    assert "20.0% of its time" in said


def test_a_throttled_straggler_has_its_cost_and_its_cause_once(report):
    result = report(exported({}, {}, {"clock": 1464, "tensor": 0.625, "reasons": 0x40}, {}))
    assert "1,464 MHz" in message(result, "straggler")
    assert "a GPU 2: the clock is throttled by heat" in message(result, "throttled")
    assert "MHz" not in message(result, "throttled")


def test_a_power_fit_serves_its_own_device_alone(report, tmp_path):
    rows = "".join(f"NVIDIA A100-SXM4-80GB,{mfu},{100 + 4 * mfu}\n" for mfu in range(10, 70, 10))
    (table := tmp_path / "power.csv").write_text("device,mfu (%),power (W)\n" + rows)
    own = report(exported({"power": 300, "tensor": None}, model="NVIDIA A100-SXM4-80GB"), table)
    (fit,) = own["power_fits"]
    assert (fit["intercept_w"], fit["slope_w"], fit["mean_error"]) == approx((100, 4, 0))
    assert own["mfu_from_power"] == approx(0.5)
    assert report(exported({"power": 300, "tensor": None}), table)["mfu_from_power"] is None


@pytest.fixture
def samples(reference):
    return reference.parent / "samples/telemetry"


def test_the_published_power_fit(cli, samples):
    (fit,) = cli("report", samples / "power_a100.csv", "--device a100")["power_fits"]
    assert fit["intercept_w"] == approx(186.5, abs=0.05)
    found = fit["slope_w"], fit["r_squared"], fit["mean_error"]
    assert found == approx((4.489, 0.738, 0.110), abs=0.0005)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("amd_exporter_clock.prom", "sm_clock_hz", 132e6),
        ("amd_smi_monitor.txt", "power_w", 199),
        ("dcgm_exporter_k8s_mig.prom", "gpu_util", 0),
        ("dcgm_exporter_mixed_mig.prom", "tensor_active", 0),
        ("dcgm_exporter_sentinel.prom", "sm_clock_hz", 139e6),
        ("dcgmi_dmon.txt", "tensor_active", (0.038 + 0.023) / 3),
        ("dcgmi_dmon_mig.txt", "sm_active", (1 + 0.977) / 2),
        ("nvidia_smi_dmon_gpm.txt", "power_w", 55),
        ("nvidia_smi_dmon_gpm_short.txt", "power_w", 9),
        ("nvidia_smi_query_nounits.csv", "power_w", 228.82),
    ],
)
def test_real_dumps(name, key, value, cli, samples):
    assert cli("report", samples / name)["counters"][key] == approx(value)


def test_a_monitor_that_was_pasted_with_no_break_spaces(cli, tmp_path):
    text = "GPU  POWER  GPU_TEMP  GFX_UTIL  GFX_CLOCK\n  0  199 W  84 °C  99 %  1920 MHz\n"
    (path := tmp_path / "monitor.txt").write_text(text.replace(" ", "\xa0"), encoding="utf-8")
    readings = cli("report", path)["counters"]
    assert (readings["gpu_util"], readings["sm_clock_hz"]) == approx((0.99, 1920e6))


@pytest.mark.parametrize("name", ["nvidia_smi_query_na.csv", "nvidia_smi_query_not_supported.csv"])
def test_columns_are_not_guessed(name, cli, samples):
    assert "noheader" in cli.error("report", samples / name)


IDLE = {"util": 0, "sms": 0, "tensor": 0, "clock": 345}


def test_appended_scrapes_stay_apart_when_the_job_changes(report):
    text = exported(IDLE, IDLE) * 3 + exported({}, {}, labels=',hpc_job="42"') * 3
    result = report(text, "--claimed-mfu 45%")
    assert (result["ofu"], result["codes"]) == (0.5, ["idle-left-out"])


def test_other_jobs_and_idle_gpus_are_not_this_jobs(report, cli, tmp_path):
    other = exported({"tensor": 0.12, "sms": 0.3}, labels=',hpc_job="43"').replace('0"', '1"')
    text = exported({}, labels=',hpc_job="42"') + other
    assert report(text, "--claimed-mfu 45%")["codes"] == ["several-jobs"]
    for option in ("--job-name 42", "--gpus 0"):
        result = report(text, "--claimed-mfu 45%", option)
        assert (result["ofu"], result["codes"]) == (0.5, [])
    assert "42, 43" in cli.error("report", tmp_path / "counters.txt", "--job-name 7")
    result = report(exported({}, IDLE), AT_40)
    assert (result["mfu"], result["ofu"]) == approx((0.4, 0.5))


def test_a_table_that_names_no_device_is_not_given_the_dumps(report, tmp_path):
    rows = "".join(f"400,{mfu},{100 + 4 * mfu}\n" for mfu in range(10, 70, 10))
    (table := tmp_path / "power.csv").write_text("power_limit_watts,mfu,avg_watts\n" + rows)
    result = report(exported({"power": 300}), table)
    (fit,) = result["power_fits"]
    assert (fit["device"], fit["slope_w"], result["mfu_from_power"]) == (None, approx(4), None)


def test_a_gpu_that_does_no_tensor_work_among_its_peers(report):
    said = message(report(exported({}, {}, {}, {"tensor": 0})), "straggler")
    assert ("a GPU 3" in said, "points" in said) == (True, False)


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_dump_past_the_limit_is_refused_before_it_is_read(is_piped, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("flopsight.sources.text_blocks.BLOCK", 1000)
    monkeypatch.setattr("flopsight.sources.text_blocks._PIECE", 100)
    monkeypatch.setattr("flopsight.sources.counters.read.MOST_SAMPLES", 1000)

    def dump(rows):
        (path := tmp_path / "gpus.csv").write_text("index, utilization.gpu [%]\n" + rows)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
        return "-" if is_piped else path

    whole = dump("0, 60 %\n" * 500 + "0, 80 %\n" * 500)
    assert cli("report", whole)["counters"]["gpu_util"] == approx(0.7, abs=1e-3)
    # Reading the dump would end at its first bad cell.
    too_long = dump("0, 60 %\n" * 900 + "0, what\n" * 200)
    assert "over the limit of 1,000 readings" in cli.error("report", too_long)
    if is_piped:
        monkeypatch.setattr("flopsight.sources.counters.read._MAX_PIPED_MIB", 0.005)
        assert "on a pipe" in cli.error("report", dump("0, 60 %\n" * 900))
