"""Runs the MTP layer that Megatron builds.

Megatron's own forward rolls token ids between CP ranks, and in some versions loses the padding mask, or fails to
recompute a packed batch. Ours is handed the next tokens' embeddings.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fp4_utils import get_fp4_context
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from mcore_qwen35.model.attention import Chain
from mcore_qwen35.model.inputs import Inputs
from mcore_qwen35.runtime.versions import average_router_losses, layer_inside_mtp


def prepare_for_steps(block: torch.nn.Module, steps: int) -> None:
    """For a head that runs several times in one micro-batch.

    Told that a call is a step's first, Transformer Engine overwrites the weight's gradient in that call's backward
    pass, which comes after those of the later draft steps. With this switch Megatron tells it nothing.
    """
    for module in block.modules():
        if hasattr(module, "is_first_microbatch"):
            vars(module).update(disable_parameter_transpose_cache=True)
        if isinstance(module, TopKRouter):
            average_router_losses(module, steps)


def join(layer: Any, hidden: Tensor, embeddings: Tensor, tp_group: Any) -> Tensor:
    """The input of the head's decoder layer."""
    joined = torch.cat([layer.enorm(embeddings), layer.hnorm(hidden)], dim=-1)
    x = tensor_parallel.gather_from_tensor_model_parallel_region(layer.eh_proj(joined)[0], group=tp_group)
    return (
        tensor_parallel.scatter_to_sequence_parallel_region(x, group=tp_group) if layer.config.sequence_parallel else x
    )


def run_mtp(
    layer: Any, hidden: Tensor, next_embeddings: Tensor, angles: Sequence[Tensor], inputs: Inputs, tp_group: Any
) -> tuple[Tensor, ...]:
    """Each step's output. Row t of the first pairs the trunk's normed state t with token t + 1, and predicts t + 2.

    As when it is served, a later step reads the step before's output in the same row, a position further on.
    """
    config = layer.config

    def forward(hidden: Tensor, next_embeddings: Tensor) -> tuple[Tensor, ...]:
        chain: Chain = []
        outputs = []
        for step, embeddings, at in zip(inputs.drafts, next_embeddings.chunk(len(angles), 1), angles, strict=True):
            with get_fp4_context(config) if config.fp4 else get_fp8_context(config):
                x, _ = layer_inside_mtp(layer)(
                    join(layer, hidden, embeddings.contiguous(), tp_group),
                    attention_mask=None,
                    attention_bias=chain,
                    rotary_pos_emb=at,
                    packed_seq_params=inputs.packing,
                    padding_mask=step.padding,
                )
            outputs.append(hidden := layer.final_layernorm(x))
        return tuple(outputs)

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
