"""Builds a rank's stages."""

import os

import torch
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.config.run import Run
from mcore_qwen35.model.attention_kernel import allow_attention_kernels, find_attention_kernel
from mcore_qwen35.model.specs import describe_model
from mcore_qwen35.model.stage import Stage
from mcore_qwen35.runtime.device import quietly
from mcore_qwen35.runtime.groups import Groups
from mcore_qwen35.runtime.packages import Backend


def build_stages(run: Run, config: TransformerConfig, backend: Backend, groups: Groups) -> list[Stage]:
    """Their parameters are uninitialised."""
    carry_out_settings(config)
    spec = describe_model(run.architecture, backend)
    with quietly():
        return [Stage(config, run, spec, plan, groups.megatron) for plan in run.placement.stages_of(groups.pp_rank)]


def check_attention(run: Run, config: TransformerConfig, backend: Backend, device: torch.device) -> str:
    """Returns which kernel attention will run on this GPU. It builds no model, so it can refuse before one loads."""
    if backend == "torch":
        return "torch's scaled_dot_product_attention"
    carry_out_settings(config)
    return find_attention_kernel(run, config, device)


def carry_out_settings(config: TransformerConfig) -> None:
    """Megatron-Core only records these three. Megatron-LM's own script carries them out, and so do we."""
    allow_attention_kernels(config)
    if config.deterministic_mode:
        os.environ.update(NVTE_ALLOW_NONDETERMINISTIC_ALGO="0", CUBLAS_WORKSPACE_CONFIG=":4096:8")
        torch.use_deterministic_algorithms(True)
    if config.disable_bf16_reduced_precision_matmul:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
