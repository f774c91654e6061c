"""Coded observations that travel with a result."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["info", "warning", "error"]
HOW_TO_PROFILE = "To record a profile, start the job with `flopsight run --profile 3 -- COMMAND`."


@dataclass(frozen=True, kw_only=True)
class Finding:
    """`message` holds the observation and its likely cause; `action` is what to do next."""

    code: str
    severity: Severity
    message: str
    action: str


def by_severity(findings: list[Finding]) -> tuple[Finding, ...]:
    """The distinct findings, gravest first."""
    order = {"error": 0, "warning": 1, "info": 2}
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: order[finding.severity]))
