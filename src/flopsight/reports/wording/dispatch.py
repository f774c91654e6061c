"""Chooses the module that words a result. Nothing else in `reports` looks at a result's type."""

from flopsight.reports.document import Document
from flopsight.reports.report import Report
from flopsight.reports.result import Result
from flopsight.reports.results.benchmark import Benchmark
from flopsight.reports.results.comparison import ComparisonResult
from flopsight.reports.results.devices import Devices
from flopsight.reports.results.fleet import Fleet
from flopsight.reports.results.flop_count import FlopCount
from flopsight.reports.results.inference import Fp8Report, Roofline
from flopsight.reports.results.plan import Plan
from flopsight.reports.wording import (
    bench,
    comparison,
    devices,
    fleet,
    flop_count,
    fp8,
    plan,
    report,
    roofline,
)


def build_document(result: Result, verbose: bool) -> Document:
    match result:
        case Report():
            return report.document(result, verbose)
        case ComparisonResult():
            return comparison.document(result, verbose)
        case Plan():
            return plan.document(result, verbose)
        case Fleet():
            return fleet.document(result)
        case Roofline():
            return roofline.document(result)
        case Fp8Report():
            return fp8.document(result)
        case Benchmark():
            return bench.document(result)
        case FlopCount():
            return flop_count.document(result)
        case Devices():
            return devices.document(result)
    raise TypeError(f"a {type(result).__name__} has no wording")
