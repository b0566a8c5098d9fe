"""Runs a global batch through Megatron's schedule, and gives every rank its losses.

The schedule calls each `ModelChunk` (`pipeline/chunk.py`), which adds its losses to a `LossAccumulator`
(`pipeline/objective.py`).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.compat import offload
from mcore_qwen35.compat.communicator import PlannedCommunicator
from mcore_qwen35.compat.expert_capacity import ExpertCapacity
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.pipeline.acceptance import AcceptanceMeter, training_stride
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.pipeline.objective import LossAccumulator
from mcore_qwen35.pipeline.relay import packed_shape
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.sampling import served_sampling
from mcore_qwen35.trainer.cuda_graphs import on_a_side_stream
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.settings import Settings
from mcore_qwen35.trainer.step.routing import RoutingStatistics


@dataclass(frozen=True)
class Totals:
    """Sums over one global batch or several. They are the same on every rank."""

    losses: np.ndarray  # the LM loss, then each draft step's, summed over its targets
    targets: np.ndarray  # how many targets each of those losses has
    acceptance: np.ndarray  # an `AcceptanceMeter`'s sums
    routing: np.ndarray  # the table of `RoutingStatistics`
    tokens: int
    attended: int  # the sum of the squares of the documents' lengths
    overflows: int = 0  # the layers and ranks that dropped tokens, past `moe_expert_rank_capacity_factor`

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def scaled(self, factor: float) -> "Totals":
        """Returns the sums that the losses and rates come from, as if over `factor` times the data."""
        return replace(
            self, losses=self.losses * factor, targets=self.targets * factor, acceptance=self.acceptance * factor
        )


class _Counts(NamedTuple):
    """What the host counts in a global batch before its passes. The fields are as in `Totals`."""

    tokens: int
    attended: int
    targets: list[int]


class _OwnSums(NamedTuple):
    """This rank's part of the sums that the passes give. The fields are as in `Totals`, and on the device."""

    losses: Tensor
    acceptance: Tensor
    routing: Tensor
    overflows: Tensor


