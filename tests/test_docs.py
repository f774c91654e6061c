"""The documentation's examples run, and its lists are complete."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import logs
import pytest
import tiny
import torch

import flopsight
from flopsight.cli.main import main
from flopsight.core import parts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_THE_HUB = "microsoft/"
COUNTERS = "".join(
    f'DCGM_FI_{name}{{gpu="0",modelName="NVIDIA H100 80GB HBM3"}} {value}\n'
    for name, value in (("PROF_PIPE_TENSOR_ACTIVE", 0.4), ("DEV_SM_CLOCK", 1830))
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        model = tiny.model()
        scene = {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), 0.1),
            "loader": [tiny.batch(5, 9)] * 12,
            "save": lambda: None,
            "prompts": {"input_ids": torch.ones(2, 4, dtype=int), "pad_token_id": 0},
        }
        exec(code, scene)
        assert capsys.readouterr().out
    Path("train.py").write_text("")
    for name in ("train.log", "before.log", "after.log"):
        Path(name).write_text(logs.megatron_header() + logs.printed(logs.megatron))
    Path("counters.prom").write_text(COUNTERS)
    Path("export.csv").write_text("Step,Value\n1,50000\n2,51000\n3,50500\n")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("flopsight ") and NEEDS_THE_HUB not in line:
            assert main(shlex.split(line, comments=True)[1:]) == 0, line
    for link in re.findall(r"\]\(([\w/.]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_every_finding_code_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    codes = set(
        re.findall(
            r'(?:code=|(?:add|warn|_guard|Loss|said|found|note)\()\s*"(\w+(?:-\w+)+)",', source
        )
    )
    documented = set(re.findall(r"`([a-z0-9-]+)`", (ROOT / "docs/findings.md").read_text()))
    assert len(codes) > 30
    assert codes - documented == set()


def test_every_part_of_the_waterfall_is_documented():
    documented = set(re.findall(r"`([a-z-]+)`", (ROOT / "docs/waterfall.md").read_text()))
    assert set(parts.WORDS) - documented == set()


def test_every_json_key_is_documented():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/interface.md").read_text()))
    report = flopsight.report(ROOT / "tests/record/version-1")
    results = [flopsight.flops("gpt2"), report, flopsight.compare(report, report)]
    results += [flopsight.roofline("gpt2", device="h100"), flopsight.fp8("gpt2", device="h100")]
    results += [flopsight.report(ROOT / "tests/golden/record-1-watch.jsonl")]
    assert {key for result in results for key in result.to_dict()} - documented == set()


def test_the_demo_trains_and_reports(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", "--seconds", "0", "--out", tmp_path]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.search(r"^MFU [\d.]+% by exact", printed, re.MULTILINE)
    assert flopsight.report(tmp_path).total_steps == 3
