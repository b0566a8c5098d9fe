"""One rank's model and optimizer, and a step of them."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.compat.device import quietly
from mcore_qwen35.compat.gradient_norm import use_torch_for_gradient_norm
from mcore_qwen35.compat.muon import leave_to_adam
from mcore_qwen35.compat.versions import detached_fp32_shards, update_fp32_shards_under_offload
from mcore_qwen35.errors import RunError
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.data.validation import ValidationSample
from mcore_qwen35.trainer.forward_backward import Pipeline, Totals
from mcore_qwen35.trainer.gpu.cuda_graphs import LayerGraphs, graphed_modules
from mcore_qwen35.trainer.gpu.userbuffers import start_userbuffers
from mcore_qwen35.trainer.groups import create_groups, seed_generators
from mcore_qwen35.trainer.guards.spikes import SpikeGuard
from mcore_qwen35.trainer.monitoring.flops import step_flops
from mcore_qwen35.trainer.monitoring.losses import acceptance_metrics, loss_metrics
from mcore_qwen35.trainer.muon import NOT_MATRICES
from mcore_qwen35.trainer.settings import Settings
from mcore_qwen35.weights.hf.boxes import Source

Metrics = dict[str, Any]


@dataclass(eq=False)
class NotFiniteError(RunError):
    """All ranks raise it, before any weight has changed. `training.guards.not_finite` finds its cause."""

    name: str
    value: float
    iteration: int
    samples: Sequences
    first: int  # the position of the global batch
    in_validation: bool = False

    def __str__(self) -> str:
        return f"{self.name} is {self.value} at iteration {self.iteration}"


class _SkippedError(Exception):
    pass


class Trainer:
    def __init__(
        self, run: Run, settings: Settings, weights: Source, loading: AbstractContextManager[None] | None = None
    ) -> None:
        """The weights are loaded inside `loading`, which may wait for slower ranks. Collectives follow it."""
        self.run, self.settings = run, settings
        self.iteration = self.consumed_samples = self.optimizer_steps = 0
        instances = settings.ddp.num_distributed_optimizer_instances
        self.groups = create_groups(run, instances, settings.transformer.pipeline_model_parallel_comm_backend)
        if settings.transformer.tp_comm_overlap:
            start_userbuffers(run, settings.transformer)
        bridge = Bridge(run.description, settings.transformer)
        self.stages = bridge.get_model()
        with loading or nullcontext():
            bridge.load_weights(self.stages, weights)
        self.parameters = [held for stage in self.stages for held in stage.sharded_parameters]
        self.pipeline = Pipeline(run, settings, bridge, self.stages)
        config = settings.transformer
        self._graphs = LayerGraphs(config, self.stages) if graphed_modules(config) else None
        self.optimizer = build_optimizer(settings.optimizer, self.pipeline.chunks)
        self.schedule = build_schedule(run, self.optimizer)
        self.spikes = SpikeGuard(run.config.train, getattr(settings.optimizer, "grad_norm_skip_threshold", math.inf))

    def step(self, samples: Sequences, prefetch: bool = False) -> Metrics:
        """`prefetch` promises that the next step reads on in the same samples."""
        started, lr = time.perf_counter(), self.schedule.get_lr({})
        if self.iteration + 1 in self.run.config.train.iterations_to_skip:
            metrics: Metrics = dict.fromkeys(("lm_loss", "mtp_loss", "grad_norm"))
            metrics |= {"tokens": 0, "supervised_tokens": 0, "flops": 0, "skipped": "it is in train.iterations_to_skip"}
        else:
            metrics = self._learn(samples, prefetch)
        self.schedule.step(1)
        self.iteration += 1
        self.optimizer_steps += "skipped" not in metrics
        self.consumed_samples += self._global_batch
        return {
            "iteration": self.iteration,
            **metrics,
            "lr": lr,
            "consumed_samples": self.consumed_samples,
            "step_seconds": time.perf_counter() - started,
            **({"peak_memory_bytes": torch.cuda.max_memory_allocated()} if self.pipeline.device.type == "cuda" else {}),
        }

    @property
    def _global_batch(self) -> int:
        return self.run.sizes.after(self.consumed_samples).global_batch

    def compute_gradients(self, samples: Sequences, prefetch: bool = False) -> Totals:
        seed_generators(self.run, self.groups, self.iteration)
        if self._graphs and self._global_batch == self.run.sizes.global_batch:  # A ramp-up's steps stay eager.
            self._graphs.begin_step()
        self.optimizer.zero_grad()
        return self.pipeline.forward_backward(samples, self.consumed_samples, prefetch)

    def _learn(self, samples: Sequences, prefetch: bool) -> Metrics:
        run, totals = self.run, self.compute_gradients(samples, prefetch)
        losses, batch = loss_metrics(run, totals), (self.iteration + 1, samples, self.consumed_samples)
        _require_finite(losses, *batch)

        def reason_to_skip(grad_norm: float) -> str | None:
            _require_finite({"grad_norm": grad_norm}, *batch)
            whole = {name: value for name, value in losses.items() if "_step" not in name}
            return self.spikes.reason_to_skip(whole | {"grad_norm": grad_norm})

        context, targets = totals.attended / max(1, totals.tokens), totals.targets.tolist()
        return {
            **losses,
            **self.pipeline.routing.metrics(totals.routing),
            **self._update_unless(reason_to_skip),
            **acceptance_metrics(run, totals),
            "tokens": totals.tokens,
            "supervised_tokens": targets[0],
            "flops": step_flops(run, self._global_batch, totals.tokens, context, targets),
        }

    def _update_unless(self, reason_to_skip: Callable[[float], str | None]) -> Metrics:
        """Megatron's step takes the gradient's norm and goes on. Asking for the norm first would take it twice."""
        metrics: Metrics = {}
        take_norm = self.optimizer.get_grad_norm

        def take_norm_and_decide() -> Any:
            metrics["grad_norm"] = float(norm := take_norm())
            if reason := reason_to_skip(metrics["grad_norm"]):
                metrics["skipped"] = reason
                raise _SkippedError
            return norm

        self.optimizer.get_grad_norm = take_norm_and_decide
        try:
            if (zeros := self.optimizer.step()[2]) is not None:
                metrics["num_zeros_in_grad"] = int(zeros)
        except _SkippedError:
            pass
        finally:
            del self.optimizer.get_grad_norm
        return metrics

    def validate(self, sources: Mapping[str, ValidationSample]) -> Metrics:
        """The plain keys are over all sources together, each counting by its whole size."""
        run, size, totals = self.run, self.run.sizes.global_batch, {}

        def forward(samples: Sequences, first: int) -> Totals:
            found = self.pipeline.forward(samples, first)
            losses = {f"valid_{name}": value for name, value in loss_metrics(run, found).items()}
            _require_finite(losses, self.iteration, samples, first, in_validation=True)
            return found

        for source, samples in sources.items():
            of_sample = reduce(add, (forward(samples, start) for start in range(0, len(samples), size)))
            totals[f"/{source}"] = of_sample.scaled(samples.stands_for)
        totals = {"": reduce(add, totals.values()), **(totals if len(totals) > 1 else {})}
        return {
            f"valid_{name}{suffix}": value
            for suffix, total in totals.items()
            for name, value in (loss_metrics(run, total) | acceptance_metrics(run, total, with_agreement=True)).items()
        }


def _require_finite(
    values: Metrics, iteration: int, samples: Sequences, first: int, in_validation: bool = False
) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise NotFiniteError(name, value, iteration, samples, first, in_validation)


def build_optimizer(config: OptimizerConfig, chunks: list[Any]) -> MegatronOptimizer:
    use_torch_for_gradient_norm()
    with quietly(), detached_fp32_shards(parameter for chunk in chunks for parameter in chunk.parameters()):
        if config.optimizer == "muon":
            leave_to_adam(NOT_MATRICES)
        optimizer = get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)
    for part in optimizer.chained_optimizers:
        update_fp32_shards_under_offload(part.optimizer)
        # Without Transformer Engine or apex, Megatron takes torch's AdamW in its slowest form.
        if isinstance(part.optimizer, torch.optim.Adam):
            for group in part.optimizer.param_groups:
                group["fused"] = True
    return optimizer


def build_schedule(run: Run, optimizer: MegatronOptimizer) -> OptimizerParamScheduler:
    """It counts iterations, where Megatron-LM has it count samples."""
    section = run.config.optimizer
    return OptimizerParamScheduler(
        optimizer,
        init_lr=section.lr_warmup_init,
        max_lr=section.lr,
        min_lr=section.min_lr,
        lr_warmup_steps=run.lr_warmup_iters,
        lr_decay_steps=run.lr_decay_iters,
        lr_decay_style=section.lr_decay_style,
        start_wd=section.weight_decay,
        end_wd=section.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=section.lr_wsd_decay_iters,
        lr_wsd_decay_style=section.lr_wsd_decay_style,
    )
