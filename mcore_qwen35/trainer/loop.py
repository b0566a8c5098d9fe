"""`train`, on one rank."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mcore_qwen35.compat.packages import uses_flash_linear
from mcore_qwen35.console import global_rank, note, say
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer import output_folder
from mcore_qwen35.trainer.checkpoint.copied import checksums_of_copied_parts
from mcore_qwen35.trainer.checkpoint.fp8_state import load_fp8_state
from mcore_qwen35.trainer.checkpoint.frozen import FrozenTensors
from mcore_qwen35.trainer.checkpoint.saving import Saver
from mcore_qwen35.trainer.checkpoint.start import Start, find_start
from mcore_qwen35.trainer.checkpoint.state import load_optimizer
from mcore_qwen35.trainer.config.cuda_environment import describe_cuda_environment
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.sampling import served_sampling
from mcore_qwen35.trainer.data.datasets import Datasets, Sequences
from mcore_qwen35.trainer.gpu.connections import connect_ranks
from mcore_qwen35.trainer.gpu.garbage import collections_paused
from mcore_qwen35.trainer.gpu.kernel_check import check_kernels
from mcore_qwen35.trainer.gpu.warm_up import warm_up
from mcore_qwen35.trainer.groups import first_to_differ, host_group, join_world
from mcore_qwen35.trainer.guards import memory, not_finite
from mcore_qwen35.trainer.guards.stopping import RESUMABLE, StopRequests, reason_to_stop
from mcore_qwen35.trainer.megatron_config import attention_kernel_of
from mcore_qwen35.trainer.monitoring.display import show_layout, training_progress
from mcore_qwen35.trainer.monitoring.metrics import MetricsLog, wandb_run
from mcore_qwen35.trainer.monitoring.speed import peak_tflops, rank_metrics, speed_metrics
from mcore_qwen35.trainer.monitoring.timeline import iteration_to_measure, timed
from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier
from mcore_qwen35.trainer.runtime.failures.record import NOW
from mcore_qwen35.trainer.runtime.failures.watch import watching
from mcore_qwen35.trainer.runtime.status import set_status
from mcore_qwen35.trainer.settings import Settings, megatron_settings
from mcore_qwen35.trainer.step import NotFiniteError, Trainer
from mcore_qwen35.weights.export.folder import check_destination
from mcore_qwen35.weights.sources.checkpoints import Checkpoint


def train(
    run: Run,
    data: Datasets,
    resumed: Checkpoint | None,
    device: torch.device,
    stop: StopRequests,
    settle: Callable[[Run, Sequences | None, torch.device], Run],
) -> int:
    """Returns the exit status. `settle` chooses for the keys that are still `auto`, once the ranks have met."""
    settings = megatron_settings(run, device.type)
    start = find_start(run, settings.transformer, resumed, data.corpora)
    if run.config.output.export:
        drafter = run.standalone
        read = Path(drafter.settings.path).expanduser() if drafter and drafter.settings.path else None
        for name in (drafter.name,) if drafter else (output_folder.EXPORT, output_folder.ADAPTER):
            check_destination(
                run.output_dir / name, (start.weights.origin.folder, run.source.folder, run.source.adapter, read)
            )
    join_world(device, run.config.cluster.distributed_timeout_minutes)
    group, cluster, NOW.folder = host_group(run), run.config.cluster, run.output_dir
    with watching(group, cluster.heartbeat_timeout_seconds, cluster.distributed_timeout_minutes * 60):
        _require_same_view(start, data, group)
        if device.type == "cuda":
            _introduce_gpu(run, settings, device)
        NOW.explain_memory = memory.while_building
        iterations_done = resumed.manifest.iteration if resumed else 0
        if run.config.train.check_kernels and data.train and iterations_done < run.train_iters:
            _check_kernels_together(run, settings, device, group)
        if run.open_keys:
            run = settle(run, data.train, device)
            settings = megatron_settings(run, device.type)
            attention_kernel_of(run, settings.transformer, device)
        _introduce(run, settings, data, device)
        with wandb_run(run) as wandb:
            trainer, saver = _start_trainer(run, settings, start, data, device, group)
            stop.listen()
            trainer.pipeline.stop_votes = stop.votes
            try:
                stopped_by = _iterate(trainer, data, saver, wandb, group)
            except NotFiniteError as error:
                saver.wait()
                raise not_finite.explain(trainer, error, group) from None
        if stopped_by:
            say(f"Stopped by {stopped_by} after iteration {trainer.iteration}. The same command resumes the run.")
        if stopped_by and global_rank() == 0:
            set_status(run.output_dir, "resumable")
    dist.barrier(group)
    stop.stop_listening()
    return RESUMABLE if stopped_by else 0


def _iterate(trainer: Trainer, data: Datasets, saver: Saver, wandb: Any, group: dist.ProcessGroup) -> str | None:
    """Trains to the last iteration, or to a request to stop, which it returns. Either way it ends with a checkpoint."""
    run, section, stopped_by = trainer.run, trainer.run.config.train, None
    detailed, on_gpu = iteration_to_measure(run, trainer.iteration), trainer.pipeline.device.type == "cuda"
    peak = peak_tflops(run, trainer.pipeline.device)
    with (
        contextlib.closing(MetricsLog(run, trainer.iteration, wandb)) as log,
        training_progress(run, trainer.iteration) as show,
    ):
        if global_rank() == 0:
            output_folder.begin(run, trainer.iteration)
        dist.barrier(group)
        while data.train and trainer.iteration < run.train_iters and not stopped_by:
            NOW.iteration = trainer.iteration + 1
            with (
                collections_paused() if on_gpu else contextlib.nullcontext(),
                timed(trainer, group, in_detail=trainer.iteration + 1 == detailed) as timers,
            ):
                metrics = trainer.step(data.train, prefetch=on_gpu and trainer.iteration + 1 < run.train_iters)
            NOW.has_stepped = True
            metrics |= speed_metrics(run, metrics, peak) | rank_metrics(run, metrics, timers.busy_seconds, group)
            is_last = trainer.iteration == run.train_iters
            if data.valid and (is_last or _is_due(trainer.iteration, section.eval_interval)):
                metrics |= trainer.validate(data.valid)
            log.write(metrics)
            show(metrics)
            stopped_by = None if is_last else reason_to_stop(trainer.pipeline.summed_stop_votes)
            saver.raise_if_failed()
            if _is_due(trainer.iteration, section.save_interval):
                log.sync()
                saver.save(trainer)
        log.sync()
        saver.save(trainer)
        saver.wait()
    return stopped_by


def _is_due(iteration: int, interval: int) -> bool:
    return interval > 0 and iteration % interval == 0


def _start_trainer(
    run: Run, settings: Settings, start: Start, data: Datasets, device: torch.device, group: dist.ProcessGroup
) -> tuple[Trainer, Saver]:
    """No rank returns until all have loaded, since any of them may yet refuse the start."""
    barrier = ProgressBarrier(group, run.config.cluster.distributed_timeout_minutes)
    with barrier.after("Removing half-written checkpoints"):
        if global_rank() == 0:
            output_folder.clear_leftovers(run.output_dir)
    origin = start.weights.origin
    if origin.folder and not (start.resumed or start.parent_id):
        origin.checksums = checksums_of_copied_parts(run, origin, group, barrier)
    with contextlib.closing(start.weights):
        trainer = Trainer(run, settings, start.weights, barrier.after("Loading the weights"))
        NOW.explain_memory = partial(memory.while_training, trainer)
        saver = Saver(run, start, data.digest, FrozenTensors(trainer, start, group, barrier), barrier)
        with barrier.after("Loading the optimizer"):
            load_optimizer(trainer, start.weights, start.optimizer_steps)
        if start.resumed:
            manifest = start.resumed.manifest
            trainer.iteration, trainer.consumed_samples = manifest.iteration, manifest.consumed_samples
            trainer.spikes.recent = dict(manifest.recent)
            trainer.schedule.step(manifest.iteration)
            say(f"Resuming {start.resumed.folder} at iteration {manifest.iteration} of {run.train_iters}")
        # Loading leaves cached blocks of sizes that training never asks for, and NCCL can't allocate from the cache.
        torch.cuda.empty_cache()
        if device.type == "cuda" and data.train and trainer.iteration < run.train_iters:
            _warm_up_together(trainer, data.train, group)
        saved = start.weights.checkpoint if start.optimizer_steps else None
        if saved and not load_fp8_state(trainer, saved):
            note("warning: the checkpoint has no FP8 scales for this recipe and history length, so they start anew.")
    dist.barrier(group)
    return trainer, saver


def _check_kernels_together(run: Run, settings: Settings, device: torch.device, group: dist.ProcessGroup) -> None:
    if device.type == "cuda":
        note("Compiling the kernels and checking their numbers, which takes minutes on a node with no cache")
    started = time.perf_counter()
    check_kernels(run, settings.transformer, device)
    dist.barrier(group)
    if device.type == "cuda":
        note(f"The kernels agree with their references ({time.perf_counter() - started:.0f} s)")


def _warm_up_together(trainer: Trainer, samples: Sequences, group: dist.ProcessGroup) -> None:
    note("Warming up: all stages compile their remaining kernels side by side")
    started = time.perf_counter()
    connect_ranks(trainer)
    warm_up(trainer, samples)
    torch.cuda.empty_cache()  # Triton's tuning leaves its own buffers there.
    dist.barrier(group)
    note(f"Warmed up in {time.perf_counter() - started:.0f} s")


def _require_same_view(start: Start, data: Datasets, group: dist.ProcessGroup) -> None:
    """Each rank found its checkpoint and read its data by itself."""
    if rank := first_to_differ((start.identity, data.digest), group):
        raise UserError(
            f"Rank {rank} found other weights, checkpoints or training data than rank 0. They must be on a file "
            "system that all nodes share; and to branch from a run that is still saving, name one checkpoint."
        )


def _introduce_gpu(run: Run, settings: Settings, device: torch.device) -> None:
    note(f"{torch.cuda.get_device_name(device)}, with {describe_cuda_environment()}")
    note(f"Attention runs on {attention_kernel_of(run, settings.transformer, device)}")
    if not uses_flash_linear(settings.transformer, device.type):
        note(
            "warning: GDN runs on slower torch kernels. "
            "flash-linear-attention's need it installed, bf16, and no deterministic_mode."
        )


def _introduce(run: Run, settings: Settings, data: Datasets, device: torch.device) -> None:
    for warning in run.warnings():
        note(warning)
    if run.config.model.backend == "auto":
        note(f"model.backend: auto chose {settings.backend}, on the {'GPU' if device.type == 'cuda' else 'CPU'}")
    if settings.transformer.moe_router_force_load_balancing:
        note("warning: megatron.moe_router_force_load_balancing routes at random. It is for measuring speed only.")
    if settings.transformer.moe_expert_capacity_factor is not None:
        note("warning: megatron.moe_expert_capacity_factor drops tokens, so the losses depend on the parallel sizes.")
    if run.config.model.init == "random" and run.config.train.trainable.language_model != "full":
        note(
            "warning: model.init is random and train.trainable leaves the language model's weights as they are, so "
            "they stay random. To build on a trained model, name it in model.path, with model.init: pretrained."
        )
    show_layout(run)
    say(f"train.trainable is {run.config.train.trainable}")
    if drafter := run.standalone:
        note(f"m holds the {drafter.title} drafter, so the MTP head and the `mtp:` keys are unused.")
        for warning in drafter.warnings(run.architecture):
            note(warning)
        say(f"The drafter has {drafter}")
    if run.drafter:
        say(f"{run.drafter.name}.loss is {run.drafter.loss}. The logged acceptance is for {served_sampling(run)}")
    for line in data.summary:
        say(line)
