"""Every reader on files as people save them, on folders and archives, and on hostile input."""

import gzip
import io
import json
import random
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from pytest import approx
from support import fake_traces
from support.fake_logs import JOB, megatron, megatron_header, mfu, printed
from support.saved_forms import COMPRESSORS, FORMS, tar_of, xlsx, zip_of

import flopsight
from flopsight.sources import binary_noise, text_blocks
from flopsight.sources.log_folders import find_texts
from flopsight.sources.profiler.kernel_names import KernelClassifier
from flopsight.sources.record import format as record_format

GOLDEN = Path(__file__).parents[1] / "golden"
LOG = "caf\xe9\n" + megatron_header() + printed(megatron)
TABLE_JOB = f"{JOB} --global-batch 16"
ROWS = [{"step": n, "step_time": 2.5, "note": "caf\xe9, [{"} for n in range(1, 41)]
TABLE = "step,step_time\n" + "".join(f"{n},2.5\n" for n in range(1, 41))
SMI = "index, name, utilization.gpu [%]\n" + "0, NVIDIA H100 80GB HBM3, 60 %\n" * 9
CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 10}
RECORD_HEADER = '{"format":"flopsight-record","version":2,"started":0'
DEEP = "[" * 2000 + "]" * 2000


@pytest.fixture
def saved(tmp_path):
    def save(data, name="input"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


@pytest.fixture
def pipe_in(monkeypatch):
    def pipe(text):
        stream = io.BufferedReader(io.BytesIO(text.encode()))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))

    return pipe


@pytest.mark.parametrize("form", [*FORMS, "xlsx"])
def test_every_reader_of_tables_takes_every_form(form, cli, saved):
    pack = FORMS.get(form, xlsx)
    assert cli("report", saved(pack(TABLE)), TABLE_JOB)["mfu"] == approx(mfu(2.5))
    assert cli("report", saved(pack(SMI)))["counters"]["gpu_util"] == approx(0.6)
    devices = saved(pack("id,name,bf16\nx1,Caf\xe9,400\n"))
    found = cli("calc --tflops 100 --device x1 --devices-file", devices)
    assert (found["mfu"], found["device_name"]) == (0.25, "Caf\xe9")
    kernels = saved(pack("class,pattern\nattention,mine\n"))
    assert KernelClassifier(kernels)("a_kernel_of_mine") == "attention"


@pytest.mark.parametrize("form", FORMS)
def test_every_other_reader_takes_every_form(form, cli, saved):
    pack = FORMS[form]
    report = cli("report", saved(pack(LOG)), "--device h100")
    assert report["mfu"] == approx(mfu(2.5))
    assert cli("report", saved(pack(json.dumps(ROWS))), TABLE_JOB)["mfu"] == approx(mfu(2.5))
    trace = saved(pack(fake_traces.simple().text()))
    assert fake_traces.micros(cli("report", trace, fake_traces.PEAK)) == fake_traces.micros(
        cli("report", fake_traces.simple().save(trace.parent), fake_traces.PEAK)
    )
    config = json.dumps(CONFIG)
    assert cli("flops", saved(pack(config))) == cli("flops", saved(config))
    record = GOLDEN / "record-1-watch.jsonl"
    assert cli("report", saved(pack(record.read_text())))["mfu"] == cli("report", record)["mfu"]
    benchmark = saved(pack((GOLDEN / "bench-1-matmul.json").read_text()))
    assert cli("report", benchmark)["kind"] == "matmul"
    for text in (json.dumps(report), "loss 1\n" + json.dumps({"mfu": None, **report})):
        assert cli("compare", saved(pack(text)), saved(json.dumps(report), "plain"))


def test_a_benchmark_whose_keys_were_reordered(cli, saved):
    path = GOLDEN / "bench-1-matmul.json"
    reordered = dict(reversed(json.loads(path.read_text()).items()))
    report = cli("report", saved(json.dumps(reordered, indent=2)))
    assert report | {"saved": str(path)} == cli("report", path)


