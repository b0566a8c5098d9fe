"""One stage of the target model: its layers over their caches, and on the last, the verdict on the drafts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mcore_qwen35.layout.placement import HIDDEN, layer_output
from mcore_qwen35.model.cached.batch import Batch
from mcore_qwen35.model.cached.layers import CachedLayer
from mcore_qwen35.model.cached.rounds import Round, Verdict
from mcore_qwen35.model.vision.decoding import Tower
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.config.sampling import Sampling
from mcore_qwen35.trainer.decoding.sampling import judge_greedy_drafts, judge_sampled_drafts, logits_of
from mcore_qwen35.trainer.decoding.scheduler import Request

_LOGITS_AT_ONCE = 2**26  # Judging holds several copies of them in float64.


class TargetStage:
    def __init__(self, stage: ModelChunk, slots: int, device: torch.device, requests: Sequence[Request]) -> None:
        self._tower = Tower(stage.vision, [request.images for request in requests]) if stage.plan.has_vision else None
        self._stage = stage
        self._device = device
        self._layers = [CachedLayer(layer, slots) for layer in stage.decoder.layers]

    def __call__(self, work: Round, received: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns what the stage received, with what it adds or replaces."""
        stage = self._stage
        states = {name: tensor.to(self._device) for name, tensor in received.items()}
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
        """Does rejection sampling, which leaves the target's distribution as it is."""
        logits_per_draw = self._stage.architecture.vocab_size * (1 + work.drafts)
        draws_at_once = max(1, _LOGITS_AT_ONCE // logits_per_draw)
        verdicts = []
        for first in range(0, len(work.draws), draws_at_once):
            draws = work.draws[first : first + draws_at_once]
            rows = [draw.at + ahead for draw in draws for ahead in range(1 + len(draw.drafts))]
            logits = logits_of(self._stage, hidden[rows, 0], "model")
            if any(draw.draft_states is not None for draw in draws):
                verdicts += judge_sampled_drafts(self._stage, logits, draws, sampling)
            else:
                verdicts += judge_greedy_drafts(logits, draws, sampling)
        return verdicts
