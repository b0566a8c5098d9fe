"""Megatron's optimizer and learning-rate schedule, with a way to skip an update once its gradient norm is known."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mcore_qwen35.compat.device import quietly
from mcore_qwen35.compat.gradient_norm import use_torch_for_gradient_norm
from mcore_qwen35.compat.muon import leave_to_adam
from mcore_qwen35.trainer.config.schema import OptimizerSection

# Megatron's Muon would take a table of positions or tokens, and the shared expert's gate of one row, for matrices.
_NOT_MATRICES = ("*pos_embed.weight", "*_codebook", "*shared_experts.gate_weight")


@dataclass
class Update:
    """What became of one optimizer step."""

    grad_norm: float | None = None
    skipped: str | None = None  # the reason, if no weight changed
    num_zeros_in_grad: int | None = None  # only with `log_num_zeros_in_grad`


class _SkippedError(Exception):
    """Leaves Megatron's `step` after it has taken the norm, and before it has clipped or updated anything."""


class GuardedOptimizer(ChainedOptimizer):
    """Megatron's optimizer, whose update can be vetoed by its gradient norm.

    Megatron's `step` takes the norm, clips and updates in one call. Asking for the norm beforehand would take it twice,
    and the clipping has no public method and differs between releases. So the veto sits in `get_grad_norm`.
    """

    _on_grad_norm: Callable[[float], None] | None = None  # set only during `step_unless`

    def step_unless(self, reason_to_skip: Callable[[float], str | None]) -> Update:
        """Takes a step, unless `reason_to_skip` returns a reason for the gradient norm, or raises."""
        update = Update()

        def decide(grad_norm: float) -> None:
            update.grad_norm = grad_norm
            update.skipped = reason_to_skip(grad_norm)
            if update.skipped:
                raise _SkippedError

        self._on_grad_norm = decide
        try:
            with contextlib.suppress(_SkippedError):
                _, _, zeros = self.step()
                if zeros is not None:
                    update.num_zeros_in_grad = int(zeros)
        finally:
            self._on_grad_norm = None
        return update

    def get_grad_norm(self) -> float | torch.Tensor:
        norm: float | torch.Tensor = super().get_grad_norm()
        if self._on_grad_norm:
            self._on_grad_norm(float(norm))
        return norm


def build_optimizer(config: OptimizerConfig, chunks: list[DistributedDataParallel]) -> GuardedOptimizer:
    """Returns Megatron's optimizer for this rank's chunks."""
    use_torch_for_gradient_norm()
    with quietly():
        if config.optimizer == "muon":
            leave_to_adam(_NOT_MATRICES)
        megatrons = get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)
    # A plain chain holds nothing but its parts, so ours can take them over. A subclass would lose its own behaviour.
    assert type(megatrons) is ChainedOptimizer
    optimizer = GuardedOptimizer(megatrons.chained_optimizers)
    for part in optimizer.chained_optimizers:
        # Without Transformer Engine or apex, Megatron takes torch's AdamW in its slowest form.
        if isinstance(part.optimizer, torch.optim.Adam):
            for group in part.optimizer.param_groups:
                group["fused"] = True
    return optimizer


def build_schedule(
    optimizer: MegatronOptimizer, section: OptimizerSection, warmup_iters: float, decay_iters: int
) -> OptimizerParamScheduler:
    """The schedule counts iterations, where Megatron-LM has it count samples."""
    return OptimizerParamScheduler(
        optimizer,
        init_lr=section.lr_warmup_init,
        max_lr=section.lr,
        min_lr=section.min_lr,
        lr_warmup_steps=warmup_iters,
        lr_decay_steps=decay_iters,
        lr_decay_style=section.lr_decay_style,
        start_wd=section.weight_decay,
        end_wd=section.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=section.lr_wsd_decay_iters,
        lr_wsd_decay_style=section.lr_wsd_decay_style,
    )