def test_a_log_that_holds_a_benchmarks_output_is_a_log(cli, saved):
    text = "starting\n" + (GOLDEN / "bench-1-matmul.json").read_text() + "\n" + LOG
    assert cli("report", saved(text), JOB)["mfu"] == approx(mfu(2.5))


def test_a_folder_of_slurm_outputs_is_read_in_the_order_of_its_jobs(cli, saved, tmp_path):
    resumed = megatron_header() + printed(megatron, [30] + [2.5] * 19, first=41, at=300)
    files = {
        "slurm-999.out": LOG.encode(),
        "slurm-999.out.zst": COMPRESSORS["zst"](LOG.encode()),
        "slurm-999.err": b"",
        "slurm-1000.out.gz": gzip.compress(resumed.encode()),
        "train.sbatch": b"#!/bin/bash\n",
        "requirements.txt": b"torch\n",
        "gpus.csv": SMI.encode(),
        "code.tar.gz": tar_of({"a.py": b"a", "b.py": b"b"}),
        "weights.pt": bytes(99),
    }
    for name, data in files.items():
        saved(data, f"logs/{name}")
    for path in (tmp_path / "logs", saved(zip_of({f"logs/{n}": d for n, d in files.items()}))):
        found = cli("report", path, "--device h100")
        assert (found["total_steps"], found["attempts"]) == (60, 2)
        assert (found["mfu"], found["counters"]["gpu_util"]) == approx((mfu(2.5), 0.6))
        assert found["log"].startswith(str(path))


def test_a_table_of_one_row_needs_no_line_end(cli, saved):
    one_row = "\n".join(SMI.splitlines()[:2])
    assert cli("report", saved(one_row))["counters"]["gpu_util"] == approx(0.6)


def test_a_folder_of_tables_must_have_just_one(cli, saved):
    folder = saved(TABLE, "a.csv").parent
    assert cli("report", folder, TABLE_JOB)["mfu"] == approx(mfu(2.5))
    saved(TABLE, "b.csv")
    assert "Give one of them: a.csv, b.csv" in cli.error("report", folder, TABLE_JOB)


@pytest.mark.parametrize("pack", [zip_of, tar_of])
def test_an_archive_of_traces_is_read_as_their_folder(pack, cli, saved):
    texts = [fake_traces.simple(rank, 2).text().encode() for rank in range(2)]
    path = saved(pack({"t/0.json": texts[0], "t/1.json.xz": COMPRESSORS["xz"](texts[1])}))
    found = cli("report", path, fake_traces.PEAK, "--jobs 2")
    assert sorted(found["traces"]) == [f"{path}/t/0.json", f"{path}/t/1.json.xz"]


