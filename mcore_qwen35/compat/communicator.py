"""Pipeline transfers whose size differs from one boundary to the next."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mcore_qwen35.layout import Placement, StagePlan
from mcore_qwen35.layout.schedule import visiting_order


def _numbered(visits: Sequence[StagePlan]) -> Iterator[tuple[StagePlan, int]]:
    """Yields each visit to a stage with its micro-batch's number. Each stage takes the micro-batches in order."""
    visits_so_far: Counter[int] = Counter()
    for stage in visits:
        yield stage, visits_so_far[stage.index]
        visits_so_far[stage.index] += 1


class _Send:
    """An overlapped send, which keeps its tensor's memory until it has been waited for.

    The schedule frees a stage's output by swapping the tensor's data. Before 0.18 it does so without waiting for the
    send (Megatron-LM PR 4047), and the next stage may receive whatever is put in that memory next.
    """

    def __init__(self, work: Any, alias: Tensor) -> None:
        self._in_flight: tuple[Any, Tensor] | None = (work, alias)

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
        config: TransformerConfig,
        placement: Placement,
        microbatches: int,
        shape_of: Callable[[tuple[str, ...], int], tuple[int, ...]],
    ) -> None:
        """Makes the communicator for one step.

        Args:
            pp_group: This rank's pipeline group.
            config: The model's config, which is left as it is.
            placement: Says which tensors cross each boundary.
            microbatches: The number of micro-batches in the step.
            shape_of: Returns a transfer's shape, given the names of its tensors and the micro-batch's number.
        """
        config = copy.copy(config)
        config.mtp_standalone = True  # the flag that makes the base class ask for shapes
        super().__init__(pp_group, config)
        pp_rank = pp_group.rank()
        group_size = config.microbatch_group_size_per_vp_stage
        forward = visiting_order(placement, pp_rank, microbatches, group_size)
        backward = visiting_order(placement, pp_rank, microbatches, group_size, backward=True)

        # Each of these yields one item for each transfer, in the schedule's order.
        self._activation_shapes = (
            shape_of(stage.receives, microbatch) for stage, microbatch in _numbered(forward) if stage.receives
        )
        self._gradient_shapes = (
            shape_of(stage.sends, microbatch) for stage, microbatch in _numbered(backward) if stage.sends
        )
        self._receives_real_gradient = (
            placement.stages[stage.index + 1].returns_gradient for stage in backward if stage.sends
        )
        self._sends_real_gradient = (stage.returns_gradient for stage in backward if stage.receives)

        self._shape_from_next: tuple[int, ...] | None = None  # in the transfer that is under way
        self._sends: list[_Send] = []

    def wait_for_sends(self) -> None:
        """Waits for every overlapped send. The schedule never waits for the last activation that it sends."""
        while self._sends:
            self._sends.pop().wait()

    def _communicate_shapes(self, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool) -> tuple[Any, Any]:
        shape_from_previous = next(self._activation_shapes) if recv_prev else None
        return shape_from_previous, self._shape_from_next

    def _communicate(self, *, tensor_send_next: Any, tensor_send_prev: Any, recv_next: bool, **others: Any) -> Any:
        """The schedule waits for a gradient at every boundary. Where it would train nothing, one zero stands in."""
        if tensor_send_prev is not None and not next(self._sends_real_gradient):
            tensor_send_prev = tensor_send_prev.new_zeros(1)
        gradient_shape = next(self._gradient_shapes) if recv_next else None
        receives_stand_in = recv_next and not next(self._receives_real_gradient)
        self._shape_from_next = (1,) if receives_stand_in else gradient_shape

        alias = None if tensor_send_next is None else tensor_send_next.detach()
        activation, gradient, requests = super()._communicate(
            tensor_send_next=alias, tensor_send_prev=tensor_send_prev, recv_next=recv_next, **others
        )
        if requests and alias is not None:
            send = _Send(requests["send_next"], alias)
            requests["send_next"] = send
            self._sends.append(send)
        if receives_stand_in:
            gradient = gradient.detach().expand(gradient_shape)
        return activation, gradient, requests
