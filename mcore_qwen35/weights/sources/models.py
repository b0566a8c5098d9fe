"""Finds what `model.path` names."""

import copy
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mcore_qwen35.errors import UserError, did_you_mean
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
_WEIGHT_INDEX = "model.safetensors.index.json"
_ONLY_WEIGHT_FILE = "model.safetensors"
_WEIGHT_FILES = ("*.safetensors", _WEIGHT_INDEX, "hf_quant_config.json")
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ModelSource:
    kind: Literal["preset", "config", "folder", "hub", "checkpoint"]
    name: str  # as the user wrote it
    config: dict[str, Any]
    folder: Path | None  # holds the side files, and a Hub model's weights once they are fetched
    checkpoint: Checkpoint | None = None
    adapter: Path | None = None  # the folder of a PEFT adapter that lies over the weights
    base_name: str | None = None  # of the model, where `name` is only an adapter's

    @property
    def tokenizer_folder(self) -> Path | None:
        """Trainers save the tokenizer beside an adapter, with any change that they made to it."""
        return self.adapter if self.adapter and (self.adapter / "tokenizer.json").is_file() else self.folder

    @property
    def has_weights(self) -> bool:
        return self.kind in ("hub", "checkpoint") or bool(self.folder and any(self.folder.glob("*.safetensors")))

    def with_rope_scaling(self, override: dict[str, Any] | None) -> "ModelSource":
        return replace(self, config=with_rope_scaling(self.config, override))

    def weights_folder(self) -> Path:
        """Returns the folder with the safetensors files, fetched first if they are on the Hub."""
        if self.kind == "hub":
            return fetch(self.base_name or self.name, "model.path", _WEIGHT_FILES, collective=True)
        if self.folder is None:
            release = f"Qwen/{PRESETS[self.name.lower()]}"
            raise UserError(
                f"model.path: the preset {self.name} has no weights. Name {release}, or set model.init: random."
            )
        return self.folder


def locate_model(name: str, output_dir: Path | None = None, key: str = "model.path") -> ModelSource:
    """A folder or file wins over a preset or Hub id of the same name."""
    path = Path(name).expanduser()
    if path.is_file():
        return ModelSource("config", name, read_json_object(path, key), path.parent)
    adapter = path if (path / ADAPTER_CONFIG).is_file() else None
    if (path / "config.json").is_file() and (not adapter or _holds_a_base(path)):
        return ModelSource("folder", name, read_json_object(path / "config.json", key), path, adapter=adapter)
    if not path.is_dir() and name.lower() in PRESETS:
        return ModelSource("preset", name, copy.deepcopy(RELEASES[PRESETS[name.lower()]]), None)
    # A run that has a checkpoint resumes without its source, which may be gone, or changed on the Hub.
    checkpoint = newest_checkpoint(output_dir) if output_dir else None
    if not checkpoint or checkpoint.manifest.config["model"]["path"] != name:
        if adapter:
            return _over_its_base(adapter, name, key)
        checkpoint = find_checkpoint(path, key) if path.is_dir() else None
    if checkpoint:
        return ModelSource("checkpoint", name, checkpoint.model_config(), checkpoint.model_folder, checkpoint)
    if path.is_dir():
        raise UserError(f"{key}: the folder {path} holds no config.json, and no checkpoint of ours.")
    if not could_be_hub_id(name):
        raise UserError(
            f"{key}: {name} is no file, folder, Hub id or preset ({', '.join(PRESETS)})."
            + did_you_mean(name.lower(), PRESETS)
        )
    folder = fetch(name, key, ("config.json", ADAPTER_CONFIG, *SIDE_FILES))
    adapter = (
        fetch(name, key, (ADAPTER_WEIGHTS, ADAPTER_HEAD, ADAPTER_ROPE)) if (folder / ADAPTER_CONFIG).is_file() else None
    )
    if adapter and not ((folder / "config.json").is_file() and _holds_a_base(fetch(name, key, _WEIGHT_FILES))):
        return _over_its_base(adapter, name, key)
    return ModelSource("hub", name, read_json_object(folder / "config.json", key), folder, adapter=adapter)


