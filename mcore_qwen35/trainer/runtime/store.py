"""A connection of our own to the job's rendezvous store."""

import math
import os
import threading
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE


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


class Impatient:
    """A store whose calls give up. torch's own wait for ever on a server that has gone silent and not hung up."""

    def __init__(self, store: Any, seconds: float) -> None:
        self._store, self._seconds = store, seconds

    def __getattr__(self, name: str) -> Any:
        import torch.distributed as dist

        def call(*arguments: Any) -> Any:
            outcome = Future[Any]()

            def run() -> None:
                try:
                    outcome.set_result(getattr(self._store, name)(*arguments))
                except Exception as error:
                    outcome.set_exception(error)

            threading.Thread(target=run, name="store", daemon=True).start()
            # It waits a second at a time, so that a job which was suspended whole goes on.
            if any(wait([outcome], timeout=1).done for _ in range(math.ceil(self._seconds))):
                return outcome.result()
            raise dist.DistStoreError(f"no answer to {name}")

        return call
