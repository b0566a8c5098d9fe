"""Before the first step, holds each kernel that this rank will train with against its reference.

Some releases of Triton, torch and cuDNN give wrong gradients on some GPUs, with no error. A list of their versions is
soon out of date, and the numbers are not.
"""

import socket
from collections.abc import Sequence

import torch
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.compat.packages import uses_flash_linear
from mcore_qwen35.console import global_rank
from mcore_qwen35.errors import RunError
from mcore_qwen35.layout import StagePlan
from mcore_qwen35.model.attention import uses_te_attention
from mcore_qwen35.model.config import apply_process_settings, backend_of
from mcore_qwen35.model.gdn import GatedDeltaNet
from mcore_qwen35.model.kernel_check.across_ranks import delta_rule_across_ranks
from mcore_qwen35.model.kernel_check.cases import FUSED_ONLY_KERNELS, GDN_KERNELS, KERNELS, LOSS_KERNELS, KernelSetup
from mcore_qwen35.model.kernel_check.comparison import LIMITS, Comparison, errors_of, package_versions
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.runtime.failures.stacks import is_from_a_collective


def check_kernels(run: Run, config: TransformerConfig, device: torch.device) -> None:
    """Raises a `RunError` that names the first kernel that is wrong, or that fails. It makes no collective."""
    apply_process_settings(config)  # cuBLAS reads its deterministic setting once, at the first GEMM.
    setup = _setup_of(run, config, device)
    needed = {name for stage in _own_stages(run) for name in _kernels_of(stage, run, config)}
    if not setup.uses_flash_linear:
        needed.difference_update(FUSED_ONLY_KERNELS)
    for name in KERNELS:
        if name in needed:
            # A frozen model's GDN has no backward pass, and a fault in that must not stop its job.
            backward = not (run.placement.frozen_trunk and name in GDN_KERNELS)
            _require_right(name, KERNELS[name](setup), setup, backward)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def check_state_passing(run: Run, stages: Sequence[ModelChunk], device: torch.device) -> None:
    """Does the same for the kernels that pass GDN's state over CP, if these stages use them. CP's ranks all call it.

    It follows the warm-up, which has tuned the kernels at the job's length.
    """
    modules = (module for stage in stages for module in stage.modules())
    gdn = next((module for module in modules if isinstance(module, GatedDeltaNet)), None)
    if gdn is None or not gdn.is_fused or gdn.cp_group.size() == 1:
        return
    setup = _setup_of(run, gdn.config, device)
    comparison = delta_rule_across_ranks(setup, gdn.cp_group)
    _require_right("context-parallel delta rule", comparison, setup, backward=not run.placement.frozen_trunk)


def _setup_of(run: Run, config: TransformerConfig, device: torch.device) -> KernelSetup:
    return KernelSetup(
        run.architecture,
        device,
        config.params_dtype,
        run.config.data.seq_length,
        micro_batch=run.sizes.micro_batch,
        packed=run.config.data.packing,
        tp=run.sizes.tp,
        cp=run.sizes.cp,
        expert_tp=run.sizes.etp,
        uses_flash_linear=uses_flash_linear(config, device.type),
        uses_te_attention=uses_te_attention(config),
        uses_te_experts=backend_of(config) == "transformer_engine",
    )


def _own_stages(run: Run) -> tuple[StagePlan, ...]:
    """While the layout is still `auto`, this rank may get any stage."""
    if run.open_keys:
        return run.placement.stages
    return run.placement.stages_of(global_rank() * run.sizes.pp // run.sizes.world)


def _kernels_of(stage: StagePlan, run: Run, config: TransformerConfig) -> list[str]:
    layer_types = {run.architecture.layer_types[layer] for layer in stage.layers}
    if stage.has_mtp:
        layer_types.add("full_attention")
    names: list[str] = []
    if "linear_attention" in layer_types:
        names += GDN_KERNELS
    if "full_attention" in layer_types:
        names += ["attention", "RoPE"]
    if layer_types and backend_of(config) == "torch":
        names.append("RMS norm")
    if layer_types and run.architecture.experts:
        names += ["grouped GEMM", "shared expert's gate"]
        if run.config.train.trainable.has_adapters:
            names.append("grouped GEMM of LoRA")
    if stage.has_mtp and run.placement.mtp_steps > 1:
        names.append("draft attention")
    if stage.has_loss:
        names.append(LOSS_KERNELS["cross_entropy"])
    if stage.has_draft_loss and run.drafter:
        names.append(LOSS_KERNELS[run.drafter.loss])
    return names


def _require_right(name: str, comparison: Comparison, setup: KernelSetup, backward: bool) -> None:
    kernel = f"{comparison.implementation} {name} kernel"
    try:
        errors = errors_of(comparison, backward)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, cuDNN and the kernels' packages each raise their own.
        if is_from_a_collective(error):  # It is another rank's failure.
            raise
        raise _failure(name, f"{kernel} failed with {type(error).__name__}: {error}", setup.device) from error
    part = max(errors, key=errors.__getitem__)
    limit = LIMITS[setup.dtype]
    if errors[part] > limit:
        problem = f"the {part} differs from the reference's by {errors[part]:.1%}, and the limit is {limit:.1%}."
        raise _failure(name, f"{kernel} is wrong: {problem}", setup.device)


def _failure(name: str, problem: str, device: torch.device) -> RunError:
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    versions = ", ".join(f"{package} {version}" for package, version in package_versions().items() if version)
    other_way = "A job without CP doesn't use this kernel."
    if name in KERNELS:
        other_way = "`mcore-qwen35 gpu-check --only kernels` tries them with no job, at the 35B's sizes."
    return RunError(
        f"On rank {global_rank()} ({socket.gethostname()}, {place}), {problem}\n"
        f"The versions found are {versions}. Try another release of that kernel's package, or of Triton. "
        f"{other_way} If you know that the kernel is right, train.check_kernels: false skips this check."
    ).as_kind("wrong_kernel")
