"""The 397B's jobs that the benchmarks report on and the tests hold to their figures."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import yaml

from harness.processes import run_process
from harness.scenarios import make_run, merged, parallel
from harness.stock_rehearsal import rehearse_stock
from mcore_qwen35.layout import Layout
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction
from mcore_qwen35.planner.search import Candidates, Chains, Search

CONFIGS = Path(__file__).parent.parent / "configs"
# Megatron overlaps no packed sequences with MTP, and our head would be spared the tokens that have no loss.
_UNPACKED = {"data": {"packing": False}}
_ANY_MEMORY_AND_EVEN_ROUTING = ("cluster.memory_limit_gib=10000", "cluster.expert_imbalance=1")
_NO_OVERLAP = {"megatron": {"overlap_moe_expert_parallel_comm": False, "delay_wgrad_compute": False}}
_COUNTED_LAYOUT = "Et*3|(t*4|)*6t*3|t*4|t*3|t*4|(t*5|)*3t*4|mL"  # Its rank 6 has eight layers and nothing else.


def _laid_out(document: dict[str, Any], layout: object) -> dict[str, Any]:
    return merged(document, {"parallel": {"pipeline_model_parallel_layout": str(layout)}})


def _recomputing_nothing(document: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in document["megatron"].items() if not key.startswith("recompute_")}
    return document | {"megatron": kept}


def jobs(microbatches: int = 64) -> dict[str, tuple[dict[str, Any], int]]:
    """Returns each job and its pipeline rank. Only a layout that isn't interleaved gives `mL` a rank to itself."""
    fast, plain = (yaml.safe_load((CONFIGS / f"397b-pp8{name}.yaml").read_text()) for name in ("-interleaved", ""))
    fast = _recomputing_nothing(_laid_out(fast, _COUNTED_LAYOUT))
    fast = merged(fast, _UNPACKED, {"train": {"global_batch_size": 16 * microbatches}})
    layout = {"pipeline_model_parallel_layout": plain["parallel"]["pipeline_model_parallel_layout"]}
    return {"decoder": (fast, 6), "mL": (merged(fast, _NO_OVERLAP, {"parallel": layout}), 7)}


def decoder_ranks(microbatches: int = 64) -> dict[str, tuple[dict[str, Any], int]]:
    """Returns a rank of eight decoder layers for each model, unpacked and packed. The 35B has NVIDIA's TP1 and EP8."""
    large, large_rank = jobs(microbatches)["decoder"]
    small = {
        "model": {"path": "qwen3.5-35b-a3b", "init": "random"},
        "data": {"seq_length": 4096},
        "train": {"global_batch_size": 8 * microbatches},
        "megatron": {"moe_token_dispatcher_type": "flex", "moe_router_fusion": True},
    }
    small = merged(small, _UNPACKED, parallel("Et*8|t*8|t*8|t*8|t*8mL", ep=8, world=40))
    packed = {"data": {"packing": True}}
    return {
        "397B": (large, large_rank),
        "397B, packed": (merged(large, packed, _NO_OVERLAP), large_rank),
        "35B": (small, 3),
        "35B, packed": (merged(small, packed), 3),
    }


def both_sides(document: dict[str, Any], pipeline_rank: int) -> tuple[dict[str, Any], dict[str, Any]]:
    return rehearse_ours(document, [pipeline_rank])[0], rehearse_stock(document, pipeline_rank)


def rehearse_ours(document: dict[str, Any], pipeline_ranks: list[int]) -> list[dict[str, Any]]:
    """Returns those ranks' entries of `check --rehearse --json`."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "run.yaml").write_text(yaml.safe_dump(document))
        options = "--rehearse", "--json", "--pipeline-ranks", ",".join(map(str, pipeline_ranks))
        output, _ = run_process("-m", "mcore_qwen35", "check", path, *options, *_ANY_MEMORY_AND_EVEN_ROUTING)
    return [json.loads(output)["ranks"][rank] for rank in pipeline_ranks]


def best_with_layers_on_the_last_stage(planner: Planner, vps: list[int]) -> Prediction:
    """Returns the best layout that a search finds that ends in `tmL`. Other bridges train no others."""
    found = []
    for vp in vps:
        candidates = Candidates(planner.pricing, vp, planner.run.sizes.pp * vp - 1, "last")
        search = Search(candidates, Chains(candidates.schedule), planner.limit, "shared")
        best = (search.fastest(math.inf) if search.fits else None) or search.leanest
        found.append(planner.predict(candidates.placement(best.row).layout, "last"))
    return planner.best_of(found)


def modelled_steps() -> dict[str, Prediction]:
    fast, plain = (yaml.safe_load((CONFIGS / f"397b-pp8{name}.yaml").read_text()) for name in ("-interleaved", ""))
    costs_of = costs_for_any_sizes(None, None, Rows())

    def planner_of(document: dict[str, Any]) -> Planner:
        run = make_run(document)
        return Planner(run, costs_of(run))

    recipe = _recomputing_nothing(_laid_out(fast, Layout.even(60, 8, True, 4)))
    with_alltoall = merged(fast, {"megatron": {"moe_token_dispatcher_type": "alltoall"}})
    return {
        "`397b-pp8-interleaved.yaml`": planner_of(fast).as_written,
        "The same, in the best layout found that ends in `tmL` and fits": best_with_layers_on_the_last_stage(
            planner_of(fast), [2, 3, 4]
        ),
        "The same, in a layout that ends in `tmL` and doesn't fit": planner_of(
            _laid_out(fast, "Et*3|(t*4|)*14tmL")
        ).as_written,
        "The same, without the experts' overlap": planner_of(merged(fast, _NO_OVERLAP)).as_written,
        "The same, with `alltoall`": planner_of(with_alltoall).as_written,
        "NVIDIA's recipe: VP4, split evenly, with nothing recomputed": planner_of(recipe).as_written,
        "EP8 and full recomputation, at VP2": planner_of(_laid_out(plain, "E(t*4|)*15mL")).as_written,
    }
