"""every job of a cluster, from Prometheus, by the GPU-hours that it loses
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
from flopsight.core.errors import InputError, choice

_FILES = {"rules": "rules.yml", "dashboard": "dashboard.json"}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prometheus", metavar="URL", help="the server; there is no default")
    add("--since", metavar="WHEN", help="24h (default), 7d, or a date")
    add("--until", metavar="WHEN", help="default: now")
    add("--by", metavar="job|slurm|pod|namespace|LABEL", help="default: a Slurm job, or else a pod")
    add("--match", metavar="LABEL=VALUE", nargs="+", action="extend", help="only these GPUs")
    add("--mfu-metric", metavar="NAME", help="what jobs export (default: flopsight_mfu)")
    add("--price", metavar="X", help="of one GPU-hour")
    add("--target-mfu", metavar="SHARE", help="hours are lost only below this (default: 100%%)")
    add("--device", metavar="NAME", help="of GPUs whose own name is not known")
    add("--rated-clock-mhz", metavar="MHZ", help="the peak's clock, if not the catalogue's")
    options.add_devices_file(parser)
    add("--token-file", metavar="FILE", help="holds a bearer token")
    add("--tenant", metavar="ID", help="sent as X-Scope-OrgID, for Mimir")
    options.add_html(parser)
    output = parser.add_mutually_exclusive_group()
    options.add_json(output)
    output.add_argument("--csv", action="store_true", help="print the jobs as CSV")
    output.add_argument("--print", metavar="rules|dashboard", help="for Prometheus, or Grafana")


def handle(as_json: bool, html: options.PageFile | None, csv: bool, **given: Any) -> int:
    if name := given.pop("print"):
        if html or given["prometheus"]:
            raise InputError("--print asks no server and writes no page. Give it alone.")
        path = Path(flopsight.__file__).with_name("integrations") / "monitoring"
        print((path / _FILES[choice(name, list(_FILES), "--print")]).read_text(), end="")
        return 0
    if given["prometheus"] is None:
        raise InputError("no server. Give --prometheus, as in --prometheus http://localhost:9090.")
    found = flopsight.fleet(**{name: value for name, value in given.items() if value is not None})
    if not csv:
        return options.emit(found, as_json, html=html)
    from flopsight.reports.wording.fleet import print_csv

    print_csv(found)
    if html:
        html.write(found)
    return 0
