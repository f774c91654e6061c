"""Recognising attention among an observed call's operators, and reading its masks.

A fused kernel names itself. Attention that is written out is a batched matmul that makes scores, a
softmax over them, and a second batched matmul.
"""

from math import prod
from typing import Any

import torch

from flopsight.meter.kernels import flash_attention
from flopsight.meter.kernels.work import DocumentOffsets
from flopsight.meter.live.calls import ForwardMatmul, ModelCall
from flopsight.meter.live.observation import masks
from flopsight.meter.live.padding import real_keys
from flopsight.pytorch import patching


class AttentionReader:
    """Gives each matmul of attention its queries, its keys and the pairs that its mask allows.

    `real_tokens` marks the positions of the latest call's batch that are not padding.
    """

    def __init__(self) -> None:
        self.real_tokens: torch.Tensor | None = None
        self._latest_call: ModelCall | None = None
        # Batched matmuls whose results may be attention scores, by the shape of the result.
        self._scores: dict[tuple[int, int, int], ForwardMatmul] = {}

    def begin_call(self, call: ModelCall | None, real_tokens: torch.Tensor | None = None) -> None:
        self._latest_call, self.real_tokens = call, real_tokens
        self._scores.clear()

    def reads_masks(self) -> bool:
        call = self._latest_call
        return bool(call and not call.kind.decodes and not patching.is_capturing_cuda_graph())

    def note_fused_kernel(
        self, call: ModelCall, forward: ForwardMatmul, arguments: dict[str, Any]
    ) -> None:
        forward.queries, forward.keys = forward.matmul.rows, forward.matmul.columns
        mask = arguments.get("attn_mask", arguments.get("attn_bias"))
        if mask is not None:
            self._read_mask(call, forward, mask)
        elif forward.matmul.is_packed:
            documents = flash_attention.forward_work(arguments).documents
            assert documents is not None
            self.read_documents(forward, documents)

    def read_documents(self, forward: ForwardMatmul, documents: DocumentOffsets) -> None:
        observation = self._latest_call.observation if self._latest_call else None
        if observation and self.reads_masks():
            with patching.unrecorded():
                forward.allowed = masks.read_documents(forward.matmul, documents)
            observation.masks.append(forward.allowed)

    def note_softmax(self, call: ModelCall, scores: torch.Tensor, dim: int) -> None:
        if scores.is_nested or scores.ndim < 3 or dim not in (-1, scores.ndim - 1):
            return
        matrices, queries, keys = prod(scores.shape[:-2]), scores.shape[-2], scores.shape[-1]
        # An attention sink is one more column.
        for shape in ((matrices, queries, keys), (matrices, queries, keys - 1)):
            if forward := self._scores.get(shape):
                forward.queries, forward.keys = shape[1:]
                self._read_mask(call, forward, scores)
                return

    def note_batched_matmul(
        self, call: ModelCall, forward: ForwardMatmul, arguments: dict[str, Any]
    ) -> None:
        matmul = forward.matmul
        model = call.kind.model
        shape_of_scores = matmul.batch, matmul.rows, matmul.inner
        scores = self._scores.get(shape_of_scores)
        is_weight = model and (matmul.batch, *matmul.weight_shape) in model.stacked_shapes
        # Inductor gives a place for each result, and has fused the softmax between the two.
        if scores and not scores.keys and "out" in arguments and not is_weight:
            scores.queries, scores.keys = matmul.rows, matmul.inner
            self._read_mask(call, scores, arguments.get("batch1", arguments["self"]), True)
        if scores and scores.keys:
            forward.queries, forward.keys = scores.queries, scores.keys
            forward.allowed = scores.allowed
            del self._scores[shape_of_scores]
        else:
            self._scores[matmul.batch, matmul.rows, matmul.columns] = forward

    def _read_mask(
        self,
        call: ModelCall,
        forward: ForwardMatmul,
        tensor: torch.Tensor,
        is_probability: bool = False,
    ) -> None:
        if call.observation is None or not (self.reads_masks() and tensor.numel()):
            return
        rows = call.batch.rows if call.batch and call.batch.width else 0
        with patching.unrecorded():
            if is_probability:
                forward.allowed = masks.read_probabilities(tensor, rows, self.real_tokens)
            else:
                queries, keys = forward.queries, forward.keys
                forward.allowed = masks.read_scores(tensor, queries, keys, rows, self.real_tokens)
            call.observation.masks.append(forward.allowed)
            if call.observation.argument_copies is not None:
                counts = real_keys.count_keys(tensor, forward.queries, forward.keys, is_probability)
                forward.allowed.key_counts = counts
                call.observation.masks.append(counts)
