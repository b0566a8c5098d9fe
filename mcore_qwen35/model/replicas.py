"""Keeps the copies of a replicated tensor equal, by giving each the sum of all their gradients."""

from collections.abc import Mapping, Sequence

import torch.distributed as dist

from mcore_qwen35.model.stage import Stage


def sum_replica_gradients(stages: Sequence[Stage], groups: Mapping[str, dist.ProcessGroup]) -> None:
    """A rank can hold several copies, in different chunks, where Megatron would sum only one."""
    gradients: dict[str, list] = {}
    for stage in stages:
        for name, (key, _) in stage.copies.items():
            if (parameter := stage.get_parameter(name)).requires_grad:
                gradients.setdefault(key, []).append(parameter.main_grad)
    for key, (total, *others) in sorted(gradients.items()):
        for gradient in others:
            total.add_(gradient)
        if key in groups:
            dist.all_reduce(total, group=groups[key])
        for gradient in others:
            gradient.copy_(total)
