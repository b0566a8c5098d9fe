"""The most bytes that tensors take on the CPU, by torch's allocator and not by any count of ours."""

import gc
import itertools
import warnings

import torch


def live_tensor_bytes():
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        tensors = [held for held in gc.get_objects() if isinstance(held, torch.Tensor) and held.device.type == "cpu"]
    return sum({storage.data_ptr(): storage.nbytes() for storage in (x.untyped_storage() for x in tensors)}.values())


def peak_tensor_bytes(work):
    """What is held before `work`, and the most that it adds."""
    before = live_tensor_bytes()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return before + max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
