"""A whole model and its pipeline layout, before any rank builds its part. Nothing here imports torch."""

from dataclasses import dataclass

from mcore_qwen35.layout import Layout, Placement
from mcore_qwen35.layout.placement import LossStage
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.trainable import LoraSection, Trainable
from mcore_qwen35.model.architecture.vision import Vision
from mcore_qwen35.model.drafters.mtp.drafter import MtpDrafter
from mcore_qwen35.model.drafters.protocol import Drafter, StandaloneDrafter
from mcore_qwen35.weights.sources.models import ModelSource


@dataclass(frozen=True)
class ModelDescription:
    """What a `Bridge` builds. It is the same on every rank."""

    source: ModelSource
    architecture: Architecture
    placement: Placement
    drafter: Drafter | None
    vision: Vision | None
    trainable: Trainable
    lora: LoraSection

    @classmethod
    def of(
        cls,
        source: ModelSource,
        architecture: Architecture,
        layout: Layout,
        *,
        drafter: Drafter | None = None,
        vision: Vision | None = None,
        trainable: Trainable | None = None,
        lora: LoraSection | None = None,
        loss_stage: LossStage = "last",
        value_head: bool = False,
    ) -> "ModelDescription":
        """Lays the model out over the stages.

        Args:
            source: Where the config and the weights are.
            architecture: The language model's sizes.
            layout: The pipeline layout.
            drafter: What the layout's `m` holds: the MTP head, or a drafter in its place.
            vision: The vision tower, if the first stage holds it.
            trainable: Which parts train. By default all do.
            lora: The adapters' settings, where `trainable` asks for LoRA.
            loss_stage: Whether the head's loss runs on the `last` stage or on the `mtp` stage.
            value_head: Whether the last stage holds a value head, in place of the output projection.
        """
        trainable = trainable or Trainable()
        standalone = drafter if isinstance(drafter, StandaloneDrafter) else None
        placement = Placement(
            layout,
            tied_embeddings=architecture.tie_word_embeddings,
            frozen_trunk=has_frozen_trunk(trainable, architecture),
            mtp_loss_stage=loss_stage,
            mtp_steps=drafter.num_steps if isinstance(drafter, MtpDrafter) else 0,
            vision=bool(vision),
            standalone_drafter=standalone.title if standalone else "",
            target_layers=standalone.target_layers if standalone else (),
            value_head=value_head,
        )
        return cls(source, architecture, placement, drafter, vision, trainable, lora or LoraSection())


def has_frozen_trunk(trainable: Trainable, model: Architecture) -> bool:
    """Returns whether nothing before the drafter learns."""
    trains_routers = model.experts and trainable.router == "full"
    return trainable.language_model == trainable.vision == "frozen" and not trains_routers
