"""Counting the model that a user gives: by its config reader where that is right, else by a trace.

Importing this does not load torch, and nor does a config that a reader covers.
"""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flopsight.core.errors import InputError, describe_error, needs_extra
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.literals import Recompute
from flopsight.core.measures import ELEMENTS, SEQUENCES, Counts, Span
from flopsight.core.media import Media
from flopsight.core.model import Model
from flopsight.core.workload import Workload
from flopsight.counting.count import count_model
from flopsight.counting.families import MULTIMODAL, as_transformers, read_model
from flopsight.counting.load_config import load_config
from flopsight.counting.media import (
    DEFAULT_TOWER,
    VISION_GAP,
    NeedsOtherInputs,
    is_diffusers,
    tower_gaps,
    with_tower,
    with_two_way_images,
)

if TYPE_CHECKING:
    from flopsight.counting.tracer.inputs import ExampleCall

# Sequence lengths to count at where none is known. The ledger then applies to any length.
_TRACE_LENGTH = 128
_SERVING_LENGTH = 4096
_REMOTE_CODE_NOTE = Code.REMOTE_CODE_IGNORED.info(
    message="The config names custom code (auto_map), which is never run. The count is for the "
    "standard architecture for its model_type.",
    action="If that code differs, load the model yourself and pass it to flopsight.flops.",
)
_HEAD_GAP = "any head or projection on the text model, which its own config does not build"
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "block_size", "n_ctx")


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


