"""The saved result of a serving benchmark, scored with the options of `report`."""

from collections.abc import Sequence
from dataclasses import replace

from flopsight.analysis import roofline_verdict
from flopsight.analysis.run import Run
from flopsight.analysis.runs.serving import run_from_serving
from flopsight.api import served
from flopsight.api.report_options import ReportOptions
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.record import RankLog, ServingBasis
from flopsight.sources.serving.benchmark_results import (
    BenchmarkResult,
    describe_result,
    read_results,
)
from flopsight.sources.text_blocks import TextInput

_NO_CACHE_HITS = "The benchmark does not show cache hits, so every prompt token counts as computed."
_NO_BATCH = Code.NO_CEILING.info(
    message="The result has no time per output token, so its batch and its MBU are not known.",
    action="Keep `tpot` in the benchmark's --percentile-metrics.",
)


def score_benchmark(texts: Sequence[TextInput], options: ReportOptions) -> Run:
    """The run of the result that --run chooses, or else of the last."""
    source, result, findings = _choose_result(texts, options.run_number)
    basis = served.apply_options(_describe_server(result, options), options)
    knows_devices = result.devices or options.num_devices or options.tp
    if basis.decode and basis.peak and not knows_devices:
        raise InputError(
            f"{source} does not say how many devices the server had. Give --num-devices, and --tp "
            "too if they held several copies of the model."
        )
    served.refuse_engines_too_small(basis)
    line = result.served
    lacks_batch = bool(line.decoded_tokens and not line.running)
    if lacks_batch:
        basis = basis.changed(memory=None)
    log = RankLog(started=0, served=[line], findings=findings)
    run = run_from_serving(log, basis, source, options.convention)
    if lacks_batch:
        others = [each for each in run.findings if each != roofline_verdict.NO_BANDWIDTH]
        serving = run.serving and replace(run.serving, batch=None)
        run = replace(run, findings=(*others, _NO_BATCH), serving=serving)
    return served.with_benchmarks(run, options)


def _choose_result(
    texts: Sequence[TextInput], number: int | None
) -> tuple[str, BenchmarkResult, list[Finding]]:
    results = [(text.name, figures) for text in texts for figures in read_results(text)]
    if not results:
        raise InputError(
            f"{texts[0].name} ends before the benchmark's result. Give the whole output."
        )
    if number and number > len(results):
        raise InputError(f"--run cannot be {number}: the last result is number {len(results)}.")
    findings = [finding for text in texts for finding in text.findings]
    if len(results) > 1 and not number:
        findings.append(
            Code.LATEST_RUN.warning(
                message=f"There are {len(results):,} results of the benchmark. This is the last.",
                action=f"Choose another with --run, from 1 to {len(results)}.",
            )
        )
    source, figures = results[(number or len(results)) - 1]
    return source, describe_result(figures, source), findings


def _describe_server(result: BenchmarkResult, options: ReportOptions) -> ServingBasis:
    assumptions = [served.AS_CONFIGURED]
    if not result.sees_the_cache:
        assumptions.append(_NO_CACHE_HITS)
    engines = result.engines
    if not result.devices:
        assumptions.append(served.ONE_DEVICE)
        if options.num_devices and options.tp:
            engines = max(1, options.num_devices // options.tp)
    devices = result.devices or engines
    return ServingBasis(
        engine=result.engine,
        served_name=result.model,
        engines=engines,
        devices=devices,
        tp=max(1, devices // engines),
        dp_attention=result.dp_attention,
        ep=devices if result.dp_attention else None,
        lumpy=True,
        assumptions=tuple(assumptions),
    )
