"""The model FLOPs of a training step, as MFU counts them: GEMMs, without padding or recomputation."""

from collections.abc import Sequence

from mcore_qwen35.bridge.description import ModelDescription
from mcore_qwen35.model.architecture.shapes import (
    MIXERS,
    MTP_BLOCKS,
    Block,
    linears,
    mixing_flops,
    projection_flops,
    weight_flops,
)
from mcore_qwen35.model.drafters.protocol import StandaloneDrafter


def step_flops(model: ModelDescription, sequences: int, tokens: int, context: float, targets: Sequence[int]) -> float:
    """Returns the FLOPs of one global batch. A vision tower is left out.

    Args:
        context: The length of the mean token's document.
        targets: How many targets the LM loss has, and then each draft step.
    """
    trunk: list[Block] = []
    if model.placement.layout.has_trunk:
        for kind in model.architecture.layer_types:
            trunk += [MIXERS[kind], "mlp"]
    trunk_has_backward = not model.placement.frozen_trunk
    flops = tokens * sum(_block_flops(model, block, context, "decoder.", trunk_has_backward) for block in trunk)
    if isinstance(model.drafter, StandaloneDrafter):
        flops += 3 * model.drafter.work(sequences, tokens, targets[1]).flops
    elif model.drafter:
        head_flops = sum(_block_flops(model, block, context, "mtp.", has_backward=True) for block in MTP_BLOCKS)
        flops += tokens * model.drafter.num_steps * head_flops
    return flops + _lm_head_gemms(model, targets) * projection_flops(model.architecture)


def _lm_head_gemms(model: ModelDescription, targets: Sequence[int]) -> int:
    """Returns how many times one row is multiplied by the LM head, over all losses and passes."""
    lm_head_is_trainable = model.trainable.language_model == "full"
    lm_targets = targets[0]
    gemms = lm_targets  # forward
    if not model.placement.frozen_trunk:
        gemms += lm_targets  # dgrad
    if lm_head_is_trainable:
        gemms += lm_targets  # wgrad
    if model.drafter:
        draft_targets = sum(targets[1:])
        gemms += 2 * draft_targets  # forward and dgrad
        if lm_head_is_trainable and not model.drafter.detach:
            gemms += draft_targets  # wgrad
        if model.drafter.loss != "cross_entropy":
            gemms += draft_targets  # the teacher's logits
    return gemms


def _block_flops(model: ModelDescription, block: Block, context: float, prefix: str, has_backward: bool) -> float:
    """Returns the FLOPs of one token in a mixer or an MLP, whose parameters' names begin with `prefix`."""
    mode = model.trainable.mode_of(prefix)
    weight_passes = 1  # forward
    if has_backward:
        weight_passes += 1  # dgrad
    if mode == "full":
        weight_passes += 1  # wgrad
    # Token mixing and adapters take a gradient for both of their operands.
    other_passes = 3 if has_backward else 1
    adapters = _adapter_flops(model, block) if mode == "lora" else 0
    mixing = mixing_flops(model.architecture, block, round(context))
    return weight_flops(model.architecture, block) * weight_passes + (mixing + adapters) * other_passes


def _adapter_flops(model: ModelDescription, block: Block) -> int:
    experts = model.architecture.experts
    active_experts = experts.num_experts_per_tok if experts else 0
    flops = 0
    for linear in linears(model.architecture, block):
        if linear.target in model.lora.targets:
            copies = active_experts if linear.target == "experts" else 1
            flops += 2 * model.lora.rank * linear.projections * (linear.inputs + linear.outputs) * copies
    return flops
