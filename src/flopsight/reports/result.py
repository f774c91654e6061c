"""`Result`: the base class of what commands and functions return."""

from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from flopsight.core.finding import Finding

if TYPE_CHECKING:
    from flopsight.reports.document import Document

SCHEMA = 1
# The `metadata` of a field that serves the wording alone.
NOT_IN_JSON = {"in_json": False}


@dataclass(frozen=True, kw_only=True)
class Result:
    """A command's result. It prints as the command's text, and its fields are the JSON keys.

    The layouts are imported on first use, so that JSON loads neither rich nor jinja2.
    """

    findings: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        data = _json_value(self)
        findings = data.pop("findings")
        return {"schema": SCHEMA, **data, "findings": findings}

    def to_html(self) -> str:
        """The page that `--html` writes."""
        from flopsight.reports.html import render_html

        return render_html(document_of(self, verbose=True))

    def to_markdown(self, *, verbose: bool = False) -> str:
        """What `--markdown` prints."""
        from flopsight.reports.markdown import render_markdown

        return render_markdown(document_of(self, verbose=verbose))

    def to_text(self, *, verbose: bool = False) -> str:
        """What the command prints. `verbose` adds what a report leaves out to fit one screen."""
        from flopsight.reports.text import render_text

        return render_text(document_of(self, verbose=verbose))

    def __str__(self) -> str:
        return self.to_text()


def document_of(result: Result, *, verbose: bool) -> "Document":
    """What the result shows, in any layout.

    This is the one import cycle in `reports`. A result prints itself, so it needs the wording,
    and the wording imports every kind of result. The layouts know only `Document`.
    """
    from flopsight.reports.wording.dispatch import build_document

    return build_document(result, verbose)


def _json_value(value: Any) -> Any:
    if is_dataclass(value):
        names = [each.name for each in fields(value) if each.metadata != NOT_IN_JSON]
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, dict):
        # `pass` is the word that users know, but it is not a legal field name.
        return {"pass" if key == "pass_" else key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    return value
