"""Stands in for CUDA graphs. A replay runs the captured launches again, on the memory that they had, and no Python.

Each captured tensor keeps memory of its own, where a GPU's graphs share a pool.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE, Launch, VirtualGpuError, inside_the_device
from mcore_qwen35.planner.virtual_gpu.hollow import tensors_in


class CUDAGraph:
    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def replay(self) -> None:
        COUNTS.launch("graph", [])
        with inside_the_device(), torch.no_grad():
            for function, args, kwargs, outputs in self.launches:
                values = tensors_in([function(*args, **kwargs)])
                for output, value in zip(outputs, values, strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)

    def reset(self) -> None:
        self.launches = []


@contextlib.contextmanager
def graph(cuda_graph: CUDAGraph, pool: Any = None) -> Iterator[None]:
    """Unlike a GPU, it also runs what it captures."""
    waits_before = COUNTS.host_waits.copy()
    DEVICE.capture = cuda_graph.launches
    try:
        yield
    finally:
        DEVICE.capture = None
    new_waits = COUNTS.host_waits - waits_before
    if new_waits:
        raise VirtualGpuError(f"The host can't wait for the GPU while a graph is captured, at {', '.join(new_waits)}.")


def replace_graphs() -> None:
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph, graph=graph, is_current_stream_capturing=lambda: DEVICE.capture is not None
    )
