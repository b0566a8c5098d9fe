"""`check`: builds each distinct stage on the meta device, and says what every rank would hold."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.compat.device import quietly
from mcore_qwen35.layout import StagePlan
from mcore_qwen35.model.architecture.trainable import TRUNK_PREFIXES, A, B
from mcore_qwen35.model.vision.tower import tower_shapes
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.planner.costs.options import read_options
from mcore_qwen35.planner.costs.state import Parameters, state_bytes
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.groups import pretend_to_be
from mcore_qwen35.trainer.settings import Settings
from mcore_qwen35.weights.hf.table import MTP_PREFIX


@dataclass(frozen=True)
class StageCount:
    language_model: int  # of the whole stage, without its copies of other stages' tensors
    mtp: int
    held: int  # on one rank
    state_bytes: int  # on one rank: weights, gradients and the optimizer's state


def build_on_meta(run: Run, settings: Settings, plan: StagePlan) -> ModelChunk:
    with torch.device("meta"):
        bridge = Bridge(run.description, config := copy.copy(settings.transformer))
        config.tp_comm_overlap = False  # Its layers need buffers on a GPU, and have the same parameters without.
        return bridge.build_chunk(plan)


def count_stages(run: Run, settings: Settings) -> dict[StagePlan, StageCount]:
    def kind(plan: StagePlan) -> object:
        layers = tuple(run.architecture.layer_types[index] for index in plan.layers)
        return layers, replace(plan, index=0, pp_rank=0, vp_stage=None, layers=range(0))

    counts: dict[object, StageCount] = {}
    for plan in run.placement.stages:
        if kind(plan) not in counts:
            with pretend_to_be(run, plan.pp_rank):
                counts[kind(plan)] = _count(build_on_meta(run, settings, plan), run)
    return {plan: counts[kind(plan)] for plan in run.placement.stages}


def _count(stage: ModelChunk, run: Run) -> StageCount:
    copies = {key for key, number in stage.copies.values() if number}
    shapes = {shard.key: shard.global_shape for held in stage.sharded_parameters for shard in held.shards}
    sizes = {key: math.prod(shape) for key, shape in shapes.items() if key not in copies and not key.endswith((A, B))}
    mtp = sum(size for key, size in sizes.items() if key.startswith(MTP_PREFIX))
    options = read_options(run.config)
    state = sum(sum(state_bytes(_as_planned(parameter), run.sizes, options)) for parameter in stage.parameters())
    own = sum(size for key, size in sizes.items() if key.startswith(TRUNK_PREFIXES))
    return StageCount(own, mtp, sum(parameter.numel() for parameter in stage.parameters()), round(state))


def _as_planned(parameter: torch.Tensor) -> Parameters:
    is_expert = not getattr(parameter, "allreduce", True)
    return Parameters(parameter.numel(), parameter.dtype.itemsize, parameter.requires_grad, is_expert)


def count_vision(config: dict[str, Any]) -> int:
    """Returns the tower that a wrapped config describes, whether or not the run holds it."""
    with quietly():
        return sum(map(math.prod, tower_shapes(config["vision_config"]).values())) if "vision_config" in config else 0
