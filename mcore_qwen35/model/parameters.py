"""Tells Megatron's DDP and optimizer how each parameter is spread over ranks. They read it from attributes."""

from megatron.core.transformer import TransformerConfig
from torch import nn

from mcore_qwen35.config.trainable import DFLASH_PREFIX, VISION_PREFIX
from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT

_WHOLE_ON_EACH_TP_RANK = ("norm.weight", "layer_norm_weight", "router.weight", "gate_weight")


def is_routed_expert(name: str) -> bool:
    return ".mlp.experts." in name


def mark_parameters(stage: nn.Module, config: TransformerConfig, copies: dict[str, tuple[str, int]]) -> None:
    # Megatron reduces experts over their own data-parallel group only if EP is above 1. That group also differs from
    # the dense one whenever expert TP differs from TP, and the TP ranks' gradients would never be summed.
    experts_have_own_group = (
        config.expert_model_parallel_size > 1 or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    )
    for name, parameter in stage.named_parameters():
        vars(parameter).update(
            allreduce=not (experts_have_own_group and is_routed_expert(name)),
            # The gradient norm counts these on every TP rank. Megatron sets it only as it initialises a weight.
            tensor_model_parallel=not (
                name.endswith(_WHOLE_ON_EACH_TP_RANK) or name.startswith((VISION_PREFIX, DFLASH_PREFIX))
            ),
            is_embedding_or_output_parameter=name in (EMBEDDING, OUTPUT),
        )
        if name in copies:
            vars(parameter).update(
                # A bucket of its own, so that the distributed optimizer shards every copy alike.
                shared_embedding=True,
                # Left out of the gradient norm.
                shared=copies[name][1] > 0,
            )