class CountableModel:
    """A model as it was given: a config, a name or path for one, or a torch module.

    `model` is its architecture, if a config reader covers it. `sample` holds the measures of the
    last trace, if its input had no tokens. With `media`, even an empty one, inputs other than token
    ids are made up from their sizes, and `counted_media` holds the sizes that the last count took.
    """

    def __init__(self, given: Any, media: Media | None = None) -> None:
        self.media = media
        self.counted_media: Media | None = None
        self.module = given if is_module(given) else None
        self.config: dict[str, Any] = {}
        self.model: Model | None = None
        self.is_megatron = False
        self.sample: Counts | None = None
        if self.module is None:
            self.config, self.name = load_config(given)
            if not is_diffusers(self.config):
                self.model = read_model(self.config, self.name)
            elif media is None:
                raise InputError(
                    f"{self.name} is a diffusers model, which has no tokens. Count a sample with "
                    "`flopsight flops`, and give the rate that follows from it."
                )
        else:
            self._read_module()
        if self.model:
            self.max_len = self.model.max_len
            self.has_decoder = self.model.has_decoder
        else:
            self.max_len = _declared_max_len(self.config)
            self.has_decoder = bool(self.config.get("is_encoder_decoder"))

    def _read_module(self) -> None:
        from flopsight.counting import megatron
        from flopsight.pytorch.wrappers import class_name, find_transformers_model, unwrap

        assert self.module is not None
        transformers_model = find_transformers_model(self.module)
        unwrapped = unwrap(self.module)
        self.name = class_name(transformers_model or unwrapped)
        if megatron_model := megatron.described_model(unwrapped):
            self.model = replace(megatron_model, name=self.name)
            self.is_megatron = True
        elif transformers_model is None:
            config = getattr(unwrapped, "config", None)
            self.config = {key: getattr(config, key, None) for key in _LENGTH_KEYS}
        else:
            self._read_pretrained(transformers_model)

    def _read_pretrained(self, model: Any) -> None:
        # Sharding and users subclass a model; the reader needs the name that transformers gave it.
        bases = type(model).__mro__
        self.name = next(c.__name__ for c in bases if c.__module__.startswith("transformers."))
        self.config = {**load_config(model.config)[0], "architectures": [self.name]}
        if self.name.startswith("Mistral"):
            # Its code puts the window on every layer. A file with this key is built as Ministral.
            self.config.pop("layer_types", None)
        if self.config.get("model_type"):
            self.model = read_model(self.config, self.name)

    def ledger(
        self, workload: Workload, call: "ExampleCall | None" = None, *, partial: bool = False
    ) -> Ledger:
        """The model's count, for the inputs in `call` or else for made-up ones.

        A `partial` module is one pipeline stage, whose config still describes the whole.
        """
        if self.media is None or call is not None:
            ledger = self._count_or_trace(workload, call, partial)
        else:
            ledger = self._ledger_for_sizes(workload, self.media)
        if self.module is None and self.config.get("auto_map"):
            return replace(ledger, findings=(*ledger.findings, _REMOTE_CODE_NOTE))
        return ledger

    def ledger_by_config(self, workload: Workload) -> Ledger | None:
        """What the module's config says of it, with no call of the module or of the user's code.

        Without a reader, transformers' own model for that config is traced. None if there is none.
        """
        from flopsight.counting.matches_config import has_custom_forward

        assert self.module is not None
        if self.model:
            return count_model(self.model, workload)
        if has_custom_forward(self.module):
            return None
        try:
            return CountableModel(self.config).ledger(workload)
        except InputError:
            return None

    def with_bytes(self, ledger: Ledger) -> Ledger:
        """The ledger with the model's memory footprint attached."""
        from flopsight.counting import footprints

        if self.model:
            footprint = footprints.of_model(self.model, ledger.phase == "decode")
        else:
            footprint = footprints.of_trace(ledger, self.config)
        return replace(ledger, footprint=footprint)

    def _ledger_for_sizes(self, workload: Workload, media: Media) -> Ledger:
        if self.model and self.model.patch:
            return self._vit_ledger(workload, media)
        if self.model and self.config["model_type"] not in MULTIMODAL:
            media.allow_only(f"{self.name} takes only text")
        if media.given or self._is_denoiser():
            return self._trace_media(workload, media)
        try:
            return self._count_or_trace(workload)
        except NeedsOtherInputs:
            return self._trace_media(workload, media)

    def _vit_ledger(self, workload: Workload, media: Media) -> Ledger:
        """A ViT's count. The image's size is already in the workload, as a number of tokens."""
        assert self.model
        if media.image_size is None:
            return self._count_or_trace(workload)
        if self.module is not None:
            from flopsight.counting import matches_config

            if not matches_config.is_as_described(self.module, self.model, workload):
                return self._trace_media(workload, media)
        self.counted_media = Media(image_size=media.image_size, images=1)
        return self._count_or_trace(workload)

    def _is_denoiser(self) -> bool:
        if self.module is None:
            return is_diffusers(self.config)
        if "diffusers" not in sys.modules:
            return False
        from flopsight.counting.tracer.media.denoisers import denoiser_class
        from flopsight.pytorch.wrappers import unwrap

        return denoiser_class(unwrap(self.module)) is not None

    def _trace_media(self, workload: Workload, media: Media) -> Ledger:
        """The count of a model that takes images or sound, or of a tower with its text model."""
        if self.module is None and self._is_denoiser():
            needs_extra(f"counting {self.name}", "torch")
        elif self.module is None:
            needs_extra(f"counting {self.name} at these sizes", "torch", "transformers")
        from flopsight.counting.tracer.media.count import count_media

        given = self.config if self.module is None else self.module
        ledger, sample = count_media(given, self.name, workload, media)
        self.counted_media = sample.media
        if sample.tower_gap is None:
            self.sample = {SEQUENCES: 1}
            return ledger
        if not tower_gaps(self.config):
            ledger = replace(ledger, findings=(*ledger.findings, DEFAULT_TOWER))
        text = self._count_or_trace(workload)
        images, image_tokens = sample.media.images, sample.media.tokens
        if self.config["model_type"] == "gemma3" and images and image_tokens:
            text = with_two_way_images(text, images, image_tokens // images)
        return with_tower(text, ledger, sample.tower_gap)

    def _count_or_trace(
        self, workload: Workload, call: "ExampleCall | None" = None, partial: bool = False
    ) -> Ledger:
        """The config reader's count, unless there is no reader or the module differs from it."""
        if self.model is None:
            return self.traced(workload, call)
        if self.module is None:
            return count_model(self.model, workload)
        from flopsight.counting.matches_config import is_as_described, is_plain_call

        config_workload = workload
        if workload.recompute == "none" and workload.phase == "train":
            config_workload = replace(workload, recompute=self._module_recompute())
        is_plain = call is None or is_plain_call(call.kwargs)
        if partial or (is_plain and is_as_described(self.module, self.model, config_workload)):
            return count_model(self.model, config_workload)
        try:
            return self.traced(workload, call)
        except InputError as error:
            if error.__cause__ is None or not self._may_fall_back(workload):
                raise
            gap = (
                "how the module differs from its config, which is counted instead and may give "
                f"more or less: its trace failed with {describe_error(error.__cause__)}"
            )
            ledger = count_model(self.model, config_workload)
            return replace(ledger, gaps=(*ledger.gaps, gap))

    def _module_recompute(self) -> Recompute:
        """The recompute that the module itself is set up for."""
        from flopsight.counting import matches_config, megatron
        from flopsight.pytorch.wrappers import unwrap

        assert self.module is not None
        if self.is_megatron:
            return megatron.recompute(unwrap(self.module))
        return "full" if matches_config.checkpoints_every_layer(self.module) else "none"

    def _may_fall_back(self, workload: Workload) -> bool:
        """Whether the config's count may replace a failed trace. Frozen weights put it far off."""
        assert self.module is not None
        weights = self.module.parameters()
        return workload.phase != "train" or all(weight.requires_grad for weight in weights)

    def traced(self, workload: Workload, call: "ExampleCall | None" = None) -> Ledger:
        """The tracer's count, even where a config reader covers the model."""
        from importlib.util import find_spec

        if self.module is None and not (find_spec("torch") and find_spec("transformers")):
            raise InputError(
                f"{self.name} must be traced, which needs torch and transformers. Install the "
                "`torch` extra, or give --params or the shape."
            )
        from flopsight.counting.tracer import trace

        length = workload.longest or min(self.max_len or _TRACE_LENGTH, _TRACE_LENGTH)
        target = max((span.other for span in workload.spans), default=0) or length
        if self.has_decoder and workload.phase == "decode":
            length, target = target, length
        if self.module is None:
            ledger, call = self._trace_config(workload, length, target)
        else:
            ledger, call = trace.trace_module(
                self.module, self.name, workload, call, length, target
            )
        self.sample = None if call.width else {SEQUENCES: call.rows, ELEMENTS: call.elements}
        return ledger

    def _trace_config(
        self, workload: Workload, length: int, target: int
    ) -> tuple[Ledger, "ExampleCall"]:
        """A multimodal model that will not run on text alone is counted by its text model."""
        from flopsight.counting.tracer.trace import trace_config

        config = as_transformers(self.config)
        try:
            return trace_config(config, self.name, workload, length, target)
        except InputError:
            text = config.get("text_config")
            if not (isinstance(text, dict) and isinstance(text.get("model_type"), str)):
                raise
        ledger, call = trace_config(text, self.name, workload, length, target)
        gaps = [*ledger.gaps, *(tower_gaps(config) or [VISION_GAP])]
        if all(term.group != "head" for term in ledger.terms):
            gaps.append(_HEAD_GAP)
        return replace(ledger, gaps=tuple(gaps)), call


def _declared_max_len(config: dict[str, Any]) -> int | None:
    text_config = config.get("text_config")
    if isinstance(text_config, dict):
        config = {**config, **text_config}
    limits = (config.get(key) for key in _LENGTH_KEYS)
    return next((limit for limit in limits if type(limit) is int and limit > 1), None)


def serving_workloads(source: CountableModel | None) -> tuple[Workload, Workload]:
    """A prefill and a decode workload, whose ledgers then apply to any length."""
    length = _SERVING_LENGTH
    if source and source.max_len:
        length = min(source.max_len, length)
    other = length if source and source.has_decoder else 0
    return (
        Workload(phase="prefill", spans={Span(length, 0, other): 1}),
        Workload(phase="decode", spans={Span(1, length - 1, other): 1}),
    )
