"""The kinds of standalone drafter, and how a run finds its own."""

from pathlib import Path
from typing import Any

from mcore_qwen35.architecture.language_model import Architecture, text_config
from mcore_qwen35.drafters.dflash.drafter import DFlashDrafter
from mcore_qwen35.drafters.protocol import DrafterSettings, StandaloneDrafter
from mcore_qwen35.errors import UserError
from mcore_qwen35.sources.checkpoints import Checkpoint, newest_checkpoint
from mcore_qwen35.sources.models import could_be_hub_id, fetch
from mcore_qwen35.sources.text_files import read_json_object

STANDALONE: dict[str, type[StandaloneDrafter]] = {DFlashDrafter.name: DFlashDrafter}


def register_drafter(kind: type[StandaloneDrafter]) -> None:
    """Makes `train.trainable: NAME` and a `NAME:` section valid. Call it on every rank, before a config is read."""
    STANDALONE[kind.name] = kind


def drafter_folder(name: str, key: str, weights: bool = False) -> Path:
    """Returns the folder of a path or a Hub id. The Hub's weights are fetched only if asked for."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    if not could_be_hub_id(name):
        titles = " or ".join(kind.title for kind in STANDALONE.values())
        raise UserError(f"{key}: {name} is no folder or Hub id of a {titles} drafter.")
    patterns = ("config.json", *(("*.safetensors", "model.safetensors.index.json") if weights else ()))
    return fetch(name, key, patterns, collective=weights)


def open_drafter(name: str, key: str, model: Architecture) -> StandaloneDrafter:
    """Opens a drafter of whichever kind its config names. The first kind says what is wrong with any other config."""
    config, kinds = read_json_object(drafter_folder(name, key) / "config.json", key), list(STANDALONE.values())
    kind = next((kind for kind in kinds if config.get("architectures") == [kind.architecture]), kinds[0])
    return _published(kind, config, kind.settings_type(path=name), model, f"{key} ({name}): ")


def _published(
    kind: type[StandaloneDrafter], config: dict[str, Any], settings: DrafterSettings, model: Architecture, where: str
) -> StandaloneDrafter:
    drafter = kind(config, settings, model, where)
    kind.check_published(config, where)
    return drafter


def saved_drafter(checkpoint: Checkpoint | None, name: str | None, model: Architecture) -> StandaloneDrafter | None:
    """Returns the checkpoint's drafter of this name, if it has one."""
    if not (checkpoint and name in STANDALONE and (config := checkpoint.drafter_config(name))):
        return None
    kind = STANDALONE[name or ""]
    return kind(config, kind.settings_type(), model, f"{checkpoint.folder}: ")


def drafter_to_train(
    name: str, settings: DrafterSettings, model: Architecture, model_config: dict[str, Any], output_dir: Path | None
) -> StandaloneDrafter:
    kind, key = STANDALONE[name], f"{name}.path"
    if not settings.path:
        return kind(kind.new_config(settings, model, text_config(model_config)), settings, model, f"{name}.")
    if given := sorted(shape for shape in settings.shape_keys() if getattr(settings, shape) is not None):
        raise UserError(f"{name}.{given[0]} comes from the config of {key}. Remove one of the two.")
    # A run that has a checkpoint resumes without its source.
    saved = newest_checkpoint(output_dir) if output_dir else None
    if saved and (config := saved.drafter_config(name)) and saved.manifest.config[name]["path"] == settings.path:
        return kind(config, settings, model, f"{saved.folder}: ")
    config = read_json_object(drafter_folder(settings.path, key) / "config.json", key)
    return _published(kind, config, settings, model, f"{key} ({settings.path}): ")
