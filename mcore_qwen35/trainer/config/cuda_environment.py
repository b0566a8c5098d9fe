"""The environment variables that CUDA and torch's allocator read once, as they start."""

import os

from mcore_qwen35.trainer.config.schema import RunConfig

_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SHOWN = ("CUDA_DEVICE_MAX_CONNECTIONS", *_ALLOCATOR, "TRITON_CACHE_DIR", "GLOO_SOCKET_IFNAME")


def set_cuda_environment(config: RunConfig) -> None:
    """Sets those that the user hasn't exported. Call it before anything asks for a GPU."""
    parallel = config.parallel
    # With one connection, kernels start in the order of their launches, so a collective starts before the GEMM that
    # it is meant to overlap. Megatron-LM requires this with TP or CP, and refuses it with UCC.
    splits_layers = parallel.tensor_model_parallel_size > 1 or parallel.context_parallel_size > 1
    if config.megatron.get("overlap_moe_expert_parallel_comm"):  # Its two streams need queues of their own.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    elif splits_layers and config.megatron.get("pipeline_model_parallel_comm_backend") != "ucc":
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if config.megatron.get("cuda_graph_impl", "none") != "none":  # NCCL can't register expandable segments in a graph.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    # The experts' tensors have other sizes in every micro-batch, which fragments fixed segments. NCCL's registered
    # buffers come from a memory pool, which can't have expandable ones.
    if not any(name in os.environ for name in _ALLOCATOR) and not config.ddp.get("nccl_ub"):
        os.environ[_ALLOCATOR[0]] = "expandable_segments:True"


def describe_cuda_environment() -> str:
    """Returns `NAME=value` for each that is set, for the run's log."""
    return " ".join(f"{name}={os.environ[name]}" for name in _SHOWN if name in os.environ)
