"""Checksums of what a run's export will copy from its source, taken as the run begins."""

import torch.distributed as dist

from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.groups import gathered
from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier
from mcore_qwen35.weights.hf.adapter import adapter_tensors
from mcore_qwen35.weights.hf.checksums import combined, share_of_checksums
from mcore_qwen35.weights.hf.origin import ADAPTER_PART, tensors_of_part
from mcore_qwen35.weights.hf.tensor_files import list_tensors
from mcore_qwen35.weights.sources.checkpoints import Origin


def checksums_of_copied_parts(
    run: Run, origin: Origin, group: dist.ProcessGroup, barrier: ProgressBarrier
) -> dict[str, str]:
    """All ranks call it, and read each part once between them."""
    assert origin.folder
    stored = list_tensors(origin.folder)
    parts = {part: tensors_of_part(stored, part) for part in sorted(_copied_parts(run, origin))}
    if parts and origin.adapter:
        parts[ADAPTER_PART] = adapter_tensors(origin.adapter)
    with barrier.after(f"Taking checksums of {origin.folder}"):
        own = {part: share_of_checksums(tensors, group.rank(), group.size()) for part, tensors in parts.items()}
    by_rank = gathered(own, group)
    return {part: combined({name: crcs for each in by_rank for name, crcs in each[part].items()}) for part in parts}


def _copied_parts(run: Run, origin: Origin) -> set[str]:
    parts = set()
    if not run.vision:
        parts.add("vision")
    if not run.placement.has_mtp:
        parts.add("mtp")
    # An export keeps a quantised trunk that no run has changed. A run of no iterations may be branched from.
    if origin.quantised and run.placement.has_mtp and (run.placement.frozen_trunk or not run.train_iters):
        parts |= {"trunk", "vision"}
    return parts & origin.fingerprints.keys()
