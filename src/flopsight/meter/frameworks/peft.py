"""What PEFT's adapters change in a call of `generate`. Only attributes are read."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import ref

from flopsight.core.import_hooks import when_imported
from flopsight.pytorch.patching import AfterHook, Patches
from flopsight.pytorch.wrappers import has_base_class

_PREPARE = "prepare_inputs_for_generation"
_PREFIXES = ("PREFIX_TUNING", "CARTRIDGE")


class LearnedPrompt(NamedTuple):
    """The virtual `tokens` that a PEFT model, the `wrapper`, puts before each row.

    A prefix goes straight into the cache. With `has_network`, layers make the tokens at each call.
    """

    wrapper: Any
    tokens: int
    is_prefix: bool
    has_network: bool


def learned_prompt(model: Any) -> LearnedPrompt | None:
    """A generating model's learned prompt, found through the method that PEFT patches into it."""
    wrapper: Any = getattr(vars(model).get(_PREPARE), "__self__", None)
    if not has_base_class(wrapper, "PeftModel"):
        return None
    config = wrapper.active_peft_config
    if not config.is_prompt_learning:
        return None
    has_network = config.peft_type == "P_TUNING" or getattr(config, "prefix_projection", False)
    return LearnedPrompt(
        wrapper=wrapper,
        tokens=config.num_virtual_tokens,
        is_prefix=config.peft_type in _PREFIXES,
        has_network=has_network and not config.inference_mode,
    )


def on_prompted_pass(patches: Patches, before: Callable[[Any, Any], AfterHook]) -> None:
    """PEFT binds the model's own method when it wraps the model, so a hook on that is missed."""

    def hook(module: Any) -> None:
        patches.listen(module.PeftModelForCausalLM, _PREPARE, before)
        patches.listen(module.PeftModelForSeq2SeqLM, _PREPARE, before)

    when_imported("peft.peft_model", hook)


class AdapterWatch:
    """Tells the states of one model's adapters apart. Its modules are walked only for new ones."""

    def __init__(self) -> None:
        # The configs are held, since a freed one's id may be given to the next.
        self._loaded: dict[str, Any] = {}
        self._settings: dict[str, str] = {}
        self._layers: list[ref[Any]] = []

    def state(self, model: Any) -> Hashable:
        """Equal for two calls that run the same adapters."""
        configs = vars(model).get("peft_config") or {}
        is_unchanged = configs.keys() == self._loaded.keys() and all(
            config is self._loaded[name] for name, config in configs.items()
        )
        if not is_unchanged:
            self._loaded = dict(configs)
            self._settings = {name: repr(config) for name, config in configs.items()}
            parts = model.modules()
            self._layers = [ref(part) for part in parts if has_base_class(part, "BaseTunerLayer")]
        layers = [layer for each in self._layers if (layer := each()) is not None]
        running = frozenset(name for layer in layers for name in _running_adapters(layer))
        # A name may be loaded again with another rank.
        return frozenset((name, self._settings.get(name)) for name in running)


def _running_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    for hook in layer._forward_pre_hooks.values():
        # `adapter_names=` gives each row its own.
        if names := getattr(hook, "keywords", {}).get("adapter_names"):
            return list(names)
    return list(layer.active_adapters)
