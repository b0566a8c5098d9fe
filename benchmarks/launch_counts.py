"""Counts a micro-batch's launches in each kind of stage. Compare them with `planner/costs/launches.py`.

Run it with the Python of `scripts/environment te-0.21.0`.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from harness.jobs_397b import rehearse_ours
from harness.scenarios import merged, parallel
from mcore_qwen35.model.architecture.presets import RELEASES

_MICROBATCHES = 1024  # So many that the launches of the optimizer's step don't count.
_STAGES = {"GDN layer": 1, "Attention layer": 2, "MTP head": 3, "Both losses": 4}
_FLEX = {"moe_token_dispatcher_type": "flex"}
_FULL = {"recompute_granularity": "full"}
# A recomputed run counts the forward pass twice, which tells it from the backward pass.
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "Dense": ("Qwen3.5-27B", {}),
    "Dense, recomputed": ("Qwen3.5-27B", _FULL),
    "MoE, alltoall": ("Qwen3.5-35B-A3B", {}),
    "MoE, flex": ("Qwen3.5-35B-A3B", _FLEX),
    "MoE, flex, recomputed": ("Qwen3.5-35B-A3B", _FLEX | _FULL),
    "MoE, flex, unfused router": ("Qwen3.5-35B-A3B", _FLEX | {"moe_router_fusion": False}),
}


def _launches(release: str, megatron: dict[str, Any], folder: Path) -> list[float]:
    config = RELEASES[release] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    (folder / "config.json").write_text(json.dumps(config))
    ep = 8 if "num_experts" in config else 1
    document = {
        "model": {"path": str(folder / "config.json"), "init": "random"},
        "data": {"seq_length": 4096},
        "train": {"global_batch_size": ep * _MICROBATCHES},
        "megatron": megatron,
    }
    ranks = rehearse_ours(merged(document, parallel("E|t|t|m|L", ep=ep, world=5 * ep)), list(_STAGES.values()))
    return [rank["launches"] / _MICROBATCHES for rank in ranks]


def main() -> None:
    print(f"| Model | {' | '.join(_STAGES)} |\n" + "|---" * (1 + len(_STAGES)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (release, megatron) in _VARIANTS.items():
            counts = _launches(release, megatron, Path(folder))
            print(f"| {name} | {' | '.join(f'{count:.0f}' for count in counts)} |", flush=True)


if __name__ == "__main__":
    main()
