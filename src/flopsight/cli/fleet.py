"""rank a cluster's jobs by the GPU-hours that they lose, from Prometheus
Hardware counters give each job's Overall FLOP Utilization (OFU), which estimates its Model
FLOPS Utilization (MFU).
For a bearer token, set FLOPSIGHT_PROMETHEUS_TOKEN. For basic auth, set FLOPSIGHT_PROMETHEUS_AUTH to
user:password.

examples:
  flopsight fleet --prometheus http://localhost:9090 --since 24h --price 2.50
  flopsight fleet --prometheus http://localhost:9090 --by namespace --csv
  flopsight fleet --print rules
"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import flopsight
from flopsight.cli import options
from flopsight.core.errors import InputError, parse_choice

_MONITORING_FILES = {"rules": "rules.yml", "dashboard": "dashboard.json"}


def configure(parser: ArgumentParser) -> None:
    options.add_options(parser, flopsight.fleet)
    options.add_html(parser)
    output = parser.add_mutually_exclusive_group()
    options.add_json(output)
    output.add_argument("--csv", action="store_true", help="print the jobs as CSV")
    output.add_argument(
        "--print",
        metavar="rules|dashboard",
        help="print alerting rules for Prometheus, or a dashboard for Grafana",
    )


def handle(as_json: bool, html: options.HtmlFile | None, csv: bool, **given: Any) -> int:
    if name := given.pop("print"):
        if html or given:
            raise InputError("--print queries no server and writes no HTML. Give it alone.")
        folder = Path(flopsight.__file__).with_name("integrations") / "monitoring"
        file_name = _MONITORING_FILES[parse_choice(name, list(_MONITORING_FILES), "--print")]
        print((folder / file_name).read_text(), end="")
        return 0
    if "prometheus" not in given:
        raise InputError("no server. Give --prometheus, as in --prometheus http://localhost:9090.")
    fleet = flopsight.fleet(**given)
    if not csv:
        return options.emit(fleet, as_json, html=html)
    from flopsight.reports.fleet_csv import print_csv

    print_csv(fleet)
    if html:
        html.write(fleet)
    return 0
