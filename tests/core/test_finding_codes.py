import re
from pathlib import Path

import msgspec

import flopsight
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import REASONS_FOR_NO_MFU, Code

SOURCE = "".join(
    path.read_text(encoding="utf-8")
    for path in Path(flopsight.__file__).parent.rglob("*.py")
    if path.name != "finding_codes.py"
)


def test_every_finding_comes_from_the_registry():
    assert re.findall(r"\bFinding\(.*", SOURCE) == []


def test_every_code_is_raised_somewhere():
    raised = set(re.findall(r"\bCode\.(\w+)", SOURCE))
    assert {code.name for code in Code} - raised == set()


def test_a_finding_holds_its_code_as_plain_text():
    finding = Code.NO_PEAK.warning("No peak.", "Give one.")
    assert (type(finding.code), finding.code, finding.severity) == (str, "no-peak", "warning")
    assert finding.code in REASONS_FOR_NO_MFU


def test_a_stored_finding_may_have_a_code_that_is_retired():
    stored = b'{"code": "size-changed", "severity": "info", "message": "", "action": ""}'
    assert msgspec.json.decode(stored, type=Finding).code == "size-changed"
