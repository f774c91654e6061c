from dataclasses import replace

import pytest

from flopsight.analysis.roofline_verdict import RooflinePosition
from flopsight.analysis.run import Hardware, Run
from flopsight.analysis.verdict import judge
from flopsight.core.ledger import Ledger
from flopsight.core.peak import Peak
from flopsight.counting.flop_totals import FlopTotals
from flopsight.reports.report import Verdict

PEAK = Peak(
    device=None, device_name=None, flops_per_s=1e12, dtype="bf16", basis="user", source="a test"
)


def run_at(mfu, **fields):
    run = Run(
        model=Ledger(origin="params"),
        flops=FlopTotals(by_convention={"6nd": mfu * 1e12}, convention="6nd"),
        device_s=1,
        hardware=Hardware.with_peak(PEAK, 1),
    )
    return replace(run, **fields)


def wrong_unit_advice(run):
    return [finding.action for finding in judge(run)[1] if finding.code == "implausibly-low"]


@pytest.mark.parametrize(("source", "option"), [("typed", "--params"), ("log", "--columns")])
def test_under_a_thousandth_each_source_has_its_own_advice(source, option):
    (advice,) = wrong_unit_advice(run_at(0.00099, speed_source=source))
    assert option in advice
    assert not wrong_unit_advice(run_at(0.00101, speed_source=source))


ROOFLINE = RooflinePosition(
    mbu=0.5,
    mfu_ceiling=2e-5,
    ceiling_share=0.5,
    tokens_per_s_ceiling=1,
    bound="memory",
    bandwidth_bytes_per_s=1e9,
    assumptions=(),
    verdict=Verdict(status="not-judged", message=""),
    findings=(),
)


@pytest.mark.parametrize(
    "fields",
    [
        {"speed_source": "record"},
        {"speed_source": "profile"},
        {"speed_source": "server"},
        {"hardware": Hardware.with_peak(replace(PEAK, device="cpu"), 1)},
        {"target_mfu": 1e-5},
        {"roofline": ROOFLINE},
        {"model": Ledger(origin="given")},
    ],
)
def test_some_low_figures_are_no_sign_of_a_wrong_unit(fields):
    assert not wrong_unit_advice(run_at(1e-5, **fields))


@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        # 6 × 1e9 × 100 / 989.4e12 is 0.06%.
        ("--params 1B --tokens-per-s 100", 1),
        ("--params 1B --tokens-per-s 1", 1),
        ("--params 1B --tokens-per-s 200", 0),
        ("--params 1B --tflops 0.5", 1),
        ("--tflops 0.5", 0),
        ("--params 1B --target-mfu 0.05%", 0),
        ("--params 1B --phase decode --tokens 1 --step-time 4ms", 0),
        ("--params 1B --phase decode --tokens 1 --step-time 1", 0),
    ],
)
def test_calc_warns_once(cli, options, warnings):
    codes = [finding["code"] for finding in cli("calc --device h100", options)["findings"]]
    assert codes.count("implausibly-low") == warnings


def test_a_table_in_milliseconds_is_noticed(cli, tmp_path):
    table = tmp_path / "steps.csv"
    table.write_text("step,step_time\n" + "".join(f"{step},500\n" for step in range(1, 21)))
    options = "--params 1B --tokens 32768 --num-devices 1 --device h100"
    findings = cli("report", table, options)["findings"]
    (finding,) = [each for each in findings if each["code"] == "implausibly-low"]
    assert "step_time_ms" in finding["action"]
