"""Stands in for the package `deep_ep`, as far as Megatron's `deepep` backend of the flex dispatcher uses it.

A token goes once to each rank that holds any of its experts, and arrives in the order of its sender's rank.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.planner.virtual_gpu.device_tensors import (
    DEVICE,
    inside_the_device,
    is_on_device,
    on_indices,
    put_on_device,
)
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import require, require_contiguous
from mcore_qwen35.planner.virtual_gpu.stand_ins.hybrid_ep import HybridEPBuffer as HybridEPBuffer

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
    tokens: Tensor  # the indices of the tokens that are sent, in the order of their destinations
    sent: list[int]  # how many go to each rank
    received: list[int]  # how many come from each rank


def _launch(
    name: str,
    inputs: list[Tensor],
    outputs: list[Tensor],
    previous_event: EventOverlap | None = None,
    async_finish: bool = False,
    allocate_on_comm_stream: bool = False,
) -> EventOverlap:
    require(all(map(is_on_device, inputs)), f"DeepEP's {name} was given a tensor on the host")
    require_contiguous(*inputs)
    require(
        not allocate_on_comm_stream or (async_finish and previous_event and previous_event.event),
        "DeepEP allocates on its own stream only with async_finish and a previous event",
    )
    put_on_device(outputs)
    COUNTS.launch(f"deep_ep {name}", inputs + outputs)
    return EventOverlap(EventHandle() if async_finish else None)


class Buffer:
    def __init__(self, group: dist.ProcessGroup, num_nvl_bytes: int = 0, num_rdma_bytes: int = 0) -> None:
        self.group = group
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes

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
        with on_indices():
            owners = topk_idx.div(num_experts // ranks, rounding_mode="floor")
            in_rank = (owners[:, :, None] == torch.arange(ranks)).any(1)
            per_rank = in_rank.sum(0).int()
            per_expert = topk_idx[topk_idx >= 0].bincount(minlength=num_experts).int()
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
            event = _launch("dispatch", [x], [rows], **streams)
            return rows, None, None, None, None, event
        assert is_token_in_rank is not None and num_tokens_per_expert is not None
        assert topk_idx is not None and topk_weights is not None
        require(topk_weights.dtype == torch.float32, "DeepEP takes fp32 probabilities")
        ranks = self.group.size()
        local_experts = len(num_tokens_per_expert) // ranks
        first_local_expert = self.group.rank() * local_experts
        COUNTS.host_wait()
        with on_indices():
            sent = is_token_in_rank.sum(0)
            one_each = [1] * ranks
            received = self._all_to_all(sent, one_each, one_each)
            tokens_by_destination = is_token_in_rank.T.nonzero()[:, 1]
            routes = _Routes(len(x), tokens_by_destination, sent.tolist(), received.tolist())
            experts = self._all_to_all(topk_idx[routes.tokens], routes.sent, routes.received) - first_local_expert
            experts[(experts < 0) | (experts >= local_experts)] = -1
            counts = experts[experts >= 0].bincount(minlength=local_experts).tolist()
        rows = self._send(x, routes)
        weights = self._send(topk_weights, routes)
        with inside_the_device():
            weights.masked_fill_(experts < 0, 0)
        event = _launch("dispatch", [x, topk_idx, topk_weights], [rows, experts, weights], **streams)
        return rows, experts, weights, counts, routes, event

    def combine(
        self, x: Tensor, handle: _Routes, topk_weights: Tensor | None = None, **streams: Any
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        require(x.dtype == torch.bfloat16, "DeepEP combines only bf16")
        inputs = [x] if topk_weights is None else [x, topk_weights]
        sums = [self._sum_at_origin(each, handle) for each in inputs]
        event = _launch("combine", inputs, sums, **streams)
        combined_weights = None if topk_weights is None else sums[1]
        return sums[0], combined_weights, event

    def _send(self, rows: Tensor, routes: _Routes) -> Tensor:
        require(len(rows) == routes.num_tokens, "DeepEP's routes are for another number of tokens")
        self._count(rows, routes.sent)
        with inside_the_device():
            if not DEVICE.has_values:
                return rows.new_empty(sum(routes.received), rows.shape[1])
            return self._all_to_all(rows[routes.tokens], routes.sent, routes.received)

    def _sum_at_origin(self, rows: Tensor, routes: _Routes) -> Tensor:
        require(len(rows) == sum(routes.received), "DeepEP combines as many rows as it dispatched")
        self._count(rows, routes.received)
        with inside_the_device():
            if not DEVICE.has_values:
                return rows.new_empty(routes.num_tokens, rows.shape[1])
            returned = self._all_to_all(rows, routes.received, routes.sent).float()
            sums = torch.zeros(routes.num_tokens, rows.shape[1])
            sums.index_add_(0, routes.tokens, returned)
            return sums.to(rows.dtype)

    def _count(self, rows: Tensor, splits: list[int]) -> None:
        leaving = sum(splits) - splits[self.group.rank()]
        COUNTS.bytes_sent[self.group.group_desc] += leaving * rows.shape[1] * rows.itemsize

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if not DEVICE.has_values:  # Every other rank is taken to hold the same integers.
            for_this_rank = rows.split(sent)[self.group.rank()]
            return torch.cat([for_this_rank] * len(sent))
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        self.group.alltoall_base(arrived, rows.detach().contiguous(), received, sent).wait()
        return arrived
