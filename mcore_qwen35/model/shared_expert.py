"""The shared expert: Megatron's, with its gate in one kernel."""

from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from mcore_qwen35.compat.packages import uses_flash_linear
from mcore_qwen35.kernels import fused


class SharedExpert(SharedExpertMLP):
    """With `moe_shared_expert_overlap`, the dispatcher calls Megatron's own steps, and not this `forward`."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        """Takes Megatron's arguments, which differ between its releases."""
        super().__init__(*arguments, **named)
        self._is_fused = uses_flash_linear(self.config, torch.device(torch.cuda.current_device()).type)

    def forward(self, hidden: Tensor) -> Tensor:
        if not self._is_fused:
            return super().forward(hidden)
        output, _ = MLP.forward(self, hidden)
        return fused.shared_gate(output, hidden, self.gate_weight)
