"""Where one of our optimizer steps spends its time on a GPU: by kernel, and in waits of the host."""

import time
import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType


def describe_step(step: Callable[[], object], rows: int = 30) -> str:
    """Call it once the kernels are compiled. It takes three steps: one timed, one profiled, and one for the waits."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    spent, launches = Counter[str](), Counter[str]()
    for event in profile.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            spent[event.name] += event.device_time_total
            launches[event.name] += 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    waits = Counter(f"{each.filename}:{each.lineno}" for each in caught if "synchronizing" in str(each.message))
    return "\n".join(
        [
            f"A step takes {seconds * 1e3:.0f} ms, and its {launches.total()} kernels {spent.total() / 1e3:.0f} ms.",
            *(f"{time / 1e3:8.1f} ms {launches[name]:6}  {name[:200]}" for name, time in spent.most_common(rows)),
            *(f"{count:6} host waits at {line}" for line, count in waits.most_common()),
        ]
    )
