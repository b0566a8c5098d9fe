"""The training loop, on one rank.

A step goes on in `step/trainer.py` (gradients, then the update) and `step/forward_backward.py` (Megatron's
schedule). What happens before the first step is in `startup.py`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from mcore_qwen35.console import global_rank, say
from mcore_qwen35.trainer import output_folder, startup
from mcore_qwen35.trainer.checkpoint.saving import Saver
from mcore_qwen35.trainer.checkpoint.start import find_start
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.datasets import Datasets, Sequences
from mcore_qwen35.trainer.gpu.garbage import collections_paused
from mcore_qwen35.trainer.groups import host_group, join_world
from mcore_qwen35.trainer.guards import not_finite
from mcore_qwen35.trainer.guards.stopping import RESUMABLE, StopRequests, reason_to_stop
from mcore_qwen35.trainer.hidden_states.training import with_stored_states
from mcore_qwen35.trainer.monitoring.display import training_progress
from mcore_qwen35.trainer.monitoring.metrics import MetricsLog, wandb_run
from mcore_qwen35.trainer.monitoring.timeline import timed
from mcore_qwen35.trainer.runtime.failures.record import FailureContext
from mcore_qwen35.trainer.runtime.failures.watch import watching
from mcore_qwen35.trainer.runtime.status import set_status
from mcore_qwen35.trainer.settings import megatron_settings
from mcore_qwen35.trainer.step.metrics import Metrics, peak_tflops, rank_metrics, speed_metrics
from mcore_qwen35.trainer.step.trainer import NotFiniteError, Trainer
from mcore_qwen35.weights.sources.checkpoints import Checkpoint

_WARM_ITERATIONS = 2


def train(
    run: Run,
    data: Datasets,
    resumed: Checkpoint | None,
    device: torch.device,
    stop: StopRequests,
    settle: startup.Settle,
    context: FailureContext,
) -> int:
    """Joins the other ranks, builds and loads the model, and trains it. Returns the exit status.

    Args:
        resumed: The run's own newest checkpoint, if it has one.
        stop: Hears the signals that ask for a checkpoint and an early exit.
        settle: Chooses values for the keys that are still `auto`, once the ranks have met.
        context: Is kept up to date for the report of a failure.
    """
    settings = megatron_settings(run, device.type)
    start = find_start(run, settings.transformer, resumed, data.corpora)
    if start.trunk:
        data = with_stored_states(data, run, start, device)
    if run.config.output.export:
        startup.check_export_folders(run, start)

    cluster = run.config.cluster
    join_world(device, cluster.distributed_timeout_minutes)
    group = host_group(cluster.distributed_timeout_minutes)
    context.folder = run.output_dir
    with watching(group, context, cluster.heartbeat_timeout_seconds, cluster.distributed_timeout_minutes * 60):
        run, settings = startup.check_and_settle(run, settings, start, data, device, settle, group, context)
        startup.introduce(run, settings, data, device)
        with wandb_run(run.config.output.wandb_project, run.output_dir, run.resolved) as wandb:
            trainer, saver = startup.build_and_load(run, settings, start, data, device, group, context)
            stop.listen()
            trainer.pipeline.stop_votes = stop.votes
            try:
                stopped_by = _train_to_the_end(trainer, data, saver, wandb, group, context)
            except NotFiniteError as error:
                saver.wait()
                raise not_finite.explain(trainer, error, group) from None
        if stopped_by:
            say(f"Stopped by {stopped_by} after iteration {trainer.iteration}. The same command resumes the run.")
            if global_rank() == 0:
                set_status(run.output_dir, "resumable")
    dist.barrier(group)
    stop.stop_listening()
    return RESUMABLE if stopped_by else 0


def _train_to_the_end(
    trainer: Trainer, data: Datasets, saver: Saver, wandb: Any, group: dist.ProcessGroup, context: FailureContext
) -> str | None:
    """Trains to the last iteration, or to a request to stop, which it returns. Either way it ends with a checkpoint."""
    run = trainer.run
    intervals = run.config.train
    measured_step = _with_measurements(trainer, group, context)
    stopped_by = None
    with (
        contextlib.closing(MetricsLog(run.output_dir, trainer.iteration, run.config.output.tensorboard, wandb)) as log,
        training_progress(trainer.iteration, run.train_iters, intervals.log_interval, run.drafter) as show,
    ):
        if global_rank() == 0:
            output_folder.begin(run, trainer.iteration)
        dist.barrier(group)

        while data.train and trainer.iteration < run.train_iters and not stopped_by:
            metrics = measured_step(data.train)
            is_last = trainer.iteration == run.train_iters
            if data.valid and (is_last or _is_due(trainer.iteration, intervals.eval_interval)):
                metrics |= trainer.validate(data.valid)
            log.write(metrics)
            show(metrics)

            if not is_last:
                stopped_by = reason_to_stop(trainer.pipeline.summed_stop_votes)
            saver.raise_if_failed()
            if _is_due(trainer.iteration, intervals.save_interval):
                log.sync()
                saver.save(trainer)

        log.sync()
        saver.save(trainer)
        saver.wait()
    return stopped_by


def _is_due(iteration: int, interval: int) -> bool:
    return interval > 0 and iteration % interval == 0


def _with_measurements(
    trainer: Trainer, group: dist.ProcessGroup, context: FailureContext
) -> Callable[[Sequences], Metrics]:
    """Returns `trainer.step`, timed, and with the metrics of speed and memory added to its own."""
    run = trainer.run
    on_gpu = trainer.pipeline.device.type == "cuda"
    prefetches = on_gpu or bool(run.config.data.hidden_states)
    traced_iteration = _iteration_to_trace(run, trainer.iteration)
    peak = peak_tflops(run.config.cluster, trainer.pipeline.device)

    def measured_step(samples: Sequences) -> Metrics:
        iteration = trainer.iteration + 1
        context.iteration = iteration
        with (
            collections_paused() if on_gpu else contextlib.nullcontext(),
            timed(trainer, group, in_detail=iteration == traced_iteration) as timers,
        ):
            metrics = trainer.step(samples, prefetch=prefetches and iteration < run.train_iters)
        context.has_stepped = True
        metrics |= speed_metrics(metrics, run.sizes.world, peak)
        metrics |= rank_metrics(metrics, timers.busy_seconds, run.sizes.pp, group)
        return metrics

    return measured_step


def _iteration_to_trace(run: Run, iterations_done: int) -> int | None:
    """Returns the iteration that is timed in detail: this launch's first warm one, or else the run's last."""
    if run.sizes.pp == 1 and not run.config.output.trace:
        return None
    iteration = iterations_done + _WARM_ITERATIONS + 1
    while iteration in run.config.train.iterations_to_skip:
        iteration += 1
    return min(iteration, run.train_iters)
