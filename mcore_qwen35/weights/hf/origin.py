"""Records a model's origin (its first source's tensor names, dtypes and fingerprints), and finds that source again."""

import hashlib
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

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
_SAMPLED_VOCABULARY_BYTES = 2**24
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def naming_of(origin: Origin) -> Naming:
    return Naming(origin.prefix, frozenset(origin.fused_experts), origin.interleaved_gdn)


def _naming_fields(naming: Naming) -> dict[str, Any]:
    return {**vars(naming), "fused_experts": sorted(naming.fused_experts)}


def random_origin(config: dict[str, Any], model: Architecture, dtype: str, vision: bool = False) -> Origin:
    """Describes random weights. They are exported with the tensor names and dtypes of a release."""
    naming = Naming.of_config(config, model.num_layers, vision)
    names = hugging_face_shapes(weight_table(model, naming, mtp=False))
    in_fp32 = {name: "float32" for name in names if name.endswith(_FP32_IN_RELEASES) and not naming.interleaved_gdn}
    return Origin(**_naming_fields(naming), dtype=dtype, other_dtypes=in_fp32)


def pretrained_origin(source: HuggingFaceWeights, model: Architecture) -> Origin:
    """Describes a Hugging Face folder. A quantised tensor counts as bf16, which is what it is exported as."""
    plain = {name: weight for name, weight in source.unadapted.items() if isinstance(weight, StoredTensor)}
    dtypes = {}
    for name in source.weights:
        dtype = plain[name].dtype if name in plain else torch.bfloat16
        dtypes[name] = str(dtype).removeprefix("torch.")
    usual, _ = Counter(dtypes.values()).most_common(1)[0]
    adapter = source.adapter.folder if source.adapter else None
    return Origin(
        folder=source.folder.resolve(),
        fingerprints=fingerprints(source.stored),
        ends_fingerprint=ends_fingerprint(source.stored),
        **_naming_fields(source.naming),
        dtype=usual,
        other_dtypes={name: dtype for name, dtype in dtypes.items() if dtype != usual},
        others=[name for name in source.weights if name.startswith((*VISION_PREFIXES, MTP_PREFIX))],
        head_is_stored=model.tie_word_embeddings and HEAD in source.weights,
        quantised=len(plain) < len(source.weights),
        adapter=adapter.resolve() if adapter else None,
        adapter_fingerprints=adapter_fingerprints(adapter),
    )


def part_of(name: str) -> str:
    """Returns the part of the model that a Hugging Face tensor belongs to."""
    if name.startswith(MTP_PREFIX):
        return "mtp"
    if name.startswith(VISION_PREFIXES):
        return "vision"
    return "trunk"


def origin_tensors(origin: Origin, parts: set[str], taker: str, remedy: str) -> dict[str, StoredTensor]:
    """Lists the origin's tensors again, and checks that some of its parts are unchanged.

    Any model that has those parts will do, as a release does for its fine-tune's vision tower.

    Args:
        origin: The run's first source.
        parts: Those to check, as `part_of` names them.
        taker: What needs the tensors, as the subject of an error's message.
        remedy: The sentence that ends that message.
    """
    assert origin.folder
    advice = f"{taker} takes the {' and '.join(sorted(parts))} tensors from the run's first source, {origin.folder}"
    if not any(origin.folder.glob("*.safetensors")):
        raise UserError(f"{advice}, which is gone. {remedy}")
    stored = list_tensors(origin.folder)
    for part in sorted(parts):
        tensors = tensors_of_part(stored, part)
        has_fingerprint = fingerprints(tensors).get(part) == origin.fingerprints.get(part)
        if not has_fingerprint or not _checksum_matches(origin, part, tensors):
            raise UserError(f"{advice}, which now holds others. {remedy}")
    return stored


def tensors_of_part(stored: dict[str, StoredTensor], part: str) -> dict[str, StoredTensor]:
    return {name: tensor for name, tensor in stored.items() if part_of(name) == part}


def _checksum_matches(origin: Origin, part: str, tensors: dict[str, StoredTensor]) -> bool:
    """A run that f7c981d or an earlier release began has no checksums."""
    if part not in origin.checksums:
        return True
    return combined(share_of_checksums(tensors)) == origin.checksums[part]


def origin_weights(
    origin: Origin, stored: dict[str, StoredTensor], parts: set[str], config: dict[str, Any]
) -> dict[str, Weight]:
    """Returns the weights in what `origin_tensors` gave. Those of `parts` have the origin's adapter in them."""
    weights = open_weights(stored, config.get("quantization_config") or {})
    adapted = sorted(parts & origin.adapter_fingerprints.keys())
    if not origin.adapter or not adapted:
        return weights
    is_there = origin.adapter.is_dir() and adapter_fingerprints(origin.adapter) == origin.adapter_fingerprints
    if not is_there or not _checksum_matches(origin, ADAPTER_PART, adapter_tensors(origin.adapter)):
        raise UserError(f"The {adapted[0]} tensors need the adapter that was in {origin.adapter}. Put it back.")
    return Adapter(origin.adapter, weights).merged()


def adapter_fingerprints(folder: Path | None) -> dict[str, str]:
    """Returns the fingerprints of the PEFT adapter in `folder`, if there is one."""
    if not folder:
        return {}
    return fingerprints({plain_name(name): tensor for name, tensor in adapter_tensors(folder).items()})


def fingerprints(stored: dict[str, StoredTensor]) -> dict[str, str]:
    """Digests each part's names, dtypes and shapes, and each tensor's first bytes (of separate experts, the first's).

    They tell models apart however they are sharded. Checkpoints hold them, so the recipe is part of the format.
    """
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    for name, tensor in sorted(stored.items()):
        digest = digests[part_of(name)]
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        if not _LATER_EXPERT.search(name):
            sample = tensor.read_bytes(0, min(_SAMPLED_BYTES, tensor.num_bytes))
            digest.update(sample.numpy().tobytes())
    return {part: digest.hexdigest() for part, digest in digests.items()}


def ends_fingerprint(stored: dict[str, StoredTensor]) -> str:
    """Digests each tensor's last bytes, and many rows at the end of the vocabulary, where added tokens are trained."""
    digest = hashlib.sha256()
    for name, tensor in sorted(stored.items()):
        if _LATER_EXPERT.search(name):
            continue
        spans_vocabulary = name.endswith((HEAD, "embed_tokens.weight"))
        count = min(_SAMPLED_VOCABULARY_BYTES if spans_vocabulary else _SAMPLED_BYTES, tensor.num_bytes)
        digest.update(tensor.read_bytes(tensor.num_bytes - count, count).numpy().tobytes())
    return digest.hexdigest()
