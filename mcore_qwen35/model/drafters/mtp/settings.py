"""The keys under `mtp:`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from mcore_qwen35.model.architecture.values import Count, Real, Section, SettingValueError, key, listed, one_of
from mcore_qwen35.model.drafters.protocol import LOSS_HELP, Loss

MAX_DRAFT_STEPS = 16
LossStageChoice = Literal["auto", "last", "mtp"]


class MtpSection(Section):
    num_steps: Annotated[Count, Field(le=MAX_DRAFT_STEPS)] = key(
        1, f"Draft steps trained on the one shared head, up to {MAX_DRAFT_STEPS}; 0 leaves the head out."
    )
    step_weights: Annotated[list[Real], BeforeValidator(listed)] | None = key(
        None, "Each step's share of `mtp_loss`, such as `[4, 2, 1]`. Default: equal shares."
    )
    loss: Annotated[Loss, one_of(Loss, ce="cross_entropy")] | None = key(
        None, f"{LOSS_HELP} Default: `kl` on a frozen model, else `cross_entropy`."
    )
    loss_scaling_factor: Real = key(0.1, "The weight of `mtp_loss` in the objective.")
    detach: bool = key(False, "The head trains, but its losses never reach the trunk, embedding or output projection.")
    loss_stage: Annotated[LossStageChoice, one_of(LossStageChoice)] = key(
        "last", "Where MTP's vocabulary projection runs: `last`, or `mtp` on a copy of it. `auto` asks the planner."
    )

    @field_validator("step_weights")
    @classmethod
    def _one_for_each_step(cls, weights: list[float] | None, info: ValidationInfo) -> list[float] | None:
        steps = info.data.get("num_steps")
        if weights is not None and steps and (len(weights) != steps or not any(weights)):
            raise SettingValueError(
                "it must hold a weight for each of the {steps} {mtp_steps}, not all of them 0", steps=steps
            )
        return weights
