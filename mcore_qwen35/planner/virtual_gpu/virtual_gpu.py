"""Plugs the virtual GPU into this process."""

import sys

from mcore_qwen35.compat.device import quietly, tune_cpu
from mcore_qwen35.compat.packages import is_installed
from mcore_qwen35.planner.virtual_gpu.cuda_runtime import H100, replace_cuda_runtime
from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE, count_resized_storages
from mcore_qwen35.planner.virtual_gpu.graphs import replace_graphs
from mcore_qwen35.planner.virtual_gpu.lone_rank import replace_network
from mcore_qwen35.planner.virtual_gpu.nccl import replace_nccl
from mcore_qwen35.planner.virtual_gpu.python_view import show_the_device_to_python
from mcore_qwen35.planner.virtual_gpu.stand_ins import apex, deep_ep
from mcore_qwen35.planner.virtual_gpu.stand_ins.compiled import replace_compiler
from mcore_qwen35.planner.virtual_gpu.triton_kernels import interpret_kernels


def plug_in(has_values: bool = True) -> None:
    """Call it once, before anything imports Megatron, Triton or Transformer Engine. It can't be undone."""
    DEVICE.has_values = has_values
    tune_cpu()
    sys.modules.setdefault("fused_weight_gradient_mlp_cuda", apex)
    provide_deep_ep()
    # These are compiled throughout and have no stand-ins, and their users would prefer them to what has.
    for package in ("flash_attn", "flash_attn_3", "causal_conv1d", "tilelang", "apex", "amp_C"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    if is_installed("triton"):
        interpret_kernels(H100)
    replace_cuda_runtime(H100)
    replace_graphs()
    count_resized_storages()
    replace_compiler()
    replace_nccl() if has_values else replace_network()
    show_the_device_to_python()
    if is_installed("transformer_engine"):
        with quietly():
            from mcore_qwen35.planner.virtual_gpu.stand_ins.entry_points import replace_entry_points

        replace_entry_points()


def provide_deep_ep() -> None:
    """Call it before anything imports Megatron."""
    for name in ("deep_ep", "deep_ep.utils"):
        sys.modules[name] = sys.modules.get("deep_ep", deep_ep)
