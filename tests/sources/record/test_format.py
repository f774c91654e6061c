import random
import shutil
from pathlib import Path

import pytest
from pytest import approx
from support import tiny

import flopsight

# Version 1: the tiny Llama, 12 steps of 4 sequences of 10 tokens. The first took 3 s and the rest
# 0.5 s, and a checkpoint 1.5 s, on a device of 100 MFLOP/s. It must open in every later release.
SAVED = Path(__file__).parents[2] / "golden/record-1-train"
FILE = "run-0001/attempt-1.rank-0.jsonl"


@pytest.fixture
def record(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "out") / FILE


def test_a_version_1_record_opens_whole(cli):
    step = 4 * tiny.exact(10)
    for path in (SAVED, SAVED / "run-0001", SAVED / FILE):
        report = cli("report", path)
        assert (report["total_steps"], report["total_model_flops"]) == (12, 12 * step)
        assert (report["mfu"], report["sustained_mfu"]) == approx((step / 5e7, 12 * step / 1e9))
        assert report["mfu_by_convention"]["6nd"] == approx(40 * 6 * tiny.PARAMS / 5e7)


def test_a_version_2_record_opens_whole(cli):
    """The same steps, all of 0.5 s, of which a teacher like the student took 0.125 s."""
    report, step = cli("report", SAVED.with_name("record-2-distil")), 4 * tiny.exact(10)
    assert [tuple(each.values()) for each in report["components"]] == [
        ("LlamaForCausalLM", "trained", 12 * step, 12 * 0.375),
        ("LlamaForCausalLM 2", "frozen", 12 * step // 3, 12 * 0.125),
    ]
    assert report["mfu"] == approx(4 / 3 * step / 5e7)
    assert report["count_check"] == {"steps": 12, "error": 0}


def test_a_record_from_a_newer_version_is_refused(cli, record):
    record.write_text(record.read_text().replace('"version":1,', '"version":3,'))
    assert "Upgrade flopsight" in cli.error("report", record)


@pytest.mark.parametrize("content", [b"step 1 loss 3\n", b"\xff\x00" * 9000, b'{"a": 1}\n'])
def test_another_file_is_refused(cli, record, content):
    record.write_bytes(content)
    assert "not a flopsight record" in cli.error("report", record)


def test_a_missing_or_empty_folder_is_refused(cli, tmp_path):
    assert "No such file" in cli.error("report", tmp_path / "absent")
    assert "holds no record" in cli.error("report", tmp_path)


def test_a_record_cut_anywhere_gives_its_whole_lines(record):
    data = record.read_bytes()
    for end in random.Random(0).sample(range(data.index(b"\n") + 1, len(data)), 150):
        record.write_bytes(data[:end])
        whole = [line for line in data[:end].split(b"\n") if line.endswith(b"}")]
        steps = sum(int(line.split(b'"steps":')[1].split(b",")[0]) for line in whole
                    if b'"steps":' in line and line.count(b"{") == line.count(b"}"))  # fmt: skip
        report = flopsight.report(record)
        assert report.total_steps == steps
        assert "record-damaged" not in tiny.codes(report)


def test_a_damaged_line_costs_that_line_and_is_named(record):
    lines = record.read_bytes().splitlines(keepends=True)
    lines[5] = b"\x00\xff" * 30 + b"\n"
    record.write_bytes(b"".join(lines))
    report = flopsight.report(record)
    assert (report.total_steps, tiny.codes(report)[-1]) == (11, "record-damaged")


def test_any_changed_byte_gives_a_report_or_a_message(record):
    data, draw, reports = record.read_bytes(), random.Random(1), 0
    for _ in range(400):
        at = draw.randrange(len(data))
        record.write_bytes(data[:at] + bytes([draw.choice(b'0-9e."x{')]) + data[at + 1 :])
        try:
            reports += "MFU" in str(flopsight.report(record))
        except flopsight.InputError as error:
            assert str(record) in str(error)
    assert reports > 300
