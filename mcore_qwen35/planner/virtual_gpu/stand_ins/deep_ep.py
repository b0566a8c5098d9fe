"""Stands in for the package `deep_ep`, as far as Megatron's `deepep` backend of the flex dispatcher uses it.

A token goes once to each rank that holds any of its experts, and arrives in the order of its sender's rank.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE, inside_the_device, is_on_device, put_on_device
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import require, require_contiguous

_GROUP_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)


class EventHandle:
    """The virtual GPU has one stream, so there is nothing to wait for."""


class EventOverlap:
    def __init__(self, event: EventHandle | None = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        require(self.event is not None, "DeepEP returns an event only with async_finish")


class Config:
    """DeepEP allocates its buffers outside torch, so like NCCL's they aren't counted."""

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class _Routes(NamedTuple):
    num_tokens: int
    tokens: Tensor  # that are sent, by destination
    sent: list[int]
    received: list[int]


@contextlib.contextmanager
def _on_indices() -> Iterator[None]:
    """Indices of any size are computed in this block, even on the hollow GPU."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _launch(
    name: str,
    given: list[Tensor],
    made: list[Tensor],
    previous_event: EventOverlap | None = None,
    async_finish: bool = False,
    allocate_on_comm_stream: bool = False,
) -> EventOverlap:
    require(all(map(is_on_device, given)), f"DeepEP's {name} was given a tensor on the host")
    require_contiguous(*given)
    require(
        not allocate_on_comm_stream or (async_finish and previous_event and previous_event.event),
        "DeepEP allocates on its own stream only with async_finish and a previous event",
    )
    put_on_device(made)
    COUNTS.launch(f"deep_ep {name}", given + made)
    return EventOverlap(EventHandle() if async_finish else None)


class Buffer:
    def __init__(self, group: dist.ProcessGroup, num_nvl_bytes: int = 0, num_rdma_bytes: int = 0) -> None:
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        require(new_num_sms % 2 == 0, "DeepEP needs an even number of SMs")

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        require(num_ranks in _GROUP_SIZES, f"DeepEP has no configuration for {num_ranks} ranks")
        return Config()

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx: Tensor, num_experts: int, **streams: Any) -> tuple[Any, ...]:
        ranks = self.group.size()
        require(topk_idx.dim() == 2 and topk_idx.dtype == torch.int64, "DeepEP takes a matrix of int64 experts")
        with _on_indices():
            owners = topk_idx.div(num_experts // ranks, rounding_mode="floor")
            in_rank = (owners[:, :, None] == torch.arange(ranks)).any(1)
            per_rank, per_expert = in_rank.sum(0).int(), topk_idx[topk_idx >= 0].bincount(minlength=num_experts).int()
        event = _launch("layout", [topk_idx], [per_rank, per_expert, in_rank], **streams)
        return per_rank, None, per_expert, in_rank, event

    def dispatch(
        self,
        x: Tensor,
        handle: _Routes | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        **streams: Any,
    ) -> tuple[Any, ...]:
        """With the `handle` of an earlier call, rows take the same routes and the host doesn't wait."""
        if handle:
            rows = self._send(x, handle)
            return rows, None, None, None, None, _launch("dispatch", [x], [rows], **streams)
        assert is_token_in_rank is not None and num_tokens_per_expert is not None
        assert topk_idx is not None and topk_weights is not None
        require(topk_weights.dtype == torch.float32, "DeepEP takes fp32 probabilities")
        ranks, own = self.group.size(), self.group.rank()
        local = len(num_tokens_per_expert) // ranks
        COUNTS.host_wait()
        with _on_indices():
            sent = is_token_in_rank.sum(0)
            received = self._exchange(sent, [1] * ranks, [1] * ranks)
            routes = _Routes(len(x), is_token_in_rank.T.nonzero()[:, 1], sent.tolist(), received.tolist())
            experts = self._exchange(topk_idx[routes.tokens], routes.sent, routes.received) - own * local
            experts[(experts < 0) | (experts >= local)] = -1
            counts = experts[experts >= 0].bincount(minlength=local).tolist()
        rows, weights = self._send(x, routes), self._send(topk_weights, routes)
        with inside_the_device():
            weights.masked_fill_(experts < 0, 0)
        event = _launch("dispatch", [x, topk_idx, topk_weights], [rows, experts, weights], **streams)
        return rows, experts, weights, counts, routes, event

    def combine(
        self, x: Tensor, handle: _Routes, topk_weights: Tensor | None = None, **streams: Any
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        require(x.dtype == torch.bfloat16, "DeepEP combines only bf16")
        given = [x] if topk_weights is None else [x, topk_weights]
        sums = [self._sum_at_origin(each, handle) for each in given]
        return sums[0], None if topk_weights is None else sums[1], _launch("combine", given, sums, **streams)

    def _send(self, rows: Tensor, routes: _Routes) -> Tensor:
        require(len(rows) == routes.num_tokens, "DeepEP's routes are for another number of tokens")
        self._count(rows, routes.sent)
        with inside_the_device():
            if not DEVICE.has_values:
                return rows.new_empty(sum(routes.received), rows.shape[1])
            return self._exchange(rows[routes.tokens], routes.sent, routes.received)

    def _sum_at_origin(self, rows: Tensor, routes: _Routes) -> Tensor:
        require(len(rows) == sum(routes.received), "DeepEP combines as many rows as it dispatched")
        self._count(rows, routes.received)
        with inside_the_device():
            if not DEVICE.has_values:
                return rows.new_empty(routes.num_tokens, rows.shape[1])
            returned = self._exchange(rows, routes.received, routes.sent).float()
            return torch.zeros(routes.num_tokens, rows.shape[1]).index_add_(0, routes.tokens, returned).to(rows.dtype)

    def _count(self, rows: Tensor, splits: list[int]) -> None:
        leaving = sum(splits) - splits[self.group.rank()]
        COUNTS.bytes_sent[self.group.group_desc] += leaving * rows.shape[1] * rows.itemsize

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if not DEVICE.has_values:  # Every other rank is taken to hold the same integers.
            return torch.cat([rows.split(sent)[self.group.rank()]] * len(sent))
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        self.group.alltoall_base(arrived, rows.detach().contiguous(), received, sent).wait()
        return arrived
