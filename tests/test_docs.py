"""The documentation's examples run, and its lists are complete."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import fake_logs, fake_nccl, fake_traces, tiny

import flopsight
from flopsight.cli.main import _parser, main
from flopsight.reports import waterfall_parts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SPELLED_OUT = {
    "MFU": "Model FLOPS",
    "HFU": "Hardware FLOPS",
    "OFU": "Overall FLOP",
    "MBU": "Model Bandwidth",
}
NEEDS_THE_HUB = "microsoft/"
COUNTERS = "".join(
    f'DCGM_FI_{name}{{gpu="0",modelName="NVIDIA H100 80GB HBM3"}} {value}\n'
    for name, value in (("PROF_PIPE_TENSOR_ACTIVE", 0.4), ("DEV_SM_CLOCK", 1830))
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def scene(tmp_path, monkeypatch, fake_time):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("train.py").write_text("")
    Path("config.json").write_text('{"model_type": "gpt2"}')
    for name in ("train.log", "before.log", "after.log"):
        Path(name).write_text(fake_logs.megatron_header() + fake_logs.printed(fake_logs.megatron))
    Path("all_reduce.txt").write_text(fake_nccl.printed(nodes=2))
    Path("counters.prom").write_text(COUNTERS)
    Path("export.csv").write_text("Step,Value\n1,50000\n2,51000\n3,50500\n")
    fake_traces.simple().save(tmp_path / "traces")
    for name in ("baseline", "change"):
        with flopsight.Meter("gpt2", f"runs/{name}", device="h100", seq_len=512) as meter:
            for _ in range(9):
                fake_time.sleep(1)
                meter.step(tokens=400_000)


def run(words, capsys):
    """What is printed for people fits a terminal, and has no colour when it is piped."""
    assert main(words) == 0, words
    printed = capsys.readouterr().out
    if not {"--json", "--markdown", "--print"} & set(words):
        assert max(map(len, printed.splitlines()), default=0) <= 80, words
    assert "\x1b" not in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        model = tiny.model()
        names = {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), 0.1),
            "loader": [tiny.batch(5, 9)] * 12,
            "save": lambda: None,
            "prompts": {"input_ids": torch.ones(2, 4, dtype=int), "pad_token_id": 0},
        }
        exec(code, names)
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_run_and_links_lead_somewhere(page, scene, capsys):
    """Those of a `console` block need a server or a long time, so they are only parsed."""
    for language in ("sh", "console"):
        for line in "".join(blocks(page, language)).splitlines():
            if line.startswith("flopsight ") and NEEDS_THE_HUB not in line:
                words = shlex.split(line, comments=True)[1:]
                run(words, capsys) if language == "sh" else _parser(words[0]).parse_args(words)
    for link, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), (link, anchor)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_spells_out_its_terms(page):
    text = " ".join(page.read_text().split())
    for term, words in SPELLED_OUT.items():
        assert term not in text or f"{words} Utilization" in text, term


def test_the_readmes_report_is_what_its_profile_gives(reference):
    shown = blocks(ROOT / "README.md", "text")[0]
    printed = str(flopsight.report(reference.parent / "samples/traces/h100_qwen05b_infer"))
    assert printed.startswith(shown)


def test_the_page_of_findings_is_written_from_the_registry():
    page = runpy.run_path(str(ROOT / "docs/write_findings.py"))["page"]()
    assert (ROOT / "docs/findings.md").read_text() == page, "run docs/write_findings.py"


def test_every_part_of_the_waterfall_is_documented():
    documented = set(re.findall(r"`([a-z-]+)`", (ROOT / "docs/reports.md").read_text()))
    assert set(waterfall_parts.PART_LABELS) - documented == set()


def test_every_json_key_is_documented():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/interface.md").read_text()))
    report = flopsight.report(ROOT / "tests/golden/record-1-train")
    results = [flopsight.flops("gpt2"), report, flopsight.compare(report, report)]
    results += [flopsight.roofline("gpt2", device="h100"), flopsight.fp8("gpt2", device="h100")]
    results += [flopsight.report(ROOT / "tests/golden/record-1-watch.jsonl")]
    results += [flopsight.plan(model="gpt2", device="h100")]
    assert {key for result in results for key in result.to_dict()} - documented == set()


def test_the_demo_ends_with_an_explained_waterfall(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", "--steps", "12", "--out", tmp_path]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.search(r"^MFU [\d.]+% .*where the peak went", printed, re.MULTILINE | re.DOTALL)
    report = flopsight.report(tmp_path)
    shares = {part.name: part.share for part in report.waterfall}
    assert (report.total_steps, report.profiled_steps) == (12, 3)
    assert shares["unexplained"] < 0.2


COMMANDS = "calc flops devices run report plan compare fleet roofline watch bench fp8".split()
# These need a server, a download or a long time, and the tests of each command run their like.
TESTED_ELSEWHERE = re.compile(r"localhost|--eval|bench (model|memory|matmul --quick$)|torchrun")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_and_its_examples_work(command, scene, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("flopsight.bench.shapes._QUICK_BUDGET_S", 0.5)
    monkeypatch.setattr("flopsight.bench.matmul._QUICK_SEARCH_S", 0.1)
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    examples = re.findall(r"^  (flopsight .*)", text.replace("\\\n", ""), re.MULTILINE)
    assert examples
    for term, words in SPELLED_OUT.items():
        before, found, _ = " ".join(text.split()).partition(term)
        assert not found or before.endswith(f"{words} Utilization (")
    for line in examples:
        words = shlex.split(line)[1:]
        assert _parser(command).parse_args(words)
        if not TESTED_ELSEWHERE.search(line):
            run(words, capsys)
