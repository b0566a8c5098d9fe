"""The bytes of the tensors that a block of code makes."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values: object) -> dict[int, torch.UntypedStorage]:
    storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {id(storage): storage for storage in storages}


class _OnHost(TorchDispatchMode):
    """The CPU's allocator keeps no count, so each storage that an operation makes is followed until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0

    def _freed(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _storages((args, kwargs))
        result = func(*args, **(kwargs or {}))
        for key, storage in _storages(result).items():
            if key not in inputs:
                self.now += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result


class _OnGpu:
    def __enter__(self) -> "_OnGpu":
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *error: object) -> None:
        pass

    @property
    def now(self) -> int:
        return torch.cuda.memory_allocated() - self._before

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() - self._before


def counting_bytes(device: torch.device) -> _OnGpu | _OnHost:
    """Returns a context whose `now` and `peak` are bytes, counted from its start."""
    return _OnGpu() if device.type == "cuda" else _OnHost()
