"""Options that mean the same in every command, and printing a result."""

import json
import sys
from argparse import ArgumentParser

from flopsight.core.result import Result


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


def add_workload(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--seq-len", metavar="T", help="tokens in a sequence: 2048, 8k")
    add("--phase", metavar="train|prefill|decode", help="default: train")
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


def add_device(parser: ArgumentParser, *, devices_file: bool = True) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--device", metavar="NAME", help="h100, mi300x, cpu, local; see `flopsight devices`")
    add("--dtype", help="what the matmuls run in: bf16, fp16, fp8, tf32, fp32")
    add("--peak-tflops", metavar="X", help="the dense peak of one device, if not the catalogue's")
    if devices_file:
        add_devices_file(parser)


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


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def emit(result: Result, as_json: bool) -> int:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        from flopsight.render.text import show

        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")
        show(result)
    return 0
