"""Packs the named tensors that cross a boundary into the one tensor that Megatron's pipeline sends."""

from collections.abc import Mapping

import torch
from megatron.core.utils import make_viewless_tensor
from torch import Tensor


def pack(names: tuple[str, ...], tensors: Mapping[str, Tensor]) -> Tensor:
    """Megatron frees what a stage sends, so that must be no view, and not the tensor that the stage received."""
    first = tensors[names[0]]
    if len(names) > 1 or first.is_leaf:
        return torch.cat([tensors[name] for name in names])
    return make_viewless_tensor(first.contiguous(), requires_grad=True, keep_graph=True)


def unpack(names: tuple[str, ...], packed: Tensor | None) -> dict[str, Tensor]:
    if packed is None:
        return {}
    return dict(zip(names, packed.chunk(len(names)) if len(names) > 1 else [packed], strict=True))


def packed_shape(names: tuple[str, ...], hidden_shape: tuple[int, int, int]) -> tuple[int, int, int]:
    seq, batch, hidden = hidden_shape
    return len(names) * seq, batch, hidden
