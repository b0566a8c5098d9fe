"""What a rank does before its first step: it checks the job, says what it will run, and builds and loads the model."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from mcore_qwen35.compat.packages import is_installed, uses_flash_linear
from mcore_qwen35.console import global_rank, note, say
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer import output_folder
from mcore_qwen35.trainer.checkpoint.copied import checksums_of_copied_parts
from mcore_qwen35.trainer.checkpoint.fp8_state import load_fp8_state
from mcore_qwen35.trainer.checkpoint.frozen import FrozenTensors
from mcore_qwen35.trainer.checkpoint.saving import Saver
from mcore_qwen35.trainer.checkpoint.start import Start
from mcore_qwen35.trainer.checkpoint.state import load_optimizer
from mcore_qwen35.trainer.config.cuda_environment import describe_cuda_environment
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.sampling import served_sampling
from mcore_qwen35.trainer.connections import connect_ranks
from mcore_qwen35.trainer.data.datasets import Datasets, Sequences
from mcore_qwen35.trainer.gpu.kernel_check import check_kernels, check_state_passing
from mcore_qwen35.trainer.gpu.warm_up import warm_up
from mcore_qwen35.trainer.groups import first_to_differ
from mcore_qwen35.trainer.guards import memory
from mcore_qwen35.trainer.megatron_config import attention_kernel_of
from mcore_qwen35.trainer.monitoring.display import show_layout
from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier
from mcore_qwen35.trainer.runtime.failures.record import FailureContext
from mcore_qwen35.trainer.settings import Settings, megatron_settings
from mcore_qwen35.trainer.step.trainer import Trainer
from mcore_qwen35.weights.export.folder import check_destination
from mcore_qwen35.weights.sources.checkpoints import Checkpoint

# Given a run and its training data, it returns the run with a value for each key that was `auto`.
Settle = Callable[[Run, Sequences | None, torch.device], Run]
_FAST_SETTINGS = (
    "bias_activation_fusion",
    "gradient_accumulation_fusion",
    "fused_residual_rmsnorm",
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_shared_expert_overlap",
    "moe_expert_rank_capacity_factor",
    "overlap_moe_expert_parallel_comm",
    "delay_wgrad_compute",
    "overlap_p2p_comm",
    "tp_comm_overlap",
    "cuda_graph_modules",
    "fp8",
)


def check_export_folders(run: Run, start: Start) -> None:
    """Refuses a run whose final export could not be written, before it has trained."""
    names = [output_folder.EXPORT, output_folder.ADAPTER]
    drafter_source = None
    if run.standalone:
        names = [run.standalone.name]
        if run.standalone.settings.path:
            drafter_source = Path(run.standalone.settings.path).expanduser()
    sources = (start.weights.origin.folder, run.source.folder, run.source.adapter, drafter_source)
    for name in names:
        check_destination(run.output_dir / name, sources)


def check_and_settle(
    run: Run,
    settings: Settings,
    start: Start,
    data: Datasets,
    device: torch.device,
    settle: Settle,
    group: dist.ProcessGroup,
    context: FailureContext,
) -> tuple[Run, Settings]:
    """Checks the ranks' files and kernels. Returns the run and its settings, with no key left `auto`."""
    _require_same_files(start, data, group)
    if device.type == "cuda":
        _introduce_gpu(run, settings, device)
    context.explain_memory = memory.while_building
    iterations_done = start.resumed.manifest.iteration if start.resumed else 0
    if run.config.train.check_kernels and data.train and iterations_done < run.train_iters:
        _check_kernels_together(run, settings, device, group)
    if run.open_keys:
        run = settle(run, data.train, device)
        settings = megatron_settings(run, device.type)
        attention_kernel_of(run, settings.transformer, device)  # It writes its choice into the new config.
    return run, settings


def _require_same_files(start: Start, data: Datasets, group: dist.ProcessGroup) -> None:
    """Each rank found its checkpoint and read its data by itself."""
    rank = first_to_differ((start.identity, data.digest), group)
    if rank:
        raise UserError(
            f"Rank {rank} found other weights, checkpoints or training data than rank 0. They must be on a file "
            "system that all nodes share; and to branch from a run that is still saving, name one checkpoint."
        )


def _check_kernels_together(run: Run, settings: Settings, device: torch.device, group: dist.ProcessGroup) -> None:
    if device.type == "cuda":
        note("Compiling the kernels and checking their numbers, which takes minutes on a node with no cache")
    started = time.perf_counter()
    check_kernels(run, settings.transformer, device)
    dist.barrier(group)
    if device.type == "cuda":
        note(f"The kernels agree with their references ({time.perf_counter() - started:.0f} s)")


