import csv
import json

import pytest

import flopsight
from flopsight.bench import cpu
from flopsight.bench.peak import resolve_peak
from flopsight.hardware import detect
from flopsight.hardware.device import LocalDevice


def tflops(device, dtype=None):
    return resolve_peak(device, dtype).flops_per_s / 1e12


@pytest.mark.parametrize(
    ("driver_name", "dense"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4),
        ("NVIDIA H100 NVL", 835.5),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989.5),
        ("NVIDIA H20", 148),
        ("NVIDIA B200", 2250),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", 181),
        ("NVIDIA L40S", 362),
        ("AMD Instinct MI250X", 191.5),
        ("NVIDIA GeForce RTX 3090", 71),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA GeForce RTX 5090", 209.5),
    ],
)
def test_published_dense_peaks(driver_name, dense):
    assert tflops(LocalDevice(name=driver_name)) == pytest.approx(dense, rel=0.003)


@pytest.mark.parametrize(
    ("typed", "part"),
    [("h100", "h100-sxm"), ("A100", "a100-sxm-80"), ("MI300X", "mi300x"), ("TPU v4", "tpu-v4")],
)
def test_an_alias_says_which_part_it_took(cli, typed, part):
    report = flopsight.calc(tflops=100, device=typed)
    assert report.device == part
    assert f"({part})" in str(report)


def test_a_driver_name_never_matches_in_part():
    with pytest.raises(flopsight.InputError, match="--peak-tflops"):
        resolve_peak(LocalDevice(name="NVIDIA H200X"))


def test_an_unknown_device_gets_suggestions_and_no_default(cli):
    message = cli.error("calc --tflops 400 --device h10")
    assert "h100-sxm" in message
    assert "--peak-tflops" in message
    assert cli("calc --tflops 400 --device x9 --peak-tflops 800")["mfu"] == 0.5


def test_a_dtype_that_the_device_lacks_is_refused(cli):
    assert "no native fp8" in cli.error("calc --tflops 100 --device a100 --dtype fp8")
    assert cli("calc --tflops 25 --device v100")["dtype"] == "fp16"


def test_a_detected_card_with_other_sms_gets_a_finding(cli, monkeypatch):
    card = LocalDevice(name="NVIDIA H100 80GB HBM3", sm_count=60)
    monkeypatch.setattr(detect, "gpus", lambda: [card])
    assert "sm-count-mismatch" in cli("calc --tflops 400 --device local")["codes"]
    listing = cli("devices")
    assert listing["local"] == [{"name": card.name, "sm_count": 60, "id": "h100-sxm"}]
    assert "sm-count-mismatch" in listing["codes"]


def test_the_driver_is_asked_for_each_card(monkeypatch):
    class Cuda:
        def cuInit(self, flags):
            return 0

        def cuDeviceGetCount(self, count):
            count._obj.value = 2

        def cuDeviceGet(self, handle, index):
            handle._obj.value = index

        def cuDeviceGetName(self, name, size, handle):
            name.value = [b"NVIDIA H200", b"NVIDIA L4"][handle.value]

        def cuDeviceGetAttribute(self, units, attribute, handle):
            assert attribute == 16  # CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
            units._obj.value = [132, 58][handle.value]

    monkeypatch.setattr(detect.ctypes, "CDLL", lambda name: Cuda())
    found = flopsight.list_devices()
    assert [(card.id, card.sm_count) for card in found.local] == [("h200-sxm", 132), ("l4", 58)]
    assert found.findings == ()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,name,bf16,fp8\nx1,Example X1,400,800\n"),
        (
            "b.csv",
            "\ufeffOur parts\r\n\r\nID;Name;BF16 (TFLOPS);FP8\r\nX1;Example X1;400;800\r\n;;;\r\n",
        ),
        ("c.tsv", "bf16\tid\n400\tx1\n"),
        ("d.json", json.dumps([{"id": "x1", "bf16": 400}])),
    ],
)
def test_users_add_devices_from_a_file(cli, tmp_path, monkeypatch, name, content):
    (tmp_path / name).write_text(content, newline="")
    assert cli("calc --tflops 100 --device x1 --devices-file", tmp_path / name)["mfu"] == 0.25
    monkeypatch.setenv("FLOPSIGHT_DEVICES", str(tmp_path / name))
    assert cli("devices x1")["devices"][0]["peak_flops_per_s"]["bf16"] == 400e12


@pytest.mark.parametrize(
    ("content", "cause"),
    [("id;bf16\nx1;400,5\n", "ambiguous"), ("id,bf16\nx1,\n", "no peak"), ("a,b\n1,2\n", "header")],
)
def test_a_bad_devices_file_is_refused(cli, tmp_path, content, cause):
    (tmp_path / "own.csv").write_text(content)
    assert cause in cli.error("devices --devices-file", tmp_path / "own.csv")


def test_a_cpu_is_measured_once_and_labelled(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = cli("calc --params 1M --tokens-per-s 100 --device cpu")
    monkeypatch.setattr(cpu, "search", lambda *_: pytest.fail("measured again"))
    assert cli("devices cpu")["devices"][0]["peak_flops_per_s"] == {
        "fp32": first["peak_flops_per_s"]
    }
    assert first["peak_basis"] == "measured"
    assert 1e8 < first["peak_flops_per_s"] < 1e14
    assert "a CPU" in first["verdict"]["message"]


def test_every_reference_device_has_its_peaks(reference):
    ours = {device.id: device for device in flopsight.list_devices().devices}
    with (reference / "devices.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 58
    for row in rows:
        device = ours.get(row["id"]) or flopsight.list_devices(row["id"]).devices[0]
        for dtype in ("tf32", "fp16", "bf16", "fp8", "fp4"):
            cell = row[dtype]
            expected = float(cell) / int(row["devices_per_unit"] or 1) if cell not in "?" else 0
            rate = device.peak_flops_per_s.get(dtype)
            assert (rate or 0) / 1e12 == pytest.approx(expected, rel=1e-3), (row["id"], dtype)


@pytest.mark.gpu
def test_the_driver_and_torch_see_the_same_card():
    import torch

    properties = torch.cuda.get_device_properties(0)
    card = detect.gpus()[0]
    assert (card.name, card.sm_count) == (properties.name, properties.multi_processor_count)
