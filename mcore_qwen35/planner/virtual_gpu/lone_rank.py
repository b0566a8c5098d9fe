"""Stands in for all other ranks of a job, and records this one's sends, receives and collectives.

Every other rank is taken to hold the same integers as this one, which is so where all route their tokens alike.
"""

from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401 (It registers the backend.)
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.distributed import distributed_c10d

from mcore_qwen35.planner.virtual_gpu.counts import source_line
from mcore_qwen35.planner.virtual_gpu.hollow import tensors_in
from mcore_qwen35.planner.virtual_gpu.nccl import group_in, make_groups_of
from mcore_qwen35.planner.virtual_gpu.transfers import Event, Post, Transfer, Wait

EVENTS: list[Event] = []
_NUMBERS = count()
_pending: list[Transfer] = []  # the sends and receives of the call in progress


def answer(func: Any, args: Any) -> Any:
    """Returns what one of c10d's operators would."""
    name = func.overloadpacket.__name__
    group = group_in(args)
    tensors = tensors_in(args)
    is_point_to_point = name in ("send", "recv_")
    ranks = tuple(dist.get_process_group_ranks(group))
    peers = (ranks[args[2]],) if is_point_to_point else ranks
    shape = f"{list(tensors[0].shape)} {str(tensors[0].dtype).removeprefix('torch.')}"
    transfer = Transfer(name.strip("_"), (group.group_desc, ranks), peers, shape, source_line())
    if is_point_to_point:
        _pending.append(transfer)
    else:
        post = Post(next(_NUMBERS), (transfer,), is_batch=True)
        EVENTS.append(post)
        EVENTS.append(Wait(post.number))
    if "allgather" in name and not tensors[-1].is_floating_point():
        *outputs, own = tensors
        for output in outputs:
            output.view(-1, own.numel()).copy_(own.flatten())
    work = FakeWork().boxed()
    return (args[0], work) if len(func._schema.returns) == 2 else work


class _Work:
    """Posts the pending sends and receives, and records when they are waited for."""

    def __init__(self, is_batch: bool) -> None:
        post = Post(next(_NUMBERS), tuple(_pending), is_batch)
        EVENTS.append(post)
        _pending.clear()
        self._number = post.number

    def wait(self) -> bool:
        EVENTS.append(Wait(self._number))
        return True


def _post(operator: str, tensor: Tensor, peer: int, group: dist.ProcessGroup | None) -> None:
    group = group or distributed_c10d._get_default_group()
    getattr(group, operator)([tensor], dist.get_group_rank(group, peer), 0)


def _isend(tensor: Tensor, dst: int, group: dist.ProcessGroup | None = None) -> _Work:
    _post("send", tensor, dst, group)
    return _Work(is_batch=False)


def _irecv(tensor: Tensor, src: int, group: dist.ProcessGroup | None = None) -> _Work:
    _post("recv", tensor, src, group)
    return _Work(is_batch=False)


def _batch_isend_irecv(operations: list[dist.P2POp]) -> list[_Work]:
    for operation in operations:
        operator = "send" if operation.op is _isend else "recv"
        _post(operator, operation.tensor, operation.peer, operation.group)
    return [_Work(is_batch=True)]


def replace_network() -> None:
    make_groups_of("fake")
    for module in (dist, distributed_c10d):
        vars(module).update(isend=_isend, irecv=_irecv, batch_isend_irecv=_batch_isend_irecv)
