"""Megatron's three configs for a run, all checked before anything is built."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.compat.packages import INSTALL_GPU_EXTRA, Backend, choose_backend, is_installed, uses_flash_linear
from mcore_qwen35.errors import UserError
from mcore_qwen35.kernels import flash_linear
from mcore_qwen35.model.config import construct
from mcore_qwen35.model.config_checks import check_overlap, check_values
from mcore_qwen35.trainer.config.reserved import passthrough
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.fields import require_known_keys, typed_fields
from mcore_qwen35.trainer.megatron_config import check_fp8_sizes, transformer_config
from mcore_qwen35.trainer.muon import MUON_DEFAULTS, check_muon

_OUR_OPTIMIZER_FIELDS = ("lr", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad")
_NEED_DISTRIBUTED_OPTIMIZER = ("use_precision_aware_optimizer", "optimizer_cpu_offload", "overlap_param_gather")
_OFFLOAD_SETTINGS = (
    "optimizer_offload_fraction",
    "overlap_cpu_optimizer_d2h_h2d",
    "use_torch_optimizer_for_cpu_offload",
)


@dataclass(frozen=True)
class Settings:
    backend: Backend
    transformer: TransformerConfig
    optimizer: OptimizerConfig
    ddp: DistributedDataParallelConfig


def megatron_settings(run: Run, device_type: str) -> Settings:
    backend = choose_backend(run.config.model.backend, device_type)
    require_known_keys(passthrough(run.config))
    transformer = transformer_config(run, backend, device_type)
    if uses_flash_linear(transformer, device_type):
        flash_linear.functions()
    optimizer = typed_fields("optimizer", passthrough(run.config)["optimizer"])
    ddp = typed_fields("ddp", run.config.ddp)
    if optimizer.get("use_precision_aware_optimizer") and not is_installed("transformer_engine"):
        raise UserError(
            "optimizer.use_precision_aware_optimizer needs Transformer Engine's Adam on a GPU. "
            f"Remove it, or on a GPU machine {INSTALL_GPU_EXTRA}."
        )
    _check_support(optimizer, ddp, device_type)

    has_narrow_masters = optimizer.get("main_params_dtype", torch.float32) != torch.float32
    if transformer.fp8_param and (optimizer.get("optimizer_cpu_offload") or has_narrow_masters):
        raise UserError(
            "megatron.fp8_param needs fp32 master weights on the GPU: Megatron keeps none for FP8 weights with "
            "optimizer.optimizer_cpu_offload or a narrower optimizer.main_params_dtype. Remove one."
        )
    has_replicas = max(run.sizes.dp * run.sizes.cp, run.sizes.expert_dp) > 1
    needing = [key for key in _NEED_DISTRIBUTED_OPTIMIZER if optimizer.get(key) or ddp.get(key)]
    needing += ["fp8_param"] * transformer.fp8_param
    if is_muon := optimizer.get("optimizer") == "muon":
        asked = ["use_distributed_optimizer"] * _in_either("use_distributed_optimizer", optimizer, ddp, False)
        check_muon(run, backend, optimizer, needing + asked)
        optimizer = MUON_DEFAULTS | optimizer
    shared = {
        "use_distributed_optimizer": _in_either(
            "use_distributed_optimizer", optimizer, ddp, (has_replicas and not is_muon) or bool(needing)
        ),
        "overlap_param_gather": _in_either("overlap_param_gather", optimizer, ddp, False),
    }
    if needing and not shared["use_distributed_optimizer"]:
        raise UserError(f"{needing[0]} needs use_distributed_optimizer: true. Remove one of the two.")
    ddp = (
        {"grad_reduce_in_fp32": True, "overlap_grad_reduce": has_replicas or shared["overlap_param_gather"]}
        | {"align_param_gather": shared["overlap_param_gather"], "delay_wgrad_compute": transformer.delay_wgrad_compute}
        | ddp
        | {"fp8_param_gather": transformer.fp8_param}
        | shared
    )
    if shared["overlap_param_gather"] and not ddp["overlap_grad_reduce"]:
        raise UserError("overlap_param_gather needs ddp.overlap_grad_reduce: true. Remove one of the two.")
    instances = ddp.get("num_distributed_optimizer_instances", 1)
    if instances < 1 or (run.sizes.dp * run.sizes.cp) % instances or run.sizes.expert_dp % instances:
        raise UserError(
            f"ddp.num_distributed_optimizer_instances {instances} must divide DP * CP ({run.sizes.dp * run.sizes.cp}) "
            f"and the experts' DP ({run.sizes.expert_dp})."
        )
    optimizer |= shared | {name: getattr(run.config.optimizer, name) for name in _OUR_OPTIMIZER_FIELDS}
    optimizer |= {"bf16": transformer.bf16, "params_dtype": transformer.params_dtype}
    optimizer["fp8_recipe"] = transformer.fp8_recipe if transformer.fp8 else None
    return Settings(
        backend,
        transformer,
        construct(OptimizerConfig, "optimizer", optimizer),
        construct(DistributedDataParallelConfig, "ddp", ddp),
    )


def check_without_transformer_engine(run: Run) -> None:
    """Checks as much of the settings that need Transformer Engine as can be known where it is absent."""
    # This machine's Megatron may be older than the cluster's, and lack the graphs' keys.
    known = {key: value for key, value in run.config.megatron.items() if not key.startswith("cuda_graph_")}
    require_known_keys(passthrough(run.config) | {"megatron": known})
    optimizer = typed_fields("optimizer", passthrough(run.config)["optimizer"])
    _check_support(optimizer, typed_fields("ddp", run.config.ddp), "meta")
    check_values(asked := typed_fields("megatron", known))
    if asked.get("overlap_moe_expert_parallel_comm"):
        check_overlap(run.architecture, run.placement, run.sizes.ep)
    if asked.get("fp8"):
        check_fp8_sizes(asked.get("fp8_recipe", TransformerConfig.fp8_recipe), run)


def _in_either(key: str, optimizer: dict[str, Any], ddp: dict[str, Any], default: bool) -> bool:
    """Megatron has the field in both configs, and goes wrong unless they agree."""
    given = {section[key] for section in (optimizer, ddp) if key in section}
    if len(given) > 1:
        raise UserError(f"optimizer.{key} and ddp.{key} are one setting, and they disagree. Give it once.")
    return bool(given.pop()) if given else default


def _check_support(optimizer: dict[str, Any], ddp: dict[str, Any], device_type: str) -> None:
    if (kind := optimizer.get("optimizer", "adam")) not in ("adam", "muon"):
        raise UserError(f"optimizer.optimizer is {kind!r}; only adam (which is AdamW) and muon are supported.")
    if kind != "muon" and (idle := [key for key in optimizer if key.startswith("muon_")]):
        raise UserError(f"optimizer.{idle[0]} has no effect without optimizer.optimizer: muon. Add that, or remove it.")
    if optimizer.get("optimizer_cpu_offload") and not optimizer.get("use_precision_aware_optimizer"):
        raise UserError(
            "optimizer.optimizer_cpu_offload needs optimizer.use_precision_aware_optimizer: true, and a GPU."
        )
    if optimizer.get("use_precision_aware_optimizer") and ddp.get("grad_reduce_in_fp32") is False:
        raise UserError(
            "optimizer.use_precision_aware_optimizer needs ddp.grad_reduce_in_fp32: true. Its kernel for the gradient "
            "norm takes one dtype, and some of GDN's parameters are fp32."
        )
    for key in ("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"):
        if optimizer.get(key, torch.float32) != torch.float32 and not optimizer.get("use_precision_aware_optimizer"):
            raise UserError(f"optimizer.{key} needs optimizer.use_precision_aware_optimizer: true. Add that.")
    for key in _OFFLOAD_SETTINGS:
        if optimizer.get(key) and not optimizer.get("optimizer_cpu_offload"):
            raise UserError(f"optimizer.{key} has no effect without optimizer.optimizer_cpu_offload: true. Add that.")
    if optimizer.get("overlap_param_gather_with_optimizer_step"):
        raise UserError(
            "optimizer.overlap_param_gather_with_optimizer_step is not supported: Megatron can't checkpoint it."
        )
    if device_type == "cpu" and ddp.get("nccl_ub"):
        raise UserError("ddp.nccl_ub needs a GPU, and this process sees none. Remove it.")
