"""Reading what NVIDIA's nccl-tests print, or save with -J: a collective's time by message size."""

import os
import re
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.file_opening import STDIN, display_name, read_head
from flopsight.core.files import TERMINAL_CODE, parse_json, read_text
from flopsight.core.links import MeasuredRing

_HEAD_BYTES = 2**20
_SIGN = re.compile(rb'(?i)#\s*nThread \d+ nGpus|algbw\W+busbw|"minimum_bytes"|"bus_bw"')
_RANK = re.compile(r"#\s+Rank\s+\d+\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)", re.IGNORECASE)
_NAME = re.compile(
    r"\b(all_reduce|all_gather|reduce_scatter|alltoallv?|broadcast|reduce|gather|scatter|sendrecv"
    r"|hypercube)_perf"
)
# What mpirun's --tag-output and srun's --label put before a line.
_LAUNCHER_PREFIX = re.compile(r"^(?:\[[\d,]+\]<\w+>:|\s*\d+:(?=\s))", re.MULTILINE)
# An old release does not print its program's name, and an all-to-all's rows look like a gather's.
_ALL_TO_ALL_FILE = re.compile(r"all[-_]?(?:to|2)[-_]?all", re.IGNORECASE)
_RINGS = ("all_reduce", "all_gather", "reduce_scatter")
# Smaller messages do not show a link's bandwidth. A job's own are seldom under the second.
_LEAST_LARGE_BYTES, _LEAST_USUAL_BYTES = 2**26, 2**20


class _Row(NamedTuple):
    size_bytes: float
    time_s: float
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float


class _Test(NamedTuple):
    """`hosts` has an entry for each rank of one group. `name` is the program's, if it says."""

    name: str | None
    hosts: list[str]
    rows: list[_Row]


def is_nccl_test(path: Path) -> bool:
    if path == STDIN or not os.path.isfile(path):
        return False
    try:
        return bool(_SIGN.search(read_head(path, _HEAD_BYTES)))
    except InputError:  # It may be an archive of several files, which another reader takes.
        return False


def read_nccl_tests(path: Path) -> list[MeasuredRing]:
    """The ring of each of a file's tests of an all-reduce, an all-gather or a reduce-scatter."""
    source, text = display_name(path), read_text(path)
    if text.lstrip().startswith("{"):
        tests = [_json_test(parse_json(text, source), source)]
    else:
        tests = _printed_tests(_LAUNCHER_PREFIX.sub("", TERMINAL_CODE.sub("", text)))
    names = _RINGS if _ALL_TO_ALL_FILE.search(path.name) else (None, *_RINGS)
    rings = [_ring(test, source) for test in tests if test.rows and test.name in names]
    if not rings and None not in names:
        raise InputError(
            f"{source} is taken for an all-to-all by its name, and that shows no ring. Give the "
            "output of all_reduce_perf, all_gather_perf or reduce_scatter_perf."
        )
    if not rings:
        raise InputError(
            f"{source} has no rows of all_reduce_perf, all_gather_perf or reduce_scatter_perf. "
            "Give the whole output of one of those."
        )
    return rings


def _printed_tests(text: str) -> list[_Test]:
    """Rows are read by their header, since releases and options differ in their columns."""
    tests = [_Test(None, [], [])]
    columns: list[str] = []
    for line in text.splitlines():
        words = line.lower().replace("#wrong", "wrong").split()
        rank = _RANK.search(line)
        named = None if rank else _NAME.search(line)
        if tests[-1].rows and (rank or (named and "concluded" not in line)):
            tests.append(_Test(None, [], []))
        if named:
            tests[-1] = tests[-1]._replace(name=named[1])
        elif rank and rank[1] in (None, "0"):
            tests[-1].hosts.append(rank[2])
        elif "busbw" in words and "algbw" in words:
            columns = [word for word in words if word != "#"]
        elif "avg bus bandwidth" in line.lower():
            columns = []
        elif columns and words and words[0].isdigit() and (row := _printed_row(words, columns)):
            tests[-1].rows.append(row)
    return tests


def _printed_row(words: list[str], columns: list[str]) -> _Row | None:
    """The out-of-place figures, which come first. The time is just before the algorithm's rate."""
    first = columns.index("algbw") - 1
    if "redop" in columns and words[3:4] and not words[3].isalpha():
        first -= 1  # Old releases leave that cell blank for a gather.
    try:
        time_us, algorithm_gbs, bus_gbs = map(float, words[first : first + 3])
    except ValueError:
        return None
    return _Row(float(words[0]), time_us / 1e6, algorithm_gbs * 1e9, bus_gbs * 1e9)


def _json_test(data: Any, source: str) -> _Test:
    try:
        devices = [each for each in data["config"]["devices"] if not each.get("group")]
        rows = []
        for result in data["results"]:
            figures = result.get("out_of_place") or result["in_place"]
            time_s = float(figures.get("time") or figures["cpu_time"]) / 1e6
            rates = float(figures["alg_bw"]) * 1e9, float(figures["bus_bw"]) * 1e9
            rows.append(_Row(float(result["size"]), time_s, *rates))
        named = _NAME.search(" ".join(data.get("args", ())[:1]))
        return _Test(named[1] if named else None, [str(each["hostname"]) for each in devices], rows)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{source} is not what nccl-tests save with -J ({error!r}). Give their printed output."
        ) from None


def _ring(test: _Test, source: str) -> MeasuredRing:
    if len(test.hosts) < 2:
        raise InputError(
            f"{source} does not list two ranks or more, so it shows no link. Give the whole output "
            "of a test on several devices, with its lines that begin `#  Rank`."
        )
    rows = [row for row in test.rows if 0 < row.bus_bytes_per_s < float("inf") and row.time_s > 0]
    large = [row for row in rows if row.size_bytes >= _LEAST_LARGE_BYTES]
    if not large:
        raise InputError(
            f"{source} has no message of {_LEAST_LARGE_BYTES // 2**20} MiB or more, which is "
            "needed to measure bandwidth. Run the test with -b 1M -e 2G -f 2."
        )
    best = max(large, key=lambda row: row.bus_bytes_per_s)
    # The bus rate is 2(n − 1)/n of the algorithm's for an all-reduce, and (n − 1)/n for the others.
    ranks = len(test.hosts)
    is_all_reduce = best.bus_bytes_per_s > 1.5 * (ranks - 1) / ranks * best.algorithm_bytes_per_s
    usual = [row for row in rows if _LEAST_USUAL_BYTES <= row.size_bytes < best.size_bytes / 8]
    fixed_s = [row.time_s * (1 - row.bus_bytes_per_s / best.bus_bytes_per_s) for row in usual]
    latency_s = median(fixed_s) / (2 if is_all_reduce else 1) if fixed_s else None
    return MeasuredRing(ranks, len(set(test.hosts)), latency_s, best.bus_bytes_per_s, is_all_reduce)
