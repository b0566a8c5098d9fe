"""Starts torch.distributed and Megatron's process groups for a run."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from mcore_qwen35.console import launched_ranks
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE
from mcore_qwen35.trainer.runtime.network import allow_sockets_for, choose_gloo_interface


def join_world(device: torch.device, timeout_minutes: float) -> None:
    """Initialises torch.distributed, with the launcher's other ranks or alone, unless that has been done."""
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(minutes=timeout_minutes)
    ranks = launched_ranks()
    allow_sockets_for(ranks or 1)
    choose_gloo_interface(ranks or 1)
    if ranks is None:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    else:
        meeting_place = os.environ.get(RENDEZVOUS_VARIABLE, "env://")
        rank = int(os.environ["RANK"])
        dist.init_process_group(backend, meeting_place, rank=rank, world_size=ranks, timeout=timeout)


def host_group(timeout_minutes: float) -> dist.ProcessGroup:
    """Returns a gloo group of all ranks, for flags and objects, which then never wait for a GPU."""
    return dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes))


def gathered(value: Any, group: dist.ProcessGroup) -> list[Any]:
    """Returns every rank's value, on every rank."""
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, value, group)
    return by_rank


def first_to_differ(view: object, group: dist.ProcessGroup) -> int | None:
    """Returns the first rank whose view of the shared files is not rank 0's. All ranks call it."""
    views = gathered(view, group)
    return next((rank for rank, other in enumerate(views) if other != views[0]), None)


@contextlib.contextmanager
def pretend_to_be(run: Run, pp_rank: int) -> Iterator[ProcessGroupCollection]:
    """Yields the groups of a pipeline rank's first process, with no other process behind them."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # More data-parallel replicas would hold the same, and only take longer to pretend.
    ranks_per_pp_rank = math.lcm(run.sizes.tp * run.sizes.cp, run.sizes.ep * run.sizes.etp)
    sizes = replace(run.sizes, world=run.sizes.pp * ranks_per_pp_rank)
    dist.init_process_group("fake", store=FakeStore(), rank=pp_rank * ranks_per_pp_rank, world_size=sizes.world)
    try:
        yield create_groups(replace(run, sizes=sizes))
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


@contextlib.contextmanager
def temporary_groups(run: Run) -> Iterator[ProcessGroupCollection]:
    """Yields the run's groups, and destroys them afterwards, so that the ranks can be arranged in another way."""
    groups = create_groups(run)
    yield groups
    parallel_state.destroy_model_parallel()
    # Before 0.21 Megatron only forgets its groups, and NCCL would keep their buffers. All ranks end them in one order.
    process_groups = [group for group in vars(groups).values() if isinstance(group, dist.ProcessGroup)]
    for group in dict.fromkeys(process_groups):
        if group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)
    fp8 = sys.modules.get("transformer_engine.pytorch.fp8")
    if fp8:
        fp8.FP8GlobalStateManager.reset()  # It would go on reducing scales over those groups.


def create_groups(
    run: Run, optimizer_instances: int = 1, pipeline_backend: str | None = None
) -> ProcessGroupCollection:
    """Initialises Megatron's process groups for the run's sizes, and seeds the generators. All ranks call it.

    Args:
        optimizer_instances: Megatron's `num_distributed_optimizer_instances`.
        pipeline_backend: Megatron's `pipeline_model_parallel_comm_backend`.
    """
    sizes = run.sizes
    vp_size = run.placement.layout.vp_size
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=sizes.tp,
        pipeline_model_parallel_size=sizes.pp,
        virtual_pipeline_model_parallel_size=vp_size if vp_size > 1 else None,
        pipeline_model_parallel_comm_backend=pipeline_backend,
        context_parallel_size=sizes.cp,
        expert_model_parallel_size=sizes.ep,
        expert_tensor_parallel_size=sizes.etp,
        num_distributed_optimizer_instances=optimizer_instances,
        distributed_timeout_minutes=run.config.cluster.distributed_timeout_minutes,
        create_gloo_process_groups=False,
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    seed_generators(run, groups)
    return groups


def seed_generators(run: Run, groups: ProcessGroupCollection, iteration: int = 0) -> None:
    """Only dropout and router jitter draw from these. Ranks that see other tokens or layers get other streams."""
    stream = groups.pp.rank() * run.sizes.world + groups.dp_cp.rank()
    seed = hash((run.config.train.seed, stream, iteration)) % 2**48
    torch.manual_seed(seed)
    # With CUDA graphs nothing is drawn. This tracker never sets a generator's state, which a capture doesn't allow.
    uses_cuda_graphs = run.config.megatron.get("cuda_graph_impl", "none") != "none"
    tensor_parallel.model_parallel_cuda_manual_seed(seed, inference_rng_tracker=uses_cuda_graphs)
