"""The peak of a job by the dtypes of its matmuls, with the datasheets' dense rates."""

import pytest
import torch
from pytest import approx
from support.metering import ROWS, descend, linear, metered, mlp, sgd
from torch import nn

import flopsight

H100 = {"fp32": 67e12, "tf32": 494.7e12, "bf16": 989.4e12, "fp8": 1978.9e12}


def report(model, inputs, device="h100", out=None, **options):
    with metered(out, {"peak_tflops": None, "device": device, **options}) as job:
        optimizer = sgd(model)
        for _ in range(8):
            descend(optimizer, model(inputs))
    return job.report


def blend(**flops):
    return sum(flops.values()) / sum(amount / H100[dtype] for dtype, amount in flops.items())


class Routed(nn.Module):
    """A bf16 body, and a small router that autocast keeps in fp32."""

    def __init__(self):
        super().__init__()
        self.body = mlp(256, 256, 256).bfloat16()
        self.router = mlp(256, 2)

    def forward(self, inputs):
        hidden = self.body(inputs)
        with torch.autocast("cpu", enabled=False):
            return self.router(hidden.float())


ROUTED_INPUTS = torch.ones(ROWS, 256).bfloat16()
ROUTED_PEAK = blend(bf16=linear(256, 256, 2) + linear(256, 256), fp32=linear(256, 2))


def test_an_fp32_router_takes_its_own_share_of_the_peak():
    found = report(Routed(), ROUTED_INPUTS)
    assert (found.dtype, found.peak_basis) == ("bf16+fp32", "blended")
    assert found.peak_flops_per_s == approx(ROUTED_PEAK, rel=1e-4)


def test_a_dtype_or_a_peak_that_the_user_gives_is_not_blended(tmp_path):
    assert report(Routed(), ROUTED_INPUTS, dtype="bf16").peak_flops_per_s == approx(H100["bf16"])
    assert report(Routed(), ROUTED_INPUTS, peak_tflops=100).peak_flops_per_s == 100e12

    report(Routed(), ROUTED_INPUTS, "a100", out=tmp_path)
    assert flopsight.report(tmp_path, dtype="bf16").peak_flops_per_s == 312e12
    assert flopsight.report(tmp_path, device="h100").peak_flops_per_s == approx(ROUTED_PEAK, 1e-4)


@pytest.mark.parametrize(
    ("device", "allows_tf32", "tflops"),
    [("a100", True, 156), ("a100", False, 19.5), ("v100", True, 15.7), ("t4", True, 8.1)],
)
def test_convolutions_use_tf32_where_torch_and_the_card_allow(device, allows_tf32, tflops):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32):
        found = report(nn.Conv2d(3, 8, 3), torch.ones(2, 3, 8, 8), device)
    assert found.peak_flops_per_s == approx(tflops * 1e12, rel=0.01)


def test_a_linear_head_stays_in_fp32_beside_tf32_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), mlp(8 * 36, 10))
    convolution = linear(27, 8, passes=2, rows=ROWS * 36)
    found = report(model, torch.ones(ROWS, 3, 8, 8))
    assert found.peak_flops_per_s == approx(blend(tf32=convolution, fp32=linear(288, 10)), 1e-4)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("Float8Linear", 4500),
        ("Float8BlockwiseLinear", 4500),
        ("MXFP8Linear", 4500),
        ("NVFP4Linear", 9000),
        ("NVFP4GroupedLinear", 9000),
        ("MXFP8ColumnParallelLinear", 4500),
        ("MXFP8DistMoeRoutedExperts", 4500),
        ("Float8WeightOnlyLinear", 2250),
        ("MXFakeQuantizedLinear", 2250),
    ],
)
def test_torchaos_layers_are_known_by_their_class(name, tflops):
    layer = type(name, (nn.Linear,), {})(32, 32, dtype=torch.bfloat16)
    found = report(nn.Sequential(layer), torch.ones(ROWS, 32).bfloat16(), "b200")
    assert found.peak_flops_per_s == tflops * 1e12


@pytest.mark.parametrize(
    ("is_on", "recipe", "tflops"),
    [(True, "DelayedScaling", 4500), (True, "NVFP4BlockScaling", 9000), (False, "None", 2250)],
)
def test_transformer_engines_layers_are_known_by_their_recipe(is_on, recipe, tflops):
    layer = nn.Linear(32, 32, dtype=torch.bfloat16)
    layer.fp8, layer.fp8_meta = is_on, {"recipe": type(recipe, (), {})()}
    found = report(nn.Sequential(layer), torch.ones(ROWS, 32).bfloat16(), "b200")
    assert found.peak_flops_per_s == tflops * 1e12


class FrozenFp8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.ones(64, 32).to(torch.float8_e4m3fn))
        self.head = mlp(64, 16).bfloat16()

    def forward(self, inputs):
        one = torch.ones(())
        narrow = inputs.to(torch.float8_e4m3fn)
        return self.head(
            torch._scaled_mm(narrow, self.weight.t(), one, one, out_dtype=torch.bfloat16)
        )


def test_a_scaled_matmul_is_fp8_in_any_layer():
    found = report(FrozenFp8(), torch.ones(ROWS, 32))
    expected = blend(fp8=linear(32, 64, passes=1), bf16=linear(64, 16, passes=2))
    assert found.peak_flops_per_s == approx(expected, rel=1e-4)
