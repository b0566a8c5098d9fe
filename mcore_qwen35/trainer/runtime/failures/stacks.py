"""What a rank is doing: its threads' stacks, and its collectives as torch's flight recorder has them."""

import json
import re
import sys
import threading
import time
import traceback
from typing import Any

import torch
import torch.distributed as dist

_BACKENDS = re.compile("gloo|NCCL|DeepEP")
_SHOWN_COLLECTIVES = 5


def is_from_a_collective(error: BaseException) -> bool:
    """Such an error is how a healthy rank learns of another's failure."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and bool(_BACKENDS.search(str(error))))


def collectives() -> list[dict[str, Any]]:
    """Returns the recorders' entries, oldest first. A build of torch has one for each backend that it has."""
    dumps = (getattr(torch._C._distributed_c10d, f"_dump_{kind}_trace_json", None) for kind in ("fr", "nccl"))
    entries = [entry for dump in dumps if dump for entry in json.loads(dump()).get("entries", ())]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    # NCCL never retires the members of a batch of transfers, only the batch's own entry, which follows them.
    groups_ahead = set()
    for entry in reversed(entries):
        if entry["retired"] or tuple(entry["process_group"]) in groups_ahead:
            entry["retired"] = True
            groups_ahead.add(tuple(entry["process_group"]))
    return entries


def age(entry: dict[str, Any]) -> float:
    return time.time() - entry["time_created_ns"] / 1e9


def snapshot(error: BaseException | None) -> tuple[bool, str]:
    """Returns whether this rank waits for others, and a report. `error` has unwound its main thread, if given."""
    entries, frames, main = collectives(), sys._current_frames(), threading.main_thread()
    stacks = {
        thread.name: traceback.extract_stack(frames[thread.ident])
        for thread in threading.enumerate()
        if thread.ident in frames and thread is not threading.current_thread()
    }
    if error and error.__traceback__:
        stacks[main.name] = traceback.extract_tb(error.__traceback__)
    # gloo doesn't record a transfer between two ranks.
    inner = stacks[main.name][-1]
    in_a_transfer = "/torch/distributed/" in inner.filename or ".wait()" in (inner.line or "")
    waits = bool(error) or in_a_transfer or not all(entry["retired"] for entry in entries)
    lines = [f"Its error: {error}"] * bool(error) + ["Its last collectives:"]
    lines += [
        f"  {entry['profiling_name']} number {entry['p2p_seq_id' if entry['is_p2p'] else 'collective_seq_id']} "
        f"of group {' '.join(entry['process_group'])}, sizes {entry['input_sizes']}, {age(entry):.1f} s ago, "
        + ("ended" if entry["retired"] else "still waiting")
        for entry in entries[-_SHOWN_COLLECTIVES:]
    ]
    lines += [f"{name}:\n{''.join(stack.format()).rstrip()}" for name, stack in stacks.items()]
    return waits, "\n".join(lines)
