"""One rank's model and optimizer, and a step of them."""

import math
import time
from collections.abc import Mapping
from functools import reduce
from operator import add

import torch

from mcore_qwen35.config.run import Run
from mcore_qwen35.data.datasets import Sequences
from mcore_qwen35.errors import RunError
from mcore_qwen35.model.build import build_stages
from mcore_qwen35.runtime.console import progress_bar
from mcore_qwen35.runtime.groups import create_groups, seed_generators
from mcore_qwen35.training.optimizer import build_optimizer, build_schedule
from mcore_qwen35.training.pipeline import Pipeline, Totals
from mcore_qwen35.training.settings import Settings
from mcore_qwen35.weights.adapters import with_adapters
from mcore_qwen35.weights.boxes import Source
from mcore_qwen35.weights.shards import fill_parameters

Metrics = dict[str, float | int | None]


class Trainer:
    def __init__(self, run: Run, settings: Settings, device: torch.device, weights: Source) -> None:
        self.run, self.settings = run, settings
        self.iteration = self.consumed_samples = self.optimizer_steps = 0
        self.groups = create_groups(
            run,
            settings.ddp.num_distributed_optimizer_instances,
            settings.transformer.pipeline_model_parallel_comm_backend,
        )
        self.stages = [
            stage.to(device) for stage in build_stages(run, settings.transformer, settings.backend, self.groups)
        ]
        self.parameters = with_adapters(self.stages, run)
        with progress_bar("Loading weights", sum(held.parameter.numel() for held in self.parameters)) as advance:
            fill_parameters(self.parameters, weights, advance)
        self.pipeline = Pipeline(run, settings, self.stages, self.groups, device)
        self.optimizer = build_optimizer(settings.optimizer, self.pipeline.chunks)
        self.schedule = build_schedule(run, self.optimizer)

    def step(self, samples: Sequences) -> Metrics:
        started = time.perf_counter()
        seed_generators(self.run, self.groups, self.iteration)
        self.optimizer.zero_grad()
        totals = self.pipeline.forward_backward(samples, self.consumed_samples)
        losses = self._losses(totals)
        self._require_finite(None, **losses)
        lr = self.schedule.get_lr({})
        _, grad_norm, _ = self.optimizer.step()
        self._require_finite(grad_norm=float(grad_norm))
        self.schedule.step(1)
        self.iteration += 1
        self.optimizer_steps += 1
        self.consumed_samples += self.run.sizes.global_batch
        return {
            "iteration": self.iteration,
            **losses,
            **({"router_loss": totals.router_loss} if self.run.architecture.experts else {}),
            "grad_norm": float(grad_norm),
            "lr": lr,
            "tokens": totals.tokens,
            "supervised_tokens": int(totals.targets[0]),
            "consumed_samples": self.consumed_samples,
            "step_seconds": time.perf_counter() - started,
            **({"peak_memory_bytes": torch.cuda.max_memory_allocated()} if self.pipeline.device.type == "cuda" else {}),
        }

    def validate(self, sources: Mapping[str, Sequences]) -> Metrics:
        """Over the same first samples of each source each time. The plain keys are over all of those together."""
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
        shares = self.run.draft_shares(totals.targets[1:].tolist())
        drafted = sum(share * loss for share, loss in zip(shares, steps, strict=True))
        if self.run.dflash:
            return {"lm_loss": lm_loss, "mtp_loss": None, "dflash_loss": drafted}
        each = self._by_step("loss", steps) if len(steps) > 1 else {}
        return {"lm_loss": lm_loss, "mtp_loss": drafted if steps else None, **each}

    def _by_step(self, name: str, values: list[float]) -> Metrics:
        kind = "dflash_slot" if self.run.dflash else "mtp_step"
        return {f"{kind}{step}_{name}": value for step, value in enumerate(values, start=1)}

    def _require_finite(self, iteration: int | None = None, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None and not math.isfinite(value):
                raise RunError(
                    f"{name} is {value} at iteration {iteration or self.iteration + 1}, so the run stops and saves "
                    "nothing of it. Look for a learning rate that is too high, or weights that are not finite."
                )
