"""The model FLOPs of a training step, as MFU counts them: matrix products, without padding or recomputation."""

from collections.abc import Sequence

from mcore_qwen35.model.architecture.shapes import (
    MIXERS,
    MTP_BLOCKS,
    Block,
    linears,
    mixing_flops,
    projection_flops,
    weight_flops,
)
from mcore_qwen35.trainer.config.run import Run


def step_flops(run: Run, sequences: int, tokens: int, context: float, targets: Sequence[int]) -> float:
    """`context` is the length of the mean token's document. `targets` are the LM loss's, then each draft step's.

    A vision tower is left out.
    """
    model, trainable, drafter = run.architecture, run.config.train.trainable, run.drafter
    learns, lm_head_is_trainable = not run.placement.frozen_trunk, trainable.language_model == "full"
    trunk: list[Block] = [*(MIXERS[kind] for kind in model.layer_types), *["mlp"] * model.num_layers]  # type: ignore[list-item]
    flops = tokens * sum(_block_flops(run, block, context, "decoder.", learns) for block in trunk)
    products = targets[0] * (1 + learns + lm_head_is_trainable)
    if run.standalone:
        flops += 3 * run.standalone.work(sequences, tokens, targets[1]).flops
    elif drafter:
        flops += (
            tokens * drafter.num_steps * sum(_block_flops(run, block, context, "mtp.", True) for block in MTP_BLOCKS)
        )
    if drafter:
        products += sum(targets[1:]) * (
            2 + (lm_head_is_trainable and not drafter.detach) + (drafter.loss != "cross_entropy")
        )
    return flops + products * projection_flops(model)


def _block_flops(run: Run, block: Block, context: float, prefix: str, has_backward: bool) -> float:
    model, lora, mode = run.architecture, run.config.lora, run.config.train.trainable.mode_of(prefix)
    active = model.experts.num_experts_per_tok if model.experts else 0
    adapters = sum(
        2 * lora.rank * each.projections * (each.inputs + each.outputs) * (active if each.target == "experts" else 1)
        for each in linears(model, block)
        if mode == "lora" and each.target in lora.targets
    )
    weights = weight_flops(model, block) * (1 + has_backward + (mode == "full"))
    return weights + (mixing_flops(model, block, round(context)) + adapters) * (1 + 2 * has_backward)
