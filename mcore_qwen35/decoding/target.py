"""One stage of the target model: its layers over their caches, and on the last, the verdict on the drafts."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor

from mcore_qwen35.config.decoding import Sampling
from mcore_qwen35.decoding.sampling import draw_tokens
from mcore_qwen35.decoding.scheduler import Request
from mcore_qwen35.errors import RunError
from mcore_qwen35.layout.placement import HIDDEN, layer_output
from mcore_qwen35.model.cached.batch import Batch
from mcore_qwen35.model.cached.layers import CachedLayer
from mcore_qwen35.model.cached.rounds import Round, Verdict
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.vision.decoding import Tower


class TargetStage:
    def __init__(self, stage: ModelChunk, slots: int, device: torch.device, requests: Sequence[Request]) -> None:
        self._tower = Tower(stage.vision, [request.images for request in requests]) if stage.plan.has_vision else None
        self._stage, self._device = stage, device
        self._layers = [CachedLayer(layer, slots) for layer in stage.decoder.layers]

    def __call__(self, work: Round, received: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns what the stage received, with what it adds or replaces."""
        stage, states = self._stage, {name: tensor.to(self._device) for name, tensor in received.items()}
        batch = Batch(work.blocks, work.group, stage.architecture, self._device)
        if stage.plan.embeds_input:
            states[HIDDEN] = stage.embedding(torch.tensor([work.tokens], device=self._device), None)
        if self._tower:
            states |= self._tower(work, states[HIDDEN])
        for index, layer in zip(stage.plan.layers, self._layers, strict=True):
            layer.mixer.settle(work)
            states[HIDDEN] = layer(states[HIDDEN], batch)
            if index in stage.plan.taps:
                states[layer_output(index)] = states[HIDDEN]
        if stage.plan.has_final_norm:
            states[HIDDEN] = stage.decoder.final_layernorm(states[HIDDEN])
        return states

    def verify(self, work: Round, hidden: Tensor, sampling: Sampling) -> list[Verdict]:
        """Does rejection sampling, for drafts that are their drafter's likeliest tokens.

        A draft x is accepted with the target's probability p(x), and otherwise gives way to a token drawn from p
        without x. Drawing from p and comparing does just that, and makes the output the same as with no drafts.
        """
        if not work.draws:
            return []
        rows = [draw.at + ahead for draw in work.draws for ahead in range(1 + len(draw.drafts))]
        logits = self._stage.output_layer.logits(hidden[rows, 0], self._stage.output_weight, gathered=True).float()
        if not logits.amax().isfinite():
            raise RunError("The model's logits are not finite, so decoding stops. Look for weights that are not.")
        tokens, verdicts = iter(draw_tokens(logits, work.draws, sampling).tolist()), []
        for draw in work.draws:
            drawn = [next(tokens) for _ in range(1 + len(draw.drafts))]
            accepted = len(list(takewhile(bool, map(int.__eq__, draw.drafts, drawn))))
            verdicts.append(Verdict(accepted, drawn[accepted]))
        return verdicts
