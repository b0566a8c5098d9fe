"""Packs the named tensors that cross a boundary into the one tensor that Megatron's pipeline sends.

They are laid end to end along the sequence. Each is as long as a hidden state, except the image embeddings, whose
length every stage works out from the micro-batch.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from mcore_qwen35.layout import StagePlan
from mcore_qwen35.layout.placement import IMAGE_EMBEDDINGS, layer_output


def pack(names: tuple[str, ...], tensors: Mapping[str, Tensor]) -> Tensor:
    """Returns the named tensors as one.

    Megatron frees what a stage sends, so the result is never a view, nor the tensor that the stage received.
    """
    first = tensors[names[0]]
    if len(names) > 1 or first.is_leaf:
        return torch.cat([tensors[name] for name in names])
    return make_viewless_tensor(first.contiguous(), requires_grad=True, keep_graph=True)


def unpack(names: tuple[str, ...], packed: Tensor | None, image_length: int = 0) -> dict[str, Tensor]:
    """Undoes `pack`. `image_length` is the length of the image embeddings, if they are among `names`."""
    if packed is None:
        return {}
    if len(names) == 1:
        return {names[0]: packed}
    if IMAGE_EMBEDDINGS in names:
        length_of_others = len(packed) - image_length
        seq = length_of_others // (len(names) - 1)
    else:
        seq = len(packed) // len(names)
    parts = packed.split(_lengths(names, seq, image_length))
    return dict(zip(names, parts, strict=True))


def packed_shape(
    names: tuple[str, ...], hidden_shape: tuple[int, int, int], image_length: int = 0
) -> tuple[int, int, int]:
    """Returns the shape of what `pack` makes of `names`, given the [seq, batch, hidden] of one hidden state."""
    seq, batch, hidden = hidden_shape
    return sum(_lengths(names, seq, image_length)), batch, hidden


def _lengths(names: tuple[str, ...], seq: int, image_length: int) -> list[int]:
    return [image_length if name == IMAGE_EMBEDDINGS else seq for name in names]


@contextlib.contextmanager
def tapping(layers: Sequence[nn.Module], plan: StagePlan, states: dict[str, Tensor]) -> Iterator[None]:
    """While a stage's layers run in the block, the outputs that the drafter reads are put in `states`.

    They carry no gradient: the drafter that reads them trains on a frozen model.
    """

    def keep(name: str, layer: nn.Module, arguments: object, output: tuple[Tensor, ...]) -> None:
        states[name] = output[0].detach()

    with contextlib.ExitStack() as hooks:
        for index in plan.taps:
            layer = layers[index - plan.layers.start]
            hooks.enter_context(layer.register_forward_hook(partial(keep, layer_output(index))))
        yield
