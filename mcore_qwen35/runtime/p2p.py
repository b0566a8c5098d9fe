"""Pipeline transfers whose size differs from one boundary to the next."""

import copy
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from mcore_qwen35.layout import Placement
from mcore_qwen35.layout.schedule import visiting_order


class PlannedCommunicator(P2PCommunicator):
    """Knows the shape of each tensor that this rank will receive in one step.

    Megatron instead sends every shape ahead of its tensor, which stalls the host at each boundary, and before 0.21
    confuses the two directions when two ranks interleave.
    """

    def __init__(
        self,
        pp_group: dist.ProcessGroup,
        config: Any,
        placement: Placement,
        microbatches: int,
        shape_of: Callable[[tuple[str, ...]], tuple[int, ...]],
    ) -> None:
        config = copy.copy(config)
        config.mtp_standalone = True  # the flag that makes the base class ask for shapes
        super().__init__(pp_group, config)
        order = (placement, pp_group.rank(), microbatches, config.microbatch_group_size_per_vp_stage)
        self._activations = (shape_of(stage.receives) for stage in visiting_order(*order) if stage.receives)
        self._gradients = (shape_of(stage.sends) for stage in visiting_order(*order, backward=True) if stage.sends)

    def _communicate_shapes(self, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool) -> tuple[Any, Any]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None
