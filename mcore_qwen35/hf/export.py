"""Writes a Hugging Face folder from any source of weights, in one process and a few megabytes at a time."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from mcore_qwen35.architecture.language_model import Architecture, read_architecture, text_config
from mcore_qwen35.architecture.trainable import VISION_PREFIX
from mcore_qwen35.hf.boxes import BLOCK_ELEMENTS, Box, Source
from mcore_qwen35.hf.export_config import exclude_head, export_config
from mcore_qwen35.hf.folder import HEAD, exported_name, finite, tower_prefix
from mcore_qwen35.hf.origin import naming_of, origin_tensors, origin_weights, part_of
from mcore_qwen35.hf.quantised import Weight
from mcore_qwen35.hf.table import MTP_PREFIX, Entry, RowRange, Shapes, hugging_face_shapes, weight_table, whole_entries
from mcore_qwen35.hf.tensor_files import StoredTensor
from mcore_qwen35.hf.tensor_writer import Planned, create_shard, shard_name, split_into_shards, write_box, write_index
from mcore_qwen35.layout.placement import EMBEDDING
from mcore_qwen35.runtime.files import link_or_copy
from mcore_qwen35.sources.checkpoints import Origin
from mcore_qwen35.sources.models import SIDE_FILES
from mcore_qwen35.sources.text_files import read_json_object

_MODELOPT_CONFIG = "hf_quant_config.json"
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def trained_entries(model: Architecture, origin: Origin, has_mtp: bool, tower: Shapes) -> dict[str, Entry]:
    """Returns the table of all that a model holds, spelt as in its origin."""
    entries = weight_table(model, naming_of(origin), has_mtp)
    entries |= whole_entries(tower, VISION_PREFIX, exported_name(tower_prefix(origin.others)))
    if origin.head_is_stored:
        entries[HEAD] = Entry(EMBEDDING, (RowRange(HEAD, 0, model.vocab_size),), (model.hidden_size,))
    return entries


class ExportPlan:
    """Where each tensor of an export comes from. Making one reads only headers."""

    def __init__(
        self,
        config: dict[str, Any],
        origin: Origin,
        has_mtp: bool,
        trunk_is_the_origins: bool,
        tower: Shapes | None = None,
    ) -> None:
        """`tower` is the vision tower's tensors, if the checkpoint holds them."""
        model = self.model = read_architecture(config, "the checkpoint's config")
        self.config, self.origin = config, origin
        self.trained = trained_entries(model, origin, has_mtp, tower or {})
        self.keeps_quantisation = origin.quantised and trunk_is_the_origins and has_mtp
        self.carried: dict[str, Weight] = {}  # the origin's, which the run didn't hold
        self.untouched: dict[str, StoredTensor] = {}  # the origin's, byte for byte
        self.linked: list[dict[str, StoredTensor]] = []  # its files that hold only such tensors
        held = {"mtp": has_mtp, "vision": bool(tower)}
        wanted = [name for name in origin.others if not held[part_of(name)]]
        if self.keeps_quantisation:
            self.trained = {key: entry for key, entry in self.trained.items() if key.startswith(MTP_PREFIX)}
            self._pass_trunk_through(_origin_tensors(origin, origin.fingerprints.keys() - {"mtp"}))
        elif wanted:
            parts = set(map(part_of, wanted))
            weights = origin_weights(origin, _origin_tensors(origin, parts), parts, config)
            self.carried = {exported_name(name): weights[name] for name in wanted}
        shapes = hugging_face_shapes(self.trained) | {name: weight.shape for name, weight in self.carried.items()}
        self.written = {name: Planned(tensor.dtype, tensor.shape) for name, tensor in self.untouched.items()}
        for name, shape in shapes.items():
            dtype = "bfloat16" if self.keeps_quantisation else origin.other_dtypes.get(name, origin.dtype)
            self.written[name] = Planned(getattr(torch, dtype), shape)

    def _pass_trunk_through(self, stored: dict[str, StoredTensor]) -> None:
        by_file: dict[Path, dict[str, StoredTensor]] = {}
        for name, tensor in stored.items():
            by_file.setdefault(tensor.path, {})[name] = tensor
        for tensors in by_file.values():
            trunk = {exported_name(name): tensor for name, tensor in tensors.items() if not name.startswith(MTP_PREFIX)}
            if trunk.keys() == tensors.keys():
                self.linked.append(tensors)
            else:
                self.untouched |= trunk


