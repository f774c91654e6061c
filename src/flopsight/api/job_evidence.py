"""The files of one job, and the `Run` that they make: a record, a log, traces and counters."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.run import Run
from flopsight.api import counters, records, served, serving_benchmark, traces
from flopsight.api.evidence_kinds import EvidenceKind
from flopsight.api.given_speed import has_roofline
from flopsight.api.hardware_options import read_benchmarks
from flopsight.api.layout_checks import check_given_layout
from flopsight.api.logs.score import read_run, score_log
from flopsight.api.logs.setup import logged_setup, stated_by_log
from flopsight.api.logs.units import lacks_step_time
from flopsight.api.report_options import ReportOptions
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.layout import JobSetup
from flopsight.sources.input_files import InputFiles, classify_inputs
from flopsight.sources.logs.runs import LoggedRun
from flopsight.sources.profiler.nsys.recognition import is_report_or_database
from flopsight.sources.profiler.profile import Profile
from flopsight.sources.record.folder import latest_profiles, open_record
from flopsight.sources.serving.benchmark_results import is_benchmark_output

_NO_JOB = "a benchmark is not a job. Give the job's record, log or traces with it."


def _is_serving_benchmark(files: InputFiles) -> bool:
    outputs = [text for text in files.logs if is_benchmark_output(text)]
    has_others = len(outputs) < len(files.logs) or files.records or files.traces or files.counters
    if outputs and has_others:
        raise InputError(
            f"{outputs[0].name} is from a serving benchmark, and is reported by itself. Leave out "
            "the other files."
        )
    return bool(outputs)


class JobEvidence:
    """The evidence at some paths. Its `kinds` are known before traces and counters are read.

    For one side of a comparison, --columns may be meant for the other, and a log may give no MFU.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        options: ReportOptions,
        *,
        is_compared: bool = False,
    ) -> None:
        files = classify_inputs([Path(path).expanduser() for path in paths])
        self._files = files
        self._is_compared = is_compared
        self._record = open_record(files.records) if files.records else None
        benchmarks = (*read_benchmarks(files.benchmarks), *options.benchmarks)
        self._options = replace(options, benchmarks=benchmarks)
        self._inference = self._record.inference() if self._record else None
        has_other_evidence = files.traces or files.logs or files.counters
        if self._inference and has_other_evidence:
            raise InputError(
                "a record of inference is reported by itself. Leave out the other files."
            )
        if not (self._record or has_other_evidence):
            raise InputError(_NO_JOB)
        self._is_serving_benchmark = _is_serving_benchmark(files)

        self._trace_paths = files.traces
        if self._record and not (files.traces or self._inference):
            self._trace_paths = latest_profiles(self._record)
        self._logged: LoggedRun | None = None
        self._log_findings: list[Finding] = []
        if files.logs and not self._is_serving_benchmark:
            self._logged, self._log_findings = read_run(files.logs, options, is_compared)

    def use_options(self, options: ReportOptions) -> None:
        """Score with other options. Those that say how a log is read have been used already."""
        self._options = replace(options, benchmarks=self._options.benchmarks)

    def stated_keywords(self) -> set[str]:
        """Those of the options of a job's size, device and layout that the evidence itself says."""
        if self._record:
            return records.stated_by_record(self._record)
        return stated_by_log(self._logged) if self._logged else set()

    def kinds(self) -> EvidenceKind:
        """What there is for options to apply to."""
        options = self._options
        if self._inference:
            return served.inference_kinds(self._inference.serving, options)
        if self._is_serving_benchmark:
            return served.inference_kinds(None, options) | EvidenceKind.SERVING_BENCHMARK
        kinds = self._leading_kinds()
        if self._logged:
            kinds |= EvidenceKind.LOG
        if self._logged and self._logged.log.framework == "table":
            kinds |= EvidenceKind.TABLE
        if self._trace_paths:
            kinds |= EvidenceKind.TRACES
        if any(map(is_report_or_database, self._files.traces)):
            kinds |= EvidenceKind.NSIGHT_TRACES
        if self._files.counters:
            kinds |= EvidenceKind.COUNTERS
        if options.model.is_known:
            kinds |= EvidenceKind.GIVEN_MODEL
        if options.limits.clock_hz:
            kinds |= EvidenceKind.GIVEN_CLOCK
        return kinds

    def _leading_kinds(self) -> EvidenceKind:
        options = self._options
        if self._record:
            return EvidenceKind.TRAINING_RECORD
        if self._logged and lacks_step_time(self._logged, options):
            return EvidenceKind.LEADING_LOG | EvidenceKind.LEADING_LOG_WITHOUT_TIME
        if self._logged:
            return EvidenceKind.LEADING_LOG
        if self._trace_paths and options.model.is_known:
            return EvidenceKind.LEADING_TRACES | EvidenceKind.LEADING_TRACES_WITH_MODEL
        if self._trace_paths:
            return EvidenceKind.LEADING_TRACES
        if has_roofline(options.model, options.workload):
            return EvidenceKind.COUNTERS_WITH_SPEED | EvidenceKind.COUNTERS_WITH_INFERENCE_SPEED
        if options.model.is_known or options.step_s or options.tokens_per_s:
            return EvidenceKind.COUNTERS_WITH_SPEED
        return EvidenceKind.COUNTERS

    def run(self) -> Run:
        """A record gives the headline figure, or else a log, or traces, or counters."""
        options, record, logged = self._options, self._record, self._logged
        if record and self._inference:
            run = served.run_from_inference(self._inference, record.source, options)
            return replace(run, findings=(*run.findings, *record.findings))
        if self._is_serving_benchmark:
            return serving_benchmark.score_benchmark(self._files.logs, options)

        profile, profile_findings = self._read_profile()
        findings = [*self._log_findings, *profile_findings]
        dump = counters.read_dump(self._files, options)
        if not (dump or record):
            # A record has the meter's counters, which are of the whole run.
            dump = counters.sampled_by_profiler(profile)
        evidence = AttachedEvidence(profile=profile, counters=dump, limits=options.limits)
        if record:
            run = records.score_record(record, logged, evidence, options, findings)
        elif logged:
            run = score_log(logged, evidence, options, findings, self._is_compared)
        elif profile:
            run = traces.score_profile(profile, evidence, options, findings)
        elif dump:
            run = replace(counters.score_counters(dump, options), evidence=evidence)
        else:
            raise InputError(_NO_JOB)
        if not record:
            check_given_layout(options.setup, run)
        return replace(
            run,
            benchmarks=options.benchmarks,
            claimed_mfu=options.claimed_mfu,
            setup=options.setup.with_fallback(self.stated_setup(run)),
            devices_file=options.hardware.devices_file,
        )

    def stated_setup(self, run: Run) -> JobSetup:
        """What the evidence itself says of the layout and the software."""
        setup = run.setup
        if self._logged:
            setup = setup.with_fallback(logged_setup(self._logged))
        profile = run.evidence.profile if run.evidence else None
        if profile and profile.stages:
            setup = setup.with_fallback(JobSetup(pp=profile.stages))
        return setup

    def _read_profile(self) -> tuple[Profile | None, list[Finding]]:
        if not self._trace_paths:
            return None, []
        stages = None
        if self._record:
            stages = self._record.stages()
        elif self._logged:
            stages = self._logged.settings.pp
        return traces.read_traces(
            self._trace_paths,
            self._options.traces,
            self._options.pp or stages,
            named_by_user=bool(self._files.traces),
        )
