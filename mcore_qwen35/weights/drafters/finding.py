"""Finds the DFlash or DFlash2 drafter that a run trains or decodes with. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture, require_values, text_config
from mcore_qwen35.model.drafters.dflash.config import DFlashConfig, new_config, refuse_unknown_keys
from mcore_qwen35.model.drafters.dflash.drafter import DFlashDrafter
from mcore_qwen35.model.drafters.dflash.settings import DFLASH2_SHAPE_KEYS, DflashSection
from mcore_qwen35.model.drafters.dflash2.config import DFlash2Config, new_dflash2_config
from mcore_qwen35.model.drafters.dflash2.drafter import DFlash2Drafter
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, newest_checkpoint
from mcore_qwen35.weights.sources.models import could_be_hub_id, fetch
from mcore_qwen35.weights.sources.text_files import read_json_object

_PATH_KEY = "dflash.path"


def could_be_a_drafter(name: str) -> bool:
    return Path(name).expanduser().is_dir() or could_be_hub_id(name)


def drafter_folder(name: str, key: str, weights: bool = False) -> Path:
    """Returns the folder of a path or a Hub id. The Hub's weights are fetched only if asked for."""
    if not could_be_a_drafter(name):
        raise UserError(f"{key}: {name} is no folder or Hub id of a DFlash drafter.")
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    weight_files = ("*.safetensors", "model.safetensors.index.json") if weights else ()
    return fetch(name, key, ("config.json", *weight_files), collective=weights)


def _drafter_of(config: dict[str, Any], settings: DflashSection, model: Architecture, where: str) -> DFlashDrafter:
    """Returns the drafter of the architecture that `config` names."""
    if config.get("architectures") is not None:
        require_values(config, {"architectures": ([DFlashConfig.architecture], [DFlash2Config.architecture])}, where)
    if config.get("architectures") == [DFlash2Config.architecture]:
        return DFlash2Drafter(config, settings, model, where)
    for key in (*DFLASH2_SHAPE_KEYS, "selector_loss_alpha"):
        if getattr(settings, key) is not None:
            remedy = "Remove it." if settings.path else "Set dflash.version: 2, or remove it."
            raise UserError(f"dflash.{key} is for DFlash2, and this drafter is a DFlash. {remedy}")
    return DFlashDrafter(config, settings, model, where)


def open_drafter(name: str, key: str, model: Architecture, settings: DflashSection | None = None) -> DFlashDrafter:
    """Opens a published drafter, by its folder or Hub id. `key` is the setting that named it."""
    config = read_json_object(drafter_folder(name, key) / "config.json", key)
    where = f"{key} ({name}): "
    drafter = _drafter_of(config, settings or DflashSection(path=name), model, where)
    drafter.path_key = key
    refuse_unknown_keys(drafter.sizes, where)
    return drafter


def saved_drafter(checkpoint: Checkpoint | None, model: Architecture) -> DFlashDrafter | None:
    """Returns the checkpoint's drafter, if it has one."""
    if not checkpoint:
        return None
    config = checkpoint.drafter_config(DFlashDrafter.name)
    if not config:
        return None
    return _drafter_of(config, DflashSection(), model, f"{checkpoint.folder}: ")


def drafter_to_train(
    settings: DflashSection, model: Architecture, model_config: dict[str, Any], output_dir: Path | None
) -> DFlashDrafter:
    """Returns a new drafter, or the one that `dflash.path` names.

    Args:
        settings: The `dflash:` section.
        model: The architecture of the model that it drafts for.
        model_config: That model's config.json.
        output_dir: The run's folder, whose newest checkpoint holds the drafter's config when the run resumes.
    """
    if not settings.path:
        make_config = new_dflash2_config if settings.version == 2 else new_config
        fresh_config = make_config(settings, model, text_config(model_config))
        return _drafter_of(fresh_config, settings, model, "dflash.")
    given = sorted(key for key in settings.shape_keys() if getattr(settings, key) is not None)
    if given:
        raise UserError(f"dflash.{given[0]} comes from the config of {_PATH_KEY}. Remove one of the two.")
    # A run that has a checkpoint resumes without its source.
    saved = newest_checkpoint(output_dir) if output_dir else None
    config = saved.drafter_config(DFlashDrafter.name) if saved else None
    if saved and config and saved.manifest.config["dflash"]["path"] == settings.path:
        return _drafter_of(config, settings, model, f"{saved.folder}: ")
    return open_drafter(settings.path, _PATH_KEY, model, settings)
