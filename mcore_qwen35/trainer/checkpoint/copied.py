"""Checksums of what a run's export will copy from its source, taken as the run begins."""

import torch.distributed as dist

from mcore_qwen35.bridge.description import ModelDescription
from mcore_qwen35.trainer.groups import gathered
from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier
from mcore_qwen35.weights.hf.adapter import adapter_tensors
from mcore_qwen35.weights.hf.checksums import combined, share_of_checksums
from mcore_qwen35.weights.hf.origin import ADAPTER_PART, tensors_of_part
from mcore_qwen35.weights.hf.tensor_files import list_tensors
from mcore_qwen35.weights.sources.checkpoints import Origin


def checksums_of_copied_parts(
    origin: Origin, model: ModelDescription, train_iters: int, group: dist.ProcessGroup, barrier: ProgressBarrier
) -> dict[str, str]:
    """Returns a checksum for each part. All ranks call it, and read each part once between them."""
    assert origin.folder
    stored = list_tensors(origin.folder)
    parts = {part: tensors_of_part(stored, part) for part in sorted(_copied_parts(origin, model, train_iters))}
    if parts and origin.adapter:
        parts[ADAPTER_PART] = adapter_tensors(origin.adapter)
    with barrier.after(f"Taking checksums of {origin.folder}"):
        own = {part: share_of_checksums(tensors, group.rank(), group.size()) for part, tensors in parts.items()}
    by_rank = gathered(own, group)
    checksums = {}
    for part in parts:
        by_tensor = {name: crcs for share in by_rank for name, crcs in share[part].items()}
        checksums[part] = combined(by_tensor)
    return checksums


def _copied_parts(origin: Origin, model: ModelDescription, train_iters: int) -> set[str]:
    parts = set()
    if not model.vision:
        parts.add("vision")
    if not model.placement.has_mtp:
        parts.add("mtp")
    # An export keeps a quantised trunk that no run has changed. A run of no iterations may be branched from.
    # A run on stored hidden states doesn't read the trunk, and has only its fingerprint.
    keeps_trunk = origin.quantised and model.placement.has_mtp and (model.placement.frozen_trunk or not train_iters)
    if keeps_trunk and model.placement.layout.has_trunk:
        parts |= {"trunk", "vision"}
    return parts & origin.fingerprints.keys()
