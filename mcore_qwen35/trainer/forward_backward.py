"""Runs a global batch through Megatron's schedule, and gives every rank its losses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.compat import offload
from mcore_qwen35.compat.communicator import PlannedCommunicator
from mcore_qwen35.layout.schedule import choose_group_size, is_valid_group_size
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.pipeline.acceptance import AcceptanceMeter, training_stride
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.pipeline.objective import LossAccumulator
from mcore_qwen35.pipeline.relay import packed_shape
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.sampling import served_sampling
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.gpu.cuda_graphs import on_a_side_stream
from mcore_qwen35.trainer.monitoring.routing import RoutingStatistics
from mcore_qwen35.trainer.settings import Settings


@dataclass(frozen=True)
class Totals:
    """Sums over one global batch or several."""

    losses: np.ndarray  # the LM loss's, then each draft step's
    targets: np.ndarray  # likewise
    acceptance: np.ndarray  # an `AcceptanceMeter`'s sums
    routing: np.ndarray  # what `RoutingStatistics` takes
    tokens: int
    attended: int  # the squares of the documents' lengths

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def scaled(self, factor: float) -> "Totals":
        """Returns the sums that the losses and rates come from, as if over so many times the data."""
        return replace(
            self, losses=self.losses * factor, targets=self.targets * factor, acceptance=self.acceptance * factor
        )


class Pipeline:
    meter_type = AcceptanceMeter

    def __init__(self, run: Run, settings: Settings, bridge: Bridge, stages: Sequence[ModelChunk]) -> None:
        self.run, self.bridge, self.stages = run, bridge, stages
        self.config, self.groups, self.device = bridge.config, bridge.groups, bridge.device
        with on_a_side_stream() if self.config.cuda_graph_impl != "none" else nullcontext():
            self.chunks = [DistributedDataParallel(self.config, settings.ddp, stage) for stage in stages]
        self._group_size, self._last_count = self.config.microbatch_group_size_per_vp_stage, 0
        self._prefetched: dict[int, list[MicroBatch]] = {}
        self.sampling = served_sampling(run)
        self.routing = RoutingStatistics(run, self.config, stages)
        # A request to stop travels with the losses, so that it costs no collective of its own.
        self.stop_votes: Callable[[], list[int]] = list
        self.summed_stop_votes = np.zeros(0)
        if settings.ddp.overlap_grad_reduce:
            self.config.no_sync_func = self._one_for_each_chunk([chunk.no_sync for chunk in self.chunks])

    def forward_backward(self, samples: Sequences, first: int, prefetch: bool = False) -> Totals:
        """Leaves the objective's gradient for the global batch that begins at position `first` in `main_grad`.

        With `prefetch`, the host makes the next global batch while the device is still summing this one's gradients.
        """

        def make_next() -> None:
            if prefetch:
                following = first + self.run.sizes.after(first).global_batch
                self._prefetched = {following: self.inputs(samples, following, repeat=True)}

        microbatches = self._prefetched.pop(first, None) or self.inputs(samples, first, repeat=True)
        # This all-reduce comes before the gather of the weights, behind which it would wait on the group's stream.
        counts = self._count_tokens(microbatches)
        for chunk in self.chunks:
            chunk.train()
            chunk.zero_grad_buffer()
            # Left to its first forward pass, each stage's gather would start only once the stage before had ended its.
            if chunk.ddp_config.overlap_param_gather and chunk.ddp_config.align_param_gather:
                chunk.start_param_sync()
        if self.config.fine_grained_activation_offloading and self._last_count not in (0, len(microbatches)):
            offload.forget_order()
        self._last_count = len(microbatches)
        return self._run(microbatches, counts, forward_only=False, before_waiting=make_next)

    @torch.no_grad()
    def forward(self, samples: Sequences, first: int, repeat: bool = False) -> Totals:
        """Unless told to `repeat`, it pads a global batch that passes the end of the data."""
        self.gather_parameters()
        for chunk in self.chunks:
            chunk.eval()
        microbatches = self.inputs(samples, first, repeat)
        with offload.paused(self.config):
            return self._run(microbatches, self._count_tokens(microbatches), forward_only=True)

    def gather_parameters(self) -> None:
        """With `overlap_param_gather`, a rank has only its own share of a step's update until the next forward pass."""
        for chunk in self.chunks:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)

    def inputs(self, samples: Sequences, first: int, repeat: bool) -> list[MicroBatch]:
        """Consecutive samples share a micro-batch at any DP, so the router loss doesn't depend on DP."""
        sizes, config, microbatches = self.run.sizes.after(first) if repeat else self.run.sizes, self.run.config, []
        for start in range(first, first + sizes.global_batch, sizes.micro_batch)[self.groups.dp.rank() :: sizes.dp]:
            batch = samples.batch(range(start, start + sizes.micro_batch), repeat)
            rows = torch.from_numpy(batch.tokens), torch.from_numpy(batch.labels), batch.lengths
            weights = None if batch.weights is None else torch.from_numpy(batch.weights)
            microbatches.append(
                self.bridge.make_microbatch(
                    *rows,
                    packed=config.data.packing,
                    weights=weights,
                    images=batch.images,
                    first_sample=start,
                    seed=config.train.seed,
                )
            )
        return microbatches

    def _count_tokens(self, microbatches: list[MicroBatch]) -> list[int]:
        """Returns the global batch's tokens, its squared document lengths, and then each loss's targets."""
        counts = []
        for inputs in microbatches:
            targets = [inputs.lm_targets, *(step.targets for step in inputs.drafts)]
            counts.append([inputs.real_tokens, inputs.attended, *(len(each.rows) for each in targets)])
        totals = torch.tensor(counts).sum(0).to(self.device, non_blocking=True)
        dist.all_reduce(totals, group=self.groups.dp_cp)
        return totals.tolist()

    def _run(
        self,
        microbatches: list[MicroBatch],
        counts: list[int],
        forward_only: bool,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> Totals:
        sizes, drafter, number = self.run.sizes, self.run.drafter, len(microbatches)
        if len(self.chunks) > 1:  # A step of a ramp-up may have too few micro-batches for the usual groups.
            fits = number == sizes.microbatches or is_valid_group_size(self._group_size, number, sizes.pp)
            self.config.microbatch_group_size_per_vp_stage = (
                self._group_size if fits else choose_group_size(number, sizes.pp)
            )
        tokens, attended, *targets = counts

        # Each loss is a mean over the global batch's targets. Megatron goes on to average over micro-batches and DP.
        averaged_over = number * sizes.dp
        weights = (
            [1.0, *(share * drafter.loss_scaling_factor for share in drafter.shares(targets[1:]))] if drafter else [1.0]
        )
        scales = [averaged_over / max(1, count) * weight for count, weight in zip(targets, weights, strict=True)]
        sums = torch.zeros(len(targets), dtype=torch.float64, device=self.device)
        stride = 1 if forward_only else training_stride(sizes.global_batch * self.run.config.data.seq_length)
        meter = self.meter_type(len(targets) - 1, self.device, self.sampling, stride)
        accumulator = LossAccumulator(scales, sums, meter, lambda: sizes.cp / number, in_place=True)
        self.routing.loads.clear()

        def forward_step(remaining: Iterator[MicroBatch], chunk: Any, return_schedule_plan: bool = False) -> Any:
            forward = chunk.build_schedule_plan if return_schedule_plan else chunk
            output = forward(microbatch=next(remaining), accumulator=accumulator)
            return output, lambda objective: (objective.clone(), None)

        (batch, seq), communicator = microbatches[0].tokens.shape, self._communicator(microbatches)
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(microbatches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=number,
            seq_length=seq * sizes.cp,
            micro_batch_size=batch,
            forward_only=forward_only,
            p2p_communicator=communicator,
            pg_collection=self.groups,
        )
        communicator.wait_for_sends()
        meter.settle()
        is_first = self.groups.tp.rank() == 0
        parts = sums * is_first, meter.sums * is_first, self.routing.take(self.device, averaged_over)
        before_waiting()
        votes = torch.tensor(self.stop_votes(), dtype=torch.float64).to(self.device, non_blocking=True)
        losses, acceptance, routing, self.summed_stop_votes = _summed_over_ranks([*parts, votes])
        return Totals(losses, np.array(targets), acceptance, routing, tokens, attended)

    def boundary_shape(self, names: tuple[str, ...], inputs: MicroBatch) -> tuple[int, int, int]:
        """Returns the shape of the pipeline tensor that carries these tensors of a micro-batch."""
        sizes, (batch, seq) = self.run.sizes, inputs.tokens.shape
        hidden_shape = (seq // (sizes.tp if sizes.sequence_parallel else 1), batch, self.config.hidden_size)
        return packed_shape(names, hidden_shape, inputs.image_length)

    def _communicator(self, microbatches: list[MicroBatch]) -> PlannedCommunicator:
        return PlannedCommunicator(
            self.groups.pp,
            self.config,
            self.run.placement,
            len(microbatches),
            lambda names, number: self.boundary_shape(names, microbatches[number]),
        )

    @staticmethod
    def _one_for_each_chunk(functions: list[Any]) -> Any:
        """Only the interleaved schedule takes a list."""
        return functions if len(functions) > 1 else functions[0]


def _summed_over_ranks(parts: Sequence[Tensor]) -> list[np.ndarray]:
    """It is one collective and one wait, which every rank joins, whatever its stages hold."""
    dist.all_reduce(joined := torch.cat([part.flatten() for part in parts]))
    pieces = np.split(joined.cpu().numpy(), np.cumsum([part.numel() for part in parts])[:-1])
    return [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]
