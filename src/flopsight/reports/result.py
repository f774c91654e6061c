"""What commands and functions return. Field names are the JSON keys."""

from dataclasses import asdict, dataclass
from typing import Any

from flopsight.core.finding import Finding

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    """Prints as the command's text; `to_dict` is what `--json` prints."""

    findings: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        data = _plain(asdict(self))
        findings = data.pop("findings")
        return {"schema": SCHEMA, **data, "findings": findings}

    def to_html(self) -> str:
        """The page that `--html` writes."""
        from flopsight.reports.html import html

        return html(self)

    def to_markdown(self) -> str:
        from flopsight.reports.markdown import markdown

        return markdown(self)

    def __str__(self) -> str:
        from flopsight.reports.text import plain_text

        return plain_text(self)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        # `pass` is the word that users know, and no legal field name.
        return {"pass" if key == "pass_" else key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Whether a `value` met the `limit` that a CI job set."""

    passed: bool
    limit: float
    value: float
    message: str
