"""Writes a Hugging Face folder from any source of weights, a few megabytes at a time."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from mcore_qwen35.console import note
from mcore_qwen35.layout.placement import EMBEDDING
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture, text_config
from mcore_qwen35.model.architecture.trainable import VISION_PREFIX
from mcore_qwen35.weights.export.config import exclude_head, export_config, export_prefix
from mcore_qwen35.weights.export.folder import Journal
from mcore_qwen35.weights.export.tasks import (
    CarriedBlock,
    LinkedFile,
    Part,
    Task,
    running,
    split_into_tasks,
    trained_blocks,
)
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.folder import HEAD, exported_name, tower_prefix
from mcore_qwen35.weights.hf.origin import naming_of, origin_tensors, origin_weights, part_of
from mcore_qwen35.weights.hf.quantised import Weight
from mcore_qwen35.weights.hf.table import (
    MTP_PREFIX,
    Entry,
    RowRange,
    Shapes,
    hugging_face_shapes,
    weight_table,
    whole_entries,
)
from mcore_qwen35.weights.hf.tensor_files import (
    Planned,
    StoredTensor,
    create_shard,
    read_header,
    shard_name,
    split_into_shards,
    write_index,
)
from mcore_qwen35.weights.progress import note_progress
from mcore_qwen35.weights.sources.checkpoints import Origin
from mcore_qwen35.weights.sources.models import SIDE_FILES
from mcore_qwen35.weights.sources.text_files import read_json_object

_MODELOPT_CONFIG = "hf_quant_config.json"
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def trained_entries(model: Architecture, origin: Origin, has_mtp: bool, tower: Shapes) -> dict[str, Entry]:
    """Returns the table of every tensor that a model holds, with its origin's tensor names. `tower` may be empty."""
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
        links_trunk: bool = False,
    ) -> None:
        """
        Args:
            config: The model's config.json.
            origin: The run's first source.
            has_mtp: Whether the model holds an MTP head.
            trunk_is_the_origins: Whether the trunk is unchanged from that source. A quantised one then stays so.
            tower: The shapes of the vision tower's tensors, if the model holds them.
            links_trunk: Take an unchanged trunk from the source's own files even if it is not quantised.
        """
        self.model = read_architecture(config, "the checkpoint's config")
        self.config = config
        self.origin = origin
        self.trained = trained_entries(self.model, origin, has_mtp, tower or {})  # read from the model's own weights
        self.prefix = export_prefix(config, origin, [*hugging_face_shapes(self.trained), *origin.others])
        # A quantisation config names modules, in patterns that can't be renamed with the tensors.
        keeps_names = self.prefix == origin.prefix
        can_pass_through = trunk_is_the_origins and has_mtp and keeps_names
        self.keeps_quantisation = origin.quantised and can_pass_through

        self.carried: dict[str, Weight] = {}  # the origin's tensors that the run didn't hold, such as the tower's
        self.untouched: dict[str, StoredTensor] = {}  # the origin's tensors that are copied byte for byte
        self.linked: list[dict[str, StoredTensor]] = []  # the origin's files that are hard-linked, or copied whole
        model_holds = {"mtp": has_mtp, "vision": bool(tower)}
        wanted = [name for name in origin.others if not model_holds[part_of(name)]]
        if self.keeps_quantisation or (links_trunk and can_pass_through):
            self.trained = {key: entry for key, entry in self.trained.items() if key.startswith(MTP_PREFIX)}
            all_but_the_head = origin.fingerprints.keys() - {"mtp"}
            self._pass_trunk_through(_origin_tensors(origin, all_but_the_head))
        elif wanted:
            parts = {part_of(name) for name in wanted}
            stored = _origin_tensors(origin, parts)
            weights = origin_weights(origin, stored, parts, config)
            self.carried = {exported_name(name): weights[name] for name in wanted}
        self.written = self._plan_written()

    def _plan_written(self) -> dict[str, Planned]:
        """Returns every tensor that isn't in a linked file."""
        written = {name: Planned(tensor.dtype, tensor.shape) for name, tensor in self.untouched.items()}
        shapes = hugging_face_shapes(self.trained)
        shapes |= {name: weight.shape for name, weight in self.carried.items()}
        for name, shape in shapes.items():
            dtype = "bfloat16" if self.keeps_quantisation else self.origin.other_dtypes.get(name, self.origin.dtype)
            written[name] = Planned(getattr(torch, dtype), shape)
        return written

    def final_name(self, name: str) -> str:
        """Returns the name that a planned tensor has in the export's files."""
        if name.startswith(self.origin.prefix) and part_of(name) == "trunk":
            return self.prefix + name.removeprefix(self.origin.prefix)
        return name

    def _pass_trunk_through(self, stored: dict[str, StoredTensor]) -> None:
        """Links each file that needs no change, and copies the tensors out of the others, leaving the MTP head."""
        by_file: dict[Path, dict[str, StoredTensor]] = {}
        for name, tensor in stored.items():
            by_file.setdefault(tensor.path, {})[name] = tensor
        for path, tensors in by_file.items():
            trunk = {exported_name(name): tensor for name, tensor in tensors.items() if not name.startswith(MTP_PREFIX)}
            if trunk.keys() == read_header(path).keys():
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
    workers: int = 1,
) -> None:
    """Fills `folder`, or does what its journal says that an interrupted export left undone.

    Args:
        plan: Where each tensor comes from.
        weights: The model's own tensors.
        dtype_of: Gives the dtype that `weights` holds a key in.
        side_files: The folder whose tokenizer and the like go with the model.
        folder: What `replacing` gave.
        progress: Makes the progress bar.
        workers: How many processes write. With more than one, `weights` must be readable in a fork.
    """
    journal = Journal(folder)
    finished = journal.finished_tasks()  # It looks at the files, so it comes before they are created.
    targets = _create_shards(plan, folder)
    tasks = split_into_tasks(_parts(plan, weights, dtype_of))
    remaining = [task for task in tasks if task.name not in finished]
    if len(remaining) < len(tasks):
        note(f"Resuming an interrupted export: {len(tasks) - len(remaining)} of its {len(tasks)} parts are written.")

    def run(task: Task) -> None:
        written_files = task.run(targets)
        journal.record(task.name, written_files)

    remaining_bytes = sum(task.num_bytes for task in remaining)
    # The workers are forked before the progress bar starts its thread.
    with running(remaining, run, workers) as ended, progress("Exporting", remaining_bytes) as advance:
        for task in ended:
            note_progress()
            advance(task.num_bytes)
    write_index(folder, {plan.final_name(name): target for name, target in targets.items()})
    _write_side_files(plan, side_files, targets, folder)


