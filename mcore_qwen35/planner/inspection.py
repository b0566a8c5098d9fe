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
from mcore_qwen35.planner.costs.options import Options, read_options
from mcore_qwen35.planner.costs.state import Parameters, state_bytes
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.sizes import Sizes
from mcore_qwen35.trainer.groups import pretend_to_be
from mcore_qwen35.trainer.settings import Settings
from mcore_qwen35.weights.hf.table import MTP_PREFIX


@dataclass(frozen=True)
class StageCount:
    """A stage's numbers of parameters, and their bytes."""

    language_model: int  # of the whole stage, without its copies of other stages' tensors
    mtp: int
    held: int  # on one rank
    state_bytes: int  # on one rank: weights, gradients and the optimizer's state


def build_on_meta(run: Run, settings: Settings, plan: StagePlan) -> ModelChunk:
    config = copy.copy(settings.transformer)
    with torch.device("meta"):
        bridge = Bridge(run.description, config)
        config.tp_comm_overlap = False  # Its layers need buffers on a GPU, and have the same parameters without.
        return bridge.build_chunk(plan)


def count_stages(run: Run, settings: Settings) -> dict[StagePlan, StageCount]:
    """Counts each of the run's stages. Of stages that differ only in their position, one is built."""

    def kind(plan: StagePlan) -> object:
        layers = tuple(run.architecture.layer_types[index] for index in plan.layers)
        return layers, replace(plan, index=0, pp_rank=0, vp_stage=None, layers=range(0))

    options = read_options(run.config)
    counts: dict[object, StageCount] = {}
    for plan in run.placement.stages:
        if kind(plan) not in counts:
            with pretend_to_be(run, plan.pp_rank):
                counts[kind(plan)] = _count(build_on_meta(run, settings, plan), run.sizes, options)
    return {plan: counts[kind(plan)] for plan in run.placement.stages}


def _count(chunk: ModelChunk, sizes: Sizes, options: Options) -> StageCount:
    copies = {key for key, copy_number in chunk.copies.values() if copy_number > 0}
    shapes = {shard.key: shard.global_shape for held in chunk.sharded_parameters for shard in held.shards}
    language_model = 0
    mtp = 0
    for key, shape in shapes.items():
        is_adapter = key.endswith((A, B))
        if key in copies or is_adapter:
            continue
        if key.startswith(TRUNK_PREFIXES):
            language_model += math.prod(shape)
        if key.startswith(MTP_PREFIX):
            mtp += math.prod(shape)
    parameters = [_as_planned(parameter) for parameter in chunk.parameters()]
    held = sum(parameter.size for parameter in parameters)
    state = sum(sum(state_bytes(parameter, sizes, options)) for parameter in parameters)
    return StageCount(language_model, mtp, held, round(state))


def _as_planned(parameter: torch.Tensor) -> Parameters:
    is_expert = not getattr(parameter, "allreduce", True)
    return Parameters(parameter.numel(), parameter.dtype.itemsize, parameter.requires_grad, is_expert)


def count_vision(config: dict[str, Any]) -> int:
    """Counts the parameters of the tower that a Hugging Face config describes, whether or not the run holds it."""
    if "vision_config" not in config:
        return 0
    with quietly():
        shapes = tower_shapes(config["vision_config"])
    return sum(math.prod(shape) for shape in shapes.values())
