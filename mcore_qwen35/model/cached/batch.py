"""A round's blocks, as the layers of one stage need them. Tokens lie end to end, as [tokens, 1, ...]."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.cached.rounds import Block
from mcore_qwen35.model.rope import mrope_positions, rotary_angles


class Span:
    """A block on the device."""

    def __init__(self, block: Block, device: torch.device) -> None:
        self.block = block
        self.end = max(block.starts) + block.width
        self.positions = torch.tensor([range(start, start + block.width) for start in block.starts], device=device)

    @cached_property
    def slots(self) -> Tensor:
        """Returns each row's slot, as [rows, 1]."""
        return torch.arange(self.block.slot, self.block.slots.stop, device=self.positions.device)[:, None]

    @cached_property
    def visible(self) -> Tensor:
        """Returns which of its slot's cached tokens each token attends to, as [rows, 1, width, end]."""
        return torch.arange(self.end, device=self.positions.device) <= self.positions[:, None, :, None]

    def mrope(self) -> Tensor:
        """Returns the [3, tokens] positions."""
        block = self.block
        device = self.positions.device
        if not block.images:
            lags = torch.tensor(block.lags or [0], device=device)
            return (self.positions - lags[:, None]).flatten().expand(3, -1)
        images = [(image.start, image.grid) for image in block.images]
        start, (height, width) = images[-1]
        length = max(self.end, start + height * width)  # The last image may reach past this block.
        return mrope_positions(length, images)[:, block.starts[0] : self.end].to(device)


class Batch:
    """All of a round's blocks on the device. `group` is the round's group of requests."""

    def __init__(self, blocks: Sequence[Block], group: int, model: Architecture, device: torch.device) -> None:
        self.spans = [Span(block, device) for block in blocks]
        self.group = group
        self._model = model

    @cached_property
    def angles(self) -> Tensor:
        has_images = any(span.block.images or any(span.block.lags or ()) for span in self.spans)
        if has_images:
            positions = torch.cat([span.mrope() for span in self.spans], dim=1)[..., None]
        else:
            positions = torch.cat([span.positions.flatten() for span in self.spans])
        return rotary_angles(self._model, positions)

    def by_block(self, mix: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Calls `mix(span, *tensors)` in order, each tensor as [rows, width, ...], and joins what it returns."""
        outputs = []
        first = 0
        for span in self.spans:
            block = span.block
            end = first + block.size
            parts = [tensor[first:end].view(-1, block.width, *tensor.shape[2:]) for tensor in tensors]
            outputs.append(mix(span, *parts).reshape(block.size, 1, -1))
            first = end
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
