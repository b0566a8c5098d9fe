"""Messages between the ranks of one pipeline, and agreement between the ranks that share a stage.

They pass through host memory. A round's activations are small, and gloo's sends never wait for one another, as two
ranks' NCCL sends in opposite directions would.
"""

import io
import pickle
from collections import defaultdict, deque
from collections.abc import Hashable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.trainer.config.decoding import Decoding

_Value = TypeVar("_Value")


def _tensor(raw: Any, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(raw).view(dtype)


class _Pickler(pickle.Pickler):
    """torch's own pickling writes an archive for each tensor."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        return _tensor, (value.cpu().contiguous().view(torch.uint8).numpy(), value.dtype)


class StageMessenger:
    def __init__(self, job: Decoding) -> None:
        timeout = timedelta(minutes=job.run.config.cluster.distributed_timeout_minutes)
        # A copy of the model that has finished waits here for the others. A rank that dies is noticed all the same.
        self.world = dist.new_group(backend="gloo", timeout=timedelta(days=20))
        self._rounds = dist.new_group(backend="gloo", timeout=timeout)
        self._stage = (
            dist.new_subgroups(job.stage_ranks, backend="gloo", timeout=timeout)[0] if job.stage_ranks > 1 else None
        )
        self._stride = job.run.sizes.world // job.run.sizes.pp
        self.pp_rank, self._offset = divmod(dist.get_rank(), self._stride)
        self.replica, self.stage_rank = divmod(self._offset, job.stage_ranks)
        self._own: dict[int, deque[Any]] = defaultdict(deque)
        self._in_flight: dict[Hashable, list[Any]] = {}

    def send(self, message: Any, pp_rank: int, channel: int, group: int) -> None:
        """Returns at once. A channel keeps its order, and holds one message of each group."""
        if pp_rank == self.pp_rank:
            self._own[channel].append(message)
            return
        for earlier in self._in_flight.pop((channel, group), ()):
            earlier.wait()
        buffer = io.BytesIO()
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
        body = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        self._in_flight[channel, group] = [
            dist.isend(part, self._peer(pp_rank), self._rounds, channel) for part in (torch.tensor([len(body)]), body)
        ]

    def receive(self, pp_rank: int, channel: int) -> Any:
        if pp_rank == self.pp_rank:
            return self._own[channel].popleft()
        size = torch.empty(1, dtype=torch.int64)
        dist.recv(size, self._peer(pp_rank), self._rounds, channel)
        body = torch.empty(int(size), dtype=torch.uint8)
        dist.recv(body, self._peer(pp_rank), self._rounds, channel)
        return pickle.loads(body.numpy().data)

    def flush(self) -> None:
        while self._in_flight:
            for sending in self._in_flight.popitem()[1]:
                sending.wait()

    def agreed(self, value: _Value) -> _Value:
        """Returns the value of the stage's first rank. A near tie may round differently on the others."""
        if self._stage is None:
            return value
        held = [value]
        dist.broadcast_object_list(held, group=self._stage, group_src=0)
        return held[0]

    def _peer(self, pp_rank: int) -> int:
        return pp_rank * self._stride + self._offset
