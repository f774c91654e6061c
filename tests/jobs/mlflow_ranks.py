"""Two Gloo ranks, of which those named on the command line open an MLflow run."""

import sys

import mlflow
import torch.distributed as dist

import flopsight
from flopsight.integrations.sinks import MLflow

dist.init_process_group("gloo")
for case in sys.argv[1:]:
    mlflow.set_experiment(experiment_id=mlflow.get_experiment_by_name(case).experiment_id)
    has_run = str(dist.get_rank()) in case
    if has_run:
        mlflow.start_run(run_name=f"rank {dist.get_rank()}")
    dist.barrier()
    meter = flopsight.Meter(peak_tflops=1, sinks=[MLflow()])
    for _ in range(5):
        meter.step(tokens=10, flops=1e9)
    meter.close()
    assert meter._outputs._wait_for_sinks(60)
    mlflow.end_run()
dist.destroy_process_group()
