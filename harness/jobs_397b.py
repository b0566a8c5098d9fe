"""The 397B's jobs that the benchmarks report on and the tests hold to their figures."""

import json
import tempfile
from pathlib import Path
from typing import Any

import yaml

from harness.processes import run_process
from harness.scenarios import make_run, merged
from harness.stock_rehearsal import rehearse_stock
from mcore_qwen35.layout import Layout
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction

CONFIGS = Path(__file__).parent.parent / "configs"
# Megatron overlaps no packed sequences with MTP, and our head would be spared the tokens that have no loss.
_UNPACKED = {"data": {"packing": False}}
_NO_OVERLAP = {"megatron": {"overlap_moe_expert_parallel_comm": False, "delay_wgrad_compute": False}}


def jobs(microbatches: int = 64) -> dict[str, tuple[dict[str, Any], int]]:
    """Returns each job and its pipeline rank. Only a layout that isn't interleaved gives `mL` a rank to itself."""
    fast, plain = (yaml.safe_load((CONFIGS / f"397b-pp8{name}.yaml").read_text()) for name in ("-interleaved", ""))
    fast = merged(fast, _UNPACKED, {"train": {"global_batch_size": 16 * microbatches}})
    layout = {"pipeline_model_parallel_layout": plain["parallel"]["pipeline_model_parallel_layout"]}
    return {"decoder": (fast, 6), "mL": (merged(fast, _NO_OVERLAP, {"parallel": layout}), 7)}


def both_sides(document: dict[str, Any], pipeline_rank: int) -> tuple[dict[str, Any], dict[str, Any]]:
    return rehearse_ours(document, [pipeline_rank])[0], rehearse_stock(document, pipeline_rank)


def rehearse_ours(document: dict[str, Any], pipeline_ranks: list[int]) -> list[dict[str, Any]]:
    """Returns those ranks' entries of `check --rehearse --json`."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "run.yaml").write_text(yaml.safe_dump(document))
        options = "--rehearse", "--json", "--pipeline-ranks", ",".join(map(str, pipeline_ranks))
        output, _ = run_process("-m", "mcore_qwen35", "check", path, *options, "cluster.memory_limit_gib=10000")
    return [json.loads(output)["ranks"][rank] for rank in pipeline_ranks]


def modelled_steps() -> dict[str, Prediction]:
    fast, plain = (yaml.safe_load((CONFIGS / f"397b-pp8{name}.yaml").read_text()) for name in ("-interleaved", ""))

    def laid_out(document: dict[str, Any], layout: object) -> dict[str, Any]:
        return merged(document, {"parallel": {"pipeline_model_parallel_layout": str(layout)}})

    jobs = {
        "`397b-pp8-interleaved.yaml`": fast,
        "The same, with `alltoall`": merged(fast, {"megatron": {"moe_token_dispatcher_type": "alltoall"}}),
        "The same settings on NVIDIA's VP4, split evenly": laid_out(fast, Layout.even(60, 8, True, 4)),
        "EP8 and full recomputation, at VP2": laid_out(plain, "E(t*4|)*15mL"),
    }
    costs_of = costs_for_any_sizes(None, None, Rows())
    return {name: Planner(run := make_run(job), costs_of(run)).as_written for name, job in jobs.items()}
