"""One declaration of an option serves Python, its type checker and the command line."""

import os
from pathlib import Path

import pytest
from mypy import api as mypy

import flopsight
from flopsight.api.options.declaration import options_of
from flopsight.api.options.shared import WorkloadKeywords
from flopsight.api.workload_options import WorkloadOptions

OPERANDS = {
    "benchmark": ["matmul"],
    "calc": [],
    "compare": ["a", "b"],
    "fleet": ["http://localhost"],
    "flops": [],
    "fp8": [],
    "list_devices": [],
    "report": ["a"],
    "roofline": [],
    "run": ["true"],
    "watch": ["localhost"],
}
PROGRAM = """\
import flopsight

report: flopsight.Report = flopsight.calc(params="7B", seq_len=2048, tokens_per_s=1e4)
findings: tuple[flopsight.Finding, ...] = report.findings
mfu: float | None = flopsight.report("runs/a", device="h100", lora_rank=8).mfu
flopsight.calc(parms="7B")
flopsight.report("runs/a", seq_len=[1])
flopsight.Reprot
"""


@pytest.mark.parametrize("name", OPERANDS)
def test_a_misspelled_keyword_is_refused_before_any_work(name):
    with pytest.raises(flopsight.InputError, match=r"no option devise=\."):
        getattr(flopsight, name)(*OPERANDS[name], devise="h100")


@pytest.mark.parametrize("name", OPERANDS)
def test_the_docstring_lists_the_options(name):
    function = getattr(flopsight, name)
    assert options_of(function)
    for keyword, option in options_of(function).items():
        assert f"{keyword}: {option.help}." in function.__doc__


def test_an_error_names_the_keyword_in_python_and_the_flag_on_the_command_line(cli):
    with pytest.raises(flopsight.InputError, match=r"^micro_batch=8 is more than global_batch=4\."):
        flopsight.calc(params="7B", tflops=400, micro_batch=8, global_batch=4)
    message = cli.error("calc --params 7B --tflops 400 --micro-batch 8 --global-batch 4")
    assert "--micro-batch 8 is more than --global-batch 4." in message


def test_a_choice_after_a_flag_becomes_the_keywords_value():
    with pytest.raises(flopsight.InputError, match='frozen_layers=, or use phase="train"'):
        flopsight.flops("gpt2", phase="decode", recompute="full")


def test_the_workload_holds_every_keyword_that_is_declared_for_it():
    assert set(WorkloadOptions._fields) == set(WorkloadKeywords.__annotations__)


def test_mypy_accepts_right_use_and_rejects_wrong_use(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("MYPYPATH", str(Path(flopsight.__file__).parents[1]))
    # Following torch's own types would take a minute.
    options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports"]
    options += ["--follow-imports=silent", f"--cache-dir={os.devnull}"]
    printed, _, _ = mypy.run([*options, str(tmp_path / "program.py")])
    wrong_lines = [line.split(":")[1] for line in printed.splitlines() if ": error:" in line]
    assert wrong_lines == ["6", "7", "8"], printed
