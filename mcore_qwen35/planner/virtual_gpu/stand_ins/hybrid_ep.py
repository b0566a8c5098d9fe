"""Stands in for `deep_ep.HybridEPBuffer`, of DeepEP's `hybrid-ep` branch, as far as Megatron's flex dispatcher uses it.

All ranks learn every token's experts. A token is sent once to each rank that holds any of them. That rank copies it to
each of those experts' runs of rows, which are padded with zeros. A run keeps the order of the senders' ranks.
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
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, require, require_contiguous


class _Handle(NamedTuple):
    """Megatron reads only a handle's last entry."""

    own_tokens: int
    tokens: Tensor  # for each row that holds a token: its index among all ranks' tokens,
    experts: Tensor  # its expert,
    rows: Tensor  # and the row
    padded_counts: Tensor  # of each local expert
    sent: int  # the copies of this rank's tokens that go to other ranks
    received: int  # the tokens that have any local expert
    pad_multiple: int
    overflow_flag: Tensor


class HybridEPBuffer:
    """Its buffers are outside torch, so like NCCL's they aren't counted."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        enable_custom_allgather: bool = False,
    ) -> None:
        refuse(use_fp8=use_fp8)
        self.group = group
        self._local_experts = num_local_experts

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        num_of_experts_per_rank: int | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        handle: _Handle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
    ) -> tuple[Any, ...]:
        """Without `non_blocking`, the host waits for the counts. With it, rows past the capacity are dropped."""
        has_other_experts = num_of_experts_per_rank not in (None, self._local_experts)
        refuse(scaling_factor=scaling_factor, num_of_experts_per_rank=has_other_experts)
        _require_usable(hidden, probs)
        capacity = None if num_permuted_tokens is None else int(num_permuted_tokens)
        multiple = pad_multiple or 1
        if non_blocking:
            require(capacity is not None and capacity % multiple == 0, "HybridEP needs a padded capacity not to wait")
        if handle is None:
            assert routing_map is not None
            handle = self._plan(routing_map, multiple, capacity)
            if non_blocking:
                put_on_device([handle.padded_counts])
            else:
                COUNTS.host_wait()
        _require_same_padding(handle, pad_multiple)
        if capacity is None:
            capacity = int(handle.padded_counts.sum())

        with inside_the_device():
            permuted = hidden.new_empty(capacity, hidden.shape[1])
            permuted_probs = None if probs is None else probs.new_empty(capacity)
            if DEVICE.has_values:
                _fill(permuted, handle, self._gathered(hidden)[handle.tokens])
                if probs is not None and permuted_probs is not None:
                    _fill(permuted_probs, handle, self._gathered(probs)[handle.tokens, handle.experts])
        self._count("dispatch", handle, [hidden, probs], [permuted, permuted_probs], fuse_permute_dispatch)
        return permuted, permuted_probs, None, handle.padded_counts, handle

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: _Handle,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        _require_usable(hidden, probs)
        _require_same_padding(handle, pad_multiple)
        ranks = self.group.size()
        with inside_the_device():
            combined = hidden.new_empty(handle.own_tokens, hidden.shape[1])
            all_probs = None if probs is None else probs.new_empty(handle.own_tokens, ranks * self._local_experts)
            if DEVICE.has_values:
                self._sum_at_origin(combined, (handle.tokens,), hidden[handle.rows])
                if probs is not None and all_probs is not None:
                    self._sum_at_origin(all_probs, (handle.tokens, handle.experts), probs[handle.rows])
        self._count("combine", handle, [combined, all_probs], [hidden, probs], fuse_unpermute_combine)
        return combined, all_probs

    def _plan(self, routing_map: Tensor, multiple: int, capacity: int | None) -> _Handle:
        require(routing_map.dtype == torch.bool, "HybridEP takes a routing map of booleans")
        rank = self.group.rank()
        first_expert = rank * self._local_experts
        with on_indices():
            is_routed = self._gathered(routing_map.to(torch.uint8)).bool()
            is_local = is_routed[:, first_expert : first_expert + self._local_experts]
            experts, tokens = is_local.T.nonzero().unbind(1)
            counts = is_local.sum(0)
            padded = counts + -counts % multiple
            padding_before = (padded - counts).cumsum(0) - (padded - counts)
            rows = torch.arange(len(tokens)) + padding_before[experts]
            limit = int(padded.sum()) if capacity is None else capacity
            overflow_flag = (padded.sum() > limit).int()[None]
            padded = padded.cumsum(0).clamp(max=limit).diff(prepend=padded.new_zeros(1))
            fits = rows < limit
            reaches_rank = routing_map.unflatten(1, (-1, self._local_experts)).any(2)
            handle = _Handle(
                own_tokens=len(routing_map),
                tokens=tokens[fits],
                experts=experts[fits] + first_expert,
                rows=rows[fits],
                padded_counts=padded,
                sent=int(reaches_rank.sum() - reaches_rank[:, rank].sum()),
                received=int(is_local.any(1).sum()),
                pad_multiple=multiple,
                overflow_flag=overflow_flag,
            )
        put_on_device([overflow_flag])
        for kernel in ("all-gather", "scan", "pad"):
            COUNTS.launch(f"hybrid_ep {kernel}", [routing_map])
        return handle

    def _gathered(self, own: Tensor) -> Tensor:
        """On the hollow GPU every other rank is taken to hold the same integers."""
        parts = [own.detach().clone() for _ in range(self.group.size())]
        if DEVICE.has_values:
            self.group.allgather([parts], [own.detach().contiguous()]).wait()
        return torch.cat(parts)

    def _sum_at_origin(self, output: Tensor, places: tuple[Tensor, ...], values: Tensor) -> None:
        sums = torch.zeros(self.group.size() * len(output), output.shape[1])
        sums.index_put_(places, values.detach().float(), accumulate=True)
        self.group.allreduce([sums]).wait()
        output.copy_(sums.chunk(self.group.size())[self.group.rank()])

    def _count(self, name: str, handle: _Handle, at_origin: list[Any], at_experts: list[Any], is_fused: bool) -> None:
        """The received tokens pass through the buffer, whether or not one kernel both transfers and permutes."""
        at_origin, at_experts = ([x for x in tensors if x is not None] for tensors in (at_origin, at_experts))
        put_on_device(at_origin + at_experts)
        tokens = at_origin[0]
        with inside_the_device():
            written, read = (tokens.new_empty(handle.received, tokens.shape[1]) for _ in range(2))
        if is_fused:
            COUNTS.launch(f"hybrid_ep {name}", [*at_origin, written, read, *at_experts])
        else:
            COUNTS.launch(f"hybrid_ep {name}", [*at_origin, written])
            COUNTS.launch(f"hybrid_ep {name}'s permutation", [read, *at_experts])
        COUNTS.bytes_sent[self.group.group_desc] += handle.sent * tokens.shape[1] * tokens.itemsize


def _require_usable(hidden: Tensor, probs: Tensor | None) -> None:
    given = [hidden] if probs is None else [hidden, probs]
    require(all(map(is_on_device, given)), "HybridEP was given a tensor on the host")
    require_contiguous(*given)
    require(hidden.dtype == torch.bfloat16, "HybridEP combines only bf16")
    require(probs is None or probs.dtype == torch.float32, "HybridEP takes fp32 probabilities")


def _require_same_padding(handle: _Handle, pad_multiple: int | None) -> None:
    """The handle's rows are laid out for one multiple, and the stand-in can't say what another would do."""
    refuse(pad_multiple=(pad_multiple or 1) != handle.pad_multiple)


def _fill(output: Tensor, handle: _Handle, values: Tensor) -> None:
    """The rows after the last expert's are never written."""
    output.fill_(torch.nan)
    output[: int(handle.padded_counts.sum())] = 0
    output[handle.rows] = values
