"""The vision tower and the DFlash drafter, which each TP rank holds whole. Only their state is exact."""

from mcore_qwen35.config.run import Run
from mcore_qwen35.config.vision import Vision
from mcore_qwen35.errors import UserError
from mcore_qwen35.planning.costs import Cost, Costs
from mcore_qwen35.planning.shapes import projection_flops

_TOWER_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_position_embeddings": 2304}


def tower_size(vision: Vision) -> int:
    """Its parameters. Every linear layer and norm has a bias."""
    sizes = {name: vision.config.get(name, default) for name, default in _TOWER_DEFAULTS.items()}
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 0:
            raise UserError(f"The model's vision_config: {name} is {size!r}; it must be a whole number.")
    depth, hidden, inner, positions = sizes.values()
    patch, merged = 3 * vision.temporal_patch_size * vision.patch_size**2, hidden * vision.spatial_merge_size**2
    block = 4 * hidden + 4 * (hidden + 1) * hidden + (hidden + 1) * inner + (inner + 1) * hidden
    merger = 2 * hidden + (merged + 1) * (merged + vision.out_hidden_size)
    return (patch + 1 + positions) * hidden + depth * block + merger


def drafter_cost(run: Run, costs: Costs) -> Cost:
    """With its loss, from the FLOPs of its weights at the rate of the frozen model's own projection."""
    work, drafter, lm_loss = costs.work, run.dflash, costs.parts["lm_loss"]
    assert drafter
    projected = work.tokens * work.rows.supervised
    seconds_a_flop = lm_loss.forward / (projected / work.tp * projection_flops(work.model))
    rows = drafter.block_size * min(projected, run.config.dflash.num_anchors * work.micro_batch / work.cp)
    own_rows, reading = rows * work.own_tokens / work.tokens, len(drafter.target_layer_ids) * drafter.hidden_size**2
    forward = 2 * (reading * work.own_tokens + (drafter.size - reading) * own_rows) * seconds_a_flop
    loss = (2 + (run.config.dflash.loss == "kl")) * lm_loss.forward * rows / projected
    widths = drafter.num_hidden_layers * (4 * drafter.intermediate_size + 16 * drafter.hidden_size)
    kept = own_rows * widths * work.itemsize + 2 * len(drafter.target_layer_ids) * work.state_bytes
    return Cost(forward, 2 * forward + loss, kept, lm_loss.workspace)
