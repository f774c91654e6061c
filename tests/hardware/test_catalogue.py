import csv
import math

import pytest

import flopsight
from flopsight.bench import cpu
from flopsight.bench.peak import resolve_peak
from flopsight.hardware import catalogue, detect
from flopsight.hardware.catalogue_file import read_devices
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
        ("NVIDIA H100", 989),
        ("NVIDIA H20-3e", 148),
        ("NVIDIA H800 NVL", 835.5),
        ("NVIDIA L20", 119.5),
        ("NVIDIA GB10", 1000 / 8),
        ("NVIDIA A100-SXM-64GB", 312),
        ("NVIDIA A800-SXM4-40GB", 312),
        ("NVIDIA B300 SXM6 PC", 2250),
        ("NVIDIA RTX PRO 5000 Blackwell", 2064 / 8),
        ("NVIDIA RTX PRO 4500 Blackwell", 82 * 1024 * 2407e-6),
        ("NVIDIA RTX A5000", 154.8 * (64 * 1695) / (84 * 1800)),
        ("NVIDIA RTX A4000", 154.8 * (48 * 1560) / (84 * 1800)),
        ("NVIDIA GeForce RTX 2080 Ti", 53.8),
        ("NVIDIA GeForce RTX 3070 Ti", 43.5),
        ("NVIDIA GeForce RTX 4080", 97.5),
        ("NVIDIA GeForce RTX 4090 D", 165.2 * 114 / 128),
        ("NVIDIA GeForce RTX 5080", 112.6),
        ("Ascend910B2", 354),
        ("trn3", 671 / 4),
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


def test_every_name_in_the_catalogue_finds_its_own_entry():
    devices = catalogue.catalogue()
    for device in devices:
        for name in (device.id, device.name, *device.aliases):
            assert catalogue.find(name, devices) == device
        for name in device.driver_names:
            card = LocalDevice(name=name, sm_count=device.sm_count)
            assert resolve_peak(card, next(iter(device.peak_flops_per_s))).device == device.id
    assert catalogue.find("NVIDIA H100", devices).id == "h100-sxm"


def test_the_built_in_file_reads_as_a_users_file_would():
    checked = read_devices(catalogue.BUILT_IN_FILE, "datasheet")
    assert list(catalogue.catalogue()) == checked
    for device in checked:
        for name in (device.id, *device.aliases):
            assert catalogue.built_in_by_alias(name.upper(), None) == device
    assert catalogue.built_in_by_alias("", None) is None
    assert catalogue.built_in_by_alias("h100", "mine.csv") is None


def test_each_peak_follows_from_the_sms_and_the_clock():
    """An SM does a power of two of 16-bit FLOPs in a cycle. The H20 is limited in other ways."""
    for device in catalogue.catalogue():
        peak = device.peak_flops_per_s.get("fp16")
        if peak and device.sm_count and device.rated_clock_hz and "H20" not in device.name:
            exponent = math.log2(peak / device.sm_count / device.rated_clock_hz)
            assert exponent == pytest.approx(round(exponent), abs=0.06), device.id


@pytest.mark.parametrize("device", ["gb10", "ascend-910b", "rubin", "mi455x", "h800-nvl"])
def test_a_peak_that_no_source_confirms_is_marked(cli, device):
    assert "unverified-peak" in cli("calc --tflops 50 --device", device)["codes"]


def test_a_known_card_with_no_published_peak_asks_for_one(cli):
    assert "no published peak for bf16" in cli.error("calc --tflops 50 --device rtx-6000d")
    assert cli("calc --tflops 50 --device rtx-6000d --peak-tflops 200")["mfu"] == 0.25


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


def test_a_cpu_is_measured_once_and_labelled(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = cli("calc --params 1M --tokens-per-s 100 --device cpu")
    monkeypatch.setattr(cpu, "search", lambda *_: pytest.fail("measured again"))
    assert cli("devices cpu")["devices"][0]["peak_flops_per_s"] == {
        "fp32": first["peak_flops_per_s"]
    }
    assert first["peak_basis"] == "measured"
    assert 1e8 < first["peak_flops_per_s"] < 1e14
    assert first["expected_mfu"] is None
    assert "the measured matmul rate" in first["verdict"]["message"]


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


def test_fp64_needs_a_peak_of_the_users(cli):
    command = "calc --tflops 30 --device h100 --dtype fp64"
    assert "Give one with --peak-tflops" in cli.error(command)
    assert cli(command, "--peak-tflops 60")["mfu"] == pytest.approx(0.5)
