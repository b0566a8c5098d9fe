"""DFlash as a drafter. Slot k of all its blocks is draft step k."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.drafters.dflash.config import DFlashConfig, read_config
from mcore_qwen35.model.drafters.dflash.settings import DflashSection
from mcore_qwen35.model.drafters.protocol import DraftWork, Proposer, StandaloneDrafter

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from mcore_qwen35.model.microbatch import DraftStep, HostBatch, MicroBatch
    from mcore_qwen35.pipeline.chunk import ModelChunk


class DFlashDrafter(StandaloneDrafter):
    """DFlash, checked against the model that it is to draft for.

    Args:
        config: The drafter's config.json.
        settings: The run's `dflash:` section.
        model: The model that it drafts for.
        where: What stands before a key of `config` in a message.
    """

    name = "dflash"
    title = "DFlash"
    path_key = "dflash.path"
    step_name = "slot"
    config_type: ClassVar[type[DFlashConfig]] = DFlashConfig

    def __init__(self, config: dict[str, Any], settings: DflashSection, model: Architecture, where: str) -> None:
        self.config = config
        self.settings = settings
        self.sizes = read_config(config, self.config_type, model, where)
        self.num_steps = self.sizes.block_size - 1
        self.loss = settings.loss
        self.target_layers = self.sizes.target_layer_ids
        self.shapes = self.sizes.shapes

    def __str__(self) -> str:
        sizes = self.sizes
        return (
            f"{self.size:,} parameters in {sizes.num_hidden_layers} layers, block_size {sizes.block_size}, "
            f"target_layer_ids {list(sizes.target_layer_ids)}, mask_token_id {sizes.mask_token_id}"
        )

    def build(self, chunk: ModelChunk) -> nn.Module:
        from mcore_qwen35.model.drafters.dflash.module import DFlash

        return DFlash(self.sizes, chunk.config)

    def prepare(self, batch: HostBatch) -> tuple[tuple[DraftStep, ...], Any]:
        from mcore_qwen35.model.drafters.dflash.blocks import make_blocks

        return make_blocks(batch, self.sizes, self.settings.num_anchors)

    def draft(self, chunk: ModelChunk, states: Mapping[str, Tensor], inputs: MicroBatch) -> Sequence[Tensor]:
        from mcore_qwen35.model.drafters.dflash.blocks import run_blocks

        return [run_blocks(chunk, states, inputs.drafter_inputs)]

    def proposer(self, chunk: ModelChunk, slots: int, device: torch.device) -> Proposer:
        from mcore_qwen35.model.drafters.dflash.decoding import DFlashProposer

        return DFlashProposer(chunk, slots, device)

    def shares(self, targets: Sequence[int]) -> list[float]:
        """The loss is one weighted mean over the targets of all slots."""
        gamma = self.settings.loss_decay_gamma
        # Under `tv`, a slot already counts only as far as those before it are accepted.
        if gamma is None and self.loss != "tv":
            gamma = (len(targets) + 1) / 2
        if not gamma:
            gamma = math.inf  # All slots weigh alike.
        weights = [count * math.exp(-slot / gamma) for slot, count in enumerate(targets)]
        total = sum(weights) or 1
        return [weight / total for weight in weights]

    def work(self, sequences: float, tokens: float, supervised: float) -> DraftWork:
        """Its FLOPs are those of the GEMMs with its weights, and leave out attention."""
        sizes = self.sizes
        rows = sizes.block_size * min(supervised, self.settings.num_anchors * sequences)
        # `fc` runs on every token of the context, and the other weights on the blocks' rows.
        fc_inputs = len(self.target_layers) * sizes.hidden_size
        fc_weights = fc_inputs * sizes.hidden_size
        flops = 2 * (fc_weights * tokens + (self.size - fc_weights) * rows)
        # Each norm keeps its input in fp32, and its output twice. Attention keeps its inputs before and after RoPE.
        kept_by_attention = sizes.head_dim * 10 * (sizes.num_attention_heads + sizes.num_key_value_heads)
        kept_by_layer = 4 * sizes.intermediate_size + 8 * sizes.hidden_size + kept_by_attention
        kept_per_row = sizes.num_hidden_layers * kept_by_layer
        return DraftWork(flops, projected_rows=rows, kept_elements=rows * kept_per_row + 2 * fc_inputs * tokens)

    def describe_limit(self) -> str:
        return f"a drafter of block_size {self.sizes.block_size} drafts up to {self.num_steps}"

    def warnings(self, model: Architecture) -> list[str]:
        if model.num_layers - 1 not in self.target_layers:
            return []
        return [
            f"warning: the drafter reads the last layer, {model.num_layers - 1}, before the final norm. The dflash "
            "package reads it after that norm, and so drafts otherwise."
        ]
