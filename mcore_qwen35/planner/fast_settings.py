"""Chooses among Megatron's fast settings that help some jobs and slow others, for a job that is already planned.

They are offered beside the plan and not in it, since each needs a package or a release that the cluster may lack.
"""

from collections.abc import Iterator
from typing import NamedTuple

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.refused import DEEP_EP_RANKS
from mcore_qwen35.planner.choices import Changes, left_open
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.remedies import CostsOf
from mcore_qwen35.trainer.config.cuda_graphs import conflict_with_graphs

_WORTH_IT = 0.9  # of the step without the setting. A smaller gain is within the model's errors.


class FastSettings(NamedTuple):
    changes: Changes
    needs: list[str]
    prediction: Prediction


def choose_fast_settings(planner: Planner, best: Prediction, costs_of: CostsOf) -> FastSettings | None:
    """Tries each setting in turn on the job's own layout, and keeps those that gain and still fit."""
    if planner.pricing.costs.source != "estimated" or planner.run.config.model.dtype != "bfloat16":
        return None
    chosen = FastSettings({}, [], best)
    placement = best.placement
    for setting, needs in _candidates(planner, best):
        changes = chosen.changes | left_open(planner.run.config, setting)
        if changes == chosen.changes:
            continue
        try:
            run = planner.run.varied(changes)
            prediction = Planner(run, costs_of(run)).predict(placement.layout, placement.mtp_loss_stage)
        except UserError:
            continue
        if planner.fits(prediction) and prediction.step_seconds < _WORTH_IT * chosen.prediction.step_seconds:
            chosen = FastSettings(changes, [*chosen.needs, needs], prediction)
    return chosen if chosen.changes else None


def _candidates(planner: Planner, best: Prediction) -> Iterator[tuple[Changes, str]]:
    """Yields the settings that this job can take, each with what it needs."""
    run = planner.run
    sizes = run.sizes
    options = planner.pricing.options
    if run.config.megatron.get("deterministic_mode"):
        return
    if run.architecture.experts and sizes.ep * sizes.etp in DEEP_EP_RANKS:
        yield {"megatron.moe_token_dispatcher_type": "flex"}, "DeepEP"

    # The others work on whole layers that train, with nothing else running or repeating their parts.
    is_plain = not (
        options.recompute_granularity == "full"
        or {"moe", "shared_experts"}.intersection(options.selectively_recomputed)
        or options.offloaded_modules
        or run.config.megatron.get("moe_shared_expert_overlap")
        or run.config.train.trainable.language_model != "full"
        or run.config.model.backend == "torch"
        or run.vision
    )
    if not is_plain:
        return
    modules = ["attn", "moe_router"] if run.architecture.experts else ["attn"]
    if not conflict_with_graphs(modules, run.config.megatron, run.description, sizes.micro_batch):
        graphs = {"megatron.cuda_graph_impl": "transformer_engine", "megatron.cuda_graph_modules": modules}
        packages = "megatron-core 0.18, flash-linear-attention" if run.config.data.packing else "megatron-core 0.18"
        yield graphs, f"{packages} and room for the graphs' memory"
    if sizes.ep > 1 and (sizes.pp == 1 or best.schedule.vp > 1):
        yield {"megatron.overlap_moe_expert_parallel_comm": True}, "megatron-core 0.19.2"