def test_a_record_may_be_archived_or_its_files_compressed(cli, saved, tmp_path):
    top = GOLDEN / "record-1-train"
    files = {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*.jsonl")}
    for name, data in files.items():
        saved(gzip.compress(data), f"packed/{name}.gz")
    expected = cli("report", top)
    for path in (tmp_path / "packed", saved(tar_of(files))):
        found = cli("report", path)
        assert all(found[key] == expected[key] for key in ("mfu", "total_steps", "num_devices"))


@pytest.mark.parametrize("seed", range(8))
def test_a_json_array_is_read_wherever_lines_and_blocks_end(seed, cli, saved, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(text_blocks, "BLOCK", draw.randrange(300, 900))
    monkeypatch.setattr(text_blocks, "_PIECE", draw.randrange(50, 200))
    value = draw.choice([ROWS, {"run": "a", "rows": ROWS}])
    text = json.dumps(value, indent=draw.choice([None, 2]), ensure_ascii=False)
    found = cli("report", saved(text), TABLE_JOB)
    assert (found["mfu"], found["total_steps"]) == (approx(mfu(2.5)), 40)
    assert "log-damaged" in cli("report", saved(text[:-99]), TABLE_JOB)["codes"]


def test_tensorboards_json_is_read_and_two_arrays_are_not(cli, saved):
    triples = json.dumps([[1.74e9 + 2.5 * n, n, 7.1] for n in range(1, 41)])
    assert cli("report", saved(triples), TABLE_JOB)["mfu"] == approx(mfu(2.5))
    two = saved(json.dumps({"a": ROWS, "b": ROWS}))
    assert "several JSON arrays" in cli.error("report", two, TABLE_JOB)


@pytest.mark.parametrize("noise", [random.Random(0).randbytes(3 * 2**20), bytes(2**20)], ids=len)
@pytest.mark.parametrize("steps_before", [0, 20])
def test_a_stretch_of_noise_in_a_log_is_skipped(noise, steps_before, cli, saved):
    lines = printed(megatron).encode().splitlines(keepends=True)
    path = saved(b"".join([*lines[:steps_before], noise, b"\n", *lines[steps_before:]]))
    found = cli("report", path, JOB)
    assert (found["mfu"], found["total_steps"]) == (approx(mfu(2.5)), 40)


def test_what_powershell_appends_to_a_utf8_log_is_read(cli, saved):
    later = printed(megatron, [2.5] * 9, first=41, at=129).replace("\n", "\r\n")
    assert cli("report", saved(LOG.encode() + later.encode("utf-16-le")), JOB)["total_steps"] == 49


def test_a_binary_file_is_not_read_to_its_end(cli, saved, monkeypatch):
    monkeypatch.setattr(binary_noise, "MAX_NOISE_MIB", 1)
    path = saved(random.Random(0).randbytes(2**21) + LOG.encode())
    assert "is binary" in cli.error("report", path, JOB)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f'{RECORD_HEADER},"x":{DEEP}}}\n', "nested too deeply"),
        (RECORD_HEADER + "0" * 5000 + "}\n", "too long"),
        (DEEP, "nested too deeply"),
        (f'{{"traceEvents":[{{"args":{DEEP}}}]}}', "nested too deeply"),
        (f'{RECORD_HEADER},"world_size":1048577}}\n', "over the limit of 1,048,576"),
        (f"{RECORD_HEADER}}}\n" + "x\n" * 20_000, "lines of"),
        (b"PAR1" + bytes(99), "Parquet"),
        (COMPRESSORS["bz2"](LOG.encode())[:-99], "bzip2 that is cut off"),
        (zip_of({"train.log": LOG})[:-9], "zip that is cut off"),
        (gzip.compress(b'{"traceEvents":[' + b" " * 50 * 2**20, 1), "decompression bomb"),
    ],
    ids=range(10),
)
def test_hostile_input_is_refused_with_its_cause(content, cause, cli, saved):
    assert cause in cli.error("report", saved(content))


def test_a_deep_line_of_a_record_is_damage(cli, saved):
    text = (GOLDEN / "record-1-watch.jsonl").read_text()
    path = saved(f'{text}{{"kind":"end","x":{DEEP * 9}}}\n')
    assert record_format.read_rank(path).findings[-1].code == "record-damaged"


def test_a_record_is_limited_by_its_unpacked_size(cli, saved, monkeypatch):
    monkeypatch.setattr(record_format, "MAX_BYTES", 1000)
    path = saved(gzip.compress(f"{RECORD_HEADER}}}\n".encode() + b"\n" * 1001))
    assert "over the limit" in cli.error("report", path)


@pytest.mark.parametrize("depth", range(860, 1000, 15))
def test_no_depth_in_a_trace_gives_a_traceback(depth, saved):
    dims = '"Input Dims": ['
    padded = fake_traces.Trace().op("pad" * 2000, 0, 1).mm(10, 20, 2)
    path = saved(padded.text().replace(dims, dims + "[" * depth + "]" * depth + ","))
    with suppress(flopsight.InputError):
        flopsight.report(path, peak_tflops=100)


def test_compare_names_the_limit_of_a_saved_report(cli, saved):
    path = saved(json.dumps({"schema": 1, "x": "y" * 2**24}))
    assert "limit of 16 MiB" in cli.error("compare", path, path)


