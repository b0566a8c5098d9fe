"""Adam's state for each parameter, behind one interface over Megatron's optimizers and the Adams inside them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "fp32_param"
_ADAMS_MASTER = "master_param"
_MUONS_MOMENTUM = "momentum_buffer"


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
        tensors = {}
        for name in (*MOMENTS, _MUONS_MOMENTUM, _ADAMS_MASTER):
            if name in state:
                tensors[name] = self.adam.get_unscaled_state(self.updated, name) if self.scaled else state[name]
        master = tensors.pop(_ADAMS_MASTER, self.updated)
        if master.dtype == torch.int16:
            master = (_high_bits(self.updated) + master).view(torch.float32)
        if self.parameter.dtype != torch.float32:
            tensors[MASTER] = master
        return tensors

    def commit(self, tensors: dict[str, Tensor]) -> None:
        """Makes changes to what `read` returned take effect."""
        if not self.scaled:
            return
        for name in MOMENTS:
            self.adam.set_scaled_state(self.updated, name, tensors[name])
        stored_master = self.adam.state[self.updated].get(_ADAMS_MASTER)
        if stored_master is None:
            return
        master = tensors.get(MASTER, self.updated.detach())
        if stored_master.dtype == torch.int16:
            master = _remainder(master, self.updated)
        self.adam.set_scaled_state(self.updated, _ADAMS_MASTER, master)


def _high_bits(weight: Tensor) -> Tensor:
    """With `store_param_remainders`, a master weight's bits are the bf16 weight's plus a signed 16-bit remainder."""
    return weight.detach().float().view(torch.int32)


def _remainder(master: Tensor, weight: Tensor) -> Tensor:
    """Returns the int16 that, added to the bf16 weight's `_high_bits`, gives the fp32 master weight."""
    difference = master.view(torch.int32) - _high_bits(weight)
    return difference.clamp_(-(2**15), 2**15 - 1).short()


def owned_states(optimizer: Any) -> Iterator[OwnedState]:
    """Yields the state of each parameter that this rank updates, given Megatron's `ChainedOptimizer`."""
    for part in optimizer.chained_optimizers:
        if part.is_stub_optimizer:
            continue
        if isinstance(part, DistributedOptimizer):
            yield from _sharded_states(part)
        else:
            yield from _whole_states(part)


def _paired(key_groups: list[list[Any]], value_groups: list[list[Any]]) -> dict[Any, Any]:
    """Pairs up two lists of parameter groups, tensor by tensor."""
    pairs: dict[Any, Any] = {}
    for keys, values in zip(key_groups, value_groups, strict=True):
        pairs.update(zip(keys, values, strict=True))
    return pairs


def _whole_states(part: Any) -> Iterator[OwnedState]:
    # An fp32 optimizer has neither list: it updates the model's own parameters.
    master_groups = getattr(part, "fp32_from_float16_groups", [])
    model_groups = getattr(part, "float16_groups", [])
    parameter_of_master = _paired(master_groups, model_groups)
    for updated in part.get_parameters():
        parameter = parameter_of_master.get(updated, updated)
        yield OwnedState(parameter, start=0, updated=updated, adam=part.optimizer, instance=None, scaled=False)


def _sharded_states(part: DistributedOptimizer) -> Iterator[OwnedState]:
    adam_holds_master = part.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
    float16_shards = part.shard_float16_groups if adam_holds_master else part.shard_fp32_from_float16_groups
    shards = _paired(part.model_fp32_groups, part.shard_fp32_groups)
    shards |= _paired(part.model_float16_groups, float16_shards)
    scaled = part.config.use_precision_aware_optimizer and hasattr(part.optimizer, "get_unscaled_state")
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
        inner_adams = getattr(part.optimizer, "sub_optimizers", ())
        for adam in (part.optimizer, *inner_adams):
            if adam:
                _set_step_count(adam, steps_taken)


def _set_step_count(adam: torch.optim.Optimizer, steps: int) -> None:
    """An Adam counts in each group or in each parameter's state, and with a tensor or with an int."""
    for holder in (*adam.param_groups, *adam.state.values()):
        if torch.is_tensor(holder.get("step")):
            holder["step"].fill_(steps)
        elif "step" in holder:
            holder["step"] = steps
