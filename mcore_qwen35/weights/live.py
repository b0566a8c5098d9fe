"""The weights that a running job's ranks hold between them, as a source that any of them can read."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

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


class LiveWeights:
    """Making it and each read are collectives of all ranks."""

    def __init__(self, find_parameters: Callable[[], Sequence[ShardedParameter]], device: torch.device) -> None:
        """If `find_parameters` raises a `UserError` on any rank, all ranks raise it."""
        self._device = device
        self._held: dict[str, list[ShardedParameter]] = defaultdict(list)
        refusal = None
        try:
            for held in find_parameters():
                for key in {shard.key for shard in held.shards} if held.is_first_replica else ():
                    self._held[key].append(held)
        except UserError as error:
            refusal = error
        own = {key: (parts[0].parameter.dtype, parts[0].parameter.requires_grad) for key, parts in self._held.items()}
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, refusal or own)
        self.dtypes: dict[str, torch.dtype] = {}
        self.frozen: set[str] = set()
        for found in by_rank:
            if isinstance(found, UserError):
                raise found
            self.dtypes |= {key: dtype for key, (dtype, _) in found.items()}
            self.frozen |= {key for key, (_, trains) in found.items() if not trains}

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        out.copy_(self._read(key, box))

    def _read(self, key: str, box: Box) -> Tensor:
        values = torch.zeros(box.shape, dtype=self.dtypes[key], device=self._device)
        for held in self._held.get(key, ()):
            for shard in held.shards:
                if shard.key == key and (part := shard.box.intersection(box)):
                    flat = held.values().detach().reshape(-1)[shard.start :][: shard.box.size]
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
                self._read(*message)

    @staticmethod
    def _announce(message: Any) -> Any:
        held = [message]
        dist.broadcast_object_list(held, src=0)
        return held[0]
