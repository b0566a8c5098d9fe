"""Each MoE layer's router losses, and the load on its experts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mcore_qwen35.compat.versions import layer_inside_mtp, take_router_losses
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.config.run import Run

_BALANCE, _Z, _LOADS = 0, 1, slice(2, None)  # the columns of a layer's row


class RoutingStatistics:
    """The head counts as the layer after the last. Loads are the counts that the dispatcher has on the host anyway."""

    def __init__(self, run: Run, config: TransformerConfig, stages: Sequence[ModelChunk]) -> None:
        self._run, self._config, model = run, config, run.architecture
        self._shape = (model.num_layers + run.placement.has_mtp, 2 + model.experts.num_experts) if model.experts else ()
        self.loads: dict[tuple[int, range], Tensor] = {}  # by layer and local experts
        for stage in stages if model.experts else ():
            layers = dict(zip(stage.plan.layers, stage.decoder.layers, strict=True))
            layers |= {model.num_layers: layer_inside_mtp(stage.mtp.layers[0])} if stage.plan.has_mtp else {}
            for number, layer in layers.items():
                local = layer.mlp.local_expert_indices
                place = number, range(local[0], local[-1] + 1)
                layer.mlp.experts.register_forward_pre_hook(partial(self._count, place))

    def _count(self, place: tuple[int, range], experts: Any, arguments: tuple[Any, ...]) -> None:
        self.loads[place] = self.loads.get(place, 0) + arguments[1]

    def take(self, device: torch.device, microbatches: int) -> Tensor:
        """Returns this rank's part of a sum over all ranks, for a step of so many micro-batches in all."""
        if not self._shape:
            return torch.zeros(0, dtype=torch.float64, device=device)
        table = torch.zeros(
            self._shape, dtype=torch.float64, device=next(iter(self.loads.values()), torch.empty(0)).device
        )
        for (layer, local), counts in self.loads.items():
            table[layer, _LOADS][local.start : local.stop] = counts[: len(local)]  # Any others are virtual experts.
        table, sizes = table.to(device, non_blocking=True), self._run.sizes
        for name, values in take_router_losses(keep_buffers=self._config.cuda_graph_impl != "none").items():
            if name.endswith("load_balancing_loss"):
                table[:, _BALANCE].add_(values, alpha=1 / microbatches)
            elif name == "z_loss":
                table[:, _Z].add_(values, alpha=1 / (microbatches * sizes.tp * sizes.cp))
        return table

    def metrics(self, table: np.ndarray) -> dict[str, float]:
        if not self._shape:
            return {}
        loads, z_losses = table[:, _LOADS], table[:, _Z].copy()
        z_losses[self._run.architecture.num_layers :] /= self._run.config.mtp.num_steps or 1
        by_layer = {"load_balancing_loss": table[:, _BALANCE]}
        by_layer |= {"max_expert_load": loads.max(1) * loads.shape[1] / loads.sum(1).clip(min=1)}
        metrics = {"router_loss": table[:, _BALANCE].sum(), "max_expert_load": by_layer["max_expert_load"].max()}
        if self._config.moe_z_loss_coeff:
            by_layer["z_loss"], metrics["z_loss"] = z_losses, z_losses.sum()
        for name, values in by_layer.items() if self._config.moe_per_layer_logging else ():
            metrics |= {f"moe/{name}_layer_{layer}": value for layer, value in enumerate(values)}
        return {name: float(value) for name, value in metrics.items()}
