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
    entries: list[dict[str, Any]] = []
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        dump = getattr(torch._C._distributed_c10d, name, None)
        if dump:
            entries += json.loads(dump()).get("entries", ())
    entries.sort(key=lambda entry: entry["time_created_ns"])
    # NCCL never retires the members of a batch of transfers, only the batch's own entry, which follows them.
    groups_ahead = set()
    for entry in reversed(entries):
        group = tuple(entry["process_group"])
        if entry["retired"] or group in groups_ahead:
            entry["retired"] = True
            groups_ahead.add(group)
    return entries


def age(entry: dict[str, Any]) -> float:
    """Returns the seconds since the collective was issued."""
    return time.time() - entry["time_created_ns"] / 1e9


def snapshot(error: BaseException | None) -> tuple[bool, str]:
    """Returns whether this rank waits for others, and a report. `error` has unwound its main thread, if given."""
    entries = collectives()
    frames = sys._current_frames()
    main = threading.main_thread()
    stacks = {
        thread.name: traceback.extract_stack(frames[thread.ident])
        for thread in threading.enumerate()
        if thread.ident in frames and thread is not threading.current_thread()
    }
    if error and error.__traceback__:
        stacks[main.name] = traceback.extract_tb(error.__traceback__)

    # gloo doesn't record a transfer between two ranks.
    innermost = stacks[main.name][-1]
    in_a_transfer = "/torch/distributed/" in innermost.filename or ".wait()" in (innermost.line or "")
    in_a_collective = any(not entry["retired"] for entry in entries)
    waits = error is not None or in_a_transfer or in_a_collective

    lines = [f"Its error: {error}"] if error else []
    lines.append("Its last collectives:")
    lines += [_describe(entry) for entry in entries[-_SHOWN_COLLECTIVES:]]
    for name, stack in stacks.items():
        lines.append(f"{name}:")
        lines.append("".join(stack.format()).rstrip())
    return waits, "\n".join(lines)


def _describe(entry: dict[str, Any]) -> str:
    number = entry["p2p_seq_id"] if entry["is_p2p"] else entry["collective_seq_id"]
    group = " ".join(entry["process_group"])
    state = "ended" if entry["retired"] else "still waiting"
    return (
        f"  {entry['profiling_name']} number {number} of group {group}, sizes {entry['input_sizes']}, "
        f"{age(entry):.1f} s ago, {state}"
    )
