"""The planner's step for the 397B on 256 H100s: with the fast settings, with NVIDIA's recipe, and without them."""

from typing import Any

import yaml

from benchmarks.rehearsals import CONFIGS
from harness.scenarios import make_run, merged
from mcore_qwen35.layout import Layout
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import Prediction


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


if __name__ == "__main__":
    print("| Job | Step | Fullest rank |\n|---|---|---|")
    for name, step in modelled_steps().items():
        print(f"| {name} | {step.step_seconds:.2f} s | {step.memory_bytes / 2**30:.0f} GiB |")
