"""Tells one trunk from another, and finds the decoder layers of a checkpoint that holds none.

A run on stored hidden states never reads them. Its checkpoints name the model that has them.
"""

import hashlib
from pathlib import Path

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.hf.origin import adapter_fingerprints, ends_fingerprint, fingerprints, tensors_of_part
from mcore_qwen35.weights.hf.tensor_files import list_tensors
from mcore_qwen35.weights.sources.adapters import read_adapter_config
from mcore_qwen35.weights.sources.checkpoints import MANIFEST, AbsentTrunk, Checkpoint, Origin, open_checkpoint

DECODER_PREFIX = "decoder."  # of the keys of the decoder layers and the final norm


def trunk_fingerprint(origin: Origin) -> str:
    """Digests both ends of the trunk's tensors, and its adapter. The MTP head and vision tower play no part."""
    assert origin.folder
    trunk = tensors_of_part(list_tensors(origin.folder), "trunk")
    parts = [fingerprints(trunk).get("trunk", ""), ends_fingerprint(trunk)]
    if origin.adapter:
        config = read_adapter_config(origin.adapter)
        parts.append(adapter_fingerprints(origin.adapter).get("trunk", ""))
        parts.append(config.model_dump_json(include={"r", "lora_alpha", "use_rslora", "alpha_pattern"}))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def trunk_of(checkpoint: Checkpoint | None, origin: Origin) -> AbsentTrunk:
    """Describes the trunk of a model: that of `checkpoint`, or with None, that of the Hugging Face folder `origin`."""
    if not checkpoint:
        return AbsentTrunk(fingerprint=trunk_fingerprint(origin))
    if checkpoint.manifest.trunk:
        return checkpoint.manifest.trunk
    return AbsentTrunk(fingerprint=checkpoint.manifest.id, checkpoint=checkpoint.folder.resolve())


def require_trunk_in_origin(trunk: AbsentTrunk, origin: Origin) -> None:
    """Refuses an origin that no longer holds the trunk."""
    assert origin.folder
    place = f"{origin.folder} with the adapter in {origin.adapter}" if origin.adapter else str(origin.folder)
    adapter_is_gone = origin.adapter and not origin.adapter.is_dir()
    if adapter_is_gone or not any(origin.folder.glob("*.safetensors")):
        raise _lost(place, "is gone")
    if trunk_fingerprint(origin) != trunk.fingerprint:
        raise _lost(place, "now holds another model")


def checkpoint_with_trunk(trunk: AbsentTrunk, moved_to: Path | None) -> Checkpoint:
    """Opens the checkpoint that holds the trunk."""
    folder = moved_to or trunk.checkpoint
    assert folder
    if not (folder / MANIFEST).exists():
        raise _lost(str(folder), "is gone")
    checkpoint = open_checkpoint(folder)
    if checkpoint.manifest.id != trunk.fingerprint:
        raise _lost(str(folder), "now holds another model")
    return checkpoint


def _lost(place: str, problem: str) -> UserError:
    return UserError(
        f"The checkpoint was trained from stored hidden states, so its decoder layers are those of {place}, which "
        f"{problem}. Put that model back. If it has moved, name it with `export --source`."
    )
