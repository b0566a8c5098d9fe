"""Adam's state for each parameter, behind one interface over Megatron's optimizers and the Adams inside them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "fp32_param"
_ADAMS_MASTER, _MUONS_MOMENTUM = "master_param", "momentum_buffer"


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
        """Returns the state in fp32, however the optimizer keeps it, so that a checkpoint has one form."""
        state = self.adam.state[self.updated]
        names = [name for name in (*MOMENTS, _MUONS_MOMENTUM, _ADAMS_MASTER) if name in state]
        tensors = {
            name: self.adam.get_unscaled_state(self.updated, name) if self.scaled else state[name] for name in names
        }
        master = tensors.pop(_ADAMS_MASTER, self.updated)
        if master.dtype == torch.int16:
            master = (_high_bits(self.updated) + master).view(torch.float32)
        return tensors if self.parameter.dtype == torch.float32 else tensors | {MASTER: master}

    def commit(self, tensors: dict[str, Tensor]) -> None:
        """Makes changes to what `read` returned take effect."""
        if not self.scaled:
            return
        for name in MOMENTS:
            self.adam.set_scaled_state(self.updated, name, tensors[name])
        if (held := self.adam.state[self.updated].get(_ADAMS_MASTER)) is not None:
            master = tensors.get(MASTER, self.updated.detach())
            if held.dtype == torch.int16:
                master = (master.view(torch.int32) - _high_bits(self.updated)).clamp(-(2**15), 2**15 - 1).short()
            self.adam.set_scaled_state(self.updated, _ADAMS_MASTER, master)


def _high_bits(weight: Tensor) -> Tensor:
    """With `store_param_remainders`, a master weight's bits are the bf16 weight's plus a signed 16-bit remainder."""
    return weight.detach().float().view(torch.int32)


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
    adam_holds_master = part.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
    narrow = part.shard_float16_groups if adam_holds_master else part.shard_fp32_from_float16_groups
    scaled = part.config.use_precision_aware_optimizer and hasattr(part.optimizer, "get_unscaled_state")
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
