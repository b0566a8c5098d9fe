"""The ranks that measure, and the run that they can stand for. Nothing here imports Megatron."""

import math
import os
import platform
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.costs.options import is_measured
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, LOSS_STAGE_KEY, Run


def _ranks_of_a_stage(run: Run) -> int:
    sizes = run.sizes
    return math.lcm(sizes.tp * sizes.cp, sizes.ep * sizes.etp)


def local_ranks(run: Run, world: int) -> int:
    """Returns as many of the run's as this machine has devices for, so that they contend as they would in training."""
    unit = _ranks_of_a_stage(run)
    return max(1, min(world, torch.cuda.device_count() or len(os.sched_getaffinity(0))) // unit * unit)


def check_ranks(run: Run, ranks: int) -> None:
    if ranks % (unit := _ranks_of_a_stage(run)) and not run.config.cluster.device:
        raise UserError(
            f"Measuring a stage of {run.sizes} takes {unit} ranks, and there are {ranks} here. Launch that many with "
            "torchrun, or give cluster.device, whose estimates then scale what one rank measures."
        )


def run_to_measure(run: Run, ranks: int) -> Run:
    """Returns the run with no pipeline, recomputation or exchange of gradients, since the planner adds those.

    On too few ranks for a stage, each takes a whole layer with one rank's share of the experts.
    """
    config, sizes, experts = run.config, run.sizes, run.architecture.experts
    plain = {
        "megatron": {key: value for key, value in config.megatron.items() if is_measured(key)},
        "optimizer": type(config.optimizer)(use_distributed_optimizer=False),
        "ddp": {key: value for key, value in config.ddp.items() if key == "grad_reduce_in_fp32"}
        | {"overlap_grad_reduce": False},
    }
    changes: dict[str, Any] = {
        "cluster.world_size": ranks,
        "parallel.pipeline_model_parallel_size": 1,
        "train.global_batch_size": ranks * sizes.micro_batch,
        "train.rampup_batch_size": None,
        LAYOUT_KEY: None,
        LOSS_STAGE_KEY: "last",
    }
    run = replace(run, config=config.model_copy(update=plain))
    if ranks % _ranks_of_a_stage(run) == 0:
        return run.varied(changes)
    for name in ("tensor_model", "context", "expert_model", "expert_tensor"):
        changes[f"parallel.{name}_parallel_size"] = 1
    run = run.varied(changes | {"data.seq_length": max(2, config.data.seq_length // sizes.cp)})
    if experts:
        experts = experts.model_copy(
            update={"num_experts": max(experts.num_experts // sizes.ep, experts.num_experts_per_tok)}
        )
    return replace(run, architecture=run.architecture.model_copy(update={"experts": experts}))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*:\s*(.+)", listing.read_text() if listing.exists() else "")
    threads = torch.get_num_threads()
    return f"{names[0] if names else platform.machine()}, {threads} thread{'s' * (threads > 1)} a rank"


def device_memory(device: torch.device) -> int:
    """Returns the bytes for one rank."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
