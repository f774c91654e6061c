"""Write findings.md from the registry in src/flopsight/core/finding_codes.py."""

from pathlib import Path

from flopsight.core.finding_codes import Code, Topic

INTRODUCTION = """\
# Findings

<!-- write_findings.py writes this page from core/finding_codes.py. -->

Look up a warning or a note here by its code. A finding has a stable `code`, a `severity` (info,
warning or error), a `message` with the observation and its likely cause, and an `action` to take.
Findings speak of Model FLOPS Utilization (MFU), Hardware FLOPS Utilization (HFU), Overall FLOP
Utilization (OFU) and Model Bandwidth Utilization (MBU).
"""
NOTES = {
    Topic.FIXES: "These come first, [ranked](reports.md#fixes) with `data-wait`, `padding` and "
    "`straggler`.",
    Topic.COMPARING: "Each [check](compare.md#the-basis) that finds a difference has a code.",
}


def page() -> str:
    lines = [INTRODUCTION]
    for topic in Topic:
        lines.append(f"## {topic.value}\n")
        if topic in NOTES:
            lines.append(f"{NOTES[topic]}\n")
        lines.append("| code | means |\n|---|---|")
        lines += [f"| `{code}` | {code.meaning} |" for code in Code if code.topic is topic]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("findings.md").write_text(page(), encoding="utf-8")
