"""The cases that compare one kernel with its reference, at the 35B's sizes.

A small model misses the faults that need long sequences, a whole vocabulary or experts without tokens.
"""

import os
from typing import Any

import torch

from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.model.architecture.presets import RELEASES
from mcore_qwen35.model.kernel_check.cases import KERNELS, KernelSetup
from mcore_qwen35.model.kernel_check.comparison import LIMITS, Comparison, errors_of
from mcore_qwen35.model.kernel_check.transformer_engine import NoAttentionKernelError
from mcore_qwen35.planner.gpu_check.launcher import Launcher
from mcore_qwen35.planner.gpu_check.machine import Machine
from mcore_qwen35.planner.gpu_check.report import Findings

# Without a GPU there are fewer heads, of the same size.
_FEWER_ON_A_CPU = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "hidden_size": 256, "vocab_size": 9000}
_TOKENS_ON_A_GPU = 512
_TOKENS_OF_TWO_LOSS_BLOCKS = 2304


def check_kernel(
    name: str, machine: Machine, launcher: Launcher, uses_te: bool = False, packed: bool = True
) -> Findings:
    arguments = {"name": name, "uses_te": uses_te, "packed": packed, "is_full_size": machine.is_real_gpu}
    found = launcher.task("kernels", arguments)
    worst = max(found["errors"], key=lambda entry: entry["error"] / entry["limit"])
    passed = worst["error"] <= worst["limit"]
    summary = (
        f"{found['implementation']} {name} kernel is {'right' if passed else 'wrong'}: in {worst['dtype']} the "
        f"{worst['part']} differs from the reference's by {worst['error']:.1e} (limit {worst['limit']:.1e})"
    )
    return Findings(passed, summary, found)


def run_task(name: str, uses_te: bool, packed: bool, is_full_size: bool) -> dict[str, Any]:
    """On a worker: returns whose kernel it is, and each of its errors."""
    on_gpu = torch.cuda.is_available()
    os.environ["NVTE_UNFUSED_ATTN"] = "0"  # No bf16 job takes that kernel unasked.
    config = RELEASES["Qwen3.5-35B-A3B"]
    sizes: dict[str, Any] = {"seq_length": 200}
    if is_full_size:
        tokens = _TOKENS_OF_TWO_LOSS_BLOCKS if name == "cross-entropy loss" else _TOKENS_ON_A_GPU
        sizes = {"seq_length": 4096, "checked_tokens": tokens}
    else:
        config = config | _FEWER_ON_A_CPU
    if not packed:
        # transformers calls the delta rule so, and the speed case then finds its kernels compiled.
        config = config | {"linear_num_key_heads": config["linear_num_value_heads"]}
    errors = []
    dtypes = [torch.bfloat16] if on_gpu else [torch.bfloat16, torch.float32]
    for dtype in dtypes:
        setup = KernelSetup(
            read_architecture(config, "the 35B"),
            torch.device("cuda" if on_gpu else "cpu"),
            dtype,
            packed=packed,
            uses_flash_linear=on_gpu and is_installed("fla"),
            uses_te_attention=uses_te,
            uses_te_experts=uses_te,
            **sizes,
        )
        comparison = KERNELS[name](setup)
        dtype_name = str(dtype).removeprefix("torch.")
        for part, error in _errors_or_refusal(comparison).items():
            errors.append({"dtype": dtype_name, "part": part, "error": error, "limit": LIMITS[dtype]})
    return {"implementation": comparison.implementation, "errors": errors}


def _errors_or_refusal(comparison: Comparison) -> dict[str, float]:
    try:
        return errors_of(comparison)
    except NoAttentionKernelError:
        raise UserError("Transformer Engine has no fused attention for this GPU, so `train` takes torch's") from None
