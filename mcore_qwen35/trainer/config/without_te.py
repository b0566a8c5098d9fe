"""Moves a run that is meant for Transformer Engine to the `torch` backend, to check it on a machine with no TE."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from mcore_qwen35.model.architecture.refused import NEED_TRANSFORMER_ENGINE, RECOMPUTED_ONLY_BY_TE
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.schema import OptimizerSection

_IN_MEGATRON = (
    *NEED_TRANSFORMER_ENGINE,
    "fp[48]_*",
    "tp_comm_*",
    "cuda_graph_*",
    "*offload*",
    "gradient_accumulation_fusion",
)
_OVERLAP = ("overlap_moe_expert_parallel_comm", "ep_overlap_*")
_IN_OPTIMIZER = (
    "use_precision_aware_optimizer",
    "store_param_remainders",
    "*_dtype",
    "*offload*",
    "*cpu_optimizer*",
    "optimizer",
    "muon_*",
)


def _without(values: dict[str, Any], patterns: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not any(fnmatchcase(key, each) for each in patterns)}


def without_transformer_engine(run: Run, can_overlap: bool) -> tuple[Run, list[str]]:
    """Returns the stand-in, and the keys that it leaves out. The experts' overlap goes too, unless `can_overlap`."""
    config = run.config
    megatron = _without(config.megatron, _IN_MEGATRON)
    if not can_overlap:
        megatron = _without(megatron, _OVERLAP)
    left_out = [f"megatron.{key}" for key in config.megatron if key not in megatron]

    modules = megatron.get("recompute_modules")
    if isinstance(modules, str):
        modules = [modules]
    if isinstance(modules, list):
        needing_te = [name for name in RECOMPUTED_ONLY_BY_TE if name in modules]
        if needing_te:
            megatron["recompute_modules"] = [name for name in modules if name not in RECOMPUTED_ONLY_BY_TE]
        left_out += [f"recomputing {name}" for name in needing_te]

    given = config.optimizer.model_dump(exclude_unset=True)
    optimizer = _without(given, _IN_OPTIMIZER)
    left_out += [f"optimizer.{key}" for key in given if key not in optimizer]

    ddp = _without(config.ddp, ("fp8_param_gather",))
    left_out += [f"ddp.{key}" for key in config.ddp if key not in ddp]

    sections = {
        "ddp": ddp,
        "model": config.model.model_copy(update={"backend": "torch"}),
        "megatron": megatron,
        "optimizer": OptimizerSection.model_validate(optimizer),
    }
    return replace(run, config=config.model_copy(update=sections)), left_out