def _holds_a_base(adapter: Path) -> bool:
    """A trainer may put the base's config beside an adapter, without its weights."""
    return any(adapter.glob("model*.safetensors"))


def _over_its_base(adapter: Path, name: str, key: str) -> ModelSource:
    key = f"{key}: base_model_name_or_path in {adapter / ADAPTER_CONFIG}"
    base_name = read_adapter_config(adapter).base_model_name_or_path
    is_usable = base_name not in ("", name) and not (Path(base_name).expanduser() / ADAPTER_CONFIG).is_file()
    base = locate_model(base_name, key=key) if is_usable else None
    if not base or base.kind not in ("folder", "hub") or base.adapter:
        raise UserError(
            f"{key} is {base_name!r}; it must be a Hugging Face folder or Hub id with no adapter of its own."
        )
    rope = None
    if (adapter / ADAPTER_ROPE).is_file():
        rope = read_json_object(adapter / ADAPTER_ROPE, "The adapter")
    elif (adapter / "config.json").is_file():
        rope = rope_of(text_config(with_rope_scaling(read_json_object(adapter / "config.json", "The adapter"))))
    source = replace(base, name=name, adapter=adapter, base_name=base_name)
    return source.with_rope_scaling(rope if rope_type(rope) == "yarn" else None)


def copy_adapters_files(source: Path, destination: Path) -> None:
    """Copies the side files that go with an adapter, since its training may have changed them."""
    for name in (*TOKENIZER_FILES, "generation_config.json"):
        if (source / name).is_file():
            shutil.copyfile(source / name, destination / name)


def locate_tokenizer(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    if not could_be_hub_id(name):
        raise UserError(f"model.tokenizer: {name} is no folder or Hub id.")
    return fetch(name, "model.tokenizer", ("config.json", *SIDE_FILES))


def tensor_names_on_hub(source: ModelSource) -> list[str]:
    """Downloads only the model's index, or where it has just one file, that file's header."""
    repository = source.base_name or source.name
    folder = fetch(repository, "model.path", (_WEIGHT_INDEX,))
    if (folder / _WEIGHT_INDEX).is_file():
        return list(read_json_object(folder / _WEIGHT_INDEX, "model.path").get("weight_map") or ())
    if (folder / _ONLY_WEIGHT_FILE).is_file():  # It is in the cache, and there may be no network.
        from safetensors import safe_open

        with safe_open(folder / _ONLY_WEIGHT_FILE, "numpy") as file:
            return list(file.keys())
    from huggingface_hub import parse_safetensors_file_metadata

    try:
        # The cache names a snapshot's folder for its commit.
        return list(parse_safetensors_file_metadata(repository, _ONLY_WEIGHT_FILE, revision=folder.name).tensors)
    except Exception as error:
        raise _not_from_the_hub(repository, "model.path", error) from None


def _not_from_the_hub(repository: str, key: str, error: Exception) -> UserError:
    """The Hub's client raises its HTTP library's errors as well as its own."""
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return UserError(f"{key}: {repository} is no local folder, and the Hub didn't give it: {reason}")


def could_be_hub_id(name: str) -> bool:
    """`runs/typo` is a mistyped path, not a Hub id, where the folder `runs` exists."""
    return bool(_HUB_ID.fullmatch(name)) and not name.endswith(".json") and not Path(name).parent.is_dir()


def fetch(repository: str, key: str, patterns: tuple[str, ...], collective: bool = False) -> Path:
    """Returns the folder of a Hub repository's matching files. With `collective`, every rank must call it."""

    def download(commit: str | None) -> tuple[Path, list[Path]]:
        from huggingface_hub import snapshot_download

        pinned: dict[str, Any] = {"revision": commit} if commit else {}
        try:
            folder = Path(snapshot_download(repository, allow_patterns=list(patterns), **pinned))
        except Exception as error:
            raise _not_from_the_hub(repository, key, error) from None
        return folder, [file for pattern in patterns for file in folder.glob(pattern)]

    return download_once(repository, ",".join(patterns), download, collective)[0]
