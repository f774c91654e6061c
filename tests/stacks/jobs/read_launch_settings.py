"""Gives a folder's settings.json to one framework's config, and saves what that made of them."""

import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace


def read_torchtitan(text):
    from train_torchtitan import run_on_the_cpu

    run_on_the_cpu()
    from torchtitan.config.configs import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import pipeline_parallel

    config = SimpleNamespace(parallelism=ParallelismConfig(), training=TrainingConfig())
    # These have slots, so a name that torchtitan lacks raises.
    exec("\n".join(line for line in text.splitlines() if "remat" not in line), {"config": config})
    parallelism = config.parallelism
    context = SimpleNamespace(pp=parallelism.pipeline_parallel_degree)
    model = SimpleNamespace(layers=range(80))
    sizes = pipeline_parallel._get_pipeline_metadata(context, parallelism, model)
    given = parallelism.pipeline_parallel_module_fqns_per_model_part
    return given or pipeline_parallel._generate_llm_fqn_per_model_part(*sizes)


def read_megatron(text):
    from megatron.core.transformer import transformer_config
    from megatron.core.transformer.transformer_config import TransformerConfig

    # Transformer Engine needs CUDA, and the config only asks for its version.
    transformer_config.is_te_min_version = lambda *_: True
    flags = {}
    for word in shlex.split(text.replace("\\\n", " ")):
        if word.startswith("--"):
            values = flags[word[2:].replace("-", "_")] = []
        else:
            values.append(int(word) if word.isdigit() else word)
    flags["fp8"] = flags.get("fp8_format", [None])
    flags["virtual_pipeline_model_parallel_size"] = flags.get(
        "num_virtual_stages_per_pipeline_rank", [None]
    )
    fields = {
        name: values if name == "recompute_modules" else (*values, True)[0]
        for name, values in flags.items()
        if name in TransformerConfig.__dataclass_fields__
    }
    experts = {"num_moe_experts": 8} if "expert_model_parallel_size" in flags else {}
    config = TransformerConfig(
        num_layers=32 if experts else 80,
        hidden_size=4096,
        num_attention_heads=32,
        add_bias_linear=False,
        pipeline_dtype="bf16",
        **experts,
        **fields,
    )
    return {
        "tp": config.tensor_model_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "vpp": config.virtual_pipeline_model_parallel_size or 1,
        "ep": config.expert_model_parallel_size,
    }


def read_deepspeed(text):
    from deepspeed.runtime.config import DeepSpeedConfig

    config = DeepSpeedConfig(json.loads(text))
    return {
        "zero": int(config.zero_optimization_stage),
        "micro_batch": config.train_micro_batch_size_per_gpu,
        "passes": config.gradient_accumulation_steps,
    }


READERS = {"torchtitan": read_torchtitan, "megatron-lm": read_megatron, "deepspeed": read_deepspeed}

if __name__ == "__main__":
    read, folder = READERS[sys.argv[1]], Path(sys.argv[2])
    settings = json.loads((folder / "settings.json").read_text())
    (folder / "read.json").write_text(json.dumps([read(text) for text in settings]))
