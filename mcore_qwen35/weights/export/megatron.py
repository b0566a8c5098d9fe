"""Exports a checkpoint that Megatron-LM or verl wrote of our model."""

import hashlib
import re
from pathlib import Path

from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import EMBEDDING, OUTPUT, VALUE_HEAD
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture
from mcore_qwen35.model.architecture.trainable import TRUNK_PREFIXES, A
from mcore_qwen35.weights.checkpoint.chunks import ChunkedTensors, Index
from mcore_qwen35.weights.export.folder import IfTaken, Provenance, check_destination, replacing
from mcore_qwen35.weights.export.model import ExportPlan, Progress, write_model
from mcore_qwen35.weights.hf.folder import HuggingFaceWeights
from mcore_qwen35.weights.hf.origin import pretrained_origin, random_origin
from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.sources.checkpoints import Origin
from mcore_qwen35.weights.sources.models import ModelSource, copy_adapters_files

_METADATA = ".metadata"
_NEWEST = "latest_checkpointed_iteration.txt"  # Both hosts keep it beside their checkpoints.
_STEP_FOLDER = re.compile(r"(?:iter|global_step)_(\d+)")
# Where the model's shards are inside one step's folder: Megatron-LM's, and those of verl's SFT and PPO trainers.
_INNER_FOLDERS = (".", "model/dist_ckpt", "actor/model/dist_ckpt")


def find_shards(path: Path) -> Path:
    """Returns the folder with the model's shards. `path` is that, one step's folder, or the folder of all steps."""
    steps = [path]
    if (path / _NEWEST).is_file():
        newest = (path / _NEWEST).read_text().strip()
        steps = [path / f"iter_{newest:0>7}", path / f"global_step_{newest}", path / newest]
    for step in steps:
        for inner in _INNER_FOLDERS:
            if (step / inner / _METADATA).is_file():
                return (step / inner).resolve()
    raise UserError(f"{path} holds no checkpoint of Megatron-LM or verl in the torch_dist format.")


def _read_index(folder: Path) -> Index:
    """Lists the model's tensors. torch's metadata is a pickle, so the checkpoint must be one that the user trusts."""
    try:
        metadata = FileSystemReader(folder).read_metadata()
    except Exception as error:  # Unpickling raises exceptions of every kind.
        raise UserError(f"{folder / _METADATA} can't be read: {error}") from None
    index: Index = {}
    for key, tensor in metadata.state_dict_metadata.items():
        if not isinstance(tensor, TensorStorageMetadata) or not key.startswith(
            (*TRUNK_PREFIXES, MTP_PREFIX, VALUE_HEAD)
        ):
            continue
        chunks = []
        for chunk in tensor.chunks:
            stored = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            chunks.append([list(chunk.offsets), list(chunk.sizes), stored.relative_path, stored.offset, stored.length])
        dtype = str(tensor.properties.dtype).removeprefix("torch.")
        index[key] = {"shape": list(tensor.size), "dtype": dtype, "chunks": chunks}
    return index


def _origin(source: ModelSource, model: Architecture, dtype: str) -> Origin:
    if source.checkpoint:
        return source.checkpoint.manifest.origin
    if not source.has_weights:
        return random_origin(source.config, model, dtype)
    weights = HuggingFaceWeights(source.weights_folder(), source.config, model, False, source.adapter)
    return pretrained_origin(weights, model)


def _check_same_model(tensors: ChunkedTensors, plan: ExportPlan, source: ModelSource) -> None:
    advice = "Name the model that the run began from with --source."
    expected = {entry.key: list(entry.shape) for entry in plan.trained.values()}
    for key, stored in tensors.index.items():
        shape = stored["shape"]
        if key in (EMBEDDING, OUTPUT) and key in expected:
            shape = [min(shape[0], expected[key][0]), *shape[1:]]  # TP may have padded the vocabulary.
        if shape != expected.get(key) and "_extra_state" not in key:
            raise UserError(f"{tensors.folder} holds {key} as {shape}, which {source.name} doesn't. {advice}")
    for key in expected.keys() - tensors.index.keys():
        raise UserError(f"{tensors.folder} lacks {key}, which {source.name} has. {advice}")


def export_shards(
    folder: Path, source: ModelSource, destination: Path, progress: Progress, workers: int, if_taken: IfTaken
) -> None:
    """Writes the model as a Hugging Face folder.

    Args:
        folder: What `find_shards` returned.
        source: The model that the run began from. It gives the config, the tokenizer, and what the run didn't hold.
        destination: The export's folder.
        progress: Makes the progress bar.
        workers: The most processes that write.
        if_taken: What becomes of another run's export at `destination`, or a later step's.
    """
    tensors = ChunkedTensors(folder, _read_index(folder))
    if VALUE_HEAD in tensors.index or any(key.endswith(A) for key in tensors.index):
        raise UserError(f"{folder} holds a critic or LoRA adapters. To export those, add hf_model to save_contents.")
    if EMBEDDING not in tensors.index:
        raise UserError(f"{folder} holds no model that mcore-qwen35 built.")
    model = read_architecture(source.config, source.name)
    origin = _origin(source, model, tensors.index[EMBEDDING]["dtype"])
    has_mtp = any(key.startswith(MTP_PREFIX) for key in tensors.index)
    plan = ExportPlan(source.config, origin, has_mtp, trunk_is_the_origins=False)
    _check_same_model(tensors, plan, source)
    check_destination(destination, (folder, source.folder, origin.folder, source.adapter))
    with replacing(destination, _provenance(folder), if_taken) as partial:
        write_model(plan, tensors, tensors.dtype_of, source.folder, partial, progress, workers)
        if source.adapter:
            copy_adapters_files(source.adapter, partial)


def _provenance(folder: Path) -> Provenance:
    """Neither host gives a run an id, so each checkpoint counts as a run of its own."""
    steps = _STEP_FOLDER.findall(str(folder))
    digest = hashlib.sha256(f"{folder} {(folder / _METADATA).stat().st_mtime_ns}".encode()).hexdigest()
    return Provenance(int(steps[-1]) if steps else 0, digest, str(folder))
