"""Runs NCCL's process groups over gloo, and holds them to NCCL's rules."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from mcore_qwen35.compat.gloo import allow_uneven_all_gather
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, Allocation, source_line
from mcore_qwen35.planner.virtual_gpu.device_tensors import (
    VirtualGpuError,
    allocation_of,
    inside_the_device,
    is_on_device,
)
from mcore_qwen35.planner.virtual_gpu.hollow import tensors_in

_VERSION = (2, 30, 7)
_NCCL_GROUPS: set[str] = set()


def _is_nccl(group: dist.ProcessGroup | None) -> bool:
    return (group or distributed_c10d._get_default_group()).group_name in _NCCL_GROUPS


def group_in(args: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(next(value for value in args if isinstance(value, torch.ScriptObject)))


def _bytes_sent(name: str, args: Any, group: dist.ProcessGroup) -> int:
    """Returns what this rank sends, where a collective is a ring."""
    first, ranks = sum(tensor.nbytes for tensor in tensors_in(args[:1])), group.size()
    if name == "alltoall_base_":
        kept = args[4][group.rank()] / max(1, len(args[1])) if args[4] else 1 / ranks
        return round(args[1].nbytes * (1 - kept))
    shares = {
        "allreduce": 2 * (ranks - 1) / ranks,
        "allgather": (ranks - 1) / ranks,
        "reduce_scatter": ranks - 1,
        "recv": 0,
    }
    return round(first * next((share for kind, share in shares.items() if kind in name), ranks > 1))


def check_collective(name: str, args: Any) -> None:
    """Checks and counts one of c10d's operators."""
    tensors, group = tensors_in(args), group_in(args)
    on_device = [is_on_device(tensor) for tensor in tensors]
    if not _is_nccl(group):
        if any(on_device) and name in ("send", "recv_"):
            raise VirtualGpuError(f"gloo can't send or receive a GPU tensor, at {source_line()}.")
    elif name == "barrier":
        COUNTS.host_wait()
    elif not all(on_device):
        raise VirtualGpuError(f"An NCCL group was given a tensor on the host, in {name} at {source_line()}.")
    elif not all(tensor.is_contiguous() for tensor in tensors_in(args[1:] if name == "allgather_" else args)):
        raise VirtualGpuError(f"NCCL needs contiguous tensors, in {name} at {source_line()}.")
    else:
        COUNTS.launch(f"nccl {name}", tensors)
        if size := _bytes_sent(name, args, group):
            COUNTS.bytes_sent[group.group_desc] += size


def for_gloo(name: str, args: Any) -> Any:
    """NCCL gathers tensors of several dtypes in one call, and gloo would convert them all to one."""
    if name != "allgather_into_tensor_coalesced_":
        return args
    return *([tensor.view(torch.uint8) for tensor in tensors] for tensors in args[:2]), *args[2:]


class _Send:
    """NCCL may read a tensor at any time until its send is waited for, so until then it must stay as it is."""

    def __init__(self, work: Any, tensor: Tensor, sent: Tensor) -> None:
        self._work, self._tensor, self._sent = work, tensor, sent
        self._memory, self._line = weakref.ref(allocation_of(tensor)), source_line()

    def wait(self) -> bool:
        if self._work is not None:
            if self._memory() is None:
                raise VirtualGpuError(f"A tensor was freed while it was being sent from {self._line}.")
            with inside_the_device():
                if not self._tensor.detach().flatten().view(torch.uint8).equal(self._sent.flatten().view(torch.uint8)):
                    raise VirtualGpuError(f"A tensor was overwritten while it was being sent from {self._line}.")
            work, self._work = self._work, None
            work.wait()
        return True


def make_groups_of(stand_in: str) -> None:
    """From now on this backend is behind each NCCL group. The fake one is behind gloo's groups too."""
    make_group, object_device = distributed_c10d._new_process_group_helper, distributed_c10d._get_object_coll_device

    def make_stand_in(size: int, rank: int, ranks: Any, backend: str, store: Any, name: Any, **options: Any) -> Any:
        _NCCL_GROUPS.discard(name)
        if backend != "nccl":
            return make_group(
                size, rank, ranks, dist.Backend(stand_in) if stand_in == "fake" else backend, store, name, **options
            )
        options |= {"backend_options": None, "device_id": None}
        group, prefixed = make_group(size, rank, ranks, dist.Backend(stand_in), store, name, **options)
        if isinstance(group, dist.ProcessGroup):
            _NCCL_GROUPS.add(name)
            # `get_backend` reads this, and so does `new_group` for its default.
            distributed_c10d._world.pg_map[group] = (backend, prefixed)
        return group, prefixed

    vars(distributed_c10d).update(
        _new_process_group_helper=make_stand_in,
        _get_object_coll_device=lambda group=None: "cuda" if _is_nccl(group) else object_device(group),
    )
    vars(torch.cuda.nccl).update(version=lambda: _VERSION)


def replace_nccl() -> None:
    make_groups_of("gloo")
    isend, wait = dist.isend, dist.Work.wait

    def checked_isend(tensor: Tensor, dst: int | None = None, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (_is_nccl(group) and is_on_device(tensor)):
            return isend(tensor, dst, group, *args, **kwargs)
        with inside_the_device():
            sent = tensor.detach().clone()
        vars(sent.untyped_storage())["allocation"] = Allocation(0)  # NCCL makes no such copy.
        return _Send(isend(sent, dst, group, *args, **kwargs), tensor, sent)

    def uncounted_wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        """gloo finishes some collectives with copies of its own."""
        with inside_the_device():
            return wait(work, *args, **kwargs)

    for module in (dist, distributed_c10d):
        vars(module).update(isend=checked_isend)
    dist.Work.wait = uncounted_wait  # type: ignore[method-assign,assignment]
    allow_uneven_all_gather()
