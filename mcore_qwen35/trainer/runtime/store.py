"""A connection of our own to the job's rendezvous store."""

import math
import os
import threading
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE


def connect(name: str, timeout_seconds: float, is_host: bool = False) -> Any:
    """Returns a store of its own for the keys under `name`. With `is_host`, this process serves it."""
    import torch.distributed as dist

    meeting_place = os.environ.get(RENDEZVOUS_VARIABLE)
    if meeting_place:
        # A FileStore counts its users to know when to delete its file, so the process group's is left alone.
        return dist.FileStore(f"{meeting_place.removeprefix('file://')}.{name}", -1)
    # Not `dist.rendezvous`, whose host waits for all ranks. The process group's store shares this server.
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=is_host,
        timeout=timedelta(seconds=timeout_seconds),
        wait_for_workers=False,
        multi_tenant=True,
    )
    return dist.PrefixStore(f"mcore_qwen35/{name}", store)


class Impatient:
    """A store whose calls time out. torch's own calls wait for ever on a server that is silent but has not hung up."""

    def __init__(self, store: Any, seconds: float) -> None:
        self._store = store
        self._seconds = seconds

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
            for _ in range(math.ceil(self._seconds)):
                if wait([outcome], timeout=1).done:
                    return outcome.result()
            raise dist.DistStoreError(f"no answer to {name}")

        return call
