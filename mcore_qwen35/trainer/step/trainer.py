"""One rank's model and optimizer, and a training step: compute the gradients, check them, and update."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.console import note
from mcore_qwen35.errors import RunError
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.connections import start_userbuffers
from mcore_qwen35.trainer.cuda_graphs import LayerGraphs, graphed_modules
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.data.validation import ValidationSample
from mcore_qwen35.trainer.groups import create_groups, seed_generators
from mcore_qwen35.trainer.settings import Settings
from mcore_qwen35.trainer.step.flops import step_flops
from mcore_qwen35.trainer.step.forward_backward import PipelineRunner, Totals
from mcore_qwen35.trainer.step.metrics import Metrics, acceptance_metrics, loss_metrics, update_metrics
from mcore_qwen35.trainer.step.optimizer import Update, build_optimizer, build_schedule
from mcore_qwen35.trainer.step.spikes import SpikeGuard
from mcore_qwen35.weights.hf.boxes import Source

_MOST_OVERFLOWS_IN_A_ROW = 3
_METRICS_OF_A_LISTED_SKIP: Metrics = {
    "lm_loss": None,
    "mtp_loss": None,
    "grad_norm": None,
    "tokens": 0,
    "supervised_tokens": 0,
    "flops": 0,
    "skipped": "it is in train.iterations_to_skip",
}


class Trainer:
    """Builds this rank's process groups, stages and optimizer. All ranks make one, and call its methods together.

    Args:
        settings: Megatron's configs for the run.
        weights: What the stages are loaded from.
        loading: The weights are loaded inside it. It may wait for slower ranks, since collectives follow.
    """

    def __init__(
        self, run: Run, settings: Settings, weights: Source, loading: AbstractContextManager[None] | None = None
    ) -> None:
        self.run = run
        self.settings = settings
        self.iteration = 0
        self.consumed_samples = 0
        self.optimizer_steps = 0  # the iterations that were not skipped
        self._overflows_in_a_row = 0

        config = settings.transformer
        optimizer_instances = settings.ddp.num_distributed_optimizer_instances
        self.groups = create_groups(run, optimizer_instances, config.pipeline_model_parallel_comm_backend)
        if config.tp_comm_overlap:
            start_userbuffers(config, run.sizes, run.config.data.seq_length)

        bridge = Bridge(run.description, config)
        self.stages = bridge.get_model()
        with loading or nullcontext():
            bridge.load_weights(self.stages, weights)
        self.parameters = [held for stage in self.stages for held in stage.sharded_parameters]
        self.pipeline = PipelineRunner(run, settings, bridge, self.stages)
        self._graphs = LayerGraphs(config, self.stages, run.config.data.packing) if graphed_modules(config) else None

        self.optimizer = build_optimizer(settings.optimizer, self.pipeline.chunks)
        self.schedule = build_schedule(self.optimizer, run.config.optimizer, run.lr_warmup_iters, run.lr_decay_iters)
        grad_norm_limit = getattr(settings.optimizer, "grad_norm_skip_threshold", math.inf)
        self.spikes = SpikeGuard(run.config.train, grad_norm_limit)

    def step(self, samples: Sequences, prefetch: bool = False) -> Metrics:
        """Trains on the next global batch, and returns the iteration's metrics.

        Args:
            samples: All of the training data. The batch begins at `consumed_samples`.
            prefetch: Promises that the next step reads on in the same samples, so that its batch can be made early.
        """
        started = time.perf_counter()
        lr = self.schedule.get_lr({})
        metrics: Metrics = {"iteration": self.iteration + 1}
        if self.iteration + 1 in self.run.config.train.iterations_to_skip:
            metrics |= _METRICS_OF_A_LISTED_SKIP
        else:
            totals = self.compute_gradients(samples, prefetch)
            losses = loss_metrics(self.run.drafter, totals)
            update = self._update(losses, samples)
            metrics |= losses
            metrics |= self._batch_metrics(totals, update)

        self.schedule.step(1)
        self.iteration += 1
        if "skipped" not in metrics:
            self.optimizer_steps += 1
        self.consumed_samples += self._global_batch

        metrics["lr"] = lr
        metrics["consumed_samples"] = self.consumed_samples
        metrics["step_seconds"] = time.perf_counter() - started
        if self.pipeline.device.type == "cuda":
            metrics["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
        return metrics

    @property
    def _global_batch(self) -> int:
        """The size of the next batch, which is smaller during a ramp-up."""
        return self.run.sizes.after(self.consumed_samples).global_batch

    def compute_gradients(self, samples: Sequences, prefetch: bool = False) -> Totals:
        """Leaves the next global batch's gradients in `main_grad`, and returns its sums.

        If any rank's experts had more tokens than their capacity, the batch is run again without one.
        """
        totals = self._run_batch(samples, prefetch)
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if totals.overflows else 0
        if not totals.overflows:
            return totals
        if self._overflows_in_a_row == _MOST_OVERFLOWS_IN_A_ROW:
            note(
                f"warning: {_MOST_OVERFLOWS_IN_A_ROW} steps in a row overflowed "
                "megatron.moe_expert_rank_capacity_factor and were run twice, so this launch goes on without it."
            )
            self.pipeline.capacity.remove()
        with self.pipeline.capacity.lifted():
            return replace(self._run_batch(samples, prefetch), overflows=totals.overflows)

    def _run_batch(self, samples: Sequences, prefetch: bool) -> Totals:
        seed_generators(self.run, self.groups, self.iteration)
        if self._graphs and self._global_batch == self.run.sizes.global_batch:  # A ramp-up's steps stay eager.
            self._graphs.begin_step()
        self.optimizer.zero_grad()
        return self.pipeline.forward_backward(samples, self.consumed_samples, prefetch)

    def _update(self, losses: Metrics, samples: Sequences) -> Update:
        """Steps the optimizer. It skips a spike, and raises if a loss or the gradient norm is not finite."""
        iteration = self.iteration + 1
        _require_finite(losses, iteration, samples, self.consumed_samples)
        overall_losses = {name: value for name, value in losses.items() if "_step" not in name}

        def reason_to_skip(grad_norm: float) -> str | None:
            _require_finite({"grad_norm": grad_norm}, iteration, samples, self.consumed_samples)
            return self.spikes.reason_to_skip(overall_losses | {"grad_norm": grad_norm})

        return self.optimizer.step_unless(reason_to_skip)

    def _batch_metrics(self, totals: Totals, update: Update) -> Metrics:
        """Add a metric of the training batch here. Every key goes to metrics.jsonl, TensorBoard and W&B."""
        targets = totals.targets.tolist()
        mean_context = totals.attended / max(1, totals.tokens)
        metrics: Metrics = {}
        metrics |= self.pipeline.routing.metrics(totals.routing)
        if self.run.config.megatron.get("moe_expert_rank_capacity_factor"):
            metrics["capacity_overflows"] = totals.overflows
        metrics |= update_metrics(update)
        metrics |= acceptance_metrics(self.run.drafter, totals)
        metrics["tokens"] = totals.tokens
        metrics["supervised_tokens"] = targets[0]
        metrics["flops"] = step_flops(self.run.description, self._global_batch, totals.tokens, mean_context, targets)
        return metrics

    def validate(self, sources: Mapping[str, ValidationSample]) -> Metrics:
        """Returns the `valid_` metrics over all sources, each weighted by its whole size.

        Where there are several sources, each also has its own keys, which end in `/` and its name.
        """
        by_source = {f"/{source}": self._validation_totals(samples) for source, samples in sources.items()}
        by_suffix = {"": reduce(add, by_source.values())}
        if len(by_source) > 1:
            by_suffix |= by_source

        metrics: Metrics = {}
        for suffix, totals in by_suffix.items():
            values = loss_metrics(self.run.drafter, totals)
            values |= acceptance_metrics(self.run.drafter, totals, with_agreement=True)
            for name, value in values.items():
                metrics[f"valid_{name}{suffix}"] = value
        return metrics

    def _validation_totals(self, samples: ValidationSample) -> Totals:
        """Returns the sums over a sample of one source, scaled up to the whole source."""
        batches = []
        for first in range(0, len(samples), self.run.sizes.global_batch):
            totals = self.pipeline.forward(samples, first)
            losses = {f"valid_{name}": value for name, value in loss_metrics(self.run.drafter, totals).items()}
            _require_finite(losses, self.iteration, samples, first, in_validation=True)
            batches.append(totals)
        return reduce(add, batches).scaled(samples.stands_for)


@dataclass(eq=False)
class NotFiniteError(RunError):
    """All ranks raise it, before any weight has changed. `guards/not_finite.py` finds its cause."""

    name: str
    value: float
    iteration: int
    samples: Sequences
    first: int  # the position of the global batch
    in_validation: bool = False

    def __str__(self) -> str:
        return f"{self.name} is {self.value} at iteration {self.iteration}"


def _require_finite(
    values: Metrics, iteration: int, samples: Sequences, first: int, in_validation: bool = False
) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise NotFiniteError(name, value, iteration, samples, first, in_validation)
