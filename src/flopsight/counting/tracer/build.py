"""A transformers model from a config, by transformers' own classes and no one else's code."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from flopsight.core.errors import InputError, suggest
from flopsight.counting.config import MAX_LAYERS
from flopsight.counting.tracer.clone import prefer_visible_kernels
from flopsight.counting.tracer.values import Untraceable

# Keys by which a config can name code or kernels to fetch, or layers that hide their shapes.
_UNSAFE = frozenset(
    (
        "auto_map",
        "custom_pipelines",
        "quantization_config",
        "trust_remote_code",
        *(
            f"{private}{kind}_implementation{suffix}"
            for private in ("", "_")
            for kind in ("attn", "experts")
            for suffix in ("", "_internal")
        ),
    )
)
_CAUSAL, _SEQ2SEQ, _MASKED = "FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_"
_MULTIMODAL = ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_MULTIMODAL_LM_")
# The last is the model without a head.
_OTHER_TASKS = (
    _SEQ2SEQ,
    "FOR_SPEECH_SEQ_2_SEQ_",
    "FOR_CTC_",
    _MASKED,
    "FOR_IMAGE_CLASSIFICATION_",
    "FOR_VIDEO_CLASSIFICATION_",
    "FOR_AUDIO_CLASSIFICATION_",
    "",
)


def safe(data: Any, name: str) -> Any:
    """A config without the keys that could run code."""
    if not isinstance(data, Mapping):
        return data
    for key, size in data.items():
        if str(key).endswith(("layers", "layer")) and type(size) is int and size > MAX_LAYERS:
            raise InputError(f"{name}: {key} is over the limit of {MAX_LAYERS:,} layers.")
    return {key: safe(item, name) for key, item in data.items() if key not in _UNSAFE}


@contextmanager
def quiet() -> Iterator[None]:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def offline() -> Iterator[None]:
    """Some models load a kernel from the Hub, or another config, as they are built or run."""
    from huggingface_hub import constants
    from transformers import integrations

    def refuse(*_: Any, **__: Any) -> None:
        raise Untraceable("it loads a kernel from the Hub, which is remote code")

    loader = getattr(integrations, "hub_kernels", None)
    with ExitStack() as stack:
        stack.enter_context(patch.object(constants, "HF_HUB_OFFLINE", True))
        for name in ("get_kernel_hub", "get_kernel"):
            if hasattr(loader, name):
                stack.enter_context(patch.object(loader, name, refuse))
        yield


def resolve(data: Mapping[str, Any], name: str) -> tuple[Any, Any]:
    """The model's class, and its config as an object."""
    import transformers

    model_type = data["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name}: neither flopsight nor transformers {transformers.__version__} knows the "
            f"model_type {model_type[:60]!r}, and a model's own code is never run."
            f"{suggest(model_type, transformers.CONFIG_MAPPING.keys())} Pass the built module to "
            "flopsight.flops, or give --params or the shape."
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(safe(data, name))
    named = next(iter(data.get("architectures") or ()), None)
    kind: Any = getattr(transformers, named, None) if isinstance(named, str) else None
    if getattr(kind, "config_class", None) is not type(config):
        kind = _usual_class(config)
        if kind is None:
            raise InputError(f"{name}: transformers has no model for {model_type} by itself.")
    parts = (config, *vars(config).values())
    return kind, next((part for part in parts if type(part) is kind.config_class), config)


def _usual_class(config: Any) -> Any:
    """The class for a config that names none: the family's model with its usual head."""
    import transformers

    tasks: tuple[str, ...] = (_CAUSAL, *_OTHER_TASKS)
    # BERT and BART have causal forms too, which a config must ask for.
    usual = config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if usual and not getattr(config, "is_decoder", False):
        tasks = (*_OTHER_TASKS, _CAUSAL)
    # CLIP is also listed as a classifier, which is its vision half alone.
    if type(config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING:
        tasks = ("FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_",)
    for task in (*_MULTIMODAL, *tasks):
        mapping: Any = getattr(transformers, f"MODEL_{task}MAPPING", ())
        if type(config) in mapping:
            kind = mapping[type(config)]
            return kind[0] if isinstance(kind, tuple) else kind
    return None


def in_dtype(dtype: object) -> dict[str, Any]:
    """The keyword has another name since transformers 4.56."""
    import transformers

    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    return {"dtype" if version >= (4, 56) else "torch_dtype": dtype}


def build(kind: Any, config: Any, untied: bool) -> Any:
    with torch.device("meta"):
        module = kind._from_config(config, attn_implementation="eager", **in_dtype(torch.float32))
    for part in module.modules():
        if hasattr(part, "config"):
            prefer_visible_kernels(part.config, meta=True)
    return with_own_head(module) if untied else module


def with_own_head(module: Any) -> Any:
    """T5 is always built tied, and comes apart when a checkpoint with its own head is loaded."""
    head = module.get_output_embeddings()
    if isinstance(head, torch.nn.Linear):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return module
