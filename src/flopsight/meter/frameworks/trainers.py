"""What training frameworks and inference engines say about a call, by the functions around it."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from flopsight.core.import_hooks import when_imported
from flopsight.pytorch.patching import AfterHook, Patches

# The hooks of Hugging Face's Trainer and of Lightning.
_TRAINING_HOOK = "training_step"
_EVALUATION_HOOKS = frozenset(
    ("evaluation_loop", "prediction_step", "validation_step", "test_step", "predict_step")
)
# Module, class and methods. A client waits for a server, while an engine uses the job's devices.
_ROLLOUT_CLIENTS = (
    ("trl.generation.vllm_client", "VLLMClient", ("generate", "chat")),
    ("trl.extras.vllm_client", "VLLMClient", ("generate", "chat")),
)
_ROLLOUT_ENGINES = (
    ("vllm.entrypoints.llm", "LLM", ("generate", "chat")),
    ("sglang.srt.entrypoints.engine", "Engine", ("generate",)),
)


def in_training_step() -> bool | None:
    """Whether the running code is in a training step or an evaluation. None if neither shows."""
    frame: FrameType | None = sys._getframe()
    found = None
    while frame:
        name = frame.f_code.co_name
        if name == _TRAINING_HOOK:
            return True
        if name in _EVALUATION_HOOKS:
            found = False
        frame = frame.f_back
    return found


def on_generate(patches: Patches, before: Callable[[Any, Any], AfterHook]) -> None:
    def hook(module: Any) -> None:
        patches.listen(module.GenerationMixin, "generate", before)

    when_imported("transformers.generation.utils", hook)


def on_engine_rollouts(patches: Patches, before: Callable[[bool], AfterHook]) -> None:
    """`before(on_own_devices)` is told of each request to an inference engine."""

    def hook(name: str, methods: tuple[str, ...], on_own_devices: bool, module: Any) -> None:
        for method in methods:
            patches.listen(getattr(module, name, None), method, lambda *_: before(on_own_devices))

    for table, on_own_devices in ((_ROLLOUT_CLIENTS, False), (_ROLLOUT_ENGINES, True)):
        for home, name, methods in table:
            when_imported(home, partial(hook, name, methods, on_own_devices))
