"""A data-parallel rank's micro-batches of one global batch."""

import torch

from mcore_qwen35.config.run import Run
from mcore_qwen35.data.datasets import Sequences
from mcore_qwen35.model.dflash_blocks import with_blocks
from mcore_qwen35.model.image_inputs import with_images
from mcore_qwen35.model.inputs import Inputs, make_inputs
from mcore_qwen35.runtime.groups import Groups


def microbatches_of(
    run: Run, samples: Sequences, first: int, repeat: bool, groups: Groups, device: torch.device
) -> list[Inputs]:
    """Consecutive samples share a micro-batch at any DP, so the router loss doesn't depend on DP."""
    sizes, packed, steps = run.sizes, run.config.data.packing, run.config.mtp.num_steps
    has_tower = any(plan.has_vision for plan in run.placement.stages_of(groups.pp_rank))
    microbatches = []
    for start in range(first, first + sizes.global_batch, sizes.micro_batch)[groups.dp_rank :: sizes.dp]:
        batch = samples.batch(range(start, start + sizes.micro_batch), repeat)
        tokens, labels = torch.from_numpy(batch.tokens), torch.from_numpy(batch.labels)
        inputs = make_inputs(tokens, labels, batch.lengths, packed, sizes, groups.megatron, device, steps)
        assert run.vision or not any(batch.images), "the run was resolved without its data's images"
        if run.vision:
            inputs = with_images(inputs, batch.images, batch.lengths, run, groups.megatron, has_tower)
        if run.dflash:
            inputs = with_blocks(inputs, tokens, labels, batch.lengths, start, run, groups.megatron)
        microbatches.append(inputs)
    return microbatches
