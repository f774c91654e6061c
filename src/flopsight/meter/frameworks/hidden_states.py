"""The input of a later pipeline stage, which is given no token ids."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HiddenStates:
    """Stands for `inputs_embeds` of this `shape`: [rows, positions, width]."""

    shape: tuple[int, int, int]
