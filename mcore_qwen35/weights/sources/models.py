"""Finds what a model's path names: a folder, a config file, a preset, one of our checkpoints or a Hub id."""

import copy
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mcore_qwen35.errors import SettingError, UserError, did_you_mean
from mcore_qwen35.model.architecture.language_model import text_config
from mcore_qwen35.model.architecture.presets import PRESETS, RELEASES
from mcore_qwen35.model.architecture.rope import rope_of, rope_type, with_rope_scaling
from mcore_qwen35.weights.sources.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_HEAD,
    ADAPTER_ROPE,
    ADAPTER_WEIGHTS,
    read_adapter_config,
)
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, find_checkpoint, newest_checkpoint
from mcore_qwen35.weights.sources.hub import download_once
from mcore_qwen35.weights.sources.text_files import read_json_object

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
# What goes with a model besides its config and weights. Code and pickles are never fetched, run or copied.
SIDE_FILES = (
    *TOKENIZER_FILES,
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_WEIGHT_FILES = ("*.safetensors", "model.safetensors.index.json", "hf_quant_config.json")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found. Its config has been read, and its weights have not."""

    kind: Literal["preset", "config", "folder", "hub", "checkpoint"]
    name: str  # as the user wrote it
    config: dict[str, Any]
    folder: Path | None  # holds the side files, and a Hub model's weights once they are fetched
    checkpoint: Checkpoint | None = None
    adapter: Path | None = None  # the folder of a PEFT adapter to apply to the weights
    base_name: str | None = None  # the base model's name, where `name` is an adapter's
    key: str = "model.path"  # how messages refer to the setting that gave `name`

    @property
    def tokenizer_folder(self) -> Path | None:
        """Trainers save the tokenizer beside an adapter, with any change that they made to it."""
        if self.adapter and (self.adapter / "tokenizer.json").is_file():
            return self.adapter
        return self.folder

    @property
    def has_weights(self) -> bool:
        if self.kind in ("hub", "checkpoint"):
            return True
        return self.folder is not None and any(self.folder.glob("*.safetensors"))

    def with_rope_scaling(self, override: dict[str, Any] | None) -> "ModelSource":
        return replace(self, config=with_rope_scaling(self.config, override))

    def weights_folder(self) -> Path:
        """Returns the folder with the safetensors files, fetched first if they are on the Hub."""
        if self.kind == "hub":
            return fetch(self.base_name or self.name, self.key, _WEIGHT_FILES, collective=True)
        if self.folder is None:
            raise SettingError(
                "{key}: the preset {preset} has no weights. Name Qwen/{release}, or {use_random_weights}.",
                key=self.key,
                preset=self.name,
                release=PRESETS[self.name.lower()],
            )
        return self.folder


def locate_model(name: str, output_dir: Path | None = None, key: str = "model.path") -> ModelSource:
    """Finds a model and reads its config. A folder or file wins over a preset or Hub id of the same name.

    Args:
        name: A folder, a config file, a preset, one of our checkpoints, or a Hub id.
        output_dir: The run's folder. Its newest checkpoint stands in for a source that is no longer at hand.
        key: How messages refer to the setting that gave `name`.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return ModelSource("config", name, read_json_object(path, key), path.parent, key=key)

    adapter = path if (path / ADAPTER_CONFIG).is_file() else None
    if (path / "config.json").is_file() and (not adapter or _has_base_weights(path)):
        config = read_json_object(path / "config.json", key)
        return ModelSource("folder", name, config, path, adapter=adapter, key=key)

    if not path.is_dir() and name.lower() in PRESETS:
        release = PRESETS[name.lower()]
        return ModelSource("preset", name, copy.deepcopy(RELEASES[release]), None, key=key)

    # A run that has a checkpoint resumes without its source, which may be gone, or changed on the Hub.
    newest = newest_checkpoint(output_dir) if output_dir else None
    if newest and newest.manifest.config["model"]["path"] == name:
        return _from_checkpoint(newest, name, key)

    if adapter:
        return _locate_base_of(adapter, name, key)

    if path.is_dir():
        checkpoint = find_checkpoint(path, key)
        if not checkpoint:
            raise UserError(f"{key}: the folder {path} holds no config.json, and no checkpoint of ours.")
        return _from_checkpoint(checkpoint, name, key)

    if not could_be_hub_id(name):
        suggestion = did_you_mean(name.lower(), PRESETS)
        raise UserError(f"{key}: {name} is no file, folder, Hub id or preset ({', '.join(PRESETS)}).{suggestion}")
    return _locate_on_hub(name, key)


def _from_checkpoint(checkpoint: Checkpoint, name: str, key: str) -> ModelSource:
    return ModelSource("checkpoint", name, checkpoint.model_config(), checkpoint.model_folder, checkpoint, key=key)


def _locate_on_hub(name: str, key: str) -> ModelSource:
    folder = fetch(name, key, ("config.json", ADAPTER_CONFIG, *SIDE_FILES))
    adapter = None
    if (folder / ADAPTER_CONFIG).is_file():
        adapter = fetch(name, key, (ADAPTER_WEIGHTS, ADAPTER_HEAD, ADAPTER_ROPE))
        includes_base = (folder / "config.json").is_file() and _has_base_weights(fetch(name, key, _WEIGHT_FILES))
        if not includes_base:
            return _locate_base_of(adapter, name, key)
    config = read_json_object(folder / "config.json", key)
    return ModelSource("hub", name, config, folder, adapter=adapter, key=key)


def _has_base_weights(adapter: Path) -> bool:
    """A trainer may put the base's config beside an adapter, without its weights."""
    return any(adapter.glob("model*.safetensors"))


def _locate_base_of(adapter: Path, name: str, key: str) -> ModelSource:
    """Returns the base model that a PEFT adapter's config names, with the adapter on it."""
    base_key = f"{key}: base_model_name_or_path in {adapter / ADAPTER_CONFIG}"
    base_name = read_adapter_config(adapter).base_model_name_or_path
    base = None
    if base_name not in ("", name) and not (Path(base_name).expanduser() / ADAPTER_CONFIG).is_file():
        base = locate_model(base_name, key=base_key)
    if not base or base.kind not in ("folder", "hub") or base.adapter:
        raise UserError(
            f"{base_key} is {base_name!r}; it must be a Hugging Face folder or Hub id with no adapter of its own."
        )
    source = replace(base, name=name, adapter=adapter, base_name=base_name, key=key)
    return source.with_rope_scaling(_yarn_of(adapter))


def _yarn_of(adapter: Path) -> dict[str, Any] | None:
    """Returns the YaRN settings that an adapter was trained with, if its folder records any."""
    rope = None
    if (adapter / ADAPTER_ROPE).is_file():
        rope = read_json_object(adapter / ADAPTER_ROPE, "The adapter")
    elif (adapter / "config.json").is_file():
        config = read_json_object(adapter / "config.json", "The adapter")
        rope = rope_of(text_config(with_rope_scaling(config)))
    return rope if rope_type(rope) == "yarn" else None


def copy_adapters_files(source: Path, destination: Path) -> None:
    """Copies the side files that go with an adapter, since its training may have changed them."""
    for name in (*TOKENIZER_FILES, "generation_config.json"):
        if (source / name).is_file():
            shutil.copyfile(source / name, destination / name)


def locate_tokenizer(name: str) -> Path:
    """Returns the folder of the tokenizer that `model.tokenizer` names, fetched first if it is on the Hub."""
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    if not could_be_hub_id(name):
        raise UserError(f"model.tokenizer: {name} is no folder or Hub id.")
    return fetch(name, "model.tokenizer", ("config.json", *SIDE_FILES))


def not_from_the_hub(repository: str, key: str, error: Exception) -> UserError:
    """The Hub's client raises its HTTP library's errors as well as its own."""
    lines = str(error).strip().splitlines()
    reason = lines[0] if lines else type(error).__name__
    return UserError(f"{key}: {repository} is no local folder, and the Hub didn't give it: {reason}")


def could_be_hub_id(name: str) -> bool:
    """`runs/typo` is a mistyped path, not a Hub id, where the folder `runs` exists."""
    return bool(_HUB_ID.fullmatch(name)) and not name.endswith(".json") and not Path(name).parent.is_dir()


def fetch(repository: str, key: str, patterns: tuple[str, ...], collective: bool = False) -> Path:
    """Downloads some files of a Hub repository, and returns their folder.

    Args:
        repository: The Hub id.
        key: The setting that named it, for messages.
        patterns: Glob patterns of the files.
        collective: Whether every rank calls this. If so, none returns until every node has the files.
    """

    def download(commit: str | None) -> tuple[Path, list[Path]]:
        from huggingface_hub import snapshot_download

        pinned: dict[str, Any] = {"revision": commit} if commit else {}
        try:
            folder = Path(snapshot_download(repository, allow_patterns=list(patterns), **pinned))
        except Exception as error:
            raise not_from_the_hub(repository, key, error) from None
        return folder, [file for pattern in patterns for file in folder.glob(pattern)]

    folder, _ = download_once(repository, ",".join(patterns), download, collective)
    return folder
