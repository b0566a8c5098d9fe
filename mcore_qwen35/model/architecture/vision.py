"""The vision tower, as a model's config describes it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture, config_fault, require_values, text_config
from mcore_qwen35.model.architecture.rope import rope_of

_IMAGE_TOKEN_ID = 248056


class Vision(BaseModel):
    """Fields have transformers' names and defaults."""

    model_config = ConfigDict(frozen=True)

    config: dict[str, Any]  # all of vision_config
    image_token_id: NonNegativeInt
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    out_hidden_size: PositiveInt = 3584


def image_token_id(config: dict[str, Any]) -> int | None:
    """Returns the placeholder that stands where an image's embeddings go, if the model has a tower."""
    return config.get("image_token_id", _IMAGE_TOKEN_ID) if "vision_config" in config else None


def read_vision(config: dict[str, Any], model: Architecture, wanted_by: str) -> Vision:
    """Reads a model's vision_config. `wanted_by` says why the run needs it, for the message if there is none."""
    tower = config.get("vision_config")
    if not isinstance(tower, dict):
        raise UserError(
            f"{wanted_by}, but the model has no vision tower (no vision_config). Name a model that has one, "
            "or to read the text alone set data.images: false."
        )
    where = "The model's vision_config: "
    only: dict[str, tuple[Any, ...]] = {
        "in_channels": (3,),
        "deepstack_visual_indexes": ([],),
        "mrope_interleaved": (True,),
        "out_hidden_size": (model.hidden_size,),
    }
    require_values(tower | rope_of(text_config(config)), only, where)
    try:
        vision = Vision.model_validate(tower | {"config": tower, "image_token_id": image_token_id(config)})
    except ValidationError as error:
        raise config_fault(error, where) from None
    if vision.image_token_id >= model.vocab_size:
        raise UserError(f"The model's image_token_id, {vision.image_token_id}, is outside its vocabulary.")
    return vision


_TOWER_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_position_embeddings": 2304}


def tower_widths(vision: Vision) -> tuple[int, int, int, int]:
    """Returns its blocks, hidden size, MLP width and position embeddings."""
    sizes = {name: vision.config.get(name, default) for name, default in _TOWER_DEFAULTS.items()}
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 0:
            raise UserError(f"The model's vision_config: {name} is {size!r}; it must be a whole number.")
    depth, hidden, inner, positions = sizes.values()
    return depth, hidden, inner, positions


def tower_size(vision: Vision) -> int:
    """Counts its parameters. Every linear layer and norm has a bias."""
    depth, hidden, inner, positions = tower_widths(vision)
    patch = 3 * vision.temporal_patch_size * vision.patch_size**2
    embeddings = (patch + 1) * hidden + positions * hidden
    norm = 2 * hidden
    attention = 4 * (hidden + 1) * hidden
    mlp = (hidden + 1) * inner + (inner + 1) * hidden
    block = 2 * norm + attention + mlp
    merged = hidden * vision.spatial_merge_size**2
    merger = norm + (merged + 1) * (merged + vision.out_hidden_size)
    return embeddings + depth * block + merger
