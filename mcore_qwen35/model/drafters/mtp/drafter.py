"""The MTP head as a drafter.

It is a layer of the model's own kind, so its weights are rows of the model's table, and the planner prices it from the
model's blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from mcore_qwen35.model.drafters.mtp.settings import MtpSection
from mcore_qwen35.model.drafters.protocol import Drafter, DraftLayer, Proposer

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from mcore_qwen35.model.microbatch import DraftStep, HostBatch, MicroBatch
    from mcore_qwen35.pipeline.chunk import ModelChunk


class MtpDrafter(Drafter):
    name = "mtp"

    def __init__(self, settings: MtpSection) -> None:
        self.num_steps = settings.num_steps
        self.loss = settings.loss or "cross_entropy"
        self.detach = settings.detach
        self.loss_scaling_factor = settings.loss_scaling_factor
        self.step_weights = settings.step_weights or [1.0] * settings.num_steps

    def build(self, chunk: ModelChunk) -> nn.Module:
        from mcore_qwen35.model.drafters.mtp.module import build_head

        return build_head(chunk, self.num_steps)

    def prepare(self, batch: HostBatch) -> tuple[tuple[DraftStep, ...], Tensor]:
        from mcore_qwen35.model.drafters.mtp.module import next_tokens

        steps = tuple(batch.draft_step(step) for step in range(1, self.num_steps + 1))
        return steps, next_tokens(batch, self.num_steps)

    def draft(self, chunk: ModelChunk, states: Mapping[str, Tensor], inputs: MicroBatch) -> Sequence[Tensor]:
        from mcore_qwen35.model.drafters.mtp.module import run_head

        return run_head(chunk, self.layers(chunk, inputs), states, inputs)

    def layers(self, chunk: ModelChunk, inputs: MicroBatch) -> Sequence[DraftLayer]:
        from mcore_qwen35.model.drafters.mtp.module import head_steps

        return head_steps(chunk, inputs, self.detach)

    def proposer(self, chunk: ModelChunk, slots: int, device: torch.device) -> Proposer:
        from mcore_qwen35.model.drafters.mtp.decoding import MtpProposer

        return MtpProposer(chunk, slots, device)

    def shares(self, targets: Sequence[int]) -> list[float]:
        return [weight / sum(self.step_weights) for weight in self.step_weights]
