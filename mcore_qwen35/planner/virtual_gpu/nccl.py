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
_WITH_GLOO_FOR_THE_HOST: set[str] = set()  # those among them whose backend is "cpu:gloo,cuda:nccl"


def _is_nccl(group: dist.ProcessGroup | None) -> bool:
    return (group or distributed_c10d._get_default_group()).group_name in _NCCL_GROUPS


def group_in(args: Any) -> dist.ProcessGroup:
    """Returns the process group among the arguments of one of c10d's operators."""
    boxed = next(value for value in args if isinstance(value, torch.ScriptObject))
    return dist.ProcessGroup.unbox(boxed)


def _bytes_sent(name: str, args: Any, group: dist.ProcessGroup) -> int:
    """Returns what this rank sends, where a collective is a ring."""
    ranks = group.size()
    if name == "alltoall_base_":
        sent = args[1]
        input_splits = args[4]
        share_kept = input_splits[group.rank()] / max(1, len(sent)) if input_splits else 1 / ranks
        return round(sent.nbytes * (1 - share_kept))
    # Each is a multiple of the first argument, which is the output where that differs from the input.
    if "allreduce" in name:
        multiple = 2 * (ranks - 1) / ranks
    elif "allgather" in name:
        multiple = (ranks - 1) / ranks
    elif "reduce_scatter" in name:
        multiple = ranks - 1
    elif "recv" in name or ranks == 1:
        multiple = 0
    else:
        multiple = 1
    first_argument_bytes = sum(tensor.nbytes for tensor in tensors_in(args[:1]))
    return round(first_argument_bytes * multiple)


def check_collective(name: str, args: Any) -> None:
    """Checks and counts one of c10d's operators."""
    tensors = tensors_in(args)
    group = group_in(args)
    on_device = [is_on_device(tensor) for tensor in tensors]
    if not _is_nccl(group):
        if any(on_device) and name in ("send", "recv_"):
            raise VirtualGpuError(f"gloo can't send or receive a GPU tensor, at {source_line()}.")
        return
    if group.group_name in _WITH_GLOO_FOR_THE_HOST and not any(on_device):
        return
    if name == "barrier":
        COUNTS.host_wait()
        return
    if not all(on_device):
        raise VirtualGpuError(f"An NCCL group was given a tensor on the host, in {name} at {source_line()}.")
    must_be_contiguous = tensors_in(args[1:]) if name == "allgather_" else tensors
    if not all(tensor.is_contiguous() for tensor in must_be_contiguous):
        raise VirtualGpuError(f"NCCL needs contiguous tensors, in {name} at {source_line()}.")
    COUNTS.launch(f"nccl {name}", tensors)
    size = _bytes_sent(name, args, group)
    if size:
        COUNTS.bytes_sent[group.group_desc] += size


def for_gloo(name: str, args: Any) -> Any:
    """Returns the arguments with which gloo does what NCCL would."""
    if name == "_allgather_base_":  # NCCL goes by the sizes alone, so the output may have an axis for the ranks.
        output, own, *others = args
        return output.view(-1), own.view(-1), *others
    # NCCL gathers tensors of several dtypes in one call, and gloo would convert them all to one.
    if name != "allgather_into_tensor_coalesced_":
        return args
    outputs, inputs, *others = args
    output_bytes = [tensor.view(torch.uint8) for tensor in outputs]
    input_bytes = [tensor.view(torch.uint8) for tensor in inputs]
    return output_bytes, input_bytes, *others


class _Send:
    """NCCL may read a tensor at any time until its send is waited for, so until then it must stay as it is."""

    def __init__(self, work: Any, tensor: Tensor, sent: Tensor) -> None:
        """`sent` is the copy of `tensor` that gloo sends."""
        self._work = work
        self._tensor = tensor
        self._sent = sent
        self._allocation = weakref.ref(allocation_of(tensor))
        self._line = source_line()

    def wait(self) -> bool:
        if self._work is not None:
            if self._allocation() is None:
                raise VirtualGpuError(f"A tensor was freed while it was being sent from {self._line}.")
            with inside_the_device():
                bytes_now = self._tensor.detach().flatten().view(torch.uint8)
                bytes_sent = self._sent.flatten().view(torch.uint8)
                if not bytes_now.equal(bytes_sent):
                    raise VirtualGpuError(f"A tensor was overwritten while it was being sent from {self._line}.")
            work = self._work
            self._work = None
            work.wait()
        return True


def make_groups_of(stand_in: str) -> None:
    """From now on the backend `stand_in` runs each new NCCL group. The "fake" backend runs gloo's groups too."""
    make_group = distributed_c10d._new_process_group_helper
    object_device = distributed_c10d._get_object_coll_device

    def make_stand_in(size: int, rank: int, ranks: Any, backend: str, store: Any, name: Any, **options: Any) -> Any:
        _NCCL_GROUPS.discard(name)
        _WITH_GLOO_FOR_THE_HOST.discard(name)
        if "nccl" not in backend:
            if stand_in == "fake":
                backend = dist.Backend(stand_in)
            return make_group(size, rank, ranks, backend, store, name, **options)
        options |= {"backend_options": None, "device_id": None}
        group, prefix_store = make_group(size, rank, ranks, dist.Backend(stand_in), store, name, **options)
        if isinstance(group, dist.ProcessGroup):
            _NCCL_GROUPS.add(name)
            if "gloo" in backend:
                _WITH_GLOO_FOR_THE_HOST.add(name)
            # `get_backend` reads this, and so does `new_group` for its default.
            distributed_c10d._world.pg_map[group] = (backend, prefix_store)
        return group, prefix_store

    vars(distributed_c10d).update(
        _new_process_group_helper=make_stand_in,
        _get_object_coll_device=lambda group=None: "cuda" if _is_nccl(group) else object_device(group),
    )
    vars(torch.cuda.nccl).update(version=lambda: _VERSION)


def replace_nccl() -> None:
    make_groups_of("gloo")
    isend = dist.isend
    wait = dist.Work.wait

    def checked_isend(tensor: Tensor, dst: int | None = None, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (_is_nccl(group) and is_on_device(tensor)):
            return isend(tensor, dst, group, *args, **kwargs)
        with inside_the_device():
            sent = tensor.detach().clone()
        vars(sent.untyped_storage())["allocation"] = Allocation(0)  # NCCL makes no such copy.
        work = isend(sent, dst, group, *args, **kwargs)
        return _Send(work, tensor, sent)

    def uncounted_wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        """gloo finishes some collectives with copies of its own."""
        with inside_the_device():
            return wait(work, *args, **kwargs)

    for module in (dist, distributed_c10d):
        vars(module).update(isend=checked_isend)
    dist.Work.wait = uncounted_wait  # type: ignore[method-assign,assignment]
    allow_uneven_all_gather()