def test_a_folders_table_is_read_beside_an_empty_output_and_a_checkpoint(cli, tmp_path):
    rows = [{"step": step, "step_time": 2.5} for step in range(1, 20)]
    (tmp_path / "export.json").write_text(json.dumps(rows))
    (tmp_path / "job.err").touch()
    (tmp_path / "ckpt_e3").write_bytes(bytes(range(256)))
    assert cli("report", tmp_path, JOB, "--global-batch 16")["mfu"] == approx(mfu(2.5))


PROGRAM = b"\x7fELF\2\1\1" + bytes(99) + b"usage: a.out [options] input output\n" * 9
UNTIMED_STATE = json.dumps({"global_step": 4, "log_history": [{"step": 4, "loss": 2}]})
LONG_START = "loading the data, which takes a while\n" * 30_000
RATES = "step,tokens_per_s\n" + "".join(f"{n},5000\n" for n in range(1, 41))


@pytest.mark.parametrize(
    ("chosen", "content", "others"),
    [
        ("slurm-1.out", LOG, {"a.out": PROGRAM, "dump.out": bytes(range(32)) * 9}),
        ("slurm-1.out", LOG, {"trainer_state.json": UNTIMED_STATE, "config.json": "{}"}),
        ("slurm-1.out", LONG_START + LOG, {"metrics.csv": TABLE}),
        ("metrics.csv", TABLE, {"debug.log": "started\n", "losses.csv": "step,loss\n1,2\n2,1\n"}),
        ("metrics.csv", RATES, {"debug.log": "started\n", "requirements.txt": "torch\n"}),
        ("metrics.csv", TABLE, {"trainer_state.json": UNTIMED_STATE}),
    ],
    ids=range(6),
)
def test_a_folder_gives_the_file_that_has_a_speed(chosen, content, others, cli, saved):
    files = {chosen: content, **others}
    paths = [saved(data, f"job/{name}") for name, data in files.items()]
    for path in (paths[0].parent, saved(zip_of(files))):
        assert cli("report", path, JOB, "--global-batch 16")["log"] == str(path / chosen)


def test_a_state_with_no_times_is_read_if_nothing_else_has_any(saved):
    state = saved(UNTIMED_STATE, "trainer_state.json")
    for name in ("merges.txt", "results.csv", "debug.log"):
        saved("a b\n", name)
    assert find_texts(state.parent) == [state]


def test_a_pipe_says_which_kinds_must_be_files(cli, saved, pipe_in):
    texts = {
        "a trace": fake_traces.simple().text(),
        "a record": (GOLDEN / "record-1-watch.jsonl").read_text(),
        "a benchmark": (GOLDEN / "bench-1-matmul.json").read_text(),
        "a saved report": json.dumps(cli("report", saved(LOG), JOB)),
    }
    for kind, text in texts.items():
        pipe_in(text)
        assert f"holds {kind}, which cannot be read from a pipe" in cli.error("report -")
    pipe_in(json.dumps(ROWS))
    assert cli("report -", TABLE_JOB)["mfu"] == approx(mfu(2.5))


def test_a_devices_file_may_be_piped(cli, pipe_in):
    for peak in (400, 200):
        pipe_in(f"id,bf16\nx1,{peak}\n")
        assert cli("calc --tflops 100 --device x1 --devices-file -")["mfu"] == 100 / peak


@pytest.mark.parametrize("line_end", ["\r", "\r\n"])
def test_a_record_may_have_any_line_ends(line_end, saved):
    record = GOLDEN / "record-1-watch.jsonl"
    path = saved(record.read_text().replace("\n", line_end))
    assert record_format.read_rank(path) == record_format.read_rank(record)


def test_a_log_may_change_its_encoding_twice(cli, saved):
    lines = printed(megatron).splitlines(keepends=True)
    parts = zip((0, 10, 25), (10, 25, 40), ("utf-16", "utf-8", "utf-16-le"), strict=True)
    data = b"".join("".join(lines[start:end]).encode(encoding) for start, end, encoding in parts)
    assert cli("report", saved(data), JOB)["total_steps"] == 40


def test_whole_blocks_of_blanks_reach_no_reader(saved):
    assert len("".join(text_blocks.TextInput(saved(" " * 2**22)).blocks())) <= 2**16
