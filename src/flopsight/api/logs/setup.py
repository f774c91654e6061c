"""What a log says of its job's layout and software, in the planner's terms."""

from flopsight.core.layout import JobSetup
from flopsight.planner.frameworks import find_framework
from flopsight.sources.logs.runs import LoggedRun

_TRAINER = JobSetup(framework="transformers")
_COMPILED = JobSetup(framework="pytorch")
# What a job usually is, by the framework that printed its log.
_USUAL_SETUPS = {
    "Megatron-LM": JobSetup(framework="megatron-lm"),
    "Megatron-DeepSpeed": JobSetup(framework="megatron-deepspeed"),
    "Megatron-Bridge": JobSetup(framework="megatron-bridge"),
    "NeMo": JobSetup(framework="megatron-bridge"),
    "GPT-NeoX": JobSetup(framework="megatron-deepspeed"),
    "torchtitan": JobSetup(framework="torchtitan"),
    "nanotron": JobSetup(framework="nanotron"),
    "DeepSpeed": JobSetup(framework="deepspeed"),
    "Hugging Face Trainer": _TRAINER,
    "axolotl": _TRAINER,
    "LLaMA-Factory": _TRAINER,
    "ms-swift": _TRAINER,
    "torchtune": _TRAINER,
    "nanoGPT": _COMPILED,
    "litgpt": _COMPILED,
    "OLMo-core": _COMPILED,
    "modded-nanogpt": _COMPILED._replace(attention="flash3"),
    "nanochat": _COMPILED._replace(attention="flash3"),
    "llm.c": _COMPILED._replace(attention="cudnn", cuda_graphs=True),
}


def logged_setup(logged: LoggedRun) -> JobSetup:
    settings = logged.settings
    common = JobSetup(pp=settings.pp, micro_batch=settings.micro_batch)
    if settings.recompute in ("none", "selective", "full"):
        common = common._replace(recompute=settings.recompute)
    setup = (settings.setup or JobSetup()).with_fallback(common)
    return setup.with_fallback(_USUAL_SETUPS.get(logged.log.framework, JobSetup()))


def stated_by_log(logged: LoggedRun) -> set[str]:
    """The options of a job's size, device and layout whose values the log gives itself."""
    settings, setup = logged.settings, logged_setup(logged)
    has_batch = settings.sequences or settings.tokens or settings.device_sequences
    # Where a framework has no layouts but data parallelism, or prints one, a degree is a change.
    says_layout = setup.tp is not None or not find_framework(setup.framework or "megatron").degrees
    is_stated = {
        "device": settings.device,
        "dtype": settings.dtype,
        "num_devices": settings.devices or logged.median("devices"),
        "seq_len": settings.seq_len,
        "global_batch": has_batch,
        "tokens": has_batch,
        "micro_batch": setup.micro_batch,
        "recompute": setup.recompute,
        "zero": setup.zero is not None,
        **dict.fromkeys(("tp", "pp", "vpp", "cp", "ep"), says_layout),
        **dict.fromkeys(("sequence_parallel", "schedule"), says_layout),
    }
    return {keyword for keyword, value in is_stated.items() if value}
