"""The job's own profiler always wins over `--profile`."""

import gzip
import json
import subprocess
from pathlib import Path

from support.launching import PYTHON, finish, start

JOB = Path(__file__).parents[1] / "jobs/own_profilers.py"


def test_the_jobs_traces_are_unchanged_and_ours_come_later(tmp_path):
    launcher = start("--profile", "3", "--", PYTHON, JOB, cwd=tmp_path)
    plain = subprocess.run([PYTHON, JOB], capture_output=True, text=True, check=True)
    report = finish(launcher)
    assert report["printed"] == plain.stdout.splitlines()

    run = tmp_path / "flopsight-runs/run-0001"
    *with_room, repeating = (
        run / f"attempt-{number + 1}.rank-0.jsonl" for number in range(report["attempts"])
    )
    assert len(with_room) >= 16
    for record in with_room:
        trace = gzip.decompress(record.with_suffix(".pt.trace.json.gz").read_bytes())
        events = [e for e in json.loads(trace)["traceEvents"] if "gpu" not in e.get("cat", "")]
        names = [event["name"] for event in events]
        steps = sum(name.startswith("ProfilerStep#") for name in names)
        assert (steps, names.count("aten::addmm")) == (3, 3), record
        assert "profile-" not in record.read_text()
    assert not repeating.with_suffix(".pt.trace.json.gz").exists()
    assert "profile-yielded" in report["codes"]