def _create_shards(plan: ExportPlan, folder: Path) -> dict[str, StoredTensor]:
    """Returns where each tensor goes. The linked files have the first numbers, and their tasks create them."""
    shards = split_into_shards(plan.written)
    count = len(plan.linked) + len(shards)
    targets: dict[str, StoredTensor] = {}
    for number, tensors in enumerate(plan.linked):
        path = folder / shard_name(number, count)
        for name, tensor in tensors.items():
            targets[name] = StoredTensor(path, tensor.start, tensor.dtype, tensor.shape)
    for number, shard in enumerate(shards, start=len(plan.linked)):
        named = {plan.final_name(name): tensor for name, tensor in shard.items()}
        created = create_shard(folder / shard_name(number, count), named)
        targets |= {name: created[plan.final_name(name)] for name in shard}
    return targets


def _parts(plan: ExportPlan, weights: Source, dtype_of: Callable[[str], torch.dtype]) -> Iterator[Part]:
    yield from trained_blocks(plan.trained.values(), weights, dtype_of)
    for name, weight in (plan.carried | plan.untouched).items():
        for box in Box.whole(weight.shape).blocks():
            num_bytes = box.size * plan.written[name].dtype.itemsize
            yield CarriedBlock(name, box, weight, plan.origin.folder, num_bytes)
    for tensors in plan.linked:
        first_name = next(iter(tensors))
        num_bytes = sum(tensor.num_bytes for tensor in tensors.values())
        yield LinkedFile(tensors[first_name].path, first_name, num_bytes)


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
