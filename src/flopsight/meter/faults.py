"""A meter's troubles: one warning for the job, and a finding for each in the report."""

import contextlib
import sys
import warnings
from collections.abc import Callable

from flopsight.core.errors import InputError, brief
from flopsight.core.finding import Finding

_MOST = 20


class Faults:
    def __init__(self) -> None:
        self.findings: dict[str, Finding] = {}
        self.listener: Callable[[Finding], None] | None = None
        self._warned = False

    def note(self, finding: Finding) -> None:
        """Keep the first finding of each code."""
        if finding.code not in self.findings and len(self.findings) < _MOST:
            self.findings[finding.code] = finding
            if self.listener:
                self.listener(finding)

    def warn(self, code: str, effect: str, error: BaseException, action: str) -> None:
        cause = str(error) if isinstance(error, InputError) else f"{brief(error)}."
        message = f"{effect}: {cause}"
        self.note(Finding(code=code, severity="warning", message=message, action=action))
        if self._warned:
            return
        self._warned = True
        text = f"flopsight: {message} The job goes on."
        try:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        except Exception:
            # The job runs with warnings as errors.
            with contextlib.suppress(Exception):
                print(text, file=sys.stderr)
