"""DFlash as a drafter. Slot k of all its blocks is draft step k."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.drafters.dflash.config import read_config
from mcore_qwen35.model.drafters.dflash.settings import DflashSection
from mcore_qwen35.model.drafters.protocol import DraftWork, Proposer, StandaloneDrafter

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from mcore_qwen35.model.microbatch import DraftStep, HostBatch, MicroBatch


class DFlashDrafter(StandaloneDrafter):
    name, title, step_name = "dflash", "DFlash", "slot"

    def __init__(self, config: dict[str, Any], settings: DflashSection, model: Architecture, where: str) -> None:
        super().__init__(config, settings, model, where)
        sizes = self.sizes = read_config(config, model, where)
        self.num_steps, self.loss = sizes.block_size - 1, settings.loss
        self.target_layers, self.shapes = sizes.target_layer_ids, sizes.shapes

    def __str__(self) -> str:
        sizes = self.sizes
        return (
            f"{self.size:,} parameters in {sizes.num_hidden_layers} layers, block_size {sizes.block_size}, "
            f"target_layer_ids {list(sizes.target_layer_ids)}, mask_token_id {sizes.mask_token_id}"
        )

    def build(self, chunk: Any) -> nn.Module:
        from mcore_qwen35.model.drafters.dflash.module import DFlash

        return DFlash(self.sizes, chunk.config)

    def prepare(self, batch: HostBatch) -> tuple[tuple[DraftStep, ...], Any]:
        from mcore_qwen35.model.drafters.dflash.blocks import make_blocks

        return make_blocks(batch, self.sizes, self.settings.num_anchors)

    def draft(self, chunk: Any, states: Mapping[str, Tensor], inputs: MicroBatch) -> Sequence[Tensor]:
        from mcore_qwen35.model.drafters.dflash.blocks import run_blocks

        return [run_blocks(chunk, states, inputs.drafter_inputs)]

    def proposer(self, chunk: Any, slots: int, device: torch.device) -> Proposer:
        from mcore_qwen35.model.drafters.dflash.decoding import DFlashProposer

        return DFlashProposer(chunk, slots, device)

    def shares(self, targets: Sequence[int]) -> list[float]:
        """The loss is one weighted mean over the targets of all slots."""
        decay = self.settings.loss_decay_gamma
        # Under `tv`, a slot already counts only as far as those before it are accepted.
        gamma = (len(targets) + 1) / 2 if decay is None and self.loss != "tv" else decay or math.inf
        weights = [count * math.exp(-slot / gamma) for slot, count in enumerate(targets)]
        return [weight / (sum(weights) or 1) for weight in weights]

    def work(self, sequences: float, tokens: float, supervised: float) -> DraftWork:
        """Its FLOPs are the products with its weights, and leave out attention."""
        sizes = self.sizes
        rows = sizes.block_size * min(supervised, self.settings.num_anchors * sequences)
        read = len(self.target_layers) * sizes.hidden_size
        reading = read * sizes.hidden_size
        # Each norm keeps its input in fp32, and its output twice. Attention keeps its inputs before and after RoPE.
        attention = sizes.head_dim * 10 * (sizes.num_attention_heads + sizes.num_key_value_heads)
        widths = sizes.num_hidden_layers * (4 * sizes.intermediate_size + 8 * sizes.hidden_size + attention)
        return DraftWork(2 * (reading * tokens + (self.size - reading) * rows), rows, rows * widths + 2 * read * tokens)

    def describe_limit(self) -> str:
        return f"a drafter of block_size {self.sizes.block_size} drafts up to {self.num_steps}"

    def warnings(self, model: Architecture) -> list[str]:
        if model.num_layers - 1 not in self.target_layers:
            return []
        return [
            f"warning: the drafter reads the last layer, {model.num_layers - 1}, before the final norm. The dflash "
            "package reads it after that norm, and so drafts otherwise."
        ]
