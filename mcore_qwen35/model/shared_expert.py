"""The shared expert: Megatron's, with its gate in one kernel."""

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from mcore_qwen35.compat.packages import uses_flash_linear
from mcore_qwen35.kernels import fused


class SharedExpert(SharedExpertMLP):
    """With `moe_shared_expert_overlap`, the dispatcher calls Megatron's own steps, and not this `forward`."""

    def forward(self, hidden: Tensor) -> Tensor:
        if not uses_flash_linear(self.config, hidden.device.type):
            return super().forward(hidden)
        output, _ = MLP.forward(self, hidden)
        return fused.shared_gate(output, hidden, self.gate_weight)