class PipelineRunner:
    """This rank's stages, each wrapped in Megatron's DDP, and the passes over a global batch."""

    meter_type = AcceptanceMeter

    def __init__(self, run: Run, settings: Settings, bridge: Bridge, stages: Sequence[ModelChunk]) -> None:
        self.run = run
        self.bridge = bridge
        self.stages = stages
        self.config = bridge.config
        self.groups = bridge.groups
        self.device = bridge.device
        with on_a_side_stream() if self.config.cuda_graph_impl != "none" else nullcontext():
            self.chunks = [DistributedDataParallel(self.config, settings.ddp, stage) for stage in stages]
        self.sampling = served_sampling(run.config.generate, run.source)
        self.routing = RoutingStatistics(
            run.architecture, run.placement.has_mtp, run.config.mtp.num_steps, self.config, stages
        )
        self.capacity = ExpertCapacity(stages)
        # A request to stop travels with the losses, so that it costs no collective of its own.
        self.stop_votes: Callable[[], list[int]] = list
        self.summed_stop_votes = np.zeros(0)
        self._usual_group_size = self.config.microbatch_group_size_per_vp_stage
        self._last_microbatch_count = 0
        # A global batch's micro-batches and its counts, by its position.
        self._prefetched: dict[int, tuple[list[MicroBatch], _Counts]] = {}
        if settings.ddp.overlap_grad_reduce:
            no_syncs = [chunk.no_sync for chunk in self.chunks]
            # Only the interleaved schedule takes a list.
            self.config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]

    def forward_backward(self, samples: Sequences, first: int, prefetch: bool = False) -> Totals:
        """Leaves the objective's gradient in `main_grad`.

        Args:
            first: The position in `samples` at which the global batch begins.
            prefetch: Has the host make the next global batch while the device still reduces this one's gradients.
        """
        if first in self._prefetched:
            microbatches, counts = self._prefetched.pop(first)
        else:
            microbatches = self.inputs(samples, first, repeat=True)
            # This all-reduce comes before the gather of the weights, behind which it would wait on the group's stream.
            counts = self._count_tokens(microbatches)
        for chunk in self.chunks:
            chunk.train()
            chunk.zero_grad_buffer()
            # Left to its first forward pass, each stage's gather would start only once the stage before had ended its.
            if chunk.ddp_config.overlap_param_gather and chunk.ddp_config.align_param_gather:
                chunk.start_param_sync()
        count_has_changed = self._last_microbatch_count not in (0, len(microbatches))
        if self.config.fine_grained_activation_offloading and count_has_changed:
            offload.forget_order()
        self._last_microbatch_count = len(microbatches)

        own_sums = self._run_passes(microbatches, counts, forward_only=False)
        following = first + self.run.sizes.after(first).global_batch
        next_microbatches = self.inputs(samples, following, repeat=True) if prefetch else []
        totals, next_counts = self._sum_over_ranks(own_sums, counts, next_microbatches)
        self._prefetched = {following: (next_microbatches, next_counts)} if next_counts else {}
        return totals

    @torch.no_grad()
    def forward(self, samples: Sequences, first: int, repeat: bool = False) -> Totals:
        """Evaluates the global batch that begins at position `first`. `repeat` is as for `inputs`."""
        self.gather_parameters()
        for chunk in self.chunks:
            chunk.eval()
        microbatches = self.inputs(samples, first, repeat)
        with offload.paused(self.config), self.capacity.lifted():
            counts = self._count_tokens(microbatches)
            own_sums = self._run_passes(microbatches, counts, forward_only=True)
            totals, _ = self._sum_over_ranks(own_sums, counts, next_microbatches=[])
        return totals

    def gather_parameters(self) -> None:
        """With `overlap_param_gather`, a rank has only its own shard of a step's update until the next forward pass."""
        for chunk in self.chunks:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)

    def inputs(self, samples: Sequences, first: int, repeat: bool) -> list[MicroBatch]:
        """Returns this rank's micro-batches of the global batch that begins at position `first`.

        Consecutive samples share a micro-batch at any DP, so the router loss doesn't depend on DP.

        Args:
            repeat: True in training, where the data starts over at its end and the batch size may ramp up. Otherwise
                a batch has the full size, and is padded past the end of the data.
        """
        sizes = self.run.sizes.after(first) if repeat else self.run.sizes
        starts = range(first, first + sizes.global_batch, sizes.micro_batch)
        microbatches = []
        for start in starts[self.groups.dp.rank() :: sizes.dp]:
            batch = samples.batch(range(start, start + sizes.micro_batch), repeat)
            microbatch = self.bridge.make_microbatch(
                torch.from_numpy(batch.tokens),
                torch.from_numpy(batch.labels),
                batch.lengths,
                packed=self.run.config.data.packing,
                weights=None if batch.weights is None else torch.from_numpy(batch.weights),
                images=batch.images,
                first_sample=start,
                seed=self.run.config.train.seed,
            )
            if batch.read_states and self.stages[0].plan.reads_stored_states:
                microbatch = replace(microbatch, stored_states=batch.read_states(microbatch.share))
            microbatches.append(microbatch)
        return microbatches

    def _count_tokens(self, microbatches: list[MicroBatch]) -> _Counts:
        """Returns the global batch's counts, in an all-reduce of their own."""
        summed = _own_counts(microbatches).to(self.device, non_blocking=True)
        dist.all_reduce(summed, group=self.groups.dp_cp)
        return _as_counts(summed.tolist())

    def _run_passes(self, microbatches: list[MicroBatch], counts: _Counts, forward_only: bool) -> _OwnSums:
        """Runs the schedule, and returns with no wait for the device."""
        sizes = self.run.sizes
        targets = counts.targets
        num_microbatches = len(microbatches)
        global_microbatches = num_microbatches * sizes.dp

        scales = self._loss_scales(targets, global_microbatches)
        loss_sums = torch.zeros(len(targets), dtype=torch.float64, device=self.device)
        stride = 1 if forward_only else training_stride(sizes.global_batch * self.run.config.data.seq_length)
        meter = self.meter_type(len(targets) - 1, self.device, self.sampling, stride)
        accumulator = LossAccumulator(scales, loss_sums, meter, lambda: sizes.cp / num_microbatches, in_place=True)
        self.routing.loads.clear()
        self._run_schedule(microbatches, accumulator, forward_only)
        meter.settle()

        # The ranks of a TP group hold the same sums, so only the first one's count.
        tp_weight = 1 if self.groups.tp.rank() == 0 else 0
        return _OwnSums(
            losses=loss_sums * tp_weight,
            acceptance=meter.sums * tp_weight,
            routing=self.routing.take(self.device, global_microbatches),
            overflows=self.capacity.take_overflows(self.device),
        )

    def _sum_over_ranks(
        self, own_sums: _OwnSums, counts: _Counts, next_microbatches: list[MicroBatch]
    ) -> tuple[Totals, _Counts | None]:
        """Returns the batch's totals, and the next batch's counts if it is given.

        Those counts and the votes to stop share the results' all-reduce, so the next step begins without a wait.
        """
        # All ranks of a TP and PP group have the same batch, so only the first one counts it.
        is_first = self.groups.tp.rank() == 0 and self.groups.pp.rank() == 0
        counts_weight = 1 if is_first else 0
        on_host = [torch.tensor(self.stop_votes()), _own_counts(next_microbatches) * counts_weight]
        on_device = [part.double().to(self.device, non_blocking=True) for part in on_host]
        losses, acceptance, routing, overflows, stop_votes, next_counts = _all_reduced([*own_sums, *on_device])
        self.summed_stop_votes = stop_votes
        totals = Totals(
            losses=losses,
            targets=np.array(counts.targets),
            acceptance=acceptance,
            routing=routing,
            tokens=counts.tokens,
            attended=counts.attended,
            overflows=int(overflows[0]),
        )
        return totals, _as_counts(next_counts.tolist()) if next_microbatches else None

    def _loss_scales(self, targets: list[int], global_microbatches: int) -> list[float]:
        """Returns the factor of each summed loss in the objective: the LM loss's, then each draft step's.

        Each loss is a mean over the global batch's targets. Megatron goes on to average over micro-batches and DP,
        which `global_microbatches` cancels.
        """
        drafter = self.run.drafter
        weights = [1.0]
        if drafter:
            weights += [share * drafter.loss_scaling_factor for share in drafter.shares(targets[1:])]
        return [global_microbatches / max(1, count) * weight for count, weight in zip(targets, weights, strict=True)]

    def _run_schedule(self, microbatches: list[MicroBatch], accumulator: LossAccumulator, forward_only: bool) -> None:
        def forward_step(
            remaining: Iterator[MicroBatch], chunk: DistributedDataParallel, return_schedule_plan: bool = False
        ) -> tuple[Any, Callable[[Tensor], tuple[Tensor, None]]]:
            forward = chunk.build_schedule_plan if return_schedule_plan else chunk
            output = forward(microbatch=next(remaining), accumulator=accumulator)
            return output, _loss_func

        if len(self.chunks) > 1:
            self.config.microbatch_group_size_per_vp_stage = self._group_size_for(len(microbatches))
        batch, seq = microbatches[0].tokens.shape
        communicator = self._communicator(microbatches)
        schedule = get_forward_backward_func()
        schedule(
            forward_step_func=forward_step,
            data_iterator=[iter(microbatches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(microbatches),
            seq_length=seq * self.run.sizes.cp,
            micro_batch_size=batch,
            forward_only=forward_only,
            p2p_communicator=communicator,
            pg_collection=self.groups,
        )
        communicator.wait_for_sends()

    def _group_size_for(self, num_microbatches: int) -> int:
        """A step of a ramp-up may have too few micro-batches for the interleaved schedule's usual groups."""
        sizes = self.run.sizes
        usual: int = self._usual_group_size
        if num_microbatches == sizes.microbatches or is_valid_group_size(usual, num_microbatches, sizes.pp):
            return usual
        return choose_group_size(num_microbatches, sizes.pp)

    def _communicator(self, microbatches: list[MicroBatch]) -> PlannedCommunicator:
        return PlannedCommunicator(
            self.groups.pp,
            self.config,
            self.run.placement,
            len(microbatches),
            lambda names, number: self.boundary_shape(names, microbatches[number]),
        )

    def boundary_shape(self, names: tuple[str, ...], inputs: MicroBatch) -> tuple[int, int, int]:
        """Returns the shape of the pipeline tensor that carries these tensors of a micro-batch."""
        batch, seq = inputs.tokens.shape
        if self.run.sizes.sequence_parallel:
            seq //= self.run.sizes.tp
        return packed_shape(names, (seq, batch, self.config.hidden_size), inputs.image_length)


def _own_counts(microbatches: list[MicroBatch]) -> Tensor:
    """Returns this rank's part of the counts, in the order that `_as_counts` reads. No micro-batches give no counts."""
    counts = []
    for inputs in microbatches:
        draft_targets = [len(step.targets.rows) for step in inputs.drafts]
        counts.append([inputs.real_tokens, inputs.attended, len(inputs.lm_targets.rows), *draft_targets])
    return torch.tensor(counts).sum(0) if counts else torch.zeros(0)


def _as_counts(summed: Sequence[float]) -> _Counts:
    tokens, attended, *targets = (int(count) for count in summed)
    return _Counts(tokens, attended, targets)


def _loss_func(objective: Tensor) -> tuple[Tensor, None]:
    """The last stage's output is already the objective. Megatron scales what it is given in place."""
    return objective.clone(), None


def _all_reduced(parts: Sequence[Tensor]) -> list[np.ndarray]:
    """Sums them all in one all-reduce and one wait, which every rank joins, whatever its stages hold."""
    joined = torch.cat([part.flatten() for part in parts])
    dist.all_reduce(joined)
    ends = np.cumsum([part.numel() for part in parts])
    pieces = np.split(joined.cpu().numpy(), ends[:-1])
    return [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]
