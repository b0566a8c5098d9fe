"""Adam's state for each parameter, behind one interface over Megatron's optimizers and the Adams inside them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "fp32_param"
REMAINDER = "param_remainder"  # the low 16 bits of a master weight, whose high bits are the bf16 weight


@dataclass(frozen=True, eq=False)
class OwnedState:
    """The state that this rank keeps for the flattened parameter's elements from `start` on."""

    parameter: nn.Parameter
    start: int
    updated: Tensor  # what Adam updates: those elements, or an fp32 copy of them
    adam: Any
    instance: int | None  # which of the distributed optimizer's copies it is in; None where DP doesn't shard it
    scaled: bool  # Transformer Engine's precision-aware Adam, whose state is read and written through methods

    def read(self) -> dict[str, Tensor]:
        state = self.adam.state[self.updated]
        names = [name for name in (*MOMENTS, "master_param") if name in state]
        tensors = {
            name: self.adam.get_unscaled_state(self.updated, name) if self.scaled else state[name] for name in names
        }
        master = tensors.pop("master_param", self.updated)
        if self.parameter.dtype != torch.float32:
            tensors[REMAINDER if master.dtype == torch.int16 else MASTER] = master
        return tensors

    def commit(self, tensors: dict[str, Tensor]) -> None:
        """Makes changes to what `read` returned take effect."""
        if self.scaled:
            for name, tensor in tensors.items():
                self.adam.set_scaled_state(self.updated, name if name in MOMENTS else "master_param", tensor)


def owned_states(optimizer: Any) -> Iterator[OwnedState]:
    for part in optimizer.chained_optimizers:
        if part.is_stub_optimizer:
            continue
        if isinstance(part, DistributedOptimizer):
            yield from _sharded_states(part)
            continue
        masters = _pairs(getattr(part, "fp32_from_float16_groups", []), getattr(part, "float16_groups", []))
        for updated in part.get_parameters():
            yield OwnedState(masters.get(updated, updated), 0, updated, part.optimizer, None, False)


def _pairs(keys: list[list[Any]], values: list[list[Any]]) -> dict[Any, Any]:
    return {key: value for groups in zip(keys, values, strict=True) for key, value in zip(*groups, strict=True)}


def _sharded_states(part: Any) -> Iterator[OwnedState]:
    """Not through Megatron's own index, which before 0.19 is wrong in a group of fp32 and bf16 parameters."""
    precision_aware = part.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
    narrow = part.shard_float16_groups if precision_aware else part.shard_fp32_from_float16_groups
    scaled = precision_aware and hasattr(part.optimizer, "get_unscaled_state")
    shards = _pairs(part.model_fp32_groups, part.shard_fp32_groups) | _pairs(part.model_float16_groups, narrow)
    for parameter, updated in shards.items():
        start = part._get_model_param_range_map(parameter)["param"].start
        yield OwnedState(parameter, start, updated, part.optimizer, part.distributed_optimizer_instance_id, scaled)


def allocate_state(optimizer: Any, steps_taken: int) -> None:
    """Has every Adam make its own state, by a step with no gradient and no learning rate, and sets its step count.

    Megatron's `load_state_dict` instead gives all parameters one `step` tensor, which torch then raises once for each.
    """
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for part in optimizer.chained_optimizers:
        # CPU offload keeps an Adam for each device inside its own.
        for adam in filter(None, (part.optimizer, *getattr(part.optimizer, "sub_optimizers", ()))):
            for holder in (*adam.param_groups, *adam.state.values()):
                if torch.is_tensor(holder.get("step")):
                    holder["step"].fill_(steps_taken)
                elif "step" in holder:
                    holder["step"] = steps_taken
