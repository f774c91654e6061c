"""Finding and opening the files of Nsight Systems, and refusing those that cannot be read."""

import gzip
import os
import random
import shlex
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.fake_nsys import KERNEL, REPORT_MAGIC, RUNTIME, SECRET, FakeExport, install_nsys
from support.saved_forms import COMPRESSORS, tar_of, zip_of

from flopsight.core.errors import InputError
from flopsight.sources.input_files import classify_inputs
from flopsight.sources.profiler.formats import read_file

KINETO = b'{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "gemm", "ts": 1, "dur": 5}]}'


@pytest.fixture
def export():
    export = FakeExport()
    job = export.process()
    job.nccl("ncclAllReduce", 1, size=64)
    job.ranges("step 1", "step 2")
    export.metric(0, 1, "Tensor Active", [(50, 10), (100, 10), (150, 10), (200, 10)])
    return export


@pytest.fixture
def data(export, tmp_path_factory):
    return export.save(tmp_path_factory.mktemp("made") / "x.sqlite").read_bytes()


@pytest.fixture(autouse=True)
def programs(tmp_path, tmp_path_factory, monkeypatch):
    """An empty folder that is all of PATH. No test may leave a temporary file."""
    programs, scratch = tmp_path_factory.mktemp("bin"), tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(tmp_path)
    yield programs
    assert not list(scratch.glob("*/profile.*"))


def write(name, data):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def found(*paths):
    return [str(path) for path in classify_inputs(list(map(Path, paths))).traces]


FORMS = {
    "what?#%41 x.sqlite": bytes,
    "no_suffix": bytes,
    **{f"x.sqlite.{name}": pack for name, pack in COMPRESSORS.items()},
    "x.sqlite.zip": lambda data: zip_of({"x.sqlite": data}),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_export_is_read_in_any_form_and_left_as_it_is(cli, data, name):
    path = write(f"run/{name}", FORMS[name](data))
    before = path.read_bytes()
    for given in (path, path.parent):
        assert cli("report", given)["step_time_s"] == pytest.approx(100e-6)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [before]


def test_an_archive_may_hold_several_ranks(cli, data):
    path = write("job.tgz", tar_of({"a/rank4.sqlite": data, "a/rank5.sqlite": data}))
    assert [rank["rank"] for rank in cli("report", path)["ranks"]] == [4, 5]


def test_files_with_no_rank_in_their_names_are_ranks_of_their_own(cli, export):
    export.process(101, device=1).ranges("step 1", "step 2")
    report = cli("report", *(export.save(Path(f"node{n}.sqlite")) for n in range(2)))
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2, 3]
    assert "traces-pooled" in report["codes"]


def test_a_profile_counts_once(data):
    report = write("run/x.nsys-rep", REPORT_MAGIC + data)
    plain = write("run/x.sqlite", data)
    packed = write("run/x.sqlite.gz", gzip.compress(data))
    write("run/y.nsys-rep", REPORT_MAGIC + data)
    assert found("run") == ["run/x.sqlite", "run/y.nsys-rep"]
    assert found(report, packed, plain) == ["run/x.sqlite"]
    # The job ran again since the export was made.
    os.utime(plain, (1, 1))
    assert found(report, plain) == ["run/x.nsys-rep"]


def foreign_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE runs (name)")
    return Path(path)


def test_another_programs_database_does_not_hide_a_log():
    write("run/train.log", b"step 1 | loss 2.0\n")
    write("run/DONE", b"")
    foreign_database("run/mlflow.sqlite")
    files = classify_inputs([Path("run")])
    assert (files.traces, len(files.logs)) == ([], 1)


def test_traces_bring_along_those_of_graph_capture():
    for name in ("a.json", "capture_traces/b.json", "Graph_Capture/c.json", "older/d.json"):
        write(f"run/{name}", KINETO)
    assert found("run") == ["run/a.json", "run/Graph_Capture/c.json", "run/capture_traces/b.json"]


