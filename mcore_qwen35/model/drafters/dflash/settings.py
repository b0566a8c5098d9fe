"""The keys under `dflash:`."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from mcore_qwen35.model.architecture.values import Count, Positive, Real, Section, key, numbers, one_of
from mcore_qwen35.model.drafters.protocol import LOSS_HELP, Loss

MAX_BLOCK_SIZE = 65
MAX_DRAFTER_LAYERS = 64
DFLASH2_SHAPE_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")

Width = Annotated[Positive, Field(le=2**20)]
BlockSize = Annotated[Positive, Field(ge=2, le=MAX_BLOCK_SIZE)]
Depth = Annotated[Positive, Field(le=MAX_DRAFTER_LAYERS)]


def _in_order(layers: list[int]) -> list[int]:
    if not layers or len(set(layers)) < len(layers):
        raise ValueError("it must list at least one layer, and none twice")
    return sorted(layers)


class DflashSection(Section):
    path: str | None = key(
        None,
        "A drafter's folder or Hub id to start from. Its config gives the keys above `num_anchors`. Default: random.",
    )
    version: Annotated[Positive, Field(le=2)] | None = key(
        None, "1 for DFlash, or 2 for [DFlash2](head.md#dflash2). Default: 1."
    )
    target_layer_ids: Annotated[list[int], BeforeValidator(numbers), AfterValidator(_in_order)] | None = key(
        None, "The zero-based decoder layers whose outputs it reads. Default: five, from 1 to the third from last."
    )
    block_size: BlockSize | None = key(
        None, f"The anchor and its drafts, up to {MAX_BLOCK_SIZE}. Default: 16, or 8 for DFlash2."
    )
    mask_token_id: Count | None = key(None, "The token in each slot to be drafted. Default: the vocabulary's last.")
    num_hidden_layers: Depth | None = key(None, "Default: 5, or the model's own number if that is fewer.")
    intermediate_size: Width | None = key(None, "Default: 3 times the hidden size.")
    head_dim: Width | None = key(None, "Default: the model's, up to 128.")
    num_attention_heads: Width | None = key(None, "Default: the hidden size over `head_dim`.")
    num_key_value_heads: Width | None = key(None, "Default: the most, up to 8, that divide the heads.")
    conv_kernel_size: Width | None = key(None, "DFlash2: the slots that a convolution reads. Default: 2.")
    conv_group_size: Width | None = key(None, "DFlash2: the channels that share a dynamic kernel. Default: 16.")
    selector_rank: Width | None = key(None, "DFlash2: the codebooks' width. Default: the hidden size, up to 256.")
    selector_top_k: Width | None = key(None, "DFlash2: the candidates in a slot. Default: 16.")
    num_anchors: Width = key(512, "The most blocks that are trained in a sequence.")
    loss: Annotated[Loss, one_of(Loss, ce="cross_entropy")] = key("kl", LOSS_HELP)
    loss_decay_gamma: Real | None = key(
        None,
        "Slot k weighs `exp(-(k - 1) / gamma)`; 0 weighs all alike. Default: half of `block_size`, or 0 with `tv`.",
    )
    selector_loss_alpha: Real | None = key(None, "DFlash2: the weight of the selector's loss. Default: 1.")

    def shape_keys(self) -> set[str]:
        """Returns the keys that describe a new drafter, and so may not stand beside `path`."""
        return type(self).model_fields.keys() - {
            "path",
            "num_anchors",
            "loss",
            "loss_decay_gamma",
            "selector_loss_alpha",
        }
