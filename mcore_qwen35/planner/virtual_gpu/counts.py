"""What the virtual GPU counts: launches, bytes and host waits by source line, and the memory that tensors hold."""

import math
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

# Work that these packages launch is charged to the line that called into them.
_PASSED_OVER = (
    "torch",
    "triton",
    "contextlib",
    "typing_extensions",
    "fla.utils",
    "mcore_qwen35.planner.virtual_gpu",
    "mcore_qwen35.planner.rehearsal",
    "mcore_qwen35.rehearsal",
)
_FILES: dict[str, str | None] = {}  # what `_file_to_charge` returned, by path


def _file_to_charge(module: str, path: str) -> str | None:
    """Returns a module's path from its top package down, or None if the module is passed over."""
    if any(module == name or module.startswith(f"{name}.") for name in _PASSED_OVER):
        return None
    depth = module.count(".") + 1
    if path.endswith("__init__.py"):
        depth += 1
    return "/".join(Path(path).parts[-depth:])


def source_line() -> str:
    """Returns the innermost running line that is neither torch's, Triton's nor the virtual GPU's own.

    The backward pass of one of torch's operators has no such line, and goes by its name in the graph.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name == "_engine_run_backward":
            node = torch._C._current_autograd_node()
            if node:
                return type(node).__name__
        path = code.co_filename
        if path not in _FILES:
            _FILES[path] = _file_to_charge(frame.f_globals.get("__name__", ""), path)
        file = _FILES[path]
        if file:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "unknown"


def _bytes_of(tensor: Tensor) -> int:
    """A broadcast tensor is read once."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor.nbytes
    return tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, strides, strict=True) if stride)


@dataclass
class Counts:
    """The first four counters are keyed by source line. Bytes moved are the sizes of a launch's tensors, each once."""

    launches: Counter[str] = field(default_factory=Counter)
    bytes_moved: Counter[str] = field(default_factory=Counter)
    host_waits: Counter[str] = field(default_factory=Counter)
    flops: Counter[str] = field(default_factory=Counter)
    kernels: Counter[str] = field(default_factory=Counter)
    bytes_sent: Counter[str] = field(default_factory=Counter)  # by process group

    def launch(self, kernel: str, tensors: Iterable[Tensor], flops: int = 0) -> None:
        """Counts one launch of `kernel`, which reads or writes `tensors`, at the running source line."""
        line = source_line()
        if flops:
            self.flops[line] += flops
        self.kernels[kernel] += 1
        self.launches[line] += 1
        bytes_by_tensor = {id(tensor): _bytes_of(tensor) for tensor in tensors}
        self.bytes_moved[line] += sum(bytes_by_tensor.values())

    def host_wait(self) -> None:
        self.host_waits[source_line()] += 1

    def clear(self) -> None:
        for counter in vars(self).values():
            counter.clear()


@dataclass(slots=True, eq=False)
class Block:
    """The life of one storage. `born` and `freed` are times: the number of allocations that had been made by then."""

    size: int
    line: str
    born: int
    freed: float = math.inf


@dataclass
class Memory:
    """The bytes of the storages on the device, with none of an allocator's rounding or caching."""

    allocated: int = 0
    peak: int = 0
    history: list[Block] | None = None  # If it is a list, every allocation is added to it.
    peak_time: int = 0  # the length of `history` at the peak


COUNTS = Counts()
MEMORY = Memory()


class Allocation:
    """A storage is on the device if it holds one of these, which then lives exactly as long as the storage."""

    __slots__ = ("__weakref__", "_memory", "_size", "block")

    def __init__(self, size: int) -> None:
        self._size = size
        self._memory = MEMORY  # `__del__` may run at exit, when the module's globals are gone.
        self.block: Block | None = None
        history = MEMORY.history
        if history is not None:
            self.block = Block(size, source_line(), len(history))
            history.append(self.block)
        MEMORY.allocated += size
        if MEMORY.allocated > MEMORY.peak:
            MEMORY.peak = MEMORY.allocated
            MEMORY.peak_time = len(history or ())

    def __del__(self) -> None:
        self._memory.allocated -= self._size
        if self.block:
            self.block.freed = len(self._memory.history or ())
