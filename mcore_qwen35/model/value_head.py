"""A critic's output: one value for each token, in place of the projection onto the vocabulary."""

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.kernels.norm import upcast
from mcore_qwen35.model.backends import new_parameter


class ValueHead(nn.Module):
    """Each TP rank holds it whole, and applies it to the same tokens."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = new_parameter(1, config.hidden_size, dtype=config.params_dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        """Returns [..., 1] in fp32. PPO subtracts one value from the next, which bf16 would be too coarse for."""
        return F.linear(upcast(hidden), upcast(self.weight))
