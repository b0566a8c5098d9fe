"""Runs the MTP layer that Megatron builds.

Megatron's own forward rolls token ids between CP ranks, and in some versions loses the padding mask, or fails to
recompute a packed batch. Ours is handed the next tokens' embeddings.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fp4_utils import get_fp4_context
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from torch import Tensor

from mcore_qwen35.compat.versions import average_router_losses, layer_inside_mtp
from mcore_qwen35.layout.placement import HIDDEN, IMAGE_EMBEDDINGS
from mcore_qwen35.model.microbatch import HostBatch, MicroBatch
from mcore_qwen35.model.rope import rotary_angles


def build_head(chunk: Any, steps: int) -> torch.nn.Module:
    where = {"pg_collection": chunk.pg_collection, "vp_stage": chunk.vp_stage}
    block = MultiTokenPredictionBlock(chunk.config, chunk.spec.mtp_block(chunk.plan), **where)
    if steps > 1:
        _prepare_for_steps(block, steps)
    return block


def _prepare_for_steps(block: torch.nn.Module, steps: int) -> None:
    """Lets the head run several times in one micro-batch.

    Told that a call is a step's first, Transformer Engine overwrites the weight's gradient in that call's backward
    pass, which comes after those of the later draft steps. With this switch Megatron tells it nothing.
    """
    for module in block.modules():
        if hasattr(module, "is_first_microbatch"):
            vars(module).update(disable_parameter_transpose_cache=True)
        if isinstance(module, TopKRouter):
            average_router_losses(module, steps)


def join(layer: Any, hidden: Tensor, embeddings: Tensor, tp_group: Any) -> Tensor:
    """Returns the input of the head's decoder layer."""
    joined = torch.cat([layer.enorm(embeddings), layer.hnorm(hidden)], dim=-1)
    x = tensor_parallel.gather_from_tensor_model_parallel_region(layer.eh_proj(joined)[0], group=tp_group)
    return (
        tensor_parallel.scatter_to_sequence_parallel_region(x, group=tp_group) if layer.config.sequence_parallel else x
    )


def next_tokens(batch: HostBatch, steps: int) -> Tensor:
    """Returns the [steps * batch, seq] tokens that the steps embed."""
    tokens = [batch.tokens.roll(-step, 1).where(batch.has_ahead(step), 0) for step in range(1, steps + 1)]
    return batch.to_device(batch.on_cp_rank(torch.cat(tokens)))


class _ZeroGradient(torch.autograd.Function):
    """Not `detach`: Megatron's overlapped reduction waits for a gradient of the embedding's copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


def run_head(chunk: Any, states: Mapping[str, Tensor], inputs: MicroBatch, detach: bool) -> tuple[Tensor, ...]:
    """Returns each step's output.

    Row t of the first step pairs the trunk's normed state t with token t + 1, and predicts token t + 2. As when it is
    served, a later step reads the step before's output in the same row, a position further on.
    """
    layer, config, tp_group = chunk.mtp.layers[0], chunk.config, chunk.tp_group
    hidden, next_embeddings = states[HIDDEN], chunk.embedding(inputs.drafter_inputs, None)
    if inputs.images:
        # Only the first step's: when the head is served, a later one reads a drafted token.
        next_embeddings = inputs.images.ahead.put(next_embeddings, states[IMAGE_EMBEDDINGS].flatten(0, 1))
    if detach:
        hidden, next_embeddings = map(_ZeroGradient.apply, (hidden, next_embeddings))
    angles = [rotary_angles(chunk.architecture, inputs.positions + step) for step in range(len(inputs.drafts))]

    def forward(hidden: Tensor, next_embeddings: Tensor) -> tuple[Tensor, ...]:
        decoder_layer, outputs = layer_inside_mtp(layer), []
        with decoder_layer.self_attention.drafting():
            for step, embeddings, at in zip(inputs.drafts, next_embeddings.chunk(len(angles), 1), angles, strict=True):
                with get_fp4_context(config) if config.fp4 else get_fp8_context(config):
                    x, _ = decoder_layer(
                        join(layer, hidden, embeddings.contiguous(), tp_group),
                        attention_mask=None,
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