@pytest.mark.parametrize(
    ("name", "pack", "is_old"),
    [("-o.nsys-rep", bytes, False), ("x.nsys-rep.gz", gzip.compress, False), ("x", bytes, True)],
)
def test_nsys_exports_a_report(data, programs, name, pack, is_old):
    install_nsys(programs, is_old=is_old)
    (trace,) = read_file(write(name, pack(REPORT_MAGIC + data)))
    assert (len(trace.device_events), len(trace.marks), bool(trace.gpu_samples)) == (2, 2, True)
    assert os.listdir() == [name]


@pytest.mark.parametrize("name", ["x.nsys-rep", "-my run/it's $HOME.nsys-rep", "-x.nsys-rep"])
def test_without_nsys_the_command_can_be_pasted(cli, data, programs, name):
    path = write(name, REPORT_MAGIC + data)
    error = cli.error("report", "--", path)
    install_nsys(programs)
    subprocess.run(error[error.index("nsys export") :], shell=True, check=True)
    assert path.with_suffix(".sqlite").is_file()
    assert len(shlex.split(error[error.index("nsys export") :])) == 9


def test_a_failed_export_gives_the_cause(cli, programs):
    install_nsys(programs)
    assert "magic number mismatch" in cli.error("report", write("x.nsys-rep", REPORT_MAGIC))


ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i AS start FROM n"


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ([f"DROP TABLE {KERNEL}"], "no GPU kernel"),
        ([f"DELETE FROM {KERNEL}"], "no GPU kernel"),
        ([f"UPDATE {KERNEL} SET end = start"], "no GPU kernel"),
        ([f"UPDATE {KERNEL} SET end = 'soon'"], "impossible times"),
        ([f"DROP TABLE {KERNEL}", f"CREATE VIEW {KERNEL} AS {ENDLESS}"], "not a stored table"),
        ([f"ALTER TABLE {KERNEL} RENAME COLUMN start TO begin"], "no such column: start"),
        ([f"UPDATE {KERNEL} SET start = NULL WHERE rowid = 2"], f"{KERNEL}.start"),
        ([f"UPDATE {KERNEL} SET deviceId = NULL"], f"{KERNEL}.deviceId"),
        ([f"UPDATE {KERNEL} SET start = 1.5"], "not whole numbers"),
        ([f"UPDATE {KERNEL} SET correlationId = '1,2'"], "not whole numbers"),
        ([f"UPDATE {RUNTIME} SET nameId = '{SECRET}'"], f"{RUNTIME}.nameId"),
        ([f"UPDATE {RUNTIME} SET globalTid = x'00ff'"], f"{RUNTIME}.globalTid"),
        (["DROP TABLE StringIds"], "no such table: StringIds"),
        (["UPDATE StringIds SET value = NULL"], "lacks names"),
    ],
)
def test_a_broken_export_is_refused_with_the_cause(cli, export, statements, cause):
    error = cli.error("report", export.save(Path("x.sqlite"), *statements))
    assert cause in error
    assert SECRET not in error


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:40], "cut off after 40"),
        (lambda data: data[:-100], "cut off after"),
        (lambda data: data[:100] + bytes(len(data) - 100), "malformed"),
        (lambda data: bytes(16) + data[16:], "does not have that format"),
        (lambda data: gzip.compress(data)[:-200], "Copy it again"),
        (lambda data: gzip.compress(data)[:30], "Copy"),
        (lambda data: foreign_database("other.db").read_bytes(), "not an Nsight Systems export"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(cli, data, change, cause):
    assert cause in cli.error("report", write("x.sqlite", change(data)))


def test_any_damage_gives_traces_or_a_refusal(data):
    draw = random.Random(0)
    used = [at for at, byte in enumerate(data) if byte and at >= 16]
    for _ in range(150):
        damaged = bytearray(data)
        for at in draw.sample(used, 3):
            damaged[at] = draw.randrange(256)
        with suppress(InputError):
            list(read_file(write("x.sqlite", damaged)))
