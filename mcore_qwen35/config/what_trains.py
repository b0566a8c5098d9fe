"""What follows from `train.trainable`, and which other keys contradict it."""

from collections.abc import Sequence

from mcore_qwen35.config.architecture import Architecture
from mcore_qwen35.config.dflash_section import DflashSection
from mcore_qwen35.config.model_source import ModelSource
from mcore_qwen35.config.schema import RunConfig
from mcore_qwen35.config.trainable import LoraSection
from mcore_qwen35.errors import UserError


def has_frozen_trunk(config: RunConfig, model: Architecture) -> bool:
    """Whether nothing before the drafter learns."""
    trainable = config.train.trainable
    trains_routers = model.experts and trainable.router == "full"
    return trainable.language_model == trainable.vision == "frozen" and not trains_routers


def why_vision(config: RunConfig, source: ModelSource) -> str | None:
    """What makes the run hold the vision tower, if anything does."""
    images, trains = config.data.images, config.train.trainable.vision == "full"
    if trains and images is False:
        raise UserError("train.trainable has vision: full, and data.images is false. Remove one of the two.")
    if images and config.model.init == "random" and not trains:
        raise UserError(
            "With images, model.init: random makes a vision tower whose weights would stay random. "
            "Set train.trainable: {vision: full}."
        )
    if images or trains:
        return "train.trainable has vision: full" if trains else "data.images is true"
    # It may have been trained, and an export would otherwise take the first source's.
    inherited = source.checkpoint and source.checkpoint.manifest.has_vision and config.model.init == "pretrained"
    return "The checkpoint holds a vision tower" if inherited else None


def check_trainable(config: RunConfig, model: Architecture) -> None:
    trainable, mtp = config.train.trainable, config.mtp
    if config.dflash != DflashSection() and not trainable.dflash:
        raise UserError("The `dflash:` settings would have no effect. Set train.trainable: dflash, or remove them.")
    frozen_trunk = has_frozen_trunk(config, model) and not trainable.dflash
    if frozen_trunk and (not mtp.num_steps or trainable.mtp == "frozen"):
        raise UserError(f"Nothing would train: train.trainable is {trainable} and mtp.num_steps is {mtp.num_steps}.")
    if frozen_trunk and not mtp.loss_scaling_factor:
        raise UserError("Nothing would train: the language model is frozen and mtp.loss_scaling_factor is 0.")
    if (
        mtp.num_steps
        and trainable.mtp != "full"
        and (config.model.init, config.model.init_mtp) == ("pretrained", "random")
    ):
        raise UserError(
            f"model.init_mtp: random makes a head whose weights would stay random, as train.trainable is {trainable}. "
            f"Set that to {{language_model: {trainable.language_model}, mtp: full}}."
        )
    parts: dict[str, Sequence[str]] = {"language_model": model.layer_types, "mtp": ["full_attention"] * mtp.num_steps}
    for part, kinds in parts.items():
        present = {
            "mlp",
            *(["experts"] if model.experts else []),
            *("gdn" if "linear" in kind else "attention" for kind in kinds),
        }
        if kinds and getattr(trainable, part) == "lora" and not present.intersection(config.lora.targets):
            raise UserError(f"lora.targets {config.lora.targets} names nothing that train.trainable's {part} has.")
    if config.lora != LoraSection() and not trainable.has_adapters:
        raise UserError("The `lora:` settings would have no effect. Set train.trainable: lora, or remove them.")
