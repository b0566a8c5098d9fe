"""Finds checkpoints and reads their manifests. docs/weights.md describes the format."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.trainable import LoraSection, Trainable
from mcore_qwen35.weights.sources.text_files import read_json_object

# A checkpoint is written with the oldest version that can describe it, which is usually 1.
REFERRING_VERSION = 2  # It leaves its frozen tensors in the source.
TRUNKLESS_VERSION = 3  # It was trained from stored hidden states, and has no decoder layer.
FORMAT_VERSION = TRUNKLESS_VERSION
CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
MODEL_FILES = "model"
PARTIAL = ".partial"
FROZEN_PREFIX = "frozen"  # of the files that hold the frozen tensors
_CHECKSUM = "checksum"  # the manifest's own, of all its other fields
_NAME = re.compile(r"iter_([0-9]+)")


class Origin(BaseModel):
    """The Hugging Face checkpoint that a model's weights began as. An export has its tensor names and dtypes."""

    name: str | None = None  # `model.path` as it was written
    folder: Path | None = None  # None for random weights
    fingerprints: dict[str, str] = {}  # of its trunk, MTP head and vision tower
    ends_fingerprint: str | None = None  # of other bytes than those. f7c981d and earlier releases took none.
    checksums: dict[str, str] = {}  # of every byte of the parts that an export copies, and of the adapter
    # The next three are the fields of `hf.table.Naming`.
    prefix: str
    fused_experts: list[str]
    interleaved_gdn: bool
    dtype: str  # of most of its tensors
    other_dtypes: dict[str, str]  # of the rest, by tensor name
    others: list[str] = []  # its tensors outside the language model: the vision tower's and the MTP head's
    head_is_stored: bool = False  # it holds lm_head.weight though the embeddings are tied
    quantised: bool = False
    adapter: Path | None = None  # the folder of the PEFT adapter that was applied to it
    adapter_fingerprints: dict[str, str] = {}
    continued: list[str] = []  # that adapter's updates which went on training, and so were not merged

    def moved_to(self, folder: Path | None) -> "Origin":
        """Returns this origin in its new folder, if one is given. Random weights have no folder to move."""
        if folder and self.folder:
            return self.model_copy(update={"folder": folder})
        return self


class AbsentTrunk(BaseModel):
    """Says where the decoder layers are that a run on stored hidden states never held."""

    fingerprint: str  # the id of `checkpoint`, or else `trunk_fingerprint` of the origin
    checkpoint: Path | None = None  # the folder of the checkpoint that has them. With None, the origin has them.


class Manifest(BaseModel):
    """The contents of checkpoint.json. The fields' names are part of the stored format.

    A standalone drafter's config.json is one more field, which has the drafter's name.
    """

    model_config = ConfigDict(extra="allow")

    format_version: int = 1
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    run_id: str | None = None  # Read it through `Checkpoint.run_id`.
    defaults: int = 1  # the generation of defaults that the run began with: see `config.defaults`
    parent_id: str | None = None  # of the checkpoint that the run branched from
    iteration: int
    consumed_samples: int
    optimizer_steps: int  # more than `iteration` in a run that branched with its optimizer
    data_digest: str | None
    config: dict[str, Any]
    origin: Origin
    trunk_is_the_origins: bool  # the trunk is unchanged from the source, not counting LoRA adapters
    chosen: list[str] = []  # the keys of `config` that were `auto`, and hold the planner's choice
    trunk: AbsentTrunk | None = None  # only if the run trained from stored hidden states
    has_vision: bool = False
    has_optimizer: bool = True
    recent: dict[str, list[float]] = {}  # the last steps' metrics, which the spike guard compares with
    files: dict[str, int] = {}  # sizes in bytes
    sha256: dict[str, str] = {}  # of the small files. Each chunk of a tensor has a CRC of its own.


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest has been read and checked. `CheckpointTensors` reads its tensors."""

    folder: Path
    manifest: Manifest

    @property
    def run_id(self) -> str:
        """Returns what all of one run's checkpoints share. Those of f7c981d and earlier hold no id."""
        manifest = self.manifest
        if manifest.run_id:
            return manifest.run_id
        beginning = [manifest.config["output"]["dir"], manifest.parent_id, manifest.origin.fingerprints]
        return _checksum_of(beginning)[:32]

    @property
    def model_folder(self) -> Path:
        return self.folder / MODEL_FILES

    @property
    def has_mtp(self) -> bool:
        return bool(self.manifest.config["mtp"]["num_steps"])

    @property
    def trainable(self) -> Trainable:
        return Trainable.model_validate(self.manifest.config["train"]["trainable"])

    def drafter_config(self, name: str | None) -> dict[str, Any] | None:
        """Returns the config.json of the standalone drafter of this name, if the checkpoint holds it."""
        extra_fields = self.manifest.model_extra or {}
        return extra_fields.get(name or "")

    @property
    def lora(self) -> LoraSection:
        return LoraSection.model_validate(self.manifest.config["lora"])

    @property
    def trunk_unchanged_from_source(self) -> bool:
        """Returns whether the trunk, with any adapters merged, is still the origin's."""
        return self.manifest.trunk_is_the_origins and self.trainable.language_model != "lora"

    def model_config(self) -> dict[str, Any]:
        return read_json_object(self.model_folder / "config.json", "the checkpoint")


