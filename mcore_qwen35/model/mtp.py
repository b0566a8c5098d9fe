"""Runs the MTP layer that Megatron builds.

Megatron's own forward rolls token ids between CP ranks, and in some versions loses the padding mask, or fails to
recompute a packed batch. Ours is handed the next tokens' embeddings.
"""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fp4_utils import get_fp4_context
from megatron.core.fp8_utils import get_fp8_context
from torch import Tensor

from mcore_qwen35.model.inputs import Inputs
from mcore_qwen35.runtime.versions import layer_inside_mtp


def run_mtp(
    layer: Any, hidden: Tensor, next_embeddings: Tensor, angles: Tensor, inputs: Inputs, tp_group: Any
) -> Tensor:
    """Row t pairs the trunk's normed state t with token t + 1, and predicts token t + 2."""
    config = layer.config

    def forward(hidden: Tensor, next_embeddings: Tensor) -> Tensor:
        with get_fp4_context(config) if config.fp4 else get_fp8_context(config):
            joined = torch.cat([layer.enorm(next_embeddings), layer.hnorm(hidden)], dim=-1)
            x = tensor_parallel.gather_from_tensor_model_parallel_region(layer.eh_proj(joined)[0], group=tp_group)
            if config.sequence_parallel:
                x = tensor_parallel.scatter_to_sequence_parallel_region(x, group=tp_group)
            x, _ = layer_inside_mtp(layer)(
                x,
                attention_mask=None,
                rotary_pos_emb=angles,
                packed_seq_params=inputs.packing,
                padding_mask=inputs.mtp_padding,
            )
        return layer.final_layernorm(x)

    # A checkpoint, of the layer or of a part of it, gets a backward pass only if an input asks for a gradient.
    # Behind a frozen or detached trunk, none does.
    if layer.training and not (hidden.requires_grad or next_embeddings.requires_grad):
        next_embeddings = next_embeddings.detach().requires_grad_()
    with tensor_parallel.get_cuda_rng_tracker().fork() if config.sequence_parallel else nullcontext():
        if config.recompute_granularity != "full" or not layer.training:
            return forward(hidden, next_embeddings)
        if config.fp8 or config.fp4:
            from megatron.core.extensions.transformer_engine import te_checkpoint

            # Under delayed scaling, older Transformer Engines keep the scales to recompute with only if FP8 is on here.
            with get_fp8_context(config) if config.fp8 and config.fp8_recipe == "delayed" else nullcontext():
                return te_checkpoint(
                    forward, False, tensor_parallel.get_cuda_rng_tracker, tp_group, hidden, next_embeddings
                )
        return tensor_parallel.checkpoint(forward, False, hidden, next_embeddings)
