"""What Megatron's Muon needs of a run, so that it takes the same step under every layout."""

import importlib
from typing import Any

from mcore_qwen35.compat.packages import Backend
from mcore_qwen35.compat.versions import VERSION, require_support
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.run import Run

_KEY = "optimizer.optimizer: muon"
# Before 0.20, Megatron's default orthogonalises each TP rank's block by itself, which is another optimizer at each TP.
MUON_DEFAULTS = {"muon_tp_mode": "duplicated"}
# Megatron would take a table of positions, and the shared expert's gate of one row, for matrices.
NOT_MATRICES = ("*pos_embed.weight", "*shared_experts.gate_weight")


def check_muon(run: Run, backend: Backend, optimizer: dict[str, Any], sharded: list[str]) -> None:
    """`sharded` names the settings that ask for the distributed optimizer."""
    require_support(_KEY)
    if not importlib.import_module("megatron.core.optimizer.emerging_optimizers").HAVE_EMERGING_OPTIMIZERS:
        raise UserError(
            f"{_KEY} needs a release of emerging-optimizers that megatron-core {VERSION} can import. "
            "See docs/install.md."
        )
    if sharded:
        raise UserError(f"{_KEY} orthogonalises whole matrices, and {sharded[0]} cuts them up among ranks. Remove it.")
    if run.config.train.trainable.has_adapters:
        raise UserError(f"{_KEY} can't train LoRA: Megatron would give the routed experts' stacked adapters to Adam.")
    if run.architecture.experts and backend == "torch":
        raise UserError(
            f"{_KEY} needs model.backend: transformer_engine for a model with experts. "
            "The torch backend stacks them, and Megatron would give them to Adam."
        )
    if optimizer.get("muon_split_qkv", True) and run.sizes.tp > run.architecture.num_key_value_heads:
        raise UserError(
            f"With TP above the model's {run.architecture.num_key_value_heads} KV heads, Megatron's Muon can't tell "
            "queries from keys and values. Set optimizer.muon_split_qkv: false."
        )
