"""Reads the settings of a model's image processor from its files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import require_values
from mcore_qwen35.model.architecture.vision import Vision
from mcore_qwen35.weights.sources.text_files import read_json_object

PROCESSOR_FILE = "preprocessor_config.json"


def _processor_paths(folders: Sequence[Path | None]) -> list[Path]:
    paths = []
    for folder in folders:
        if folder:
            paths += [folder / "processor_config.json", folder / PROCESSOR_FILE]
    return [path for path in paths if path.is_file()]


def processor_files(*folders: Path | None) -> list[bytes]:
    """Returns the contents of the processor's config files in `folders`, for a cache's key."""
    return [path.read_bytes() for path in _processor_paths(folders)]


def processor_config(vision: Vision, *folders: Path | None) -> dict[str, Any]:
    """Returns the image processor's settings, from the first of `folders` that has them.

    A model with none, such as one that starts from a bare config, gets Qwen3.5's.
    """
    sizes = {
        "patch_size": vision.patch_size,
        "merge_size": vision.spatial_merge_size,
        "temporal_patch_size": vision.temporal_patch_size,
    }
    for path in _processor_paths(folders):
        saved = read_json_object(path, "The image processor")
        settings = saved if path.name == PROCESSOR_FILE else saved.get("image_processor")
        if isinstance(settings, dict):
            required = sizes | {"do_resize": True}
            allowed_values = {key: (value,) for key, value in required.items()}
            require_values(settings, allowed_values, f"{path}: ")
            return sizes | settings
    return sizes | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }


def pixel_bounds(settings: dict[str, Any]) -> tuple[int, int]:
    """Returns the fewest and the most pixels that a processor scales an image to, under the old keys or the new."""
    given = {name: value for name, value in settings.items() if value is not None}
    if isinstance(settings.get("size"), dict):
        given = settings["size"] | given
    least = given.get("min_pixels", given.get("shortest_edge"))
    most = given.get("max_pixels", given.get("longest_edge"))
    if not (type(least) is int and type(most) is int and min(least, most) > 0):
        raise UserError(
            f"The model's {PROCESSOR_FILE} must give `size` as {{shortest_edge: N, longest_edge: N}} pixels."
        )
    return least, most
