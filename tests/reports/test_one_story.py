"""Every sample's report tells one story: in the terminal, in JSON, in Markdown and in HTML."""

import html
import re
from pathlib import Path

import pytest
from pytest import approx

import flopsight
from flopsight.cli import options
from flopsight.cli.main import main
from flopsight.reports.waterfall_parts import PART_LABELS
from flopsight.reports.wording.part_meanings import PART_MEANINGS

ROOT = Path(__file__).parents[2]
LINES = (ROOT / "tests/snapshots/commands.txt").read_text().splitlines()
COMMANDS = [line.partition(": ")[2] for line in LINES if re.search(": (report|calc) ", line)]
COMMANDS = [command for command in COMMANDS if "bench-" not in command]
COMMANDS += [
    f"report {path.relative_to(ROOT.parent).as_posix().replace('shared', '../shared', 1)}"
    for pattern in ("xla/**/*.xplane.pb*", "nsys/**/*.sqlite*")
    for path in sorted((ROOT.parent / "shared/samples").glob(pattern))
]
SPELLED_OUT = {
    "MFU": "Model FLOPS Utilization",
    "HFU": "Hardware FLOPS Utilization",
    "OFU": "Overall FLOP Utilization",
    "MBU": "Model Bandwidth Utilization",
}


def one_line(text):
    return " ".join(text.split())


def forms_of(report, monkeypatch):
    """Each form's words alone."""
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "")
    page = report.to_html().partition("<main>")[2].partition("</main>")[0]
    page = re.sub("<script.*?</script>|</?code>", "", page)
    return {
        "text": one_line(str(report)),
        "verbose": one_line(report.to_text(verbose=True)),
        "markdown": one_line(re.sub(r"\\|\u200b", "", report.to_markdown())),
        "html": one_line(html.unescape(re.sub("<[^>]*>", " ", page))),
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_the_forms_agree(command, request, monkeypatch):
    if "../shared" in command:
        request.getfixturevalue("reference")
    results = []
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(options, "emit", lambda result, *_, **__: results.append(result) or 0)
    if main(command.split()) == 2:
        pytest.skip("this input is refused, so it has no report")
    (report,) = results
    data, forms = report.to_dict(), forms_of(report, monkeypatch)

    assert len(str(report).splitlines()) <= 45
    assert "`" not in forms["html"]
    assert "by framework" not in forms["text"] + forms["markdown"]
    shares = {part["name"]: part["share"] for part in data.get("waterfall", ())}
    messages = {finding["code"]: finding["message"] for finding in reversed(data["findings"])}
    claimed = [name for fix in data.get("fixes", ()) for name in fix["parts"]]
    assert len(claimed) == len(set(claimed))
    for fix in data.get("fixes", ()):
        assert fix["share"] == approx(sum(shares[name] for name in fix["parts"]), abs=1e-12)
        size = f"{fix['share']:.1%}"
        assert re.search(f"{size} of the (wall|steady|profiled|trace)", messages[fix["code"]])
        for name, form in forms.items():
            # Once in its finding, or in the list of what is left out, and once in the waterfall.
            assert form.count(size) >= 2, (name, fix["code"])
    for name, form in forms.items():
        if data["mfu"] and data["mfu"] >= 0.001:
            assert f"{data['mfu']:,.1%}" in form[:200], name
        if data["mfu"]:
            assert form.count(data["verdict"]["message"]) == 1, name
        if data.get("profile_advice"):
            assert "flopsight run --profile 3" in form, name
        sentences = re.findall(r"[A-Z][^.|]{50,}\.", form)
        assert name == "html" or len(sentences) == len(set(sentences)), name
    # Warnings ask for an option once. Notes may name one that a warning has asked for.
    actions = [each["action"] for each in data["findings"] if each["severity"] != "info"]
    asked = [name for action in actions for name in set(re.findall(r"--[a-z-]+", action))]
    assert len(asked) == len(set(asked))
    assert forms["text"].count("flopsight run --profile") <= 1
    assert not forms["text"].startswith("MFU 0.0% to")
    for term, words in SPELLED_OUT.items():
        assert term not in forms["text"] or term == "MFU" or words in forms["text"]


def test_a_verdict_and_its_finding_share_no_sentence():
    report = flopsight.calc(
        params="8B", phase="decode", global_batch=32, tokens_per_s=500, device="h100"
    )
    assert list(report.to_dict()["verdict"]) == ["status", "message", "convention", "band"]
    text = one_line(str(report))
    assert (text.count("that memory allows"), text.count("cache fragmentation")) == (1, 1)
    assert "Next: Use continuous batching" in text


def test_every_part_of_the_waterfall_has_a_meaning():
    assert PART_MEANINGS.keys() == PART_LABELS.keys()


@pytest.mark.parametrize(
    "command", [line.partition(": ")[2] for line in LINES if re.search(": (plan|compare) ", line)]
)
def test_a_plan_or_a_comparison_fits_one_screen(command, request, monkeypatch, capsys):
    if "../shared" in command:
        request.getfixturevalue("reference")
    monkeypatch.chdir(ROOT)
    main(command.split())
    brief = capsys.readouterr().out.splitlines()
    main([*command.split(), "--verbose"])
    whole = capsys.readouterr().out.splitlines()
    assert len(brief) <= 45
    assert brief[-1].startswith("--verbose") or brief[-2].startswith("--verbose")
    assert set(" ".join(brief[:-2]).split()) <= set(" ".join(whole).split())


@pytest.mark.parametrize(
    ("sample", "part", "evidence"),
    [
        ("h100_qwen05b_infer", "copies", "Memset (Device)"),
        ("dlrm_v100_8rank", "idle-sync", "waited longest in aten::index"),
    ],
)
def test_a_bar_opens_to_what_is_behind_it(sample, part, evidence, reference):
    page = flopsight.report(ROOT.parent / "shared/samples/traces" / sample).to_html()
    assert evidence in page.partition(f'id="part-{part}"')[2].partition('id="part-')[0]
