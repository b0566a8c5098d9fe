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
    """Makes this process see the virtual GPU, which can't be undone.

    Call it once, before anything imports Megatron, Triton or Transformer Engine.

    Args:
        has_values: If False, floats are hollow: they have shapes and no values. The process then runs alone, and the
            job's other ranks are faked.
    """
    DEVICE.has_values = has_values
    tune_cpu()
    sys.modules.setdefault("fused_weight_gradient_mlp_cuda", apex)
    provide_deep_ep()
    # These compiled packages have no stand-ins. Where installed, they would be chosen over the kernels that have one.
    for package in ("flash_attn", "flash_attn_3", "causal_conv1d", "flash_qla", "tilelang", "apex", "amp_C"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    if is_installed("triton"):
        interpret_kernels(H100)
    replace_cuda_runtime(H100)
    replace_graphs()
    count_resized_storages()
    replace_compiler()
    if has_values:
        replace_nccl()
    else:
        replace_network()
    show_the_device_to_python()
    if is_installed("transformer_engine"):
        with quietly():
            from mcore_qwen35.planner.virtual_gpu.stand_ins.entry_points import replace_entry_points

        replace_entry_points()


def provide_deep_ep() -> None:
    """Makes `import deep_ep` find the stand-in, unless it is imported or hidden already. Call it before Megatron's."""
    for name in ("deep_ep", "deep_ep.utils"):
        sys.modules[name] = sys.modules.get("deep_ep", deep_ep)
