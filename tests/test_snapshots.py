"""Whole results, as JSON, text and Markdown. They guard against change, and prove nothing right.

After a change that is meant, run `pytest tests/test_snapshots.py --update-snapshots` and read the
difference. A command that is refused has its message as its snapshot.
"""

import ast
import json
from pathlib import Path

import pytest

from flopsight.cli import options
from flopsight.cli.main import main

ROOT = Path(__file__).parents[1]
SNAPSHOTS = ROOT / "tests/snapshots"
COMMANDS = dict(
    line.split(": ", 1)
    for line in (SNAPSHOTS / "commands.txt").read_text().splitlines()
    if line and not line.startswith("#")
)


def rounded(text):
    """The last digits of a float differ between machines."""
    return float(f"{float(text):.9g}")


def in_every_form(result):
    data = json.loads(json.dumps(result.to_dict()), parse_float=rounded)
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in data.items()]
    forms = {
        "text": str(result),
        "Markdown, verbose": result.to_markdown(verbose=True),
        "JSON": "\n".join(lines),
    }
    return "".join(f"\n==== {name}\n{form.rstrip()}\n" for name, form in forms.items())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_result_is_unchanged(name, request, monkeypatch, capsys):
    command = COMMANDS[name]
    if "../shared" in command:
        request.getfixturevalue("reference")
    results = []
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(options, "emit", lambda result, *_, **__: results.append(result) or 0)
    main(command.split())
    printed = in_every_form(*results) if results else capsys.readouterr().err
    snapshot = f"$ flopsight {command}\n{printed}".replace(f"{ROOT}/", "")

    path = SNAPSHOTS / f"{name}.txt"
    if request.config.getoption("--update-snapshots"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(snapshot, encoding="utf-8")
    assert snapshot == path.read_text(encoding="utf-8")


def test_every_snapshot_has_its_command():
    saved = {str(path.relative_to(SNAPSHOTS).with_suffix("")) for path in SNAPSHOTS.glob("*/*")}
    assert saved == COMMANDS.keys()


def test_ties_are_sorted_alike_on_every_processor():
    """numpy's default sort orders equal values by the processor's vector width."""
    sorts = [
        (path.name, ast.unparse(node))
        for path in (ROOT / "src").rglob("*.py")
        if "argsort" in (source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "argsort"
    ]
    assert sorts
    assert [(name, call) for name, call in sorts if "kind='stable'" not in call] == []
