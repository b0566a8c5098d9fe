"""How fast a step was, and how busy and how full each pipeline rank."""

import re
import resource
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from mcore_qwen35.trainer.config.cluster_section import DEVICES
from mcore_qwen35.trainer.config.run import Run


def peak_tflops(run: Run, device: torch.device) -> float | None:
    """The PCIe and NVL cards have their family's name and not its speed."""
    words = re.findall(r"\w+", torch.cuda.get_device_name(device).lower()) if device.type == "cuda" else []
    found = (DEVICES[word] for word in words if word in DEVICES and not {"pcie", "nvl"} & set(words))
    known = run.config.cluster.device or next(found, None)
    return known.tflops if known else None


def speed_metrics(run: Run, step: Mapping[str, Any], peak: float | None) -> dict[str, float]:
    tflops = step["flops"] / step["step_seconds"] / run.sizes.world / 1e12
    rates = {"wall_time": time.time(), "tokens_per_second": step["tokens"] / step["step_seconds"]}
    return rates | {"tflops_per_gpu": tflops} | ({"mfu": tflops / peak} if peak else {})


def rank_metrics(run: Run, step: Mapping[str, Any], busy_seconds: float, group: dist.ProcessGroup) -> dict[str, float]:
    """All ranks call it, and only the first waits and is answered. A pipeline rank has its highest figure."""
    memory = step.get("peak_memory_bytes") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    own = torch.tensor([busy_seconds / step["step_seconds"], memory], dtype=torch.float64)
    gathered = own.new_empty(group.size(), 2)
    dist.gather(own, list(gathered) if group.rank() == 0 else None, group=group, group_dst=0)
    if group.rank():
        return {}
    shares, peaks = gathered.view(run.sizes.pp, -1, 2).amax(1).T.tolist()
    return {
        **{f"busy_share/pp{rank}": share for rank, share in enumerate(shares)},
        "busiest_rank": int(gathered[:, 0].argmax()),
        **{f"peak_memory_bytes/pp{rank}": int(peak) for rank, peak in enumerate(peaks)},
    }
