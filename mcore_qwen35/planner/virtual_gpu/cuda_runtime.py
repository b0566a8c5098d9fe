"""Stands in for the parts of `torch.cuda` that call the driver. All work is done by the time its call returns."""

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, MEMORY

GENERATOR = torch.Generator()
_GPUS_OF_A_NODE = 8
_current_device = 0


@dataclass(frozen=True)
class Card:
    """It has the fields of `torch.cuda.get_device_properties`. The defaults are an H100's."""

    name: str = "virtual H100"
    major: int = 9
    minor: int = 0
    total_memory: int = 80 * 2**30
    multi_processor_count: int = 132
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 227 * 2**10


H100 = Card()
B200 = Card("virtual B200", major=10, minor=0, total_memory=180 * 10**9, multi_processor_count=148)


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at = 0.0

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end._recorded_at - self._recorded_at) * 1e3

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        COUNTS.host_wait()


class Stream(contextlib.nullcontext[None]):
    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def synchronize(self) -> None:
        COUNTS.host_wait()


def current_device() -> int:
    return _current_device


def _set_device(device: int | str | torch.device) -> None:
    global _current_device
    _current_device = device if isinstance(device, int) else torch.device(device).index


def with_device_generator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func` with the device's own random stream, which Megatron's RNG tracker and recomputation assume."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        return func(*args, **kwargs)
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _reset_peak(device: Any = None) -> None:
    MEMORY.peak = MEMORY.allocated


def replace_cuda_runtime(card: Card) -> None:
    """From now on `torch.cuda` reports a node of these cards, each with a single stream."""
    count = max(_GPUS_OF_A_NODE, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    stream = Stream()
    runtime = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": current_device,
        "set_device": _set_device,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_properties": lambda device=None: card,
        "is_bf16_supported": lambda including_emulation=True: True,
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "stream": lambda stream: contextlib.nullcontext(),
        "set_stream": lambda stream: None,
        "synchronize": lambda device=None: COUNTS.host_wait(),
        "empty_cache": COUNTS.host_wait,
        "memory_allocated": lambda device=None: MEMORY.allocated,
        "max_memory_allocated": lambda device=None: MEMORY.peak,
        "reset_peak_memory_stats": _reset_peak,
        # There is no caching allocator, so just what is allocated is reserved.
        "memory_reserved": lambda device=None: MEMORY.allocated,
        "max_memory_reserved": lambda device=None: MEMORY.peak,
        "device_memory_used": lambda device=None: MEMORY.allocated,
        "mem_get_info": lambda device=None: (card.total_memory - MEMORY.allocated, card.total_memory),
        # With these two, torch's and Megatron's own code seeds, saves and restores the device's generator.
        "_initialized": True,
        "default_generators": (GENERATOR,) * count,
    }
    vars(torch.cuda).update(runtime)
    torch.Tensor.record_stream = lambda tensor, stream: None  # type: ignore[method-assign,assignment]
    vars(torch.cuda.random).update(current_device=current_device, device_count=lambda: 1)
    vars(torch.cuda.nvtx).update(range_push=lambda message: None, range_pop=lambda: None)
    # torch's optimizers would ask the driver whether a graph is being captured.
    vars(torch.accelerator).update(is_available=lambda: False, current_accelerator=lambda check_available=False: None)
