"""Runs the MTP layer that Megatron builds.

Megatron's own forward rolls token ids between CP ranks, and in some versions loses the padding mask, or fails to
recompute a packed batch. Ours is handed the next tokens' embeddings.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.fp4_utils import get_fp4_context
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock, MultiTokenPredictionLayer
from torch import Tensor

from mcore_qwen35.compat.versions import average_router_losses, layer_inside_mtp, number_mtp_router
from mcore_qwen35.layout.placement import HIDDEN, IMAGE_EMBEDDINGS
from mcore_qwen35.model.drafters.protocol import DraftLayer
from mcore_qwen35.model.microbatch import HostBatch, MicroBatch
from mcore_qwen35.model.rope import rotary_angles

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk


def build_head(chunk: ModelChunk, steps: int) -> MultiTokenPredictionBlock:
    """Builds Megatron's MTP block from the whole model's spec, so the stage needs no decoder layer of its own."""
    config = chunk.config
    spec = chunk.spec.mtp_block(chunk.plan)
    # Userbuffers has no buffer for the projection that joins two states, and Megatron would switch it off for good.
    tp_comm_overlap = config.tp_comm_overlap
    config.tp_comm_overlap = False
    block = MultiTokenPredictionBlock(config, spec, pg_collection=chunk.pg_collection, vp_stage=chunk.vp_stage)
    config.tp_comm_overlap = tp_comm_overlap
    for module in block.modules():
        if isinstance(module, TopKRouter):
            number_mtp_router(module)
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


def join(layer: MultiTokenPredictionLayer, hidden: Tensor, embeddings: Tensor, tp_group: dist.ProcessGroup) -> Tensor:
    """Returns the input of the head's decoder layer: a projection of the normed embeddings and hidden states."""
    joined = torch.cat([layer.enorm(embeddings), layer.hnorm(hidden)], dim=-1)
    projected = tensor_parallel.gather_from_tensor_model_parallel_region(layer.eh_proj(joined)[0], group=tp_group)
    if layer.config.sequence_parallel:
        return tensor_parallel.scatter_to_sequence_parallel_region(projected, group=tp_group)
    return projected


def next_tokens(batch: HostBatch, steps: int) -> Tensor:
    """Returns the [steps * batch, seq] tokens that the steps embed."""
    tokens = [batch.tokens.roll(-step, 1).where(batch.has_ahead(step), 0) for step in range(1, steps + 1)]
    return batch.to_device(batch.on_cp_rank(torch.cat(tokens)))


class _ZeroGradient(torch.autograd.Function):
    """Stops a gradient. `detach` won't do: Megatron's overlapped reduction waits for one of the embedding's copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


def head_steps(chunk: ModelChunk, inputs: MicroBatch, detach: bool) -> list[DraftLayer]:
    """Returns the head's steps.

    Row t of the first pairs the trunk's normed state t with token t + 1, and predicts token t + 2. As when it is
    served, a later step reads the step before's output in the same row, a position further on.
    """
    layer = chunk.mtp.layers[0]
    config = chunk.config
    tokens_by_step = inputs.drafter_inputs.chunk(len(inputs.drafts))

    def join_step(step: int, hidden: Tensor, states: Mapping[str, Tensor]) -> Tensor:
        embeddings = chunk.embedding(tokens_by_step[step], None)
        if inputs.images and step == 0:  # When the head is served, a later step reads a drafted token.
            embeddings = inputs.images.ahead.put(embeddings, states[IMAGE_EMBEDDINGS].flatten(0, 1))
        if detach:
            if step == 0:  # A later step's `hidden` is the head's own output.
                hidden = _ZeroGradient.apply(hidden)
            embeddings = _ZeroGradient.apply(embeddings)
        # A checkpoint of a part of the layer gets a backward pass only if an input asks for a gradient.
        if torch.is_grad_enabled() and not (hidden.requires_grad or embeddings.requires_grad):
            embeddings = embeddings.detach().requires_grad_()
        return join(layer, hidden, embeddings, chunk.tp_group)

    precision = partial(get_fp4_context if config.fp4 else get_fp8_context, config)
    steps = []
    for step in range(len(tokens_by_step)):
        steps.append(
            DraftLayer(
                layer=layer_inside_mtp(layer),
                join=partial(join_step, step),
                angles=rotary_angles(chunk.architecture, inputs.positions + step),
                norm=layer.final_layernorm,
                precision=precision,
            )
        )
    return steps


def run_head(
    chunk: ModelChunk, steps: Sequence[DraftLayer], states: Mapping[str, Tensor], inputs: MicroBatch
) -> tuple[Tensor, ...]:
    """Returns each step's output."""
    config = chunk.config
    names = [HIDDEN, IMAGE_EMBEDDINGS] if inputs.images else [HIDDEN]

    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        """Takes the tensors of `names`. A checkpoint follows only those that are positional arguments."""
        named = dict(zip(names, tensors, strict=True))
        previous = named[HIDDEN]
        keys_and_values: list[tuple[Tensor, Tensor]] = []
        outputs = []
        for step, draft in zip(steps, inputs.drafts, strict=True):
            with step.precision(), step.layer.self_attention.drafting(keys_and_values):
                output, _ = step.layer(
                    step.join(previous, named),
                    attention_mask=None,
                    rotary_pos_emb=step.angles,
                    packed_seq_params=inputs.packing,
                    padding_mask=draft.padding,
                )
            previous = step.norm(output)
            outputs.append(previous)
        return tuple(outputs)

    tensors = [states[name] for name in names]
    rng = tensor_parallel.get_cuda_rng_tracker().fork() if config.sequence_parallel else nullcontext()
    with rng:
        if config.recompute_granularity == "full" and chunk.training:
            return _checkpointed(chunk, forward, *tensors)
        return forward(*tensors)


def _checkpointed(
    chunk: ModelChunk, forward: Callable[..., tuple[Tensor, ...]], hidden: Tensor, *others: Tensor
) -> tuple[Tensor, ...]:
    """Calls `forward`, and has the backward pass recompute it."""
    config = chunk.config
    if not hidden.requires_grad:  # Behind a frozen trunk, the checkpoint would get no backward pass.
        hidden = hidden.detach().requires_grad_()
    if not (config.fp8 or config.fp4):
        return tensor_parallel.checkpoint(forward, False, hidden, *others)
    from megatron.core.extensions.transformer_engine import te_checkpoint

    # Under delayed scaling, older Transformer Engines keep the scales to recompute with only if FP8 is on here.
    is_delayed = config.fp8 and config.fp8_recipe == "delayed"
    with get_fp8_context(config) if is_delayed else nullcontext():
        return te_checkpoint(forward, False, tensor_parallel.get_cuda_rng_tracker, chunk.tp_group, hidden, *others)
