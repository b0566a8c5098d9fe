"""Rotary position embeddings, for text and for M-RoPE's images."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.rope import Yarn


def rotary_angles(model: Architecture, positions: Tensor) -> Tensor:
    """Returns [seq, 1, 1, rotary dim] from each token's position, so packing and CP need no case of their own.

    M-RoPE's [3, seq, batch] positions give [seq, batch, 1, rotary dim]. Its frequencies follow time, height and width
    in turn, and time alone once height's or width's section is used up.
    """
    frequencies = _frequencies(model.rotary_dim, model.rope_theta, model.yarn, positions.device)
    angles = positions[..., None] * frequencies
    if positions.dim() == 1:
        return torch.cat([angles, angles], dim=-1)[:, None, None]
    for axis in (1, 2):
        followed = slice(axis, 3 * model.mrope_section[axis], 3)
        angles[0, ..., followed] = angles[axis, ..., followed]
    return torch.cat([angles[0], angles[0]], dim=-1)[:, :, None]


@functools.cache
def _frequencies(rotary_dim: int, theta: float, yarn: Yarn | None, device: torch.device) -> Tensor:
    steps = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=device)
    frequencies = 1.0 / theta ** (steps / rotary_dim)
    if not yarn:
        return frequencies
    first, last = yarn.ramp(rotary_dim, theta)
    slowed = ((steps / 2 - first) / (last - first)).clamp(0, 1)
    return frequencies / yarn.factor * slowed + frequencies * (1 - slowed)


def mrope_positions(length: int, images: Sequence[tuple[int, tuple[int, int]]]) -> Tensor:
    """Returns the [3, length] time, height and width in one document, given each image's start and grid.

    An image's tokens count rows and columns on from its first position, and the text after it goes on from the largest.
    """
    positions = torch.arange(length).repeat(3, 1)
    for start, (height, width) in images:
        tokens = torch.arange(height * width)
        end = start + len(tokens)
        first = int(positions[0, start])
        offsets = torch.stack([torch.zeros_like(tokens), tokens // width, tokens % width])
        positions[:, start:end] = first + offsets
        positions[:, end:] -= len(tokens) - max(height, width)
    return positions
