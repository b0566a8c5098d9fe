"""Megatron's three configs for a run, all checked before anything is built."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.compat.packages import INSTALL_GPU_EXTRA, Backend, choose_backend, is_installed, uses_flash_linear
from mcore_qwen35.compat.versions import VERSION, require_support
from mcore_qwen35.errors import UserError
from mcore_qwen35.kernels import flash_linear
from mcore_qwen35.model.config import construct
from mcore_qwen35.model.config_checks import check_overlap, check_values
from mcore_qwen35.trainer.config.reserved import passthrough
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.sizes import Sizes
from mcore_qwen35.trainer.megatron_config import check_fp8_sizes, require_known_keys, transformer_config, typed_fields

Fields = dict[str, Any]  # the arguments of one of Megatron's configs

_OUR_OPTIMIZER_FIELDS = ("lr", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad")
_NEED_DISTRIBUTED_OPTIMIZER = ("use_precision_aware_optimizer", "optimizer_cpu_offload", "overlap_param_gather")
_OFFLOAD_SETTINGS = (
    "optimizer_offload_fraction",
    "overlap_cpu_optimizer_d2h_h2d",
    "use_torch_optimizer_for_cpu_offload",
)
_MUON = "optimizer.optimizer: muon"
# Before 0.20, Megatron's default orthogonalises each TP rank's block by itself, which is another optimizer at each TP.
_MUON_DEFAULTS = {"muon_tp_mode": "duplicated"}


@dataclass(frozen=True)
class Settings:
    backend: Backend
    transformer: TransformerConfig
    optimizer: OptimizerConfig
    ddp: DistributedDataParallelConfig


def megatron_settings(run: Run, device_type: str) -> Settings:
    """Returns Megatron's configs, or raises a `UserError` for settings that can't work together.

    Args:
        device_type: "cuda", "cpu", or "meta" for a model that is only inspected.
    """
    backend = choose_backend(run.config.model.backend, device_type)
    require_known_keys(passthrough(run.config))
    transformer = transformer_config(run, backend, device_type)
    if uses_flash_linear(transformer, device_type):
        flash_linear.functions()  # An installation that can't be used is refused now.

    optimizer = typed_fields("optimizer", passthrough(run.config)["optimizer"])
    ddp = typed_fields("ddp", run.config.ddp)
    if optimizer.get("use_precision_aware_optimizer") and not is_installed("transformer_engine"):
        raise UserError(
            "optimizer.use_precision_aware_optimizer needs Transformer Engine's Adam on a GPU. "
            f"Remove it, or on a GPU machine {INSTALL_GPU_EXTRA}."
        )
    _check_support(optimizer, ddp, device_type)
    if transformer.fp8_param:
        _check_fp8_master_weights(optimizer)

    need_sharding = [key for key in _NEED_DISTRIBUTED_OPTIMIZER if optimizer.get(key) or ddp.get(key)]
    if transformer.fp8_param:
        need_sharding.append("fp8_param")
    if optimizer.get("optimizer") == "muon":
        _check_muon(run, backend, optimizer, ddp, need_sharding)
        optimizer = _MUON_DEFAULTS | optimizer

    shared = _shared_fields(optimizer, ddp, run.sizes, need_sharding)
    ddp = _ddp_fields(ddp, shared, transformer, run.sizes)
    optimizer |= shared
    for name in _OUR_OPTIMIZER_FIELDS:
        optimizer[name] = getattr(run.config.optimizer, name)
    optimizer["bf16"] = transformer.bf16
    optimizer["params_dtype"] = transformer.params_dtype
    optimizer["fp8_recipe"] = transformer.fp8_recipe if transformer.fp8 else None
    return Settings(
        backend,
        transformer,
        construct(OptimizerConfig, "optimizer", optimizer),
        construct(DistributedDataParallelConfig, "ddp", ddp),
    )


def check_without_transformer_engine(run: Run) -> None:
    """Checks as much of the settings that need Transformer Engine as can be known where it is absent."""
    # This machine's Megatron may be older than the cluster's, and lack the keys of CUDA graphs.
    known = {key: value for key, value in run.config.megatron.items() if not key.startswith("cuda_graph_")}
    require_known_keys(passthrough(run.config) | {"megatron": known})
    optimizer = typed_fields("optimizer", passthrough(run.config)["optimizer"])
    ddp = typed_fields("ddp", run.config.ddp)
    _check_support(optimizer, ddp, "meta")
    asked = typed_fields("megatron", known)
    check_values(asked)
    if asked.get("overlap_moe_expert_parallel_comm"):
        check_overlap(run.architecture, run.placement, run.sizes.ep)
    if asked.get("fp8"):
        recipe = asked.get("fp8_recipe", TransformerConfig.fp8_recipe)
        check_fp8_sizes(recipe, run.architecture, run.sizes, run.config.data.seq_length)


def _has_replicas(sizes: Sizes) -> bool:
    return sizes.dp * sizes.cp > 1 or sizes.expert_dp > 1


def _shared_fields(optimizer: Fields, ddp: Fields, sizes: Sizes, need_sharding: list[str]) -> Fields:
    """Returns the fields that both the optimizer's config and DDP's have.

    Args:
        need_sharding: The settings that work only with the distributed optimizer.
    """
    is_muon = optimizer.get("optimizer") == "muon"
    shards_by_default = bool(need_sharding) or (_has_replicas(sizes) and not is_muon)
    use_distributed_optimizer = _in_either("use_distributed_optimizer", optimizer, ddp, shards_by_default)
    overlap_param_gather = _in_either("overlap_param_gather", optimizer, ddp, False)
    if need_sharding and not use_distributed_optimizer:
        raise UserError(f"{need_sharding[0]} needs use_distributed_optimizer: true. Remove one of the two.")
    return {"use_distributed_optimizer": use_distributed_optimizer, "overlap_param_gather": overlap_param_gather}


def _in_either(key: str, optimizer: Fields, ddp: Fields, default: bool) -> bool:
    """Megatron has the field in both configs, and goes wrong unless they agree."""
    given = {section[key] for section in (optimizer, ddp) if key in section}
    if len(given) > 1:
        raise UserError(f"optimizer.{key} and ddp.{key} are one setting, and they disagree. Give it once.")
    return bool(given.pop()) if given else default


def _ddp_fields(asked: Fields, shared: Fields, transformer: TransformerConfig, sizes: Sizes) -> Fields:
    overlap_param_gather = shared["overlap_param_gather"]
    defaults = {
        "grad_reduce_in_fp32": True,
        "overlap_grad_reduce": _has_replicas(sizes) or overlap_param_gather,
        "align_param_gather": overlap_param_gather,
        "delay_wgrad_compute": transformer.delay_wgrad_compute,
    }
    ddp = defaults | asked | {"fp8_param_gather": transformer.fp8_param} | shared
    if overlap_param_gather and not ddp["overlap_grad_reduce"]:
        raise UserError("overlap_param_gather needs ddp.overlap_grad_reduce: true. Remove one of the two.")
    instances = ddp.get("num_distributed_optimizer_instances", 1)
    if instances < 1 or (sizes.dp * sizes.cp) % instances or sizes.expert_dp % instances:
        raise UserError(
            f"ddp.num_distributed_optimizer_instances {instances} must divide DP * CP ({sizes.dp * sizes.cp}) "
            f"and the experts' DP ({sizes.expert_dp})."
        )
    return ddp


def _check_fp8_master_weights(optimizer: Fields) -> None:
    has_narrow_masters = optimizer.get("main_params_dtype", torch.float32) != torch.float32
    if optimizer.get("optimizer_cpu_offload") or has_narrow_masters:
        raise UserError(
            "megatron.fp8_param needs fp32 master weights on the GPU: Megatron keeps none for FP8 weights with "
            "optimizer.optimizer_cpu_offload or a narrower optimizer.main_params_dtype. Remove one."
        )


def _check_muon(run: Run, backend: Backend, optimizer: Fields, ddp: Fields, need_sharding: list[str]) -> None:
    """Refuses whatever would keep Megatron's Muon from taking the same step under every layout."""
    sharding = list(need_sharding)
    if _in_either("use_distributed_optimizer", optimizer, ddp, False):
        sharding.append("use_distributed_optimizer")
    require_support(_MUON)
    if not importlib.import_module("megatron.core.optimizer.emerging_optimizers").HAVE_EMERGING_OPTIMIZERS:
        raise UserError(
            f"{_MUON} needs a release of emerging-optimizers that megatron-core {VERSION} can import. "
            "See docs/install.md."
        )
    if sharding:
        raise UserError(
            f"{_MUON} orthogonalises whole matrices, and {sharding[0]} cuts them up among ranks. Remove it."
        )
    if run.config.train.trainable.has_adapters:
        raise UserError(f"{_MUON} can't train LoRA: Megatron would give the routed experts' stacked adapters to Adam.")
    if run.architecture.experts and backend == "torch":
        raise UserError(
            f"{_MUON} needs model.backend: transformer_engine for a model with experts. "
            "The torch backend stacks them, and Megatron would give them to Adam."
        )
    if optimizer.get("muon_split_qkv", True) and run.sizes.tp > run.architecture.num_key_value_heads:
        raise UserError(
            f"With TP above the model's {run.architecture.num_key_value_heads} KV heads, Megatron's Muon can't tell "
            "queries from keys and values. Set optimizer.muon_split_qkv: false."
        )


def _check_support(optimizer: Fields, ddp: Fields, device_type: str) -> None:
    kind = optimizer.get("optimizer", "adam")
    if kind not in ("adam", "muon"):
        raise UserError(f"optimizer.optimizer is {kind!r}; only adam (which is AdamW) and muon are supported.")
    muon_keys = [key for key in optimizer if key.startswith("muon_")]
    if kind != "muon" and muon_keys:
        raise UserError(
            f"optimizer.{muon_keys[0]} has no effect without optimizer.optimizer: muon. Add that, or remove it."
        )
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
