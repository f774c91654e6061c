"""Model FLOPS Utilization that you can trust, for any model.

The names in `__all__`, the commands and the stored formats are the public interface. Names load on
first use, so importing the package starts nothing and costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flopsight.core.version import __version__

if TYPE_CHECKING:
    from flopsight.api.bench import benchmark
    from flopsight.api.calc import calc
    from flopsight.api.compare import compare
    from flopsight.api.devices import list_devices
    from flopsight.api.fleet import fleet
    from flopsight.api.flops import flops
    from flopsight.api.fp8 import fp8
    from flopsight.api.plan import plan
    from flopsight.api.report import report
    from flopsight.api.roofline import roofline
    from flopsight.api.watch import watch
    from flopsight.core.errors import InputError
    from flopsight.core.finding import Finding
    from flopsight.integrations.launcher import run
    from flopsight.meter.meter import Meter
    from flopsight.reports.report import Report

__all__ = [
    "Finding",
    "InputError",
    "Meter",
    "Report",
    "__version__",
    "benchmark",
    "calc",
    "compare",
    "fleet",
    "flops",
    "fp8",
    "list_devices",
    "plan",
    "report",
    "roofline",
    "run",
    "watch",
]

_HOMES = {
    "InputError": "core.errors",
    "Finding": "core.finding",
    "Meter": "meter.meter",
    "Report": "reports.report",
    "benchmark": "api.bench",
    "calc": "api.calc",
    "compare": "api.compare",
    "fleet": "api.fleet",
    "flops": "api.flops",
    "fp8": "api.fp8",
    "list_devices": "api.devices",
    "plan": "api.plan",
    "report": "api.report",
    "roofline": "api.roofline",
    "run": "integrations.launcher",
    "watch": "api.watch",
}


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flopsight' has no attribute {name!r}")
    return getattr(import_module(f"flopsight.{_HOMES[name]}"), name)


# A type checker that saw this would accept any misspelled name.
if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