def _introduce_gpu(run: Run, settings: Settings, device: torch.device) -> None:
    note(f"{torch.cuda.get_device_name(device)}, with {describe_cuda_environment()}")
    attention_kernel = attention_kernel_of(run, settings.transformer, device)
    note(f"Attention runs on {attention_kernel}")
    config = settings.transformer
    if uses_flash_linear(config, device.type):
        # flash-linear-attention chooses between them at each call, and FlashQLA takes no state from another rank.
        may_use_flash_qla = is_installed("flash_qla") and run.sizes.cp == 1
        rule = "FlashQLA where it can, else flash-linear-attention" if may_use_flash_qla else "flash-linear-attention"
        note(f"GDN's delta rule runs on {rule}. The norms, convolution, RoPE and gates run on our fused kernels")
    else:
        note(
            "warning: GDN runs on slower torch kernels. "
            "flash-linear-attention's need it installed, bf16, and no deterministic_mode."
        )
    fast_settings = [name for name in _FAST_SETTINGS if getattr(config, name, None)]
    if run.architecture.experts:
        is_flex = config.moe_token_dispatcher_type == "flex"
        dispatcher = config.moe_flex_dispatcher_backend if is_flex else config.moe_token_dispatcher_type
        fast_settings.append(f"the {dispatcher} dispatcher")
    note(f"Megatron runs with {', '.join(fast_settings) or 'no fusion or overlap'}")


def introduce(run: Run, settings: Settings, data: Datasets, device: torch.device) -> None:
    """Prints the run's warnings, its layout, what it trains, and its data."""
    for warning in run.warnings():
        note(warning)
    if run.config.model.backend == "auto":
        place = "GPU" if device.type == "cuda" else "CPU"
        note(f"model.backend: auto chose {settings.backend}, on the {place}")
    if settings.transformer.moe_router_force_load_balancing:
        note("warning: megatron.moe_router_force_load_balancing routes at random. It is for measuring speed only.")
    if settings.transformer.moe_expert_capacity_factor is not None:
        note("warning: megatron.moe_expert_capacity_factor drops tokens, so the losses depend on the parallel sizes.")
    if run.config.model.init == "random" and run.config.train.trainable.language_model != "full":
        note(
            "warning: model.init is random and train.trainable leaves the language model's weights as they are, so "
            "they stay random. To build on a trained model, name it in model.path, with model.init: pretrained."
        )
    show_layout(run.placement, run.sizes)
    say(f"train.trainable is {run.config.train.trainable}")
    if run.standalone:
        note(f"m holds the {run.standalone.title} drafter, so the MTP head and the `mtp:` keys are unused.")
        for warning in run.standalone.warnings(run.architecture):
            note(warning)
        say(f"The drafter has {run.standalone}")
    if run.drafter:
        sampling = served_sampling(run.config.generate, run.source)
        say(f"{run.drafter.name}.loss is {run.drafter.loss}. The logged acceptance is for {sampling}")
    for line in data.summary:
        say(line)


def build_and_load(
    run: Run,
    settings: Settings,
    start: Start,
    data: Datasets,
    device: torch.device,
    group: dist.ProcessGroup,
    context: FailureContext,
) -> tuple[Trainer, Saver]:
    """No rank returns until all have loaded, since any of them may yet refuse the start."""
    barrier = ProgressBarrier(group, run.config.cluster.distributed_timeout_minutes, context)
    with barrier.after("Removing half-written checkpoints"):
        if global_rank() == 0:
            output_folder.clear_leftovers(run.output_dir)
    origin = start.weights.origin
    if origin.folder and not start.resumed and not start.parent_id:
        origin.checksums = checksums_of_copied_parts(origin, run.description, run.train_iters, group, barrier)

    with contextlib.closing(start.weights):
        trainer = Trainer(run, settings, start.weights, barrier.after("Loading the weights"))
        context.explain_memory = partial(memory.while_training, trainer)
        frozen = FrozenTensors(trainer, start, group, barrier)
        saver = Saver(run, start, data.digest, frozen, barrier)
        with barrier.after("Loading the optimizer"):
            load_optimizer(trainer, start.weights, start.optimizer_steps)
        if start.resumed:
            _resume_counters(trainer, start.resumed)
        # Loading leaves cached blocks of sizes that training never asks for, and NCCL can't allocate from the cache.
        torch.cuda.empty_cache()
        if device.type == "cuda" and data.train and trainer.iteration < run.train_iters:
            _warm_up_together(trainer, data.train, group)
        # Transformer Engine makes its FP8 state in the first forward pass, so this follows the warm-up.
        saved = start.weights.checkpoint if start.optimizer_steps else None
        if saved and not load_fp8_state(trainer, saved):
            note("warning: the checkpoint has no FP8 scales for this recipe and history length, so they start anew.")
    dist.barrier(group)
    return trainer, saver


def _resume_counters(trainer: Trainer, resumed: Checkpoint) -> None:
    manifest = resumed.manifest
    trainer.iteration = manifest.iteration
    trainer.consumed_samples = manifest.consumed_samples
    trainer.spikes.recent = dict(manifest.recent)
    trainer.schedule.step(manifest.iteration)
    say(f"Resuming {resumed.folder} at iteration {manifest.iteration} of {trainer.run.train_iters}")


def _warm_up_together(trainer: Trainer, samples: Sequences, group: dist.ProcessGroup) -> None:
    note("Warming up: all stages compile their remaining kernels side by side")
    started = time.perf_counter()
    connect_ranks(trainer)
    warm_up(trainer, samples)
    if trainer.run.config.train.check_kernels:
        check_state_passing(trainer.run, trainer.stages, trainer.pipeline.device)
    torch.cuda.empty_cache()  # Triton's tuning leaves its own buffers there.
    dist.barrier(group)
    note(f"Warmed up in {time.perf_counter() - started:.0f} s")
