"""Mends Megatron's distributed optimizer for GDN's small fp32 parameters, whether our trainer or a host builds it."""

from functools import cache
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from mcore_qwen35.compat import versions


@cache
def mend_optimizer() -> None:
    """Applies the patches that the installed release needs."""
    _mend_index()
    _detach_shards()
    _mend_offload()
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


def _detach_shards() -> None:
    """Before 0.20 the optimizer takes attached views of fp32 parameters, which CPU offload and loading both refuse."""
    if not versions.FP32_SHARDS_ARE_ATTACHED:
        return
    build_groups = DistributedOptimizer._build_model_and_main_param_groups

    def build_from_detached_views(buffer_ranges: Any, buffer_of: Any, *arguments: Any, **named: Any) -> Any:
        fp32_parameters = [parameter for parameter in buffer_of if parameter.dtype == torch.float32]
        for parameter in fp32_parameters:
            vars(parameter).update(view=parameter.detach().view)
        try:
            return build_groups(buffer_ranges, buffer_of, *arguments, **named)
        finally:
            for parameter in fp32_parameters:
                del parameter.view

    DistributedOptimizer._build_model_and_main_param_groups = staticmethod(build_from_detached_views)


def _mend_offload() -> None:
    """Gives a gradient to each fp32 shard that the offloading optimizer keeps on the GPU. Before 0.21 they get none."""
    if not versions.OFFLOAD_SKIPS_FP32_SHARDS:
        return
    build_parts = HybridDeviceOptimizer._init_sub_optimizers  # Loading a state dict calls it again.

    def build_parts_with_a_hook(optimizer: Any) -> None:
        def hand_over_gradients(*_: Any) -> None:
            for shard, updated in optimizer.param_to_inner_param.items():
                if updated is shard and hasattr(shard, "decoupled_grad"):
                    shard.grad = shard.decoupled_grad

        build_parts(optimizer)
        if optimizer.gpu_optimizer:
            optimizer.gpu_optimizer.register_step_pre_hook(hand_over_gradients)

    HybridDeviceOptimizer._init_sub_optimizers = build_parts_with_a_hook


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
