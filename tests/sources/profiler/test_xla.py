"""XLA's profiles: real files against an independent decoder's figures, and made-up ones."""

import gzip
import json
import random

import pytest
from pytest import approx
from support import fake_xplane
from support.fake_xplane import F32, INT8, Hlo, message

import flopsight

CASES = [
    "tpu_v6e_4chip_offload",
    "gfx950_jax_te_attention_train",
    "mi300x_jax_conv_8gpu",
    "v100_tf_bert_2gpu",
    "gtx1080ti_xla_tiny",
]


@pytest.fixture
def samples(reference):
    return reference.parent / "samples/xla"


@pytest.mark.parametrize("name", CASES)
def test_a_real_file_has_its_expected_times_and_flops(name, samples, cli):
    case = json.loads((samples / "expected.json").read_text())["cases"][name]
    report = cli("report", samples / name, "--window all --peak-tflops 1000")
    devices = case["devices"]
    for rank, device in zip(report["ranks"], devices, strict=True):
        for key in ("window_s", "idle_s", "compute_s", "comm_s", "exposed_comm_s"):
            assert rank[key] == approx(device[key], abs=1e-7)
    seconds = {part["name"]: part["seconds"] for part in report["waterfall"]}
    copies_s = sum(device["exposed_copy_s"] for device in devices) / len(devices)
    assert seconds.get("copies", 0) == approx(copies_s, abs=1e-7)
    flops = (devices[0]["matmul_flops"] or 0) + case.get("attention_flops", {}).get("causal", 0)
    assert (report["trace_flops"] or 0) == flops


@pytest.mark.parametrize(
    ("name", "device", "steps"), [(CASES[0], "tpu-v6e", 100), (CASES[2], "mi300x", 5)]
)
def test_the_device_and_the_steps_are_found(name, device, steps, samples, cli):
    report = cli("report", samples / name)
    assert (report["device"], report["profiled_steps"]) == (device, steps)


def test_jaxs_json_is_turned_away_by_name(samples, cli):
    assert ".xplane.pb" in cli.error("report", samples / CASES[0] / "derived.trace.json.gz")


def gpu_profile(path, hlo, kernels, steps=3):
    """`kernels` are the operation and the name of each, and take 100 us."""
    plane = fake_xplane.h100()
    for index, (operation, name) in enumerate(kernels * steps):
        plane.event("Stream #7(Compute)", name, 100 * index, 100, hlo_op=operation, program_id=7)
    return fake_xplane.save(path, hlo, plane)


def one_gemm():
    hlo = Hlo()
    axes = {"rhs_contracting_dimensions": ["1"], "rhs_batch_dimensions": []}
    config = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": axes}})
    operands = hlo.arrays((512, 256), (1024, 256))
    hlo.add("gemm", "custom-call", (512, 1024), operands, (28, "__cublas$gemm"), (43, config))
    return hlo


GEMM_FLOPS = 2 * 512 * 256 * 1024


def test_a_call_of_several_kernels_counts_once(tmp_path, cli):
    kernels = [("gemm", "nvjet_tst_128x128"), ("gemm", "splitKreduce_kernel")]
    report = cli("report", gpu_profile(tmp_path / "a.xplane.pb", one_gemm(), kernels))
    assert (report["trace_flops"], report["profiled_steps"]) == (3 * GEMM_FLOPS, 3)
    assert (report["device"], report["step_time_s"]) == ("h100-sxm", approx(200e-6))


def test_xlas_top_k_is_routing_and_no_gap_in_the_count(tmp_path, cli):
    hlo = one_gemm()
    hlo.add("top", "custom-call", (512, 2), hlo.arrays((512, 64)), (28, "__gpu$TopK"))
    kernels = [("gemm", "nvjet_tst_128x128"), ("top", "run")]
    report = cli("report", gpu_profile(tmp_path / "a.xplane.pb", hlo, kernels))
    assert (report["trace_flops"], report["flops_coverage"]) == (3 * GEMM_FLOPS, 1)
    assert "memory-routing" in [part["name"] for part in report["waterfall"]]


