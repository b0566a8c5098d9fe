"""Records how a model's first weights were spelt, so that an export can follow it."""

import hashlib
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.weights.hf.adapter import Adapter, adapter_tensors, plain_name
from mcore_qwen35.weights.hf.checksums import combined, share_of_checksums
from mcore_qwen35.weights.hf.folder import HEAD, VISION_PREFIXES, HuggingFaceWeights
from mcore_qwen35.weights.hf.quantised import Weight, open_weights
from mcore_qwen35.weights.hf.table import MTP_PREFIX, Naming, hugging_face_shapes, weight_table
from mcore_qwen35.weights.hf.tensor_files import StoredTensor, list_tensors
from mcore_qwen35.weights.sources.checkpoints import Origin

_FP32_IN_RELEASES = ("linear_attn.A_log", "linear_attn.norm.weight")  # but not in Qwen3-Next's
ADAPTER_PART = "adapter"  # among an origin's checksums
_SAMPLED_BYTES = 1024
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def naming_of(origin: Origin) -> Naming:
    return Naming(origin.prefix, frozenset(origin.fused_experts), origin.interleaved_gdn)


def _naming_fields(naming: Naming) -> dict[str, Any]:
    return {**vars(naming), "fused_experts": sorted(naming.fused_experts)}


def random_origin(config: dict[str, Any], model: Architecture, dtype: str, vision: bool = False) -> Origin:
    naming = Naming.of_config(config, model.num_layers, vision)
    names = hugging_face_shapes(weight_table(model, naming, mtp=False))
    wide = {name: "float32" for name in names if name.endswith(_FP32_IN_RELEASES) and not naming.interleaved_gdn}
    return Origin(**_naming_fields(naming), dtype=dtype, other_dtypes=wide)


def pretrained_origin(source: HuggingFaceWeights, model: Architecture) -> Origin:
    """A quantised tensor counts as bf16, which is what it is exported as."""
    plain = {name: weight for name, weight in source.unadapted.items() if isinstance(weight, StoredTensor)}
    dtypes = {
        name: str(plain[name].dtype).removeprefix("torch.") if name in plain else "bfloat16" for name in source.weights
    }
    usual = Counter(dtypes.values()).most_common(1)[0][0]
    return Origin(
        folder=source.folder.resolve(),
        fingerprints=fingerprints(source.stored),
        **_naming_fields(source.naming),
        dtype=usual,
        other_dtypes={name: dtype for name, dtype in dtypes.items() if dtype != usual},
        others=[name for name in source.weights if name.startswith((*VISION_PREFIXES, MTP_PREFIX))],
        head_is_stored=model.tie_word_embeddings and HEAD in source.weights,
        quantised=len(plain) < len(source.weights),
        adapter=source.adapter.folder.resolve() if source.adapter else None,
        adapter_fingerprints=adapter_fingerprints(source.adapter.folder if source.adapter else None),
    )


def part_of(name: str) -> str:
    return "mtp" if name.startswith(MTP_PREFIX) else "vision" if name.startswith(VISION_PREFIXES) else "trunk"


def origin_tensors(origin: Origin, parts: set[str], taker: str, remedy: str) -> dict[str, StoredTensor]:
    """Any model that has the same `parts` will do, as the release does for a fine-tune's vision tower."""
    assert origin.folder
    advice = f"{taker} takes the {' and '.join(sorted(parts))} tensors from the run's first source, {origin.folder}"
    if not any(origin.folder.glob("*.safetensors")):
        raise UserError(f"{advice}, which is gone. {remedy}")
    stored = list_tensors(origin.folder)
    for part in sorted(parts):
        tensors = tensors_of_part(stored, part)
        if fingerprints(tensors).get(part) != origin.fingerprints.get(part) or not _has_bytes(origin, part, tensors):
            raise UserError(f"{advice}, which now holds others. {remedy}")
    return stored


def tensors_of_part(stored: dict[str, StoredTensor], part: str) -> dict[str, StoredTensor]:
    return {name: tensor for name, tensor in stored.items() if part_of(name) == part}


def _has_bytes(origin: Origin, part: str, tensors: dict[str, StoredTensor]) -> bool:
    """A run that f7c981d or an earlier release began has no checksums."""
    return part not in origin.checksums or combined(share_of_checksums(tensors)) == origin.checksums[part]


def origin_weights(
    origin: Origin, stored: dict[str, StoredTensor], parts: set[str], config: dict[str, Any]
) -> dict[str, Weight]:
    """Returns the weights in what `origin_tensors` gave. Those of `parts` have the origin's adapter in them."""
    weights = open_weights(stored, config.get("quantization_config") or {})
    if not (origin.adapter and (adapted := sorted(parts & origin.adapter_fingerprints.keys()))):
        return weights
    is_there = origin.adapter.is_dir() and adapter_fingerprints(origin.adapter) == origin.adapter_fingerprints
    if not (is_there and _has_bytes(origin, ADAPTER_PART, adapter_tensors(origin.adapter))):
        raise UserError(f"The {adapted[0]} tensors need the adapter that was in {origin.adapter}. Put it back.")
    return Adapter(origin.adapter, weights).merged()


def adapter_fingerprints(folder: Path | None) -> dict[str, str]:
    return fingerprints({plain_name(name): held for name, held in adapter_tensors(folder).items()}) if folder else {}


def fingerprints(stored: dict[str, StoredTensor]) -> dict[str, str]:
    """Digests each part's names, dtypes and shapes, and each tensor's first bytes (of separate experts, the first's).

    They tell models apart however they are sharded. Checkpoints hold them, so the recipe is part of the format.
    """
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    for name, tensor in sorted(stored.items()):
        digest = digests[part_of(name)]
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        if not _LATER_EXPERT.search(name):
            digest.update(tensor.read_bytes(0, min(_SAMPLED_BYTES, tensor.num_bytes)).numpy().tobytes())
    return {part: digest.hexdigest() for part, digest in digests.items()}
