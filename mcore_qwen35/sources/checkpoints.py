"""Finds checkpoints and reads what they say of themselves. docs/weights.md describes the format."""

import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mcore_qwen35.architecture.trainable import LoraSection, Trainable
from mcore_qwen35.errors import UserError
from mcore_qwen35.sources.text_files import read_json_object

FORMAT_VERSION = 2  # Only a checkpoint that leaves its frozen tensors in the source needs it. Others are written as 1.
CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
MODEL_FILES = "model"
PARTIAL = ".partial"
_NAME = re.compile(r"iter_([0-9]+)")


class Origin(BaseModel):
    """The Hugging Face checkpoint that a model's weights began as, which an export is spelt like."""

    name: str | None = None  # `model.path` as it was written
    folder: Path | None = None  # None for random weights
    fingerprints: dict[str, str] = {}  # of its trunk, MTP head and vision tower
    prefix: str
    fused_experts: list[str]
    interleaved_gdn: bool
    dtype: str
    other_dtypes: dict[str, str]  # by tensor
    others: list[str] = []  # its tensors outside the language model: the vision tower's and the MTP head's
    head_is_stored: bool = False  # it holds lm_head.weight though the embeddings are tied
    quantised: bool = False
    adapter: Path | None = None  # the PEFT adapter that lay over it
    adapter_fingerprints: dict[str, str] = {}
    continued: list[str] = []  # that adapter's updates which went on training, and so were not merged

    def moved_to(self, folder: Path | None) -> "Origin":
        return self.model_copy(update={"folder": folder}) if folder and self.folder else self


class Manifest(BaseModel):
    """A standalone drafter's config.json is one more field, which has the drafter's name."""

    model_config = ConfigDict(extra="allow")

    format_version: int = 1
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    parent_id: str | None = None  # of the checkpoint that the run branched from
    iteration: int
    consumed_samples: int
    optimizer_steps: int  # more than `iteration` in a run that branched with its optimizer
    data_digest: str | None
    config: dict[str, Any]
    origin: Origin
    trunk_is_the_origins: bool  # the trunk's own weights, whatever adapters lie over them
    chosen: list[str] = []  # the keys of `config` that were `auto`, and hold the planner's choice
    has_vision: bool = False
    has_optimizer: bool = True
    recent: dict[str, list[float]] = {}  # the last steps' figures, which the guard against spikes compares with
    files: dict[str, int] = {}  # sizes in bytes
    sha256: dict[str, str] = {}  # of the small files. Each chunk of a tensor has a CRC of its own.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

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
        return (self.manifest.model_extra or {}).get(name or "")

    @property
    def lora(self) -> LoraSection:
        return LoraSection.model_validate(self.manifest.config["lora"])

    @property
    def trunk_is_untouched(self) -> bool:
        """Returns whether the trunk, with any adapters merged, is still the origin's."""
        return self.manifest.trunk_is_the_origins and self.trainable.language_model != "lora"

    def model_config(self) -> dict[str, Any]:
        return read_json_object(self.model_folder / "config.json", "the checkpoint")


class _Damaged(UserError):
    pass


def checkpoint_name(iteration: int) -> str:
    return f"iter_{iteration:07}"


def checkpoint_folders(output_dir: Path) -> dict[int, Path]:
    """Returns the folders by iteration, oldest first."""
    found = ((_NAME.fullmatch(path.name), path) for path in (output_dir / CHECKPOINTS).glob("iter_*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def open_checkpoint(folder: Path) -> Checkpoint:
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise _Damaged(f"{folder} is half-written or damaged: its {MANIFEST} is missing or cut short.") from None
    except OSError as error:
        raise UserError(f"Can't read {folder / MANIFEST}: {error.strerror}.") from None
    if (
        isinstance(values, dict)
        and isinstance(version := values.get("format_version"), int)
        and version > FORMAT_VERSION
    ):
        raise UserError(
            f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade."
        )
    try:
        manifest = Manifest.model_validate(values)
    except ValidationError:
        raise _Damaged(f"{folder} is damaged: its {MANIFEST} is not a checkpoint's.") from None
    for name, size in manifest.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise _Damaged(f"{folder} is half-written or damaged: {name} is missing or not its {size:,} bytes.")
    return Checkpoint(folder, manifest)


def newest_checkpoint(output_dir: Path, warn: Callable[[str], None] = lambda line: None) -> Checkpoint | None:
    """Returns the newest whole one."""
    for folder in reversed(checkpoint_folders(output_dir).values()):
        try:
            return open_checkpoint(folder)
        except _Damaged as damage:
            warn(f"warning: {damage} It is passed over.")
    return None


def checkpoint_to_resume(output_dir: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """No kill leaves a finished checkpoint damaged, so if all are, starting again is not ours to decide."""
    warnings: list[str] = []
    checkpoint = newest_checkpoint(output_dir, warnings.append)
    if not checkpoint and any((folder / MANIFEST).exists() for folder in checkpoint_folders(output_dir).values()):
        damage = warnings[0].removeprefix("warning: ").removesuffix(" It is passed over.")
        raise UserError(
            f"{damage} No other is whole. Restore it, or move {output_dir / CHECKPOINTS} away to start again."
        )
    for line in warnings:
        warn(line)
    return checkpoint


def find_checkpoint(path: Path, what: str, warn: Callable[[str], None] = lambda line: None) -> Checkpoint | None:
    """`path` is a checkpoint, or a run's folder or its `checkpoints`, which stand for the newest. Else None."""
    if (path / MANIFEST).exists() or _NAME.match(path.name):
        return open_checkpoint(path)
    output_dir = path.parent if path.name == CHECKPOINTS else path
    if not (output_dir / CHECKPOINTS).is_dir():
        return None
    if checkpoint := newest_checkpoint(output_dir, warn):
        return checkpoint
    raise UserError(f"{what}: {output_dir / CHECKPOINTS} holds no whole checkpoint.")
