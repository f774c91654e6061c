"""Which matmuls of a call work on another input than its tokens: an image, or a second text.

Sizes can meet by chance, as when an image has as many patches as a text has tokens. So a layer that
has once been seen to work on something else is remembered as such on its model.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from flopsight.meter.live.calls import ForwardMatmul, ModelCall
from flopsight.meter.live.cost import towers
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.tokens import CallTokens

_MOST_ATTENTION_SITES_OF_A_SUBMODULE = 8


class OtherInputs:
    """The memory of one model, for calls with the arguments of one call."""

    def __init__(self, model: LiveModel, call: ModelCall) -> None:
        self._model = model
        self._sites = model.sites_without_tokens[call.kind.argument_names]

    @classmethod
    def find(cls, model: LiveModel, call: ModelCall, tokens: CallTokens) -> "OtherInputs | None":
        """None unless this call, or an earlier one like it, had an input not along the tokens.

        One batch's length may equal a size of that input by chance, such as its mel bins. Only the
        submodules that were given such an input show it then.
        """
        if not tokens.rows:
            return None
        widths = (tokens.width, tokens.target_width, tokens.width + tokens.cached)
        shapes = [size for size in call.sizes if isinstance(size, tuple) and len(size) > 1]
        inputs = call.kind.argument_names, tuple(map(len, shapes))
        if any(not set(widths).intersection(shape) or len(shape) > 3 for shape in shapes):
            model.inputs_beyond_tokens.add(inputs)
        return cls(model, call) if inputs in model.inputs_beyond_tokens else None

    def mark_towers(
        self, candidate_paths: Mapping[ForwardMatmul, Sequence[str]], tokens: CallTokens
    ) -> None:
        """Remember this call's towers, and mark the matmuls of all that are known.

        `candidate_paths` are the submodules in which each matmul may have run.
        """
        without_tokens = self._model.paths_without_tokens
        embedding = self._model.token_embedding_path
        for forward, paths in candidate_paths.items():
            if forward.path and (
                forward.inside_tower or _attends_to_something_else(forward, tokens)
            ):
                without_tokens.add(forward.path)
            is_named = all(towers.is_named_as_tower(path, embedding) for path in paths)
            if is_named or paths[-1] in without_tokens:
                forward.inside_tower = True

    def mark_cross_attention(self, matmuls: Sequence[ForwardMatmul], tokens: CallTokens) -> None:
        """Its queries or its keys are another input's, even where the two are equally long."""
        if tokens.cached or tokens.slices > 1 or tokens.target_width:
            return
        # A submodule may attend several times, to the tokens and then to the other input.
        earlier: Counter[str] = Counter()
        for forward in matmuls:
            if not (forward.keys and forward.path) or forward.matmul.is_packed:
                continue
            site = forward.path, earlier[forward.path]
            earlier[forward.path] += 1
            if earlier[forward.path] > _MOST_ATTENTION_SITES_OF_A_SUBMODULE:
                continue
            if not self.record_fit((*site, "queries"), forward.queries == tokens.width):
                forward.has_other_queries = True
            if not self.record_fit((*site, "keys"), forward.keys == tokens.width):
                forward.has_other_keys = True

    def record_fit(self, site: tuple[object, ...], fits_now: bool) -> bool:
        """Note whether a matmul's size fits the tokens. Returns whether it always has."""
        if not fits_now:
            self._sites.add(site)
        return site not in self._sites


def _attends_to_something_else(forward: ForwardMatmul, tokens: CallTokens) -> bool:
    """Whether it is self-attention over a sequence that is not as long as the tokens'."""
    if forward.matmul.is_packed or tokens.cached or tokens.slices > 1:
        return False
    is_self_attention = forward.queries == forward.keys > 0
    return is_self_attention and forward.queries not in (tokens.width, tokens.target_width)
