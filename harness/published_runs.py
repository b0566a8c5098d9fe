"""Training steps that NVIDIA has measured and published, as configs that the planner can price.

Sequences are 4,096 tokens. The sources, as of August 2026:

- "Campaign": `qwen35-h100-campaign.md` in pull request 5098 of NVIDIA-NeMo/Megatron-Bridge.
- "Card": that repository's `examples/model_verification_cards/`, with the recipes that they name.
- "Hardware": its `skills/nemo-mbridge-perf-moe-hardware-configs/card.yaml`.
- "Summary": its `docs/performance-summary-archive.md`, for the 26.06 container.
- "Recipes": `examples/moe_recipes/` of NVIDIA/Megatron-LM, with the figures of its pull request 5728.
"""

import json
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.presets import RELEASES
from mcore_qwen35.planner.costs.constants import FITTED, Constants
from mcore_qwen35.planner.costs.estimates import estimate
from mcore_qwen35.planner.costs.workload import Rows, Workload
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.throughput import model_flops
from mcore_qwen35.trainer.config.cluster_section import DEVICES, Device
from mcore_qwen35.trainer.config.run import Run, resolve_run
from mcore_qwen35.trainer.config.schema import RunConfig

_SEQUENCE = 4096
_QWEN3_VOCABULARY = 151_936


def _qwen3(like: str, layers: int, hidden: int, heads: int, kv_heads: int, **mlp: int) -> dict[str, Any]:
    shape = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": _QWEN3_VOCABULARY}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return RELEASES[like] | shape | attention | {"full_attention_interval": 1} | mlp


