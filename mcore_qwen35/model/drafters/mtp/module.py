"""Runs the MTP layer that Megatron builds.

Megatron's own forward rolls token ids between CP ranks, and in some versions loses the padding mask, or fails to
recompute a packed batch. Ours is handed the next tokens' embeddings.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fp4_utils import get_fp4_context
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from torch import Tensor

from mcore_qwen35.compat.versions import average_router_losses, layer_inside_mtp, log_after_the_decoder
from mcore_qwen35.layout.placement import HIDDEN, IMAGE_EMBEDDINGS
from mcore_qwen35.model.drafters.protocol import DraftLayer
from mcore_qwen35.model.microbatch import HostBatch, MicroBatch
from mcore_qwen35.model.rope import rotary_angles


def build_head(chunk: Any, steps: int) -> torch.nn.Module:
    where = {"pg_collection": chunk.pg_collection, "vp_stage": chunk.vp_stage}
    # Userbuffers has no buffer for the projection that joins two states, and Megatron would switch it off for good.
    overlaps, chunk.config.tp_comm_overlap = chunk.config.tp_comm_overlap, False
    block = MultiTokenPredictionBlock(chunk.config, chunk.spec.mtp_block(chunk.plan), **where)
    chunk.config.tp_comm_overlap = overlaps
    for router in (module for module in block.modules() if isinstance(module, TopKRouter)):
        log_after_the_decoder(router)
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


def head_steps(chunk: Any, inputs: MicroBatch, detach: bool) -> list[DraftLayer]:
    """Returns the head's steps.

    Row t of the first pairs the trunk's normed state t with token t + 1, and predicts token t + 2. As when it is
    served, a later step reads the step before's output in the same row, a position further on.
    """
    layer, config, tokens = chunk.mtp.layers[0], chunk.config, inputs.drafter_inputs.chunk(len(inputs.drafts))

    def join_step(step: int, hidden: Tensor, states: Mapping[str, Tensor]) -> Tensor:
        embeddings = chunk.embedding(tokens[step], None)
        if inputs.images and step == 0:  # When the head is served, a later step reads a drafted token.
            embeddings = inputs.images.ahead.put(embeddings, states[IMAGE_EMBEDDINGS].flatten(0, 1))
        if detach:
            hidden, embeddings = _ZeroGradient.apply(hidden) if step == 0 else hidden, _ZeroGradient.apply(embeddings)
        # A checkpoint of a part of the layer gets a backward pass only if an input asks for a gradient.
        if torch.is_grad_enabled() and not (hidden.requires_grad or embeddings.requires_grad):
            embeddings = embeddings.detach().requires_grad_()
        return join(layer, hidden, embeddings, chunk.tp_group)

    precision = partial(get_fp4_context if config.fp4 else get_fp8_context, config)
    return [
        DraftLayer(layer_inside_mtp(layer), partial(join_step, step), angles, layer.final_layernorm, precision)
        for step in range(len(tokens))
        for angles in [rotary_angles(chunk.architecture, inputs.positions + step)]
    ]


def run_head(
    chunk: Any, steps: Sequence[DraftLayer], states: Mapping[str, Tensor], inputs: MicroBatch
) -> tuple[Tensor, ...]:
    """Returns each step's output."""
    config, names = chunk.config, [HIDDEN, *[IMAGE_EMBEDDINGS] * bool(inputs.images)]

    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, keys_and_values = [tensors[0]], list[tuple[Tensor, Tensor]]()
        for step, draft in zip(steps, inputs.drafts, strict=True):
            with step.precision(), step.layer.self_attention.drafting(keys_and_values):
                x, _ = step.layer(
                    step.join(outputs[-1], dict(zip(names, tensors, strict=True))),
                    attention_mask=None,
                    rotary_pos_emb=step.angles,
                    packed_seq_params=inputs.packing,
                    padding_mask=draft.padding,
                )
            outputs.append(step.norm(x))
        return tuple(outputs[1:])

    hidden, *others = (states[name] for name in names)
    with tensor_parallel.get_cuda_rng_tracker().fork() if config.sequence_parallel else nullcontext():
        if config.recompute_granularity != "full" or not chunk.training:
            return forward(hidden, *others)
        if not hidden.requires_grad:  # Behind a frozen trunk, the checkpoint would get no backward pass.
            hidden = hidden.detach().requires_grad_()
        if config.fp8 or config.fp4:
            from megatron.core.extensions.transformer_engine import te_checkpoint

            # Under delayed scaling, older Transformer Engines keep the scales to recompute with only if FP8 is on here.
            with get_fp8_context(config) if config.fp8 and config.fp8_recipe == "delayed" else nullcontext():
                tracker = tensor_parallel.get_cuda_rng_tracker
                return te_checkpoint(forward, False, tracker, chunk.tp_group, hidden, *others)
        return tensor_parallel.checkpoint(forward, False, hidden, *others)
