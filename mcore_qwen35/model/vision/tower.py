"""Qwen3.5's vision tower, which is transformers' own module."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.vision import Vision
from mcore_qwen35.model.parameters import adopt, uninitialised


def _tower(settings: dict[str, Any]) -> Any:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionConfig, Qwen3_5VisionModel

    try:
        return Qwen3_5VisionModel(Qwen3_5VisionConfig(**settings, attn_implementation="sdpa"))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # its checks raise huggingface_hub's errors as well as the built-in ones
        raise UserError(f"The model's vision_config makes no tower: {' '.join(str(error).split())}") from None


def tower_shapes(settings: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor that a vision_config describes, by its name in the tower."""
    with torch.device("meta"):
        return {name: tuple(parameter.shape) for name, parameter in _tower(settings).named_parameters()}


def build_tower(vision: Vision, config: TransformerConfig) -> Any:
    """Returns the tower on this rank's device, with its parameters not yet filled."""
    with uninitialised():
        tower = _tower(vision.config)
    adopt(tower, config)
    if config.recompute_granularity == "full":
        tower.main_input_name = "pixel_values"  # transformers would otherwise look for token embeddings, and warn.
        tower.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    return tower


def embed_images(tower: Any, patches: Sequence[Tensor], grids: Sequence[tuple[int, int]]) -> Tensor:
    """Returns the [tokens, hidden] rows of each image in turn. `grids` are their heights and widths in tokens.

    A tower that trains runs even on no images, on one blank token. Data-parallel ranks reduce its gradients, and
    gather its weights, as its modules run, so one that skipped them would leave the others waiting.
    """
    weight = tower.patch_embed.proj.weight
    merge = tower.config.spatial_merge_size
    tokens = sum(height * width for height, width in grids)
    if not grids:
        if not weight.requires_grad:
            return weight.new_empty(0, tower.config.out_hidden_size)
        patches = [weight.new_zeros(merge**2, weight[0].numel())]
        grids = [(1, 1)]
    sizes = torch.tensor([(1, height * merge, width * merge) for height, width in grids], device=weight.device)
    pixels = torch.cat([part.to(weight.device, weight.dtype, non_blocking=True) for part in patches])
    return tower(pixels, grid_thw=sizes).pooler_output[:tokens]
