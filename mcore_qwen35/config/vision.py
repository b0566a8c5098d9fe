"""The vision tower and its image processor, as a model's files describe them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from mcore_qwen35.config.architecture import Architecture, config_fault, require_values, text_config
from mcore_qwen35.config.text_files import read_json_object
from mcore_qwen35.errors import UserError

PROCESSOR_FILE = "preprocessor_config.json"
_IMAGE_TOKEN_ID = 248056
_BOUNDS = (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))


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
    """The placeholder that stands where an image's embeddings go, if the model has a tower."""
    return config.get("image_token_id", _IMAGE_TOKEN_ID) if "vision_config" in config else None


def read_vision(config: dict[str, Any], model: Architecture, wanted_by: str) -> Vision:
    if not isinstance(tower := config.get("vision_config"), dict):
        raise UserError(
            f"{wanted_by}, but the model has no vision tower (no vision_config). Name a model that has one, "
            "or to read the text alone set data.images: false."
        )
    where, text = "The model's vision_config: ", text_config(config)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    only: dict[str, tuple[Any, ...]] = {
        "in_channels": (3,),
        "deepstack_visual_indexes": ([],),
        "mrope_interleaved": (True,),
        "out_hidden_size": (model.hidden_size,),
    }
    require_values(tower | rope, only, where)
    try:
        vision = Vision.model_validate(tower | {"config": tower, "image_token_id": image_token_id(config)})
    except ValidationError as error:
        raise config_fault(error, where) from None
    if vision.image_token_id >= model.vocab_size:
        raise UserError(f"The model's image_token_id, {vision.image_token_id}, is outside its vocabulary.")
    return vision


def _processor_paths(folders: Sequence[Path | None]) -> list[Path]:
    paths = (folder / name for folder in folders if folder for name in ("processor_config.json", PROCESSOR_FILE))
    return [path for path in paths if path.is_file()]


def processor_files(*folders: Path | None) -> list[bytes]:
    return [path.read_bytes() for path in _processor_paths(folders)]


def processor_config(vision: Vision, *folders: Path | None) -> dict[str, Any]:
    """The first that `folders` hold. A model with none, such as one that starts from a bare config, gets Qwen3.5's."""
    sizes = {
        "patch_size": vision.patch_size,
        "merge_size": vision.spatial_merge_size,
        "temporal_patch_size": vision.temporal_patch_size,
    }
    for path in _processor_paths(folders):
        saved = read_json_object(path, "The image processor")
        if isinstance(settings := saved if path.name == PROCESSOR_FILE else saved.get("image_processor"), dict):
            require_values(
                settings, {key: (value,) for key, value in (sizes | {"do_resize": True}).items()}, f"{path}: "
            )
            return sizes | settings
    return sizes | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }


def pixel_bounds(settings: dict[str, Any]) -> tuple[int, int]:
    """The fewest and the most pixels that a processor scales an image to, under either spelling."""
    size = settings.get("size") if isinstance(settings.get("size"), dict) else None
    given = (size or {}) | {name: value for name, value in settings.items() if value is not None}
    least, most = (given.get(old, given.get(new)) for old, new in _BOUNDS)
    if not (type(least) is int and type(most) is int and min(least, most) > 0):
        raise UserError(
            f"The model's {PROCESSOR_FILE} must give `size` as {{shortest_edge: N, longest_edge: N}} pixels."
        )
    return least, most
