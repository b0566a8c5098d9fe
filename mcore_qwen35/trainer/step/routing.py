"""Each MoE layer's router losses, and the load on its experts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.compat.versions import layer_inside_mtp, take_router_losses
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.pipeline.chunk import ModelChunk

# The columns of a layer's row in the table: its two losses, and then the tokens that each expert got.
_BALANCE = 0
_Z = 1
_LOADS = slice(2, None)


class RoutingStatistics:
    """Fills a table with a row for each layer. The MTP head counts as the layer after the last.

    The loads are the token counts that the dispatcher has on the host anyway.
    """

    def __init__(
        self,
        model: Architecture,
        has_mtp: bool,
        mtp_steps: int,
        config: TransformerConfig,
        stages: Sequence[ModelChunk],
    ) -> None:
        self.loads: dict[tuple[int, range], Tensor] = {}  # by layer and local experts
        self._config = config
        self._num_layers = model.num_layers
        self._mtp_steps = mtp_steps
        self._shape: tuple[int, int] | None = None  # A dense model has no table.
        if model.experts:
            rows = model.num_layers + 1 if has_mtp else model.num_layers
            self._shape = (rows, 2 + model.experts.num_experts)
            for stage in stages:
                self._add_hooks(stage)

    def _add_hooks(self, stage: ModelChunk) -> None:
        layers = dict(zip(stage.plan.layers, stage.decoder.layers, strict=True))
        if stage.plan.has_mtp:
            layers[self._num_layers] = layer_inside_mtp(stage.mtp.layers[0])
        for number, layer in layers.items():
            indices = layer.mlp.local_expert_indices
            local_experts = range(indices[0], indices[-1] + 1)
            layer.mlp.experts.register_forward_pre_hook(partial(self._count, (number, local_experts)))

    def _count(self, key: tuple[int, range], experts: nn.Module, arguments: tuple[Any, ...]) -> None:
        tokens_per_expert = arguments[1]
        self.loads[key] = self.loads.get(key, 0) + tokens_per_expert

    def take(self, device: torch.device, microbatches: int) -> Tensor:
        """Returns this rank's part of the table, to be summed over all ranks. `microbatches` counts all of DP's."""
        if not self._shape:
            return torch.zeros(0, dtype=torch.float64, device=device)
        any_load = next(iter(self.loads.values()), torch.empty(0))
        table = torch.zeros(self._shape, dtype=torch.float64, device=any_load.device)
        for (layer, local), counts in self.loads.items():
            table[layer, _LOADS][local.start : local.stop] = counts[: len(local)]  # Any others are virtual experts.
        table = table.to(device, non_blocking=True)

        config = self._config
        tp_cp_size = config.tensor_model_parallel_size * config.context_parallel_size
        for name, values in take_router_losses(keep_buffers=config.cuda_graph_impl != "none").items():
            if name.endswith("load_balancing_loss"):
                table[:, _BALANCE].add_(values, alpha=1 / microbatches)
            elif name == "z_loss":
                table[:, _Z].add_(values, alpha=1 / (microbatches * tp_cp_size))
        return table

    def metrics(self, table: np.ndarray) -> dict[str, float]:
        """Returns what is logged, from the table summed over all ranks. A load is a multiple of its layer's mean."""
        if not self._shape:
            return {}
        balance_losses = table[:, _BALANCE]
        loads = table[:, _LOADS]
        max_loads = loads.max(1) * loads.shape[1] / loads.sum(1).clip(min=1)
        metrics = {"router_loss": balance_losses.sum(), "max_expert_load": max_loads.max()}
        ep = self._config.expert_model_parallel_size
        if ep > 1:
            by_rank = loads.reshape(len(loads), ep, -1).sum(2)
            metrics["expert_imbalance"] = ep * by_rank.max(1).sum() / by_rank.sum().clip(min=1)
        by_layer = {"load_balancing_loss": balance_losses, "max_expert_load": max_loads}
        if self._config.moe_z_loss_coeff:
            z_losses = table[:, _Z].copy()
            z_losses[self._num_layers :] /= self._mtp_steps or 1  # The head runs once for each draft step.
            metrics["z_loss"] = z_losses.sum()
            by_layer["z_loss"] = z_losses
        if self._config.moe_per_layer_logging:
            for name, values in by_layer.items():
                for layer, value in enumerate(values):
                    metrics[f"moe/{name}_layer_{layer}"] = value
        return {name: float(value) for name, value in metrics.items()}
