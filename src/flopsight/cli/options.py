"""Options that mean the same in every command, and printing a result."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from pathlib import Path

from flopsight.core.errors import InputError
from flopsight.reports.result import Result


def add_model(parser: ArgumentParser, *, window: bool = True) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", help="a config file, its folder, a Hub id or a built-in name")
    add("--params", metavar="N", help="parameters, embeddings included: 70.6B")
    add("--active-params", metavar="N", help="those that a token visits, for an MoE")
    add("--layers", metavar="L")
    add("--heads", metavar="H", help="query heads")
    add("--head-dim", metavar="Q", help="the width of a head")
    add = parser.add_argument_group(
        "whole shape", "With --layers and --heads, these stand in for a config."
    ).add_argument
    add("--hidden", metavar="N", help="the model's width")
    add("--ffn", metavar="N", help="the width of the MLP, or of one expert")
    add("--vocab", metavar="N")
    add("--kv-heads", metavar="N", help="default: --heads")
    add("--mlp", metavar="gated|plain", help="three matrices (default) or two")
    add("--tied", action="store_true", help="the head shares the embedding")
    if window:
        add("--window", metavar="N", help="a sliding window on every layer")
    add("--experts", metavar="N")
    add("--top-k", metavar="N", help="experts that a token visits")


def add_workload(parser: ArgumentParser, phase: str = "train") -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--seq-len", metavar="T", help="tokens in a sequence: 2048, 8k")
    add("--phase", metavar="train|prefill|decode", help=f"default: {phase}")
    add("--context", metavar="N", help="prefill: tokens already cached; decode: tokens seen")
    add("--lengths", metavar="N", nargs="+", help="a batch's real lengths: 700 4x1024")
    add("--packed", action="store_true", help="--lengths share rows, and are not padded")
    add("--target-len", metavar="N", help="an encoder-decoder's target (default: --seq-len)")
    add("--all-logits", action="store_true", help="prefill applies the head to every token")
    add("--recompute", metavar="none|selective|full", help="activation checkpointing, for HFU")
    add("--lora-rank", metavar="R", help="train adapters, and freeze the rest")
    add("--lora-targets", metavar="NAME", nargs="+", help="q_proj v_proj (default: all-linear)")
    add("--frozen-layers", metavar="N", help="the embedding and first N layers do not train")
    add("--mtp", action="store_true", help="count multi-token prediction")
    add("--component-dtype", metavar="GROUP=DTYPE", nargs="+", help="experts=fp8")


def add_media(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("images, video and sound").add_argument
    add("--image-size", metavar="N|HxW", help="of an image or a frame, in pixels: 896, 480x832")
    add("--images", metavar="N", help="images or tiles in each sequence (default: 1 with a size)")
    add("--frames", metavar="N", help="frames of one video")
    add("--audio-seconds", metavar="S", help="the length of one clip of sound")
    add("--vae-factor", metavar="N", help="a diffusion model's pixels to a latent, on one side")


def add_device(parser: ArgumentParser, *, devices_file: bool = True) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--device", metavar="NAME", help="h100, mi300x, cpu, local; see `flopsight devices`")
    add("--dtype", help="what the matmuls run in: bf16, fp16, fp8, tf32, fp32")
    add("--peak-tflops", metavar="X", help="the dense peak of one device, if not the catalogue's")
    if devices_file:
        add_devices_file(parser)


def add_bench(parser: ArgumentParser) -> None:
    about = "what `flopsight bench` saved, to use its rates"
    parser.add_argument("--bench", metavar="FILE", action="append", help=about)


def add_bytes(parser: ArgumentParser, *, tp: bool = True) -> None:
    add = parser.add_argument_group("inference").add_argument
    if tp:
        add("--tp", metavar="N", help="devices that share one copy of the model (default: all)")
    add("--weight-dtype", metavar="DTYPE", help="as stored: fp8, int4, or bits (default: --dtype)")
    add("--kv-dtype", metavar="DTYPE", help="of the cache (default: 16 bits)")
    add("--bandwidth-gbs", metavar="X", help="of one device's memory, if not the catalogue's")


def add_layout(parser: ArgumentParser, *names: str) -> None:
    add = parser.add_argument_group("ranks", "Where no device mesh shows the layout.").add_argument
    kinds = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
    for name in names or kinds:
        add(f"--{name}", metavar="N", help=f"the degree of {kinds[name]} parallelism")


def add_devices_file(parser: ArgumentParser) -> None:
    parser.add_argument("--devices-file", metavar="FILE", help="your own devices, in CSV or JSON")


def add_convention(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--convention",
        metavar="NAME",
        help="exact, unmasked, 6nd, palm, or a framework's: megatron, torchtitan@2025-03, ...",
    )


def add_json(parser: _ActionsContainer) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def add_html(parser: ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", type=PageFile, help="also write one page")


class PageFile:
    """It is tried before any work, and no other file than such a page is ever replaced."""

    def __init__(self, name: str) -> None:
        if name == "-":
            raise ArgumentTypeError("give the name of a file")
        self._path = Path(name).expanduser()
        try:
            was_there = self._path.exists()
            with self._path.open("ab+") as file:
                file.seek(0)
                head = file.read(256)
            if not was_there:
                self._path.unlink()
        except OSError as error:
            raise ArgumentTypeError(f"cannot write {name}: {error.strerror}") from None
        if head and b'name="generator" content="flopsight"' not in head:
            raise ArgumentTypeError(f"{name} exists, and is no page of flopsight's to replace")

    def write(self, result: Result) -> None:
        try:
            self._path.write_text(result.to_html(), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}.") from None


def add_evidence(parser: ArgumentParser) -> None:
    """What `report` and `compare` share."""
    add = parser.add_argument_group("the job", "Where the evidence does not say it.").add_argument
    add("-n", "--num-devices", metavar="N", help="of the whole job")
    add("--tokens", metavar="N", help="in one step, over all ranks")
    add("--global-batch", "--batch", metavar="N", help="sequences in one step, over all ranks")
    add_device(parser)
    add_bench(parser)
    add = parser.add_argument_group("logs").add_argument
    add("--columns", metavar="ROLE=NAME", nargs="+", action="extend", help="step_time=Value")
    add("--run", metavar="N", help="of a log that holds several (default: the latest)")
    add("--step-time", metavar="SECONDS", help="if the log has no times")
    add = parser.add_argument_group("ceiling", "What no kernel could pass.").add_argument
    add("--sustained-tflops", metavar="X", help="the rate that large matmuls hold")
    add("--clock-mhz", metavar="MHZ", help="the clock that the device holds")
    add("--rated-clock-mhz", metavar="MHZ", help="the peak's clock, if not the catalogue's")
    add = parser.add_argument_group("traces").add_argument
    add("--window", metavar="steps|all", help="default: steps (a number is a sliding window)")
    add("--steps", metavar="N", help="in the window, if the trace marks none")
    add("--micro-batches", metavar="M", help="in one step of a pipeline, for the theory")
    add("--kernels-file", metavar="FILE", help="your own kernel classes, in CSV")
    add("-j", "--jobs", metavar="N", help="processes that read (default: the cores, up to 8)")
    add("--dask", metavar="ADDRESS", help="read on this Dask scheduler's workers")
    add_model(parser, window=False)
    add_workload(parser)
    add_layout(parser, "tp", "pp")
    add_bytes(parser, tp=False)
    add_convention(parser)
    add_html(parser)
    output = parser.add_mutually_exclusive_group()
    add_json(output)
    output.add_argument("--markdown", action="store_true", help="print it for a pull request")


def emit(
    result: Result, as_json: bool, markdown: bool = False, html: PageFile | None = None
) -> int:
    """Returns the exit status."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif markdown:
        print(result.to_markdown())
    else:
        from flopsight.reports.text import show

        show(result)
    if html:
        html.write(result)
    gate = getattr(result, "gate", None)
    return 1 if gate and not gate.passed else 0
