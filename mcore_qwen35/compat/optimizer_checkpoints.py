"""Mends the distributed optimizer's own checkpoints for GDN's small fp32 parameters. Hosts save and load with those."""

from functools import cache
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from mcore_qwen35.compat import versions


@cache
def mend_optimizer_checkpoints() -> None:
    """Applies the patches that the installed release needs."""
    _mend_index()
    _mend_loading()
    _mend_bucket_ends()


def _mend_index() -> None:
    """Makes the distributed optimizer's checkpoints right for a group of fp32 and bf16 parameters, as GDN's is.

    Before 0.20 it numbers a group's parameters in the order of DDP's buffers, and then moves the fp32 ones to the
    front. Sorting them first changes nothing else, and nothing at all for a group of one dtype.
    """
    if not versions.OPTIMIZER_MISINDEXES_MIXED_GROUPS:
        return
    build_ranges = DistributedOptimizer._build_optimizer_group_ranges

    def build_with_fp32_first(*arguments: Any, **named: Any) -> tuple[dict[Any, tuple[int, int]], list[Any]]:
        index, groups = build_ranges(*arguments, **named)
        for group_number, group in enumerate(groups):
            group["params"].sort(key=lambda parameter: parameter.dtype != torch.float32)
            for position, parameter in enumerate(group["params"]):
                index[parameter] = (group_number, position)
        return index, groups

    DistributedOptimizer._build_optimizer_group_ranges = staticmethod(build_with_fp32_first)


def _mend_loading() -> None:
    """Lets the distributed optimizer load fp32 parameters. Before 0.20 it writes into attached views of them."""
    if versions.FP32_SHARDS_ARE_ATTACHED:
        load = DistributedOptimizer._set_main_param_and_optimizer_states
        DistributedOptimizer._set_main_param_and_optimizer_states = torch.no_grad()(load)


def _mend_bucket_ends() -> None:
    """Cuts off the padding that the `dp_reshardable` format puts past the end of a bucket before 0.21.

    It does that where the parameter before the embedding's bucket has no multiple of 64 elements, and the save fails.
    """
    if not versions.OPTIMIZER_SAVES_PAST_A_BUCKET:
        return
    describe = DistributedOptimizer.sharded_param_state_dp_reshardable

    def describe_within_buckets(*arguments: Any, **named: Any) -> Any:
        state = describe(*arguments, **named)
        for shard in nested_values(state):
            if isinstance(shard, ShardedTensor):
                room = shard.global_shape[0] - shard.global_offset[0]
                if shard.local_shape[0] > room:
                    shard.data = shard.data[:room]
                    shard.local_shape = (room,)
        return state

    DistributedOptimizer.sharded_param_state_dp_reshardable = describe_within_buckets
