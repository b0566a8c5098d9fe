"""HybridEP's fixed capacity for a rank's tokens, with which the host never waits for the router's counts.

Megatron drops the tokens past the capacity and sets a flag, and leaves it to the training loop to look.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn


class ExpertCapacity:
    """The dispatchers of a rank's stages that have a capacity. Without that setting there are none."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        self._dispatchers = [
            module.token_dispatcher
            for stage in stages
            for module in stage.modules()
            if isinstance(module, MoELayer) and getattr(module.config, "moe_expert_rank_capacity_factor", None)
        ]

    def take_overflows(self, device: torch.device) -> Tensor:
        """Returns how many layers have dropped a token since the last call."""
        overflows = torch.zeros(1, dtype=torch.float64, device=device)
        for dispatcher in self._dispatchers:
            overflows += dispatcher.check_over_budget()
            dispatcher.reset_over_budget()
        return overflows

    def remove(self) -> None:
        """From now on every token reaches its experts, and the host waits for the counts in each layer."""
        for dispatcher in self._dispatchers:
            dispatcher._comm_manager.moe_expert_rank_capacity_factor = None
        self._dispatchers = []

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Removes the capacity for this block."""
        dispatchers = self._dispatchers
        self.remove()
        try:
            yield
        finally:
            self._dispatchers = dispatchers
            for dispatcher in dispatchers:
                factor = dispatcher.config.moe_expert_rank_capacity_factor
                dispatcher._comm_manager.moe_expert_rank_capacity_factor = factor
