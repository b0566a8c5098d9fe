"""transformers' modules inside a stage: the vision tower and the DFlash drafter. Each TP rank holds them whole."""

import contextlib
from collections.abc import Iterator

import torch
from megatron.core.transformer import TransformerConfig
from torch import nn


@contextlib.contextmanager
def uninitialised() -> Iterator[None]:
    """Modules that are made in the block are on this rank's device, and only their buffers are filled."""
    from transformers.initialization import no_init_weights

    with no_init_weights(), torch.device(torch.cuda.current_device()):
        yield


def adopt(module: nn.Module, config: TransformerConfig) -> None:
    """Gives the parameters the model's dtype, which would be too coarse for the buffers' rotary frequencies.

    With sequence parallelism each TP rank does a share of the work, and the gradients are summed. Without it each does
    all, and they are averaged, since a GPU's backward pass need not give them the same bits.
    """
    for parameter in module.parameters():
        parameter.data = parameter.data.to(config.params_dtype)
        vars(parameter).update(
            sequence_parallel=config.sequence_parallel,
            average_gradients_across_tp_domain=not config.sequence_parallel,
        )
