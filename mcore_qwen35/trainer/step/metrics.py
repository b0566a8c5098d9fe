"""Turns what a step measured into the values that are logged.

To log another value, add a key to what one of these functions returns, or to `Trainer._batch_metrics`. It then appears
in metrics.jsonl, TensorBoard and W&B. Keys of `loss_metrics` and `acceptance_metrics` are logged for validation too,
and a NaN among `loss_metrics` stops the run.
A value that must be summed over ranks needs a field in `Totals`, which `PipelineRunner._sum_over_ranks` fills.
"""

import re
import resource
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mcore_qwen35.model.drafters.protocol import Drafter, StandaloneDrafter
from mcore_qwen35.pipeline.acceptance import SUMS
from mcore_qwen35.trainer.config.cluster_section import DEVICES, ClusterSection
from mcore_qwen35.trainer.step.forward_backward import Totals
from mcore_qwen35.trainer.step.optimizer import Update

Metrics = dict[str, Any]  # numbers, None for one that was not measured, and the text of `skipped`


def loss_metrics(drafter: Drafter | None, totals: Totals) -> Metrics:
    """Returns each loss as a mean over its own targets."""
    mean_losses = totals.losses / totals.targets.clip(min=1)
    lm_loss, *step_losses = mean_losses.tolist()
    metrics: Metrics = {"lm_loss": lm_loss, "mtp_loss": None}
    if drafter:
        shares = drafter.shares(totals.targets[1:].tolist())
        metrics[f"{drafter.name}_loss"] = sum(share * loss for share, loss in zip(shares, step_losses, strict=True))
        if len(step_losses) > 1 and not isinstance(drafter, StandaloneDrafter):
            metrics |= _by_step(drafter, "loss", step_losses)
    return metrics


def acceptance_metrics(drafter: Drafter | None, totals: Totals, with_agreement: bool = False) -> Metrics:
    """Returns how often each draft step would be accepted. A rate is None where no chain was measured that far."""
    if not drafter:
        return {}
    sums: dict[str, np.ndarray] = dict(zip(SUMS, totals.acceptance, strict=True))
    metrics: Metrics = {}
    for name in ("acceptance", "greedy_draft_acceptance"):
        rates = []
        for accepted, chains in zip(sums[name], sums["chains"], strict=True):
            rates.append(float(accepted / chains) if chains else None)
        metrics |= _by_step(drafter, name, rates)
        length = None if rates[0] is None else 1 + sum(rate for rate in rates if rate)
        metrics[f"{drafter.name}_{name}_length"] = length
    if with_agreement:
        agreement = sums["agreement"] / totals.targets[1:].clip(min=1)
        metrics |= _by_step(drafter, "agreement", agreement.tolist())
    return metrics


def _by_step(drafter: Drafter, name: str, values: Sequence[float | None]) -> Metrics:
    return {f"{drafter.name}_{drafter.step_name}{step}_{name}": value for step, value in enumerate(values, start=1)}


def update_metrics(update: Update) -> Metrics:
    """Returns `grad_norm`, and `skipped` and `num_zeros_in_grad` where the update has them."""
    return {name: value for name, value in vars(update).items() if value is not None}


def peak_tflops(cluster: ClusterSection, device: torch.device) -> float | None:
    """Returns the speed that MFU is a share of: `cluster.device`'s, or that of the GPU's family, if it is known."""
    if cluster.device:
        return cluster.device.tflops
    if device.type != "cuda":
        return None
    words = re.findall(r"\w+", torch.cuda.get_device_name(device).lower())
    if "pcie" in words or "nvl" in words:  # These cards have their family's name, and not its speed.
        return None
    for word in words:
        if word in DEVICES:
            return DEVICES[word].tflops
    return None


def speed_metrics(step: Metrics, world_size: int, peak: float | None) -> Metrics:
    """Returns the rates of a step, given its own metrics and a GPU's `peak_tflops`."""
    tflops = step["flops"] / step["step_seconds"] / world_size / 1e12
    metrics: Metrics = {
        "wall_time": time.time(),
        "tokens_per_second": step["tokens"] / step["step_seconds"],
        "tflops_per_gpu": tflops,
    }
    if peak:
        metrics["mfu"] = tflops / peak
    return metrics


def rank_metrics(step: Metrics, busy_seconds: float, pp_size: int, group: dist.ProcessGroup) -> Metrics:
    """Returns how busy and how full each pipeline rank was, as the highest figure among its processes.

    All ranks call it. Only the first waits for the others, and only it gets any metrics.
    """
    memory = step.get("peak_memory_bytes") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    own = torch.tensor([busy_seconds / step["step_seconds"], memory], dtype=torch.float64)
    by_rank = own.new_empty(group.size(), 2)
    dist.gather(own, list(by_rank) if group.rank() == 0 else None, group=group, group_dst=0)
    if group.rank() != 0:
        return {}
    by_pp_rank = by_rank.view(pp_size, -1, 2).amax(1)
    busy_shares, peak_bytes = by_pp_rank.T.tolist()
    metrics: Metrics = {f"busy_share/pp{rank}": share for rank, share in enumerate(busy_shares)}
    metrics["busiest_rank"] = int(by_rank[:, 0].argmax())
    metrics |= {f"peak_memory_bytes/pp{rank}": int(peak) for rank, peak in enumerate(peak_bytes)}
    return metrics
