"""Messages between the ranks of one pipeline, and agreement between the ranks that share a stage.

They pass through host memory. A round's activations are small, and gloo's sends never wait for one another, as two
ranks' NCCL sends in opposite directions would.
"""

import io
import pickle
from collections import defaultdict, deque
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.trainer.config.sizes import Sizes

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
    """Every rank must make one at the same point, since it creates process groups."""

    def __init__(self, sizes: Sizes, stage_ranks: int, timeout_minutes: float) -> None:
        """`stage_ranks` consecutive ranks hold one copy of a stage between them."""
        timeout = timedelta(minutes=timeout_minutes)
        # A copy of the model that has finished waits here for the others. A rank that dies is noticed all the same.
        self.world = dist.new_group(backend="gloo", timeout=timedelta(days=20))
        self._rounds = dist.new_group(backend="gloo", timeout=timeout)
        self._stage = None
        if stage_ranks > 1:
            self._stage, _ = dist.new_subgroups(stage_ranks, backend="gloo", timeout=timeout)
        self._stride = sizes.world // sizes.pp  # between one pipeline's ranks
        self.pp_rank, self._offset = divmod(dist.get_rank(), self._stride)
        self.replica, self.stage_rank = divmod(self._offset, stage_ranks)
        self._own: dict[int, deque[Any]] = defaultdict(deque)  # by channel: what this rank has sent to itself
        self._in_flight: dict[tuple[int, int], list[Any]] = {}  # by channel and group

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
        size = torch.tensor([len(body)])
        self._in_flight[channel, group] = [
            dist.isend(size, self._peer(pp_rank), self._rounds, channel),
            dist.isend(body, self._peer(pp_rank), self._rounds, channel),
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
        """Waits until every message has been sent."""
        while self._in_flight:
            _, sends = self._in_flight.popitem()
            for send in sends:
                send.wait()

    def agreed(self, value: _Value) -> _Value:
        """Returns the value of the stage's first rank. A near tie may round differently on the others."""
        if self._stage is None:
            return value
        values = [value]
        dist.broadcast_object_list(values, group=self._stage, group_src=0)
        return values[0]

    def _peer(self, pp_rank: int) -> int:
        return pp_rank * self._stride + self._offset
