"""Runs a global batch through Megatron's schedule, and gives every rank its losses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from mcore_qwen35.config.run import Run
from mcore_qwen35.data.datasets import Sequences
from mcore_qwen35.model.inputs import Inputs, make_inputs
from mcore_qwen35.model.relay import packed_shape
from mcore_qwen35.model.replicas import sum_replica_gradients
from mcore_qwen35.model.stage import Stage
from mcore_qwen35.runtime.groups import Groups
from mcore_qwen35.runtime.p2p import PlannedCommunicator
from mcore_qwen35.runtime.versions import take_router_losses
from mcore_qwen35.training.settings import Settings


@dataclass(frozen=True)
class Totals:
    """Sums over one global batch or several."""

    lm_sum: float = 0.0
    mtp_sum: float = 0.0
    router_loss: float = 0.0
    lm_targets: int = 0
    mtp_targets: int = 0
    tokens: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def lm_loss(self) -> float:
        return self.lm_sum / max(1, self.lm_targets)

    @property
    def mtp_loss(self) -> float:
        return self.mtp_sum / max(1, self.mtp_targets)


class Pipeline:
    def __init__(
        self, run: Run, settings: Settings, stages: Sequence[Stage], groups: Groups, device: torch.device
    ) -> None:
        self.run, self.config, self.stages, self.groups, self.device = run, settings.transformer, stages, groups, device
        self.chunks = [DistributedDataParallel(self.config, settings.ddp, stage) for stage in stages]
        self.config.finalize_model_grads_func = self._finalize_gradients
        if settings.ddp.overlap_grad_reduce:
            self.config.no_sync_func = self._one_for_each_chunk([chunk.no_sync for chunk in self.chunks])
        if settings.ddp.overlap_param_gather and settings.ddp.align_param_gather and len(stages) > 1:
            self.config.param_sync_func = [chunk.start_param_sync for chunk in self.chunks]

    def forward_backward(self, samples: Sequences, first: int) -> Totals:
        """Leaves the objective's gradient for the global batch that begins at position `first` in `main_grad`."""
        for chunk in self.chunks:
            chunk.train()
            chunk.zero_grad_buffer()
        return self._run(self.inputs(samples, first, repeat=True), forward_only=False)

    @torch.no_grad()
    def forward(self, samples: Sequences, first: int) -> Totals:
        """Reads no sample twice: a global batch that passes the end of the data is padded."""
        self.gather_parameters()
        for chunk in self.chunks:
            chunk.eval()
        return self._run(self.inputs(samples, first, repeat=False), forward_only=True)

    def gather_parameters(self) -> None:
        """With `overlap_param_gather`, a rank has only its own share of a step's update until the next forward pass."""
        for chunk in self.chunks:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)

    def inputs(self, samples: Sequences, first: int, repeat: bool) -> list[Inputs]:
        """Consecutive samples share a micro-batch at any DP, so the router loss doesn't depend on DP."""
        sizes, packed = self.run.sizes, self.run.config.data.packing
        starts = range(first, first + sizes.global_batch, sizes.micro_batch)[self.groups.dp_rank :: sizes.dp]
        batches = (samples.batch(range(start, start + sizes.micro_batch), repeat) for start in starts)
        return [
            make_inputs(
                torch.from_numpy(batch.tokens),
                torch.from_numpy(batch.labels),
                batch.lengths,
                packed,
                sizes,
                self.groups.megatron,
                self.device,
            )
            for batch in batches
        ]

    def _run(self, microbatches: list[Inputs], forward_only: bool) -> Totals:
        sizes = self.run.sizes
        counts = [
            (len(inputs.lm_targets.rows), len(inputs.mtp_targets.rows), inputs.real_tokens) for inputs in microbatches
        ]
        totals = torch.tensor(counts, device=self.device).sum(0)
        dist.all_reduce(totals, group=self.groups.megatron.dp_cp)
        lm_targets, mtp_targets, tokens = totals.tolist()

        # Each loss is a mean over the global batch's targets. Megatron goes on to average over micro-batches and DP.
        averaged_over = sizes.microbatches * sizes.dp
        lm_scale = averaged_over / max(1, lm_targets)
        mtp_scale = averaged_over / max(1, mtp_targets) * self.run.config.mtp.loss_scaling_factor

        def forward_step(remaining: Iterator[Inputs], chunk: DistributedDataParallel) -> tuple[Tensor, Any]:
            output, loss_sums = chunk(next(remaining), lm_scale, mtp_scale)
            return output, lambda objective: (objective.clone(), loss_sums)

        batch, seq = microbatches[0].tokens.shape
        loss_sums = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(microbatches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(microbatches),
            seq_length=seq * sizes.cp,
            micro_batch_size=batch,
            forward_only=forward_only,
            p2p_communicator=self._communicator(seq // (sizes.tp if sizes.sequence_parallel else 1), batch),
            pg_collection=self.groups.megatron,
        )
        lm_sum, mtp_sum, router_sum = self._sum_over_ranks(loss_sums)
        return Totals(lm_sum, mtp_sum, router_sum / averaged_over, lm_targets, mtp_targets, tokens)

    def _communicator(self, seq: int, batch: int) -> PlannedCommunicator:
        hidden_shape = (seq, batch, self.config.hidden_size)
        return PlannedCommunicator(
            self.groups.megatron.pp,
            self.config,
            self.run.placement,
            self.run.sizes.microbatches,
            lambda names: packed_shape(names, hidden_shape),
        )

    def _sum_over_ranks(self, loss_sums: list[Tensor]) -> list[float]:
        """One collective that every rank joins, whatever its stages hold."""
        sums = torch.zeros(3, dtype=torch.float64, device=self.device)
        if loss_sums and self.groups.megatron.tp.rank() == 0:
            sums[: len(loss_sums[0])] = torch.stack(loss_sums).double().sum(0)
        for name, value in take_router_losses().items():
            if name.endswith("load_balancing_loss"):
                sums[2] += value
        dist.all_reduce(sums)
        return sums.tolist()

    def _finalize_gradients(self, *args: Any, **kwargs: Any) -> None:
        finalize_model_grads(*args, **kwargs)
        sum_replica_gradients(self.stages, self.groups.replicas)

    @staticmethod
    def _one_for_each_chunk(functions: list[Any]) -> Any:
        """Only the interleaved schedule takes a list."""
        return functions if len(functions) > 1 else functions[0]
