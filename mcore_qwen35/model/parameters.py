"""Tells Megatron's DDP and optimizer how each parameter is spread over ranks. They read it from attributes."""

import contextlib
from collections.abc import Iterator

import torch
from megatron.core.transformer import TransformerConfig
from torch import nn

from mcore_qwen35.kernels.main_grad import allow_no_gradient
from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT
from mcore_qwen35.model.architecture.trainable import TRUNK_PREFIXES

_WHOLE_ON_EACH_TP_RANK = ("norm.weight", "layer_norm_weight", "router.weight", "gate_weight")
_ROW_PARALLEL = (".linear_proj.", ".out_proj.", ".linear_fc2.")


def is_routed_expert(name: str) -> bool:
    """Returns whether the parameter of this name is a routed expert's."""
    return ".mlp.experts." in name


def mark_parameters(stage: nn.Module, config: TransformerConfig, copies: dict[str, tuple[str, int]]) -> None:
    """Marks all of a chunk's parameters. `copies` is what `Placement.copies_on` returns for its stage."""
    # Megatron reduces experts over their own data-parallel group only if EP is above 1. That group also differs from
    # the dense one whenever expert TP differs from TP, and the TP ranks' gradients would never be summed.
    experts_have_own_group = (
        config.expert_model_parallel_size > 1 or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    )
    for tensor in (*stage.parameters(), *stage.buffers()):
        # From megatron-core 0.20, `Float16Module` rounds every tensor that lacks this mark.
        vars(tensor).update(keep_in_fp32=tensor.dtype == torch.float32)
    for name, parameter in stage.named_parameters():
        is_split = name.startswith((*TRUNK_PREFIXES, "mtp.")) and not name.endswith(_WHOLE_ON_EACH_TP_RANK)
        partition_dim = -1
        if is_split:
            is_row_parallel = any(part in name for part in _ROW_PARALLEL)
            partition_dim = 1 if is_row_parallel else 0
        vars(parameter).update(
            allreduce=not (experts_have_own_group and is_routed_expert(name)),
            # The gradient norm counts these on every TP rank. Megatron sets it only as it initialises a weight.
            tensor_model_parallel=is_split,
            # Muon gathers a matrix along this axis.
            partition_dim=partition_dim,
            is_embedding_or_output_parameter=name in (EMBEDDING, OUTPUT),
        )
        if name in (EMBEDDING, OUTPUT):
            allow_no_gradient(parameter)
        if name in copies:
            _, copy_number = copies[name]
            vars(parameter).update(
                # A bucket of its own, so that the distributed optimizer shards every copy alike.
                shared_embedding=True,
                # Left out of the gradient norm.
                shared=copy_number > 0,
            )


@contextlib.contextmanager
def uninitialised() -> Iterator[None]:
    """Modules that are made in the block are on this rank's device, and only their buffers are filled."""
    from transformers.initialization import no_init_weights

    with no_init_weights(), torch.device(torch.cuda.current_device()):
        yield


def adopt(module: nn.Module, config: TransformerConfig) -> None:
    """Takes in a plain torch module, such as the vision tower, which each TP rank holds whole.

    Only its parameters get the model's dtype: that would be too coarse for the rotary frequencies in its buffers.
    With sequence parallelism each TP rank does a share of the work, and the gradients are summed. Without it each does
    all, and they are averaged, since a GPU's backward pass need not give them the same bits.
    """
    for parameter in module.parameters():
        parameter.data = parameter.data.to(config.params_dtype)
        vars(parameter).update(
            sequence_parallel=config.sequence_parallel,
            average_gradients_across_tp_domain=not config.sequence_parallel,
        )