def _origin_tensors(origin: Origin, parts: set[str]) -> dict[str, StoredTensor]:
    return origin_tensors(origin, parts, "The export", "Name a folder that has them with --source.")


def write_model(
    plan: ExportPlan,
    weights: Source,
    dtype_of: Callable[[str], torch.dtype],
    side_files: Path | None,
    folder: Path,
    progress: Progress,
) -> None:
    """Fills the empty `folder`. `side_files` is the folder whose tokenizer and the like go with the model."""
    targets = _create_files(plan, folder)
    trained = write_entries(plan.trained.values(), weights, dtype_of, targets)
    with progress("Exporting", sum(tensor.num_bytes for tensor in plan.written.values())) as advance:
        for written in chain(trained, _carry_over(plan, targets)):
            advance(written)
    write_index(folder, targets)
    _write_side_files(plan, side_files, targets, folder)


def _create_files(plan: ExportPlan, folder: Path) -> dict[str, StoredTensor]:
    shards = split_into_shards(plan.written)
    paths = (
        folder / shard_name(number, len(plan.linked) + len(shards)) for number in range(len(plan.linked) + len(shards))
    )
    targets: dict[str, StoredTensor] = {}
    for tensors, path in zip(plan.linked, paths, strict=False):
        link_or_copy(next(iter(tensors.values())).path, path)
        targets |= {
            name: StoredTensor(path, tensor.start, tensor.dtype, tensor.shape) for name, tensor in tensors.items()
        }
    for shard, path in zip(shards, paths, strict=True):
        targets |= create_shard(path, shard)
    return targets


def write_entries(
    entries: Iterable[Entry], source: Source, dtype_of: Callable[[str], torch.dtype], targets: dict[str, StoredTensor]
) -> Iterator[int]:
    """Yields the size of each write."""
    buffer = torch.empty(4 * BLOCK_ELEMENTS, dtype=torch.uint8)
    for entry in entries:
        dtype = dtype_of(entry.key)
        for block in Box.whole(entry.shape).blocks():
            values = buffer.resize_(block.size * dtype.itemsize).view(dtype).view(block.shape)
            source.read_into(entry.key, block, values)
            for part, name, theirs in entry.links(block):
                yield write_box(targets[name], theirs, finite(values[part.inside(block)], name, "the model"))


def _carry_over(plan: ExportPlan, targets: dict[str, StoredTensor]) -> Iterator[int]:
    for name, weight in (plan.carried | plan.untouched).items():
        for block in Box.whole(weight.shape).blocks():
            yield write_box(targets[name], block, finite(weight.read(block), name, plan.origin.folder))


def _write_side_files(plan: ExportPlan, source: Path | None, targets: dict[str, StoredTensor], folder: Path) -> None:
    origin = plan.origin

    def write(name: str, values: dict[str, Any]) -> None:
        (folder / name).write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    config = export_config(plan.config, origin, targets, plan.keeps_quantisation)
    write("config.json", config)
    token_ids = {key: text_config(config).get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    write("generation_config.json", {key: value for key, value in token_ids.items() if value is not None})
    for name in SIDE_FILES:
        if source and (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    if plan.keeps_quantisation and origin.folder and (origin.folder / _MODELOPT_CONFIG).is_file():
        modelopt = read_json_object(origin.folder / _MODELOPT_CONFIG, "the export's source")
        exclude_head(modelopt.get("quantization", modelopt), targets)
        write(_MODELOPT_CONFIG, modelopt)
