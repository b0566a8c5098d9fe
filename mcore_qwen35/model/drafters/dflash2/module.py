"""The DFlash2 drafter: DFlash's layers with convolutions around each sublayer, and the selector's weights."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.compat.versions import wait_for_own_parameters
from mcore_qwen35.model.drafters.dflash.module import Attend, DFlash, Rotation
from mcore_qwen35.model.drafters.dflash2.config import DFlash2Config
from mcore_qwen35.model.drafters.dflash2.selector import SelectorWeights
from mcore_qwen35.model.parameters import uninitialised


class DFlash2(DFlash):
    """Its parameters have their published names. The context passes through no convolution."""

    def __init__(self, drafter: DFlash2Config, config: TransformerConfig) -> None:
        super().__init__(drafter, config)
        with uninitialised():
            for layer in self.layers:
                layer.attention_conv = SublayerConvolutions(drafter)
                layer.mlp_conv = SublayerConvolutions(drafter)
            self.candidate_selector = SelectorParameters(drafter)

    def _layer(self, number: int, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        layer = self.layers[number]
        convolved, output_kernel = layer.attention_conv(layer.input_layernorm(x))
        attended = self._attention(number, convolved, rotation, attend)
        x = x + layer.attention_conv.of_output(attended, output_kernel)
        convolved, output_kernel = layer.mlp_conv(layer.post_attention_layernorm(x))
        return x + layer.mlp_conv.of_output(layer.mlp(convolved), output_kernel)


class SublayerConvolutions(nn.Module):
    """The convolutions of a sublayer's input and of its output. The input gives the dynamic kernels of both."""

    def __init__(self, drafter: DFlash2Config) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, drafter.conv_kernel_size, drafter.hidden_size))
        self.kernel_projection = nn.Linear(drafter.hidden_size, drafter.dynamic_kernel_size, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the convolved [blocks, slots, hidden] input, and the dynamic kernel for `of_output`."""
        taps = self.base_kernel.shape[1]
        input_kernel, output_kernel = self.kernel_projection(x).unflatten(-1, (2, taps, -1)).unbind(2)
        return _convolve(x, self.base_kernel[0], input_kernel), output_kernel

    def of_output(self, x: Tensor, dynamic_kernel: Tensor) -> Tensor:
        return _convolve(x, self.base_kernel[1], dynamic_kernel)


def _convolve(x: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor) -> Tensor:
    """A causal depthwise convolution along each block's slots. Tap t reads the slot t before, or 0 before the anchor.

    Args:
        x: [blocks, slots, hidden]
        base_kernel: [taps, hidden]
        dynamic_kernel: [blocks, slots, taps, groups], which adds to the base kernel in all of a group's channels.
    """
    _, slots, taps, groups = dynamic_kernel.shape
    padded = F.pad(x, (0, 0, taps - 1, 0)).unflatten(-1, (groups, -1))
    base_kernel = base_kernel.unflatten(-1, (groups, -1))
    output = x.new_zeros(())
    for tap in range(taps):
        earlier = padded.narrow(1, taps - 1 - tap, slots)
        # The sum of the two kernels would be as large as `x`, and the backward pass would keep it for each tap.
        output = output.addcmul(base_kernel[tap], earlier)
        output = output.addcmul(dynamic_kernel[:, :, tap, :, None], earlier)
    return output.flatten(-2)


class SelectorParameters(nn.Module):
    """Holds what `selector.py` computes with."""

    def __init__(self, drafter: DFlash2Config) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(drafter.vocab_size, drafter.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(drafter.vocab_size, drafter.selector_rank))
        self.hidden_projection = nn.Linear(drafter.hidden_size, drafter.selector_rank, bias=False)

    def forward(self) -> SelectorWeights:
        """Returns the weights. Calling the module is what makes DDP wait for their overlapped gather."""
        wait_for_own_parameters(self.hidden_projection)
        return SelectorWeights(self.predecessor_codebook, self.successor_codebook, self.hidden_projection.weight)
