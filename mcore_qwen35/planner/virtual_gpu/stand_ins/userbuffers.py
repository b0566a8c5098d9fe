"""Userbuffers, in which TP's collectives run beside a GEMM. A buffer is one piece of memory for all layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE, inside_the_device
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, require


class CommOverlapHelper:
    def __init__(self, world_group: dist.ProcessGroup, intra_domain_group: dist.ProcessGroup | None = None) -> None:
        """Transformer Engine 2.12 gives no second group where TP spans all ranks."""
        self.group = world_group if intra_domain_group is None else intra_domain_group


class CommOverlap:
    """It stands for `CommOverlapP2P` too, which differs in the order of its transfers."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, helper: CommOverlapHelper, tp_size: int, *_: Any, **tuning: Any
    ) -> None:
        refuse(use_cublasmp=tuning.get("use_cublasmp"), atomic_gemm=tuning.get("atomic_gemm"))
        require(dtype in (torch.bfloat16, torch.uint8), "Userbuffers sums only bf16")
        self._group = helper.group
        self._buffer = torch.empty(*shape, dtype=dtype, device="cuda")

    def is_fp8_ubuf(self) -> bool:
        return self._buffer.dtype == torch.uint8

    def with_cublasmp(self) -> bool:
        return False

    def _local_chunk_of(self, whole: Tensor) -> Tensor:
        return whole.chunk(self._group.size())[self._group.rank()]

    def _part(self, local_chunk: bool) -> Tensor:
        part = self._local_chunk_of(self._buffer) if local_chunk else self._buffer
        # `data` has a version counter of its own, as a tensor that is made from a pointer has.
        return part.data

    def get_buffer(self, local_chunk: bool = False, shape: Sequence[int] | None = None) -> Tensor:
        part = self._part(local_chunk)
        require(shape is None or torch.Size(shape).numel() == part.numel(), "A Userbuffers buffer has another size")
        return part if shape is None else part.view(*shape)

    def copy_into_buffer(self, input: Tensor, local_chunk: bool = False) -> None:
        require(input.dtype == self._buffer.dtype, "A Userbuffers buffer has another dtype")
        self.get_buffer(local_chunk, input.shape).copy_(input.detach())

    def _gathered(self, own: Tensor) -> list[Tensor]:
        ranks = self._group.size()
        COUNTS.bytes_sent["USERBUFFERS"] += self._buffer.nbytes * (ranks - 1) // ranks
        parts = [torch.empty_like(own) for _ in range(ranks)]
        if DEVICE.has_values:
            self._group.allgather([parts], [own]).wait()
        return parts

    def _all_gather(self) -> None:
        chunks = self._gathered(self._part(local_chunk=True))
        self._buffer.copy_(torch.cat(chunks))

    def _reduce_scatter(self) -> Tensor:
        own = [self._local_chunk_of(buffer) for buffer in self._gathered(self._buffer)]
        return torch.stack(own).float().sum(0)

    def around(self, gemm: Callable[[], Any], gathers: bool, is_bulk: bool, scattered: Tensor | None) -> Any:
        """Runs a GEMM and the collective that overlaps it, and returns the GEMM's output.

        Args:
            gemm: Runs the GEMM.
            gathers: Whether the collective is an all-gather. If not, it is a reduce-scatter.
            is_bulk: Whether the collective runs on the buffer, independently of the GEMM. If not, an all-gather
                provides the GEMM's input, and a reduce-scatter takes its output.
            scattered: Receives the result of a reduce-scatter that is not bulk.
        """
        with inside_the_device():
            if gathers and not is_bulk:
                self._all_gather()
            output = gemm()
            if gathers and is_bulk:
                self._all_gather()
            elif is_bulk:
                self._part(local_chunk=True).copy_(self._reduce_scatter())
            elif not gathers:
                assert scattered is not None
                require(output.numel() == self._buffer.numel(), "A Userbuffers buffer has another size")
                self._buffer.copy_(output.view_as(self._buffer))
                scattered.copy_(self._reduce_scatter().view_as(scattered))
                output.fill_(torch.nan)
            return output