class _Damaged(UserError):
    """A checkpoint is half-written or damaged. A search for the newest whole one skips it."""


def checkpoint_name(iteration: int) -> str:
    return f"iter_{iteration:07}"


def checkpoint_folders(output_dir: Path) -> dict[int, Path]:
    """Returns the folders by iteration, oldest first."""
    found = []
    for path in (output_dir / CHECKPOINTS).glob("iter_*"):
        match = _NAME.fullmatch(path.name)
        if match:
            found.append((int(match[1]), path))
    return dict(sorted(found))


def _checksum_of(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Writes checkpoint.json, with a checksum of its own fields."""
    values = manifest.model_dump(mode="json")
    checksum = _checksum_of(values)
    (folder / MANIFEST).write_text(json.dumps(values | {_CHECKSUM: checksum}, indent=1))


def open_checkpoint(folder: Path, needs_frozen_files: bool = False) -> Checkpoint:
    """Reads a checkpoint's manifest, and checks that each file is there with the size that it lists.

    Args:
        folder: The checkpoint's folder.
        needs_frozen_files: Check the frozen tensors' files too. Otherwise they may be damaged, since those tensors
            can be read from the run's source.
    """
    manifest = _read_manifest(folder)
    for name, size in manifest.files.items():
        if name.startswith(FROZEN_PREFIX) and manifest.origin.folder and not needs_frozen_files:
            continue
        path = folder / name
        if not path.is_file() or path.stat().st_size != size:
            raise _Damaged(f"{folder} is half-written or damaged: {name} is missing or not its {size:,} bytes.")
    return Checkpoint(folder, manifest)


def _read_manifest(folder: Path) -> Manifest:
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise _Damaged(f"{folder} is half-written or damaged: its {MANIFEST} is missing or cut short.") from None
    except OSError as error:
        raise UserError(f"Can't read {folder / MANIFEST}: {error.strerror}.") from None
    if isinstance(values, dict):
        _check_version_and_checksum(folder, values)
    try:
        return Manifest.model_validate(values)
    except ValidationError:
        raise _Damaged(f"{folder} is damaged: its {MANIFEST} is not a checkpoint's.") from None


def _check_version_and_checksum(folder: Path, values: dict[str, Any]) -> None:
    """Removes the checksum from `values`, since it is no field of a `Manifest`."""
    version = values.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade."
        )
    # Earlier releases wrote neither field. Looking for both means that damage to one's name can't skip the check.
    if _CHECKSUM in values or "run_id" in values:
        checksum = values.pop(_CHECKSUM, None)
        if checksum != _checksum_of(values):
            raise _Damaged(f"{folder} is damaged or was edited: its {MANIFEST} fails its checksum.")


def _search(output_dir: Path) -> tuple[Checkpoint | None, list[str]]:
    """Returns the newest whole checkpoint, and what is wrong with each that is newer."""
    damages: list[str] = []
    for folder in reversed(checkpoint_folders(output_dir).values()):
        try:
            return open_checkpoint(folder), damages
        except _Damaged as damage:
            damages.append(str(damage))
    return None, damages


def newest_checkpoint(output_dir: Path) -> Checkpoint | None:
    """Returns the newest whole one, which is where the run would resume."""
    checkpoint, _ = _search(output_dir)
    return checkpoint


def checkpoint_to_resume(output_dir: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """Returns the newest whole checkpoint, and warns of each newer one that is damaged.

    A kill never damages a finished checkpoint. So if all are damaged, the user must decide whether to start again.
    """
    checkpoint, damages = _search(output_dir)
    if damages and not checkpoint:
        raise UserError(
            f"{damages[0]} No other is whole. Restore it, or move {output_dir / CHECKPOINTS} away to start again."
        )
    for damage in damages:
        warn(f"warning: {damage} It is passed over.")
    return checkpoint


def latest_result(output_dir: Path) -> Checkpoint | None:
    """Returns the run's newest checkpoint, for using its model. An older one would not be the model that is meant."""
    checkpoint, damages = _search(output_dir)
    if damages and checkpoint:
        raise UserError(f"{damages[0]} Restore it, or name the newest whole one: {checkpoint.folder}.")
    if damages:
        raise UserError(f"{damages[0]} No other is whole. Restore it.")
    return checkpoint


def find_checkpoint(path: Path, what: str) -> Checkpoint | None:
    """Returns the checkpoint that `path` names, or None if it is some other folder.

    Args:
        path: A checkpoint's folder. A run's folder, or its `checkpoints`, stands for the run's newest.
        what: The setting that gave the path, for messages.
    """
    if (path / MANIFEST).exists() or _NAME.match(path.name):
        return open_checkpoint(path)
    output_dir = path.parent if path.name == CHECKPOINTS else path
    if not (output_dir / CHECKPOINTS).is_dir():
        return None
    checkpoint = latest_result(output_dir)
    if not checkpoint:
        raise UserError(f"{what}: {output_dir / CHECKPOINTS} holds no checkpoint.")
    return checkpoint
