"""A meter's troubles: one warning for the job, and a finding for each in the report."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from flopsight.core import streams
from flopsight.core.errors import InputError, describe_error
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code

_MAX_FINDINGS = 20


class Faults:
    """The findings of one meter, by code. `listener` is called with each new one."""

    def __init__(self) -> None:
        self.findings: dict[str, Finding] = {}
        self.listener: Callable[[Finding], None] | None = None
        self._warned = False

    def note(self, finding: Finding) -> None:
        """Keep the first finding of each code."""
        if finding.code not in self.findings and len(self.findings) < _MAX_FINDINGS:
            self.findings[finding.code] = finding
            if self.listener:
                self.listener(finding)

    def warn(self, code: Code, effect: str, error: BaseException, action: str) -> None:
        """Keep a finding about `error`. The first one is also issued as a `RuntimeWarning`."""
        cause = str(error) if isinstance(error, InputError) else f"{describe_error(error)}."
        message = f"{effect}: {cause}"
        self.note(code.warning(message, action))
        if not self._warned:
            self._warned = True
            _issue_warning(f"flopsight: {message} The job continues.")


def _issue_warning(text: str) -> None:
    """Warn through the job's filters and handlers, but never through the buffer of its stderr."""
    show_as_usual = warnings.showwarning

    def show(message: Warning | str, *details: Any, **options: Any) -> None:
        if str(message) == text:
            streams.write(sys.stderr, warnings.formatwarning(message, *details[:3]))
        else:  # Another thread's.
            show_as_usual(message, *details, **options)

    if _warnings_go_to_stderr():
        warnings.showwarning = show
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    except Exception:  # The job runs with warnings as errors.
        streams.write(sys.stderr, f"{text}\n")
    finally:
        if warnings.showwarning is show:
            warnings.showwarning = show_as_usual


def _warnings_go_to_stderr() -> bool:
    """False under `logging.captureWarnings` or `catch_warnings(record=True)`."""
    is_replaced = warnings.showwarning is not getattr(warnings, "_showwarning_orig", None)
    is_recorded = not inspect.isfunction(getattr(warnings, "_showwarnmsg_impl", None))
    return not (is_replaced or is_recorded)
