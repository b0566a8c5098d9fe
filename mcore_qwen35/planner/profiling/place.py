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
from mcore_qwen35.trainer.config.cluster_section import Device
from mcore_qwen35.trainer.config.run import LAYOUT_KEY, LOSS_STAGE_KEY, Run
from mcore_qwen35.trainer.config.sizes import Sizes


def _ranks_of_a_stage(sizes: Sizes) -> int:
    return math.lcm(sizes.tp * sizes.cp, sizes.ep * sizes.etp)


def local_ranks(sizes: Sizes, world: int) -> int:
    """Returns how many of `world` ranks to start: all that have a device here, so that they contend as in training."""
    stage_ranks = _ranks_of_a_stage(sizes)
    devices = torch.cuda.device_count() or len(os.sched_getaffinity(0))
    whole_stages = min(world, devices) // stage_ranks
    return max(1, whole_stages * stage_ranks)


def check_ranks(sizes: Sizes, ranks: int, device: Device | None) -> None:
    """Refuses ranks that don't make whole stages, unless `device` has estimates to scale what they measure."""
    stage_ranks = _ranks_of_a_stage(sizes)
    if ranks % stage_ranks and not device:
        raise UserError(
            f"Measuring a stage of {sizes} takes {stage_ranks} ranks, and there are {ranks} here. Launch that many "
            "with torchrun, or give cluster.device, whose estimates then scale what one rank measures."
        )


def run_to_measure(run: Run, ranks: int) -> Run:
    """Returns the run with no pipeline, recomputation or gradient reduction, since the planner adds those.

    On too few ranks for a stage, each takes a whole layer with one rank's share of the experts.
    """
    config = run.config
    sizes = run.sizes
    experts = run.architecture.experts
    ddp = {key: value for key, value in config.ddp.items() if key == "grad_reduce_in_fp32"}
    sections = {
        "megatron": {key: value for key, value in config.megatron.items() if is_measured(key)},
        "optimizer": type(config.optimizer)(use_distributed_optimizer=False),
        "ddp": ddp | {"overlap_grad_reduce": False},
    }
    run = replace(run, config=config.model_copy(update=sections))
    changes: dict[str, Any] = {
        "cluster.world_size": ranks,
        "parallel.pipeline_model_parallel_size": 1,
        "train.global_batch_size": ranks * sizes.micro_batch,
        "train.rampup_batch_size": None,
        LAYOUT_KEY: None,
        LOSS_STAGE_KEY: "last",
    }
    if ranks % _ranks_of_a_stage(sizes) == 0:
        return run.varied(changes)

    changes |= {
        "parallel.tensor_model_parallel_size": 1,
        "parallel.context_parallel_size": 1,
        "parallel.expert_model_parallel_size": 1,
        "parallel.expert_tensor_parallel_size": 1,
        "data.seq_length": max(2, config.data.seq_length // sizes.cp),
    }
    run = run.varied(changes)
    if experts:
        local_experts = max(experts.num_experts // sizes.ep, experts.num_experts_per_tok)
        experts = experts.model_copy(update={"num_experts": local_experts})
    return replace(run, architecture=run.architecture.model_copy(update={"experts": experts}))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*:\s*(.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    name = names[0] if names else platform.machine()
    count = torch.get_num_threads()
    threads = "threads" if count > 1 else "thread"
    return f"{name}, {count} {threads} a rank"


def device_memory(device: torch.device) -> int:
    """Returns the bytes for one rank."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
