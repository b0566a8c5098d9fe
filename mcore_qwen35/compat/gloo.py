"""Gives gloo what NCCL can do and Megatron relies on. A GPU run never applies it."""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor


@functools.cache
def allow_uneven_all_gather() -> None:
    """Lets `all_gather` take another size from each rank, as NCCL's does. Expert TP gathers its tokens that way."""
    all_gather = dist.all_gather

    def all_gather_of_any_sizes(outputs: list[Tensor], tensor: Tensor, group: Any = None, **options: Any) -> Any:
        if len({output.shape for output in outputs}) == 1:
            return all_gather(outputs, tensor, group, **options)
        outputs[dist.get_rank(group)].copy_(tensor)
        for rank, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=rank)
        return None

    vars(dist).update(all_gather=all_gather_of_any_sizes)
