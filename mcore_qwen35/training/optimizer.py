"""Megatron's optimizer and learning-rate schedule."""

from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mcore_qwen35.config.run import Run
from mcore_qwen35.runtime.device import quietly
from mcore_qwen35.runtime.versions import detached_fp32_shards, update_fp32_shards_under_offload


def build_optimizer(config: OptimizerConfig, chunks: list[Any]) -> MegatronOptimizer:
    with quietly(), detached_fp32_shards(parameter for chunk in chunks for parameter in chunk.parameters()):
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
        lr_warmup_steps=section.lr_warmup_iters,
        lr_decay_steps=run.lr_decay_iters,
        lr_decay_style=section.lr_decay_style,
        start_wd=section.weight_decay,
        end_wd=section.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=section.lr_wsd_decay_iters,
        lr_wsd_decay_style=section.lr_wsd_decay_style,
    )
