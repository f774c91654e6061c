"""Checks flopsight's GPU paths on one card, and writes one file of results."""

import signal
import sys
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_check.cases import CASES, Case
from gpu_check.launcher import Launcher
from gpu_check.machine import CannotCheck, Machine, describe_host, probe_machine, require_support
from gpu_check.processes import Processes, ProcessFailed, child_environment
from gpu_check.results import CaseResult, Results, case_summary, overall_summary, tail

BUDGET_S = 570
# So that a hang leaves time for the rest, a case may take at most one share of the budget, and must
# leave the other for each case that comes after it.
_MOST_SHARE, _RESERVED_SHARE = 1 / 4, 1 / 30
_EXIT_STATUS = {"passed": 0, "failed": 1, "not-run": 2, "unfinished": 130}


def main(argv: Sequence[str] | None = None) -> int:
    options = _read_options(argv)
    started = time.time()
    results = Results(
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        device=options.device,
        host=describe_host(),
    )
    try:
        results.save(options.out)
    except OSError as error:
        print(f"Cannot write {options.out}: {error.strerror}. Give --out.", file=sys.stderr)
        return _EXIT_STATUS["not-run"]

    try:
        with TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
            _check(options, results, Path(scratch), started + options.budget)
    except (CannotCheck, ProcessFailed) as error:
        results.status, results.reason = "not-run", str(error)
        if isinstance(error, ProcessFailed):
            results.stderr_tail = tail(error.stderr)
        print(*results.stderr_tail, results.reason, sep="\n", file=sys.stderr)
    except KeyboardInterrupt:
        results.reason = "The check was interrupted."
    finally:
        results.duration_s = round(time.time() - started, 1)
        results.save(options.out)
    if results.cases:
        print(overall_summary(results))
    print(f"The results are in {options.out}.")
    return _EXIT_STATUS[results.status]


def _read_options(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    names = [case.name for case in CASES]
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default: the first GPU")
    add("--only", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names))
    add("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    add("--budget", type=int, default=BUDGET_S, metavar="SECONDS", help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.budget <= 0:
        parser.error("--budget must be a positive number of seconds")
    return options


def _check(options: Namespace, results: Results, scratch: Path, deadline: float) -> None:
    environment = child_environment(scratch, options.device)
    probe = Processes(folder=scratch / "probe", environment=environment, deadline=deadline)
    machine = probe_machine(options.device, probe)
    results.software, results.card = machine.software, machine.card
    require_support(machine, options.device)

    cases = [case for case in CASES if case.name in options.only]
    for index, case in enumerate(cases):
        limit_s = case_limit_s(options.budget, deadline - time.time(), len(cases) - index - 1)
        processes = Processes(
            folder=scratch / case.name, environment=environment, deadline=time.time() + limit_s
        )
        results.cases.append(run_case(case, machine, processes))
        results.save(options.out)
        print(case_summary(results.cases[-1]), flush=True)
    has_failure = any(case.status == "failed" for case in results.cases)
    results.status = "failed" if has_failure else "passed"


def case_limit_s(budget_s: float, remaining_s: float, later_cases: int) -> float:
    """How long the next case may take. It gets an even share of what remains, at the least."""
    unreserved_s = remaining_s - later_cases * _RESERVED_SHARE * budget_s
    even_share_s = remaining_s / (later_cases + 1)
    return max(even_share_s, min(unreserved_s, _MOST_SHARE * budget_s))


def run_case(case: Case, machine: Machine, processes: Processes) -> CaseResult:
    """Whatever goes wrong stays in this case's result, beside the checks made until then."""
    if reason := case.skip_reason(machine):
        return CaseResult(name=case.name, status="skipped", reason=reason)
    started = time.time()
    launcher = Launcher(machine, processes)
    result = CaseResult(name=case.name, status="passed", details=launcher.details)
    try:
        for check in case.checks(launcher):
            result.checks.append(check)
    except ProcessFailed as failure:
        result.reason, stderr = str(failure), failure.stderr
    except Exception as error:
        result.reason, stderr = f"The check itself failed: {error!r}", traceback.format_exc()
    else:
        stderr = launcher.metered_stderr or processes.last_stderr
    if result.reason or any(check.status == "failed" for check in result.checks):
        result.status, result.stderr_tail = "failed", tail(stderr)
    result.duration_s = round(time.time() - started, 1)
    return result


def stop_on_signals() -> None:
    """A scheduler's SIGTERM, or a closed terminal, ends the running job as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
