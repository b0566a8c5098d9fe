"""The settings that a plan may choose beside the layout, and which of them a config leaves open."""

from collections.abc import Iterator
from typing import Any

from mcore_qwen35.trainer.config.reserved import passthrough
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.schema import RunConfig

Changes = dict[str, Any]
WORLD, MICRO_BATCH = "cluster.world_size", "train.micro_batch_size"
SIZE_KEYS = {
    "TP": "parallel.tensor_model_parallel_size",
    "CP": "parallel.context_parallel_size",
    "PP": "parallel.pipeline_model_parallel_size",
    "EP": "parallel.expert_model_parallel_size",
}
FULL_RECOMPUTE = {"megatron.recompute_granularity": "full"}
_PRECISION_AWARE = {"optimizer.use_precision_aware_optimizer": True}
BF16_MOMENTS = _PRECISION_AWARE | {"optimizer.exp_avg_dtype": "bf16", "optimizer.exp_avg_sq_dtype": "bf16"}
OFFLOAD = _PRECISION_AWARE | {"optimizer.optimizer_cpu_offload": True, "optimizer.optimizer_offload_fraction": 1.0}


def is_given(config: RunConfig, name: str) -> bool:
    section, _, key = name.partition(".")
    held = getattr(config, section)
    return passthrough(config).get(section, {}).get(key) is not None or key in getattr(held, "model_fields_set", ())


def recomputing(modules: list[str]) -> Changes:
    return {"megatron.recompute_granularity": "selective", "megatron.recompute_modules": modules}


def recompute_choices(run: Run) -> Iterator[Changes]:
    """Yields ways to recompute, roughly from the fastest to the leanest."""
    megatron = run.config.megatron
    others = ("overlap_moe_expert_parallel_comm", "fine_grained_activation_offloading", "cuda_graph_modules")
    if any(map(megatron.get, others)):
        if run.config.model.backend != "torch":  # Beside these, Megatron can't recompute the whole MoE.
            yield recomputing([*["moe_act"] * bool(run.architecture.experts), "layernorm"])
        return
    if run.placement.frozen_trunk:
        yield FULL_RECOMPUTE
        return
    yield recomputing(["moe" if run.architecture.experts else "mlp"])
    layers = -(-run.architecture.num_layers // run.sizes.pp)
    for count in sorted({layers * eighths // 8 for eighths in range(1, 8)} - {0}):
        yield FULL_RECOMPUTE | {"megatron.recompute_method": "block", "megatron.recompute_num_layers": count}
    yield FULL_RECOMPUTE


def optimizer_choices(run: Run) -> list[Changes]:
    """Returns the ways to shrink the optimizer's state. They take Transformer Engine's Adam, and fp32 gradients."""
    config = run.config
    unsharded = False in (config.ddp.get(key := "use_distributed_optimizer"), passthrough(config)["optimizer"].get(key))
    unsharded |= passthrough(config)["optimizer"].get("optimizer") == "muon"
    has_fp8_weights = config.megatron.get("fp8_param") or config.ddp.get("fp8_param_gather")
    is_barred = config.model.backend == "torch" or config.ddp.get("grad_reduce_in_fp32") is False or unsharded
    return [] if is_barred or config.model.dtype != "bfloat16" else [BF16_MOMENTS, *[OFFLOAD] * (not has_fp8_weights)]


def left_open(config: RunConfig, choice: Changes) -> Changes | None:
    """Returns what the choice adds to the config, or None if it would replace a value that the config gives."""
    sections = passthrough(config)
    given = {name: sections[name.partition(".")[0]].get(name.partition(".")[2]) for name in choice}
    if any(value not in (None, choice[name]) for name, value in given.items()):
        return None
    return {name: value for name, value in choice.items() if given[name] is None} or None


def arithmetic_changes(run: Run, changes: Changes) -> dict[str, str]:
    """Returns those of the changes that give other numbers, beyond rounding, each with the reason."""
    experts = run.architecture.experts
    reasons = dict.fromkeys(BF16_MOMENTS.keys() - _PRECISION_AWARE.keys(), "Adam's moments are rounded to bf16")
    if experts and run.config.megatron.get("moe_aux_loss_coeff", experts.router_aux_loss_coef):
        reasons[MICRO_BATCH] = "the router loss is taken over each micro-batch"
    return {key: reasons[key] for key in changes if key in reasons}
