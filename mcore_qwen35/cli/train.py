"""`mcore-qwen35 train`"""

import contextlib
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from mcore_qwen35.cli.export import export_finished
from mcore_qwen35.console import global_rank, launched_ranks, note
from mcore_qwen35.planner.auto import settle_without_costs
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.owner import record_owner
from mcore_qwen35.trainer.config.resuming import check_resume
from mcore_qwen35.trainer.config.run import Run, resolve_run
from mcore_qwen35.trainer.data.datasets import Datasets, open_datasets
from mcore_qwen35.trainer.guards.stopping import StopRequests
from mcore_qwen35.trainer.monitoring.metrics import check_loggers
from mcore_qwen35.trainer.output_folder import claimed, set_aside_stale_exports
from mcore_qwen35.trainer.runtime.failures.record import FailureContext
from mcore_qwen35.trainer.runtime.hub_store import share_hub_calls
from mcore_qwen35.trainer.runtime.launch import check_local_ranks, run_command_on_ranks
from mcore_qwen35.trainer.runtime.status import set_status
from mcore_qwen35.weights.sources.checkpoints import (
    Checkpoint,
    checkpoint_folders,
    checkpoint_to_resume,
    open_checkpoint,
)
from mcore_qwen35.weights.sources.hub import pass_answers_to_ranks

_READING_DATA = "It was reading the data, where each rank holds an index of all documents. Use fewer ranks on a node."


def run(arguments: Namespace) -> int:
    """Trains as one rank, or starts the ranks if no launcher has. Returns the exit status."""
    context: FailureContext = arguments.failure_context
    share_hub_calls()
    config = load_config(arguments.config, arguments.overrides)
    set_cuda_environment(config)
    job = resolve_run(config, launched_ranks())
    check_loggers(job.config.output)
    context.explain_memory = lambda on_gpu, held: _READING_DATA
    if launched_ranks() or job.sizes.world == 1:
        with claimed(job.output_dir, context) if global_rank() == 0 else contextlib.nullcontext():
            return _train_on_this_rank(job, arguments.config, context)
    check_local_ranks(job.sizes.world)
    with claimed(job.output_dir, context):
        _prepare(job, tell=lambda line: None)  # The ranks will print the same lines.
    pass_answers_to_ranks()
    return run_command_on_ranks(arguments.words, job.sizes.world)


def _prepare(job: Run, tell: Callable[[str], None]) -> tuple[Run, Datasets, Checkpoint | None]:
    """Whatever needs no Megatron fails here, before any rank has spent seconds importing it."""
    resumed = checkpoint_to_resume(job.output_dir, tell)
    data = open_datasets(job, resumed.manifest.data_digest if resumed else None)
    iteration = resumed.manifest.iteration if resumed else 0
    consumed_samples = resumed.manifest.consumed_samples if resumed else 0
    job = job.with_length(len(data.train or ()), iteration, consumed_samples)
    if data.train and job.train_iters:
        tell(job.describe_length(len(data.train), iteration, consumed_samples))
    job = job.with_images(has_images=data.has_images, trains_on_images=data.trains_on_images, resumed=resumed)
    job = settle_without_costs(job, resumed, tell)
    if resumed:
        for line in check_resume(job, resumed, data.digest):
            tell(line)
    return job, data, resumed


def _train_on_this_rank(job: Run, config_file: Path, context: FailureContext) -> int:
    stop = StopRequests(job.config.train.exit_duration_in_mins)
    job, data, resumed = _prepare(job, note)
    if global_rank() == 0:
        record_owner(job.output_dir, config_file)
    from mcore_qwen35.compat.device import start_device

    device = start_device()
    import torch.distributed as dist

    from mcore_qwen35.planner.profiling.choice import settle_by_measuring
    from mcore_qwen35.trainer.loop import train

    status = train(job, data, resumed, device, stop, settle_by_measuring, context)
    context.explain_memory = None
    if status == 0 and job.config.output.export:
        _leave_the_world_and_export(job, context)
    else:
        dist.destroy_process_group()
    if status == 0 and global_rank() == 0:
        set_aside_stale_exports(job, _final_checkpoint(job))
        set_status(job.output_dir, "finished")
    return status


def _final_checkpoint(job: Run) -> Checkpoint:
    return open_checkpoint(checkpoint_folders(job.output_dir)[job.train_iters])


def _leave_the_world_and_export(job: Run, context: FailureContext) -> None:
    """The first rank exports, and the others wait for it.

    torchrun leaves a node five minutes after its ranks have exited. If that node holds the rendezvous, the first
    node's torchrun then ends the export.
    """
    import torch.distributed as dist

    from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier

    assert dist.group.WORLD
    barrier = ProgressBarrier(dist.group.WORLD, job.config.cluster.distributed_timeout_minutes, context)
    dist.destroy_process_group()
    # The store may go with the first rank, which reports any failure of its own.
    with contextlib.suppress(dist.DistError), barrier.after("The export"):
        if global_rank() == 0:
            export_finished(_final_checkpoint(job), job.output_dir)
