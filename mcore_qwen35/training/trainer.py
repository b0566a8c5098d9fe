"""One rank's model and optimizer, and a step of them."""

import math
import time
from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mcore_qwen35.compat.device import quietly
from mcore_qwen35.compat.gradient_norm import use_torch_for_gradient_norm
from mcore_qwen35.compat.muon import leave_to_adam
from mcore_qwen35.compat.versions import detached_fp32_shards, update_fp32_shards_under_offload
from mcore_qwen35.config.run import Run
from mcore_qwen35.data.datasets import Sequences
from mcore_qwen35.errors import RunError
from mcore_qwen35.hf.boxes import Source
from mcore_qwen35.training.cuda_graphs import LayerGraphs, graphed_modules
from mcore_qwen35.training.groups import create_groups, seed_generators
from mcore_qwen35.training.megatron_config import make_bridge
from mcore_qwen35.training.muon import NOT_MATRICES
from mcore_qwen35.training.pipeline import Pipeline, Totals
from mcore_qwen35.training.settings import Settings
from mcore_qwen35.training.userbuffers import start_userbuffers

Metrics = dict[str, float | int | None]


class Trainer:
    def __init__(self, run: Run, settings: Settings, weights: Source) -> None:
        self.run, self.settings = run, settings
        self.iteration = self.consumed_samples = self.optimizer_steps = 0
        instances = settings.ddp.num_distributed_optimizer_instances
        self.groups = create_groups(run, instances, settings.transformer.pipeline_model_parallel_comm_backend)
        if settings.transformer.tp_comm_overlap:
            start_userbuffers(run, settings.transformer)
        bridge = make_bridge(run, settings.transformer)
        self.stages = bridge.get_model()
        bridge.load_weights(self.stages, weights)
        self.parameters = [held for stage in self.stages for held in stage.sharded_parameters]
        self.pipeline = Pipeline(run, settings, bridge, self.stages)
        config = settings.transformer
        self._graphs = LayerGraphs(config, self.stages) if graphed_modules(config) else None
        self.optimizer = build_optimizer(settings.optimizer, self.pipeline.chunks)
        self.schedule = build_schedule(run, self.optimizer)

    def step(self, samples: Sequences, prefetch: bool = False) -> Metrics:
        """`prefetch` promises that the next step reads on in the same samples."""
        started = time.perf_counter()
        seed_generators(self.run, self.groups, self.iteration)
        batch = self.run.sizes.after(self.consumed_samples).global_batch
        if self._graphs and batch == self.run.sizes.global_batch:  # The steps of a ramp-up differ, and so stay eager.
            self._graphs.begin_step()
        self.optimizer.zero_grad()
        totals = self.pipeline.forward_backward(samples, self.consumed_samples, prefetch)
        losses = self._losses(totals)
        self._require_finite(None, **losses)
        lr = self.schedule.get_lr({})
        grad_norm = float(self.optimizer.step()[1])
        self._require_finite(grad_norm=grad_norm)
        self.schedule.step(1)
        self.iteration += 1
        self.optimizer_steps += 1
        self.consumed_samples += batch
        return {
            "iteration": self.iteration,
            **losses,
            **({"router_loss": totals.router_loss} if self.run.architecture.experts else {}),
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens": totals.tokens,
            "supervised_tokens": int(totals.targets[0]),
            "consumed_samples": self.consumed_samples,
            "step_seconds": time.perf_counter() - started,
            **({"peak_memory_bytes": torch.cuda.max_memory_allocated()} if self.pipeline.device.type == "cuda" else {}),
        }

    def validate(self, sources: Mapping[str, Sequences]) -> Metrics:
        """Reads the same first samples of each source each time. The plain keys are over all of those together."""
        size, totals = self.run.sizes.global_batch, {}
        for source, samples in sources.items():
            starts = range(0, min(len(samples), self.run.config.train.eval_iters * size), size)
            totals[f"/{source}"] = reduce(add, (self.pipeline.forward(samples, start) for start in starts))
        totals = {"": reduce(add, totals.values()), **(totals if len(totals) > 1 else {})}
        metrics = {
            f"valid_{name}{suffix}": value
            for suffix, total in totals.items()
            for name, value in (
                self._losses(total) | self._by_step("agreement", total.means(total.agreements)[1:])
            ).items()
        }
        self._require_finite(self.iteration, **metrics)
        return metrics

    def _losses(self, totals: Totals) -> Metrics:
        lm_loss, *steps = totals.means(totals.losses)
        losses: Metrics = {"lm_loss": lm_loss, "mtp_loss": None}
        if drafter := self.run.drafter:
            shares = drafter.shares(totals.targets[1:].tolist())
            losses[f"{drafter.name}_loss"] = sum(share * loss for share, loss in zip(shares, steps, strict=True))
        return losses | (self._by_step("loss", steps) if len(steps) > 1 and not self.run.standalone else {})

    def _by_step(self, name: str, values: list[float]) -> Metrics:
        kind = f"{drafter.name}_{drafter.step_name}" if (drafter := self.run.drafter) else ""
        return {f"{kind}{step}_{name}": value for step, value in enumerate(values, start=1)}

    def _require_finite(self, iteration: int | None = None, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None and not math.isfinite(value):
                raise RunError(
                    f"{name} is {value} at iteration {iteration or self.iteration + 1}, so the run stops and saves "
                    "nothing of it. Look for a learning rate that is too high, or weights that are not finite."
                )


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
