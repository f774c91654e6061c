"""Jobs for the planner, by the names of built-in models."""

from flopsight.core.layout import JobSetup
from flopsight.core.workload import Workload
from flopsight.counting.count import count_model
from flopsight.counting.families import read_model
from flopsight.counting.load_config import built_in_configs
from flopsight.hardware.catalogue import catalogue, find
from flopsight.planner.job import describe_job


def ledger_of(name, **workload):
    return count_model(read_model(built_in_configs()[name], name), Workload(**workload))


def job_of(name, devices=8, seq_len=4096, batch=64, *, device="h100", dtype="bf16", **setup):
    return describe_job(
        ledger_of(name).shape,
        find(device, catalogue()),
        JobSetup(**setup),
        dtype=dtype,
        seq_len=seq_len,
        global_batch=batch,
        num_devices=devices,
    )
