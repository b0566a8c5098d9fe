"""Reads ownership from an mcore-bridge config, and refuses what the plugin can't make right."""

import re
from typing import Any

from megatron.core import parallel_state

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout, Placement, StagePlan
from mcore_qwen35.layout.syntax import from_lists

# Each runs the model by another path than its forward, or sends the MTP head more than the hidden state.
_UNSUPPORTED = (
    "overlap_moe_expert_parallel_comm",
    "defer_embedding_wgrad_compute",
    "enable_hyper_connections",
    "hc_count",
)


def split_placement(config: Any) -> Placement | None:
    """Returns None where the final layer, the MTP head and the loss share a stage: mcore-bridge needs no help there."""
    parsed = config.pipeline_model_parallel_layout
    if parsed is None or not config.mtp_num_layers:
        return None
    # Megatron indexes its layout by pipeline rank and then by chunk.
    vp_size = len(parsed.layout[0])
    stages = []
    for vp_stage in range(vp_size):
        for chunks_of_rank in parsed.layout:
            stages.append([layer.name for layer in chunks_of_rank[vp_stage]])
    if "decoder" in stages[-1]:
        return None
    # Megatron writes an m for each MTP layer, and keeps them all on one stage.
    text = re.sub("m+", "m", from_lists(stages))
    layout = Layout.parse(text, config.pipeline_model_parallel_size)
    return Placement(layout, tied_embeddings=not config.untie_embeddings_and_output_weights)


def local_stage(placement: Placement, vp_stage: int | None) -> StagePlan:
    """Returns the stage of one of this rank's chunks."""
    pp_rank = parallel_state.get_pipeline_model_parallel_rank()
    return placement.stages_of(pp_rank)[vp_stage or 0]


def refusal(config: Any, problem: str) -> UserError:
    """Returns an error that names the config's layout."""
    return UserError(f'pipeline_model_parallel_layout "{config.pipeline_model_parallel_layout}": {problem}')


def check_supported(config: Any, placement: Placement) -> None:
    """Refuses the layouts and settings that a split model would train wrongly with."""
    layout = placement.layout
    if placement.has_head_behind_embedding:
        raise refusal(
            config,
            "m (mtp) is in a later chunk of the first pipeline rank, where Megatron can't keep its copy of the "
            "embedding equal to the original. Move m to another rank, for example by ending the layout with |mL.",
        )
    two_interleaved_ranks = layout.pp_size == 2 and layout.vp_size > 1
    if two_interleaved_ranks and (config.batch_p2p_comm or not config.overlap_p2p_comm):
        raise refusal(
            config,
            "on 2 interleaved pipeline ranks, Megatron swaps activations with gradients unless their transfers "
            "overlap. Set overlap_p2p_comm true, and leave batch_p2p_comm unset.",
        )
    if config.task_type != "causal_lm":
        raise refusal(config, f"task_type {config.task_type} trains no MTP head. Remove m and mtp_num_layers.")
    for option in _UNSUPPORTED:
        if getattr(config, option, None):
            raise refusal(config, f"{option} needs the final decoder layer, m and L on one stage, as in ...tmL.")
