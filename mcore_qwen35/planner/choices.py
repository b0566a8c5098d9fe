"""The settings that a plan may choose beside the layout, and which of them a config leaves open."""

import math
from collections.abc import Iterator
from typing import Any

from mcore_qwen35.trainer.config.reserved import passthrough
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.schema import RunConfig

Changes = dict[str, Any]  # new values by `section.key`
WORLD = "cluster.world_size"
MICRO_BATCH = "train.micro_batch_size"
SIZE_KEYS = {
    "TP": "parallel.tensor_model_parallel_size",
    "CP": "parallel.context_parallel_size",
    "PP": "parallel.pipeline_model_parallel_size",
    "EP": "parallel.expert_model_parallel_size",
}
FULL_RECOMPUTE = {"megatron.recompute_granularity": "full"}
_PRECISION_AWARE = {"optimizer.use_precision_aware_optimizer": True}
BF16_MOMENTS: Changes = _PRECISION_AWARE | {"optimizer.exp_avg_dtype": "bf16", "optimizer.exp_avg_sq_dtype": "bf16"}
OFFLOAD: Changes = _PRECISION_AWARE | {
    "optimizer.optimizer_cpu_offload": True,
    "optimizer.optimizer_offload_fraction": 1.0,
}


def is_given(config: RunConfig, name: str) -> bool:
    """Returns whether the user set `section.key`."""
    section, _, key = name.partition(".")
    if passthrough(config).get(section, {}).get(key) is not None:
        return True
    return key in getattr(getattr(config, section), "model_fields_set", ())


def _selective_recompute(modules: list[str]) -> Changes:
    return {"megatron.recompute_granularity": "selective", "megatron.recompute_modules": modules}


def recompute_choices(run: Run) -> Iterator[Changes]:
    """Yields ways to recompute, roughly from the fastest to the leanest."""
    has_experts = bool(run.architecture.experts)
    # Beside these, Megatron can't recompute the whole MoE.
    conflicting = ("overlap_moe_expert_parallel_comm", "fine_grained_activation_offloading", "cuda_graph_modules")
    if any(run.config.megatron.get(key) for key in conflicting):
        if run.config.model.backend != "torch":
            yield _selective_recompute(["moe_act", "layernorm"] if has_experts else ["layernorm"])
        return
    if run.placement.frozen_trunk:
        yield FULL_RECOMPUTE
        return
    yield _selective_recompute(["moe" if has_experts else "mlp"])
    layers_on_a_rank = math.ceil(run.architecture.num_layers / run.sizes.pp)
    counts = {layers_on_a_rank * eighths // 8 for eighths in range(1, 8)}
    for count in sorted(counts - {0}):
        yield FULL_RECOMPUTE | {"megatron.recompute_method": "block", "megatron.recompute_num_layers": count}
    yield FULL_RECOMPUTE


def optimizer_choices(config: RunConfig) -> list[Changes]:
    """Returns what could be added to the config to shrink the optimizer's state on a GPU, the leanest last.

    Both ways take Transformer Engine's Adam, the distributed optimizer, bf16 weights and fp32 gradients.
    """
    optimizer = passthrough(config)["optimizer"]
    distributed = (config.ddp.get("use_distributed_optimizer"), optimizer.get("use_distributed_optimizer"))
    if False in distributed or optimizer.get("optimizer") == "muon":
        return []
    if config.model.backend == "torch" or config.model.dtype != "bfloat16":
        return []
    if config.ddp.get("grad_reduce_in_fp32") is False:
        return []
    has_fp8_weights = config.megatron.get("fp8_param") or config.ddp.get("fp8_param_gather")
    choices = [BF16_MOMENTS] if has_fp8_weights else [BF16_MOMENTS, OFFLOAD]
    additions = [left_open(config, choice) for choice in choices]
    return [addition for addition in additions if addition]


def left_open(config: RunConfig, choice: Changes) -> Changes:
    """Returns what the choice adds to the config. That is nothing if it would replace a value that the config gives."""
    sections = passthrough(config)
    added = {}
    for name, value in choice.items():
        section, _, key = name.partition(".")
        given = sections[section].get(key)
        if given is None:
            added[name] = value
        elif given != value:
            return {}
    return added


def numerical_changes(run: Run, changes: Changes) -> dict[str, str]:
    """Returns those of the changes that give other numbers, beyond rounding, each with the reason."""
    reasons = dict.fromkeys(BF16_MOMENTS.keys() - _PRECISION_AWARE.keys(), "Adam's moments are rounded to bf16")
    experts = run.architecture.experts
    if experts and run.config.megatron.get("moe_aux_loss_coeff", experts.router_aux_loss_coef):
        reasons[MICRO_BATCH] = "the router loss is taken over each micro-batch"
    return {key: reasons[key] for key in changes if key in reasons}