_MOE = "Qwen3.5-35B-A3B"
_NEXT = {"num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10, "vocab_size": _QWEN3_VOCABULARY}
_MODELS = {
    "27B": RELEASES["Qwen3.5-27B"],
    "35B": RELEASES[_MOE],
    "397B": RELEASES["Qwen3.5-397B-A17B"],
    "Qwen3-Next": RELEASES[_MOE] | _NEXT,
    "Qwen3-8B": _qwen3("Qwen3.5-27B", 36, 4096, 32, 8, intermediate_size=12288),
    "Qwen3-30B": _qwen3(_MOE, 48, 2048, 32, 4, num_experts=128, moe_intermediate_size=768),
    "Qwen3-235B": _qwen3(_MOE, 94, 4096, 64, 4, num_experts=128, moe_intermediate_size=1536),
}


class _Qwen3(Architecture):
    has_attention_gate: ClassVar[bool] = False


def _as_qwen3(model: Architecture) -> Architecture:
    """Qwen3 has no gate on its attention, and no shared expert."""
    experts = model.experts and model.experts.model_copy(update={"shared_expert_intermediate_size": 0})
    return _Qwen3.model_construct(**dict(model) | {"experts": experts})


# What a run may have on, by the words of its description.
_FEATURES: dict[str, dict[str, Any]] = {
    "real routing": {"megatron.moe_router_force_load_balancing": False},
    "overlap": {"megatron.overlap_moe_expert_parallel_comm": True},
    "FP8": {"megatron.fp8": "hybrid"},
    "blockwise FP8": {"megatron.fp8": "e4m3", "megatron.fp8_recipe": "blockwise"},
    "graphs": {"megatron.cuda_graph_impl": "transformer_engine", "megatron.cuda_graph_modules": ["attn", "moe_router"]},
    "router graphs": {"megatron.cuda_graph_impl": "transformer_engine", "megatron.cuda_graph_modules": ["moe_router"]},
    "full recomputation": {"megatron.recompute_granularity": "full"},
    "light recomputation": {"megatron.recompute_granularity": "selective", "megatron.recompute_modules": ["moe_act"]},
    "torch's grouped GEMM": {"model.backend": "torch"},
    "bf16 gradients": {"ddp.grad_reduce_in_fp32": False},
    "no sequence parallelism": {"parallel.sequence_parallel": False},
}


@dataclass(frozen=True)
class Published:
    """A run. Unless its `features` say otherwise, it has bf16, a flex dispatcher and forced balance.

    Its speed is given as `seconds`, or as `tflops` for each GPU.
    """

    model: str
    gpus: int
    device: str
    source: str
    batch: int
    features: str = ""
    seconds: float = 0
    tflops: float = 0
    tp: int = 1
    pp: int = 1
    ep: int = 1
    micro_batch: int = 1
    layout: str | None = None

    def __str__(self) -> str:
        sizes = [f"{name}{size}" for name, size in (("TP", self.tp), ("PP", self.pp), ("EP", self.ep)) if size > 1]
        batch = [f"batch {self.batch}"] + ([f"micro-batch {self.micro_batch}"] if self.micro_batch > 1 else [])
        words = [*sizes, *batch, *filter(None, [self.features])]
        return f"{self.model} on {self.gpus} {self.device.upper()}: {', '.join(words)}"

    @cached_property
    def run(self) -> Run:
        is_qwen3 = _MODELS[self.model]["full_attention_interval"] == 1
        settings = {
            "model.init": "random",
            "model.backend": "transformer_engine",
            "cluster.world_size": self.gpus,
            "parallel.tensor_model_parallel_size": self.tp,
            "parallel.pipeline_model_parallel_size": self.pp,
            "parallel.expert_model_parallel_size": self.ep,
            "parallel.pipeline_model_parallel_layout": self.layout,
            "data.seq_length": _SEQUENCE,
            "data.packing": False,
            "train.global_batch_size": self.batch,
            "train.micro_batch_size": self.micro_batch,
            "mtp.num_steps": 0 if is_qwen3 else 1,
            "megatron.moe_token_dispatcher_type": "flex",
            "megatron.moe_router_force_load_balancing": True,
        }
        for feature in filter(None, self.features.split(", ")):
            settings |= _FEATURES[feature]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "config.json"
            path.write_text(json.dumps(_MODELS[self.model]))
            document: dict[str, dict[str, Any]] = {"model": {"path": str(path)}}
            for name, value in settings.items():
                section, _, key = name.partition(".")
                document.setdefault(section, {})[key] = value
            run = resolve_run(RunConfig.model_validate(document))
        return replace(run, architecture=_as_qwen3(run.architecture)) if is_qwen3 else run

    @cached_property
    def measured(self) -> float:
        """Returns the step's seconds. Our count of FLOPs is within 2% of NVIDIA's where they give both figures."""
        return self.seconds or model_flops(self.run, Rows()) / (self.gpus * self.tflops * 1e12)

    def predicted(self, constants: Constants = FITTED, devices: dict[str, Device] = DEVICES) -> float:
        costs = estimate(Workload.of(self.run, Rows()), self.run.sizes, devices[self.device], constants)
        return Planner(self.run, costs).as_written.step_seconds


_35B = Published("35B", 16, "h100", "Campaign", 1024, ep=16)
_TUNED = "torch's grouped GEMM, bf16 gradients"
_35B_WITH_TOWER = Published("35B", 16, "h100", "Card", 512, pp=2, ep=8)
_30B = Published("Qwen3-30B", 16, "h100", "Hardware", 1024, ep=16)
_30B_ON_32 = Published("Qwen3-30B", 32, "h100", "Recipes", 256, ep=8)
_235B = Published("Qwen3-235B", 128, "gb200", "Hardware", 1024, pp=4, ep=32, layout="Et|(t*2|)*46tL")

# Pairs that differ in one setting: the run without it, and the run with it.
PAIRS = {
    "The overlap, on the 35B": (
        replace(_35B, features=_TUNED, seconds=22.153),
        replace(_35B, features=f"{_TUNED}, overlap", seconds=23.359),
    ),
    "The overlap, on Qwen3-30B": (
        replace(_30B, features="router graphs", seconds=24.714),
        replace(_30B, features="router graphs, overlap", seconds=20.992),
    ),
    # The source says that FP8 took 21.14% longer, and doesn't say of which of that day's runs.
    "FP8, on the 35B": (
        replace(_35B, features="graphs, bf16 gradients", seconds=25.007),
        replace(_35B, features="graphs, bf16 gradients, FP8", seconds=25.007 * 1.2114),
    ),
}
RUNS = [
    replace(_35B, ep=8, features=_TUNED, seconds=20.966),
    *(run for pair in PAIRS.values() for run in pair),
    # The tower is not priced. It is on the first stage, which has fewer layers to make room for it.
    replace(_35B_WITH_TOWER, layout="Et*17|t*23mL", features="graphs, bf16 gradients", tflops=185.15),
    replace(
        _35B_WITH_TOWER,
        layout="Et*16|t*24mL",
        features="graphs, bf16 gradients, light recomputation, real routing",
        seconds=22.271,
    ),
    replace(
        _35B_WITH_TOWER, layout="Et*19|t*21mL", batch=32, features="full recomputation, real routing", seconds=3.268
    ),
    Published("35B", 8, "gb200", "Card", 32, "bf16 gradients, real routing", seconds=9.9, ep=8),
    Published("27B", 16, "gb200", "Card", 32, "bf16 gradients, no sequence parallelism", 1.679, tp=2, micro_batch=2),
    # The source gives neither layout, and doesn't say whether these two had the MTP head.
    Published(
        "397B", 128, "gb200", "Hardware", 4096, "graphs", tflops=550, pp=4, ep=32, layout="E(t*4|)*12(t*3|)*3t*3mL"
    ),
    Published(
        "Qwen3-Next",
        64,
        "gb200",
        "Hardware",
        1024,
        "graphs",
        tflops=330,
        pp=2,
        ep=32,
        micro_batch=2,
        layout="E(t*6|)*7t*6mL",
    ),
    Published("Qwen3-8B", 16, "h100", "Card", 1024, seconds=25.070),
    replace(_30B, source="Card", features="router graphs, real routing", seconds=30.290),
    replace(_30B, source="Summary", features="graphs, FP8", tflops=203),
    replace(_30B_ON_32, tflops=240.5),
    replace(_30B_ON_32, features="router graphs, blockwise FP8", tflops=242.9),
    replace(_30B_ON_32, source="Hardware", micro_batch=4, features="full recomputation", tflops=210),
    Published("Qwen3-30B", 16, "gb200", "Recipes", 512, tflops=504.2, ep=16, micro_batch=4),
    replace(_235B, features="graphs", tflops=700),
    replace(_235B, device="b200", batch=2048, tp=2, ep=16, micro_batch=2, features="overlap", tflops=590),
    replace(
        _235B,
        gpus=256,
        device="h100",
        source="Recipes",
        batch=2048,
        tp=2,
        pp=8,
        layout="Et*2|(t*3|)*30t*2L",
        features="router graphs, overlap, light recomputation",
        tflops=302,
    ),
]
