"""A connection of our own to the job's rendezvous store."""

import os
from datetime import timedelta
from typing import Any

from mcore_qwen35.runtime.launch import RENDEZVOUS_VARIABLE


def connect(name: str, timeout_seconds: float, is_host: bool = False) -> Any:
    """Returns the keys under `name`."""
    import torch.distributed as dist

    if meeting_place := os.environ.get(RENDEZVOUS_VARIABLE):
        # A FileStore counts its users to know when to delete its file, so the process group's is left alone.
        return dist.FileStore(f"{meeting_place.removeprefix('file://')}.{name}", -1)
    # Not `dist.rendezvous`, whose host waits for all ranks. The process group's store shares this server.
    address, patience = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timedelta(seconds=timeout_seconds)
    store = dist.TCPStore(*address, None, is_host, patience, wait_for_workers=False, multi_tenant=True)
    return dist.PrefixStore(f"mcore_qwen35/{name}", store)
