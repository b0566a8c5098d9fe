"""The weights that a running job's ranks hold between them, as a source that any of them can read."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.progress import on_progress
from mcore_qwen35.weights.shards import ShardedParameter

_STILL_WORKING = "still working"
_FINISHED = "finished"
_SILENCE_SECONDS = 0.5


class _Kind(NamedTuple):
    dtype: torch.dtype
    is_trainable: bool


class LiveWeights:
    """Reads any box of the model on every rank. Making one is a collective of all ranks, and so is each read."""

    def __init__(self, find_parameters: Callable[[], Sequence[ShardedParameter]], device: torch.device) -> None:
        """`find_parameters` returns this rank's. If it raises a `UserError` on any rank, all ranks raise it."""
        self._device = device
        self._parameters: dict[str, list[ShardedParameter]] = defaultdict(list)  # by key: this rank's first replicas
        refusal = None
        try:
            for sharded in find_parameters():
                if sharded.is_first_replica:
                    for key in {shard.key for shard in sharded.shards}:
                        self._parameters[key].append(sharded)
        except UserError as error:
            refusal = error
        own_kinds = {}
        for key, holders in self._parameters.items():
            parameter = holders[0].parameter
            own_kinds[key] = _Kind(parameter.dtype, parameter.requires_grad)

        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, refusal or own_kinds)
        self.dtypes: dict[str, torch.dtype] = {}
        self.frozen: set[str] = set()
        for answer in by_rank:
            if isinstance(answer, UserError):
                raise answer
            for key, kind in answer.items():
                self.dtypes[key] = kind.dtype
                if not kind.is_trainable:
                    self.frozen.add(key)

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        out.copy_(self._read(key, box))

    def _read(self, key: str, box: Box) -> Tensor:
        values = torch.zeros(box.shape, dtype=self.dtypes[key], device=self._device)
        for sharded in self._parameters.get(key, ()):
            for shard in sharded.shards:
                if shard.key != key:
                    continue
                part = shard.box.intersection(box)
                if part:
                    flat = sharded.values().detach().reshape(-1)[shard.start : shard.start + shard.box.size]
                    values[part.inside(box)] = flat.view(shard.box.shape)[part.inside(shard.box)]
        # Just one rank holds each element, so a sum of bytes keeps every bit, even those of -0.0.
        dist.all_reduce(values.view(torch.uint8))
        return values

    def on_first_rank(self, work: Callable[[Source], None]) -> None:
        """Runs `work` on rank 0, while the others join each read that it makes. If it fails, all ranks raise.

        The others wait in a broadcast. So that the group's timeout doesn't end that while rank 0 copies or flushes
        files, rank 0 also sends one whenever it has made progress and has been silent for a while.
        """
        if dist.get_rank() > 0:
            self._serve_first_rank()
            return
        last_sent = time.monotonic()

        def read_into(key: str, box: Box, out: Tensor) -> None:
            nonlocal last_sent
            self._announce((key, box))
            self.read_into(key, box, out)
            last_sent = time.monotonic()

        def keep_the_others_waiting() -> None:
            nonlocal last_sent
            if time.monotonic() - last_sent > _SILENCE_SECONDS:
                self._announce(_STILL_WORKING)
                last_sent = time.monotonic()

        try:
            with on_progress(keep_the_others_waiting):
                work(SimpleNamespace(read_into=read_into))
        except Exception as error:
            self._announce(error if isinstance(error, RunError) else RunError(f"Rank 0 failed: {error}"))
            raise
        self._announce(_FINISHED)

    def _serve_first_rank(self) -> None:
        while True:
            message = self._announce(None)
            if isinstance(message, RunError):
                raise message
            if message == _FINISHED:
                return
            if message != _STILL_WORKING:
                key, box = message
                self._read(key, box)

    @staticmethod
    def _announce(message: Any) -> Any:
        """Returns rank 0's message on every rank."""
        messages = [message]
        dist.broadcast_object_list(messages, src=0)
        return messages[0]