def test_cudnns_gradients_and_attention_and_nccl(tmp_path, cli):
    hlo = Hlo()
    images, kernel, features = hlo.arrays((8, 32, 32, 16), (64, 3, 3, 16), (8, 16, 16, 64))
    axes = 16, message((3, 3), (6, [1, 2]), (9, 0), (10, 3), (11, [1, 2]), (12, [1, 2]))
    for name, shape, operands in (
        ("BackwardInput", (8, 32, 32, 16), [features, kernel]),
        ("BackwardFilter", (64, 3, 3, 16), [images, features]),
    ):
        hlo.add(name, "custom-call", shape, operands, (28, f"__cudnn$conv{name}"), axes)
    config = {"intermediate_tensor_shape": {"dimensions": ["2", "4", "512", "512"]}}
    config = json.dumps({"cudnn_fmha_backend_config": config | {"mask_type": "CAUSAL"}})
    heads = hlo.arrays(*[(2, 512, 4, 64)] * 3)
    hlo.add("fmha", "custom-call", (), heads, (28, "__cudnn$fmhaSoftmaxBackward"), (43, config))
    hlo.add("sum", "all-reduce-start")
    kernels = [(name, name.lower()) for name in ("BackwardInput", "BackwardFilter", "fmha")]
    kernels.append(("sum", "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"))
    report = cli("report", gpu_profile(tmp_path / "a.xplane.pb", hlo, kernels))
    convolution = 2 * 8 * 16 * 16 * 64 * 16 * 3 * 3
    assert report["trace_flops"] == 3 * (2 * convolution + 8 * 2 * 4 * 64 * (512 * 513 // 2))
    assert [each["seconds"] for each in report["collectives"]] == [approx(300e-6)]


@pytest.mark.parametrize(
    ("settings", "pairs"),
    [
        # 4 queries and 6 keys. The pairs are listed by query.
        ({"mask_type": 0}, 6 + 6 + 6 + 6),
        ({"mask_type": 2}, 1 + 2 + 3 + 4),
        ({"mask_type": 4}, 3 + 4 + 5 + 6),
        ({"mask_type": 2, "window_size_left": 1, "window_size_right": 0}, 1 + 2 + 2 + 2),
        ({"mask_type": 0, "window_size_left": 1, "window_size_right": 1}, 2 + 3 + 3 + 3),
    ],
)
def test_transformer_engines_masks(settings, pairs, tmp_path, cli):
    sizes = {"input_batch": 2, "attn_heads": 3, "q_max_seqlen": 4, "kv_max_seqlen": 6}
    config = ", ".join(f"{k} = {v} : i64" for k, v in (sizes | settings | {"head_dim": 8}).items())
    hlo = Hlo()
    hlo.add("attn", "custom-call", (), (), (28, "te_fused_attn_forward_ffi"), (43, config))
    report = cli("report", gpu_profile(tmp_path / "a.xplane.pb", hlo, [("attn", "fmha")]))
    assert report["trace_flops"] == 3 * 4 * 2 * 3 * 8 * pairs


def tpu_profile(path, hlo, operations):
    """`operations` are the name, the category, the start and the length of each, in a step."""
    plane = fake_xplane.tpu()
    for step in range(2):
        for name, category, start_us, duration_us in operations:
            text = f"%{name} = bf16[8]{{0}} fusion()"
            plane.describe(text, hlo_category=category, program_id=7)
            plane.event("XLA Ops", text, 1000 * step + start_us, duration_us)
        plane.event("XLA Modules", "jit_step(7)", 1000 * step, 1000)
    return fake_xplane.save(path, hlo, plane)


def test_a_tpus_batched_dot_in_a_loop(tmp_path, cli):
    """A TPU writes 4 batched products as a convolution whose window of 4 meets one element."""
    hlo = Hlo()
    axes = 16, message((3, 1), (6, [0]), (9, 1), (10, 2), (11, [0]), (12, [0]))
    window = 15, message((1, message((1, 4), (2, 3), (5, 1), (6, 4))))
    operands = hlo.arrays((4, 512, 256), (4, 256, 1024), dtype=F32)
    hlo.add("conv", "convolution", (4, 512, 1024), operands, axes, window, scope="f/dot_general")
    fused = hlo.end_computation()
    hlo.add("fusion.1", "fusion", (), (), (38, [fused]))
    hlo.add("fusion.1.remat", "fusion", (), (), (38, [fused]))
    hlo.end_computation()
    for name in ("copy-done", "while", "all-gather-done"):
        hlo.add(name, name)
    operations = [("copy-done", "copy-done", 0, 100), ("while", "while", 100, 600)]
    names = "fusion.1", "fusion.1", "fusion.1.remat"
    operations += [(name, "convolution fusion", 100 + 200 * i, 200) for i, name in enumerate(names)]
    operations.append(("all-gather-done", "all-gather-done", 700, 300))
    report = cli("report", tpu_profile(tmp_path / "a.xplane.pb", hlo, operations))
    assert (report["trace_flops"], report["dtype"]) == (2 * 2 * 4 * GEMM_FLOPS, "bf16")
    assert report["mfu"] == approx(2 * 4 * GEMM_FLOPS / 1e-3 / 918e12)
    assert report["hfu"] == approx(1.5 * report["mfu"])
    seconds = {part["name"]: part["seconds"] for part in report["waterfall"]}
    assert (seconds["copies"], seconds["comm-all-gather"]) == (approx(200e-6), approx(600e-6))


def test_splash_attention_hides_its_mask(tmp_path, cli):
    hlo = Hlo()
    operands = hlo.arrays((1, 4, 4), dtype=INT8) + hlo.arrays(*[(4, 512, 128)] * 3)
    name = "splash_mha_fwd_residuals.1"
    hlo.add(name, "custom-call", (), operands, (28, "tpu_custom_call"))
    report = cli(
        "report", tpu_profile(tmp_path / "a.xplane.pb", hlo, [(name, "custom-call", 0, 1000)])
    )
    assert report["mfu"] is None
    assert report["mfu_range"] == approx([0, 4 * 4 * 512**2 * 128 / 1e-3 / 918e12])


def test_a_log_folder_gives_its_latest_profile(tmp_path, cli):
    for time, steps in (("2026_03_02_09_00_00", 2), ("2026_03_02_10_00_00", 5)):
        folder = tmp_path / "plugins/profile" / time
        gpu_profile(folder / "host.xplane.pb", one_gemm(), [("gemm", "nvjet")], steps)
        (folder / "host.trace.json.gz").write_bytes(gzip.compress(b'{"traceEvents": []}'))
    report = cli("report", tmp_path)
    assert (report["num_devices"], report["profiled_steps"]) == (1, 5)
    assert "trace-unread" not in report["codes"]


def test_a_file_may_be_compressed_or_renamed(tmp_path, cli):
    data = gpu_profile(tmp_path / "a.xplane.pb", one_gemm(), [("gemm", "nvjet")]).read_bytes()
    for name, saved in (("b.xplane.pb.gz", gzip.compress(data)), ("profile", data)):
        (tmp_path / name).write_bytes(saved)
        assert cli("report", tmp_path / name)["trace_flops"] == 3 * GEMM_FLOPS


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-9], "cut off"),
        (lambda data: b"", "is empty"),
        (lambda data: data.decode(errors="replace").encode(), "damaged XPlane"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "damaged XPlane"),
        (lambda data: message((1, message((2, "/host:CPU")))), "no device operations"),
    ],
)
def test_a_damaged_file_names_its_cause(damage, cause, tmp_path, cli):
    path = gpu_profile(tmp_path / "a.xplane.pb", one_gemm(), [("gemm", "nvjet")])
    path.write_bytes(damage(path.read_bytes()))
    assert cause in cli.error("report", path)


@pytest.mark.parametrize("seed", range(4))
def test_any_changed_bytes_give_a_report_or_an_input_error(seed, tmp_path):
    path = gpu_profile(tmp_path / "a.xplane.pb", one_gemm(), [("gemm", "nvjet"), ("add", "loop")])
    whole, draw, reports = path.read_bytes(), random.Random(seed), 0
    for _ in range(60):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.randrange(256)
        path.write_bytes(data)
        try:
            reports += bool(str(flopsight.report(path, peak_tflops=1000)))
        except flopsight.InputError as error:
            assert "a.xplane.pb" in str(error)
    assert reports
