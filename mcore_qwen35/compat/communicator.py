"""Pipeline transfers whose size differs from one boundary to the next."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from mcore_qwen35.layout import Placement, StagePlan
from mcore_qwen35.layout.schedule import visiting_order


def _numbered(visits: Sequence[StagePlan]) -> Iterator[tuple[StagePlan, int]]:
    """Each stage takes the micro-batches in order."""
    numbers: defaultdict[int, Iterator[int]] = defaultdict(count)
    return ((stage, next(numbers[stage.index])) for stage in visits)


class _Send:
    """An overlapped send, which keeps its tensor's memory until it has been waited for.

    The schedule frees a stage's output by swapping the tensor's data. Before 0.18 it does so without waiting for the
    send (Megatron-LM PR 4047), and the next stage may receive whatever is put in that memory next.
    """

    def __init__(self, work: Any, alias: Tensor) -> None:
        self._in_flight: tuple[Any, Tensor] | None = work, alias

    def wait(self) -> None:
        if self._in_flight:
            work, alias = self._in_flight
            work.wait()
            if alias.is_cuda:
                # Only this stream waits. Under the experts' overlap it is not the one that the memory returns to.
                alias.record_stream(torch.cuda.current_stream())
            self._in_flight = None


class PlannedCommunicator(P2PCommunicator):
    """Knows the shape of each tensor that this rank will receive in one step.

    Megatron instead sends every shape ahead of its tensor, which stalls the host at each boundary, and before 0.20
    confuses the two directions when two ranks interleave.
    """

    def __init__(
        self,
        pp_group: dist.ProcessGroup,
        config: Any,
        placement: Placement,
        microbatches: int,
        shape_of: Callable[[tuple[str, ...], int], tuple[int, ...]],
    ) -> None:
        """`shape_of` is given what a boundary carries, and the micro-batch's number."""
        config = copy.copy(config)
        config.mtp_standalone = True  # the flag that makes the base class ask for shapes
        super().__init__(pp_group, config)
        order = (placement, pp_group.rank(), microbatches, config.microbatch_group_size_per_vp_stage)
        forward, backward = visiting_order(*order), visiting_order(*order, backward=True)
        self._activations = (shape_of(stage.receives, number) for stage, number in _numbered(forward) if stage.receives)
        self._gradients = (
            (shape_of(stage.sends, number), placement.stages[stage.index + 1].returns_gradient)
            for stage, number in _numbered(backward)
            if stage.sends
        )
        self._returns_gradient = (stage.returns_gradient for stage in backward if stage.receives)
        self._gradient_shape: tuple[int, ...] | None = None
        self._sends: list[_Send] = []

    def wait_for_sends(self) -> None:
        """The schedule never waits for the last activation that it sends."""
        while self._sends:
            self._sends.pop().wait()

    def _communicate_shapes(self, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool) -> tuple[Any, Any]:
        return next(self._activations) if recv_prev else None, self._gradient_shape

    def _communicate(self, *, tensor_send_next: Any, tensor_send_prev: Any, recv_next: bool, **others: Any) -> Any:
        """The schedule waits for a gradient at every boundary. Where nothing learns from it, one zero stands in."""
        if tensor_send_prev is not None and not next(self._returns_gradient):
            tensor_send_prev = tensor_send_prev.new_zeros(1)
        shape, is_real = next(self._gradients) if recv_next else (None, True)
        self._gradient_shape = shape if is_real else (1,)
        alias = None if tensor_send_next is None else tensor_send_next.detach()
        activation, gradient, waits = super()._communicate(
            tensor_send_next=alias, tensor_send_prev=tensor_send_prev, recv_next=recv_next, **others
        )
        if waits and alias is not None:
            waits["send_next"] = _Send(waits["send_next"], alias)
            self._sends.append(waits["send_next"])
        return activation, gradient if is_real else gradient.detach().expand(shape), waits
