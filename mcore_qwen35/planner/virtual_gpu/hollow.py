"""Runs torch's operators for their results' shapes alone.

A hollow tensor is an ordinary CPU tensor on memory that is mapped and never written, so it costs nothing and reads as
zeros. Unlike a meta tensor, it mixes with real indices and masks, and has an address, by which Transformer Engine tells
how queries, keys and values are laid out.
"""

import functools
import mmap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_UNRESERVED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE, which Python names only from 3.13
_SMALL = 2**16  # elements, or bytes, that are cheaper to handle for real
_LARGEST_ON_HOST = 2**20  # the elements of the largest floats that the host computes, such as a row's loss weights
_LARGEST_MASK = 2**27
_NEED_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "is_nonzero"}
METADATA_ONLY = {"_unsafe_view", "set_", "resize_", "record_stream", "is_pinned", "is_same_size"}


class _Outline(NamedTuple):
    """All of a result tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int
    operand: int | None  # which of the operands it is, if the operator writes in place


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among `values`, and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def hollow_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, storage_bytes: int) -> Tensor:
    if storage_bytes <= _SMALL:
        memory = torch.zeros(storage_bytes, dtype=torch.uint8)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, storage_bytes, _UNRESERVED), dtype=torch.uint8)
        vars(memory.untyped_storage())["is_hollow"] = dtype.is_floating_point
    return torch.empty(0, dtype=dtype).set_(memory.untyped_storage(), 0, shape, strides)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


_OUTLINES: dict[Any, tuple[Any, list[_Outline]]] = {}


def _outline(func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> tuple[Any, list[_Outline]]:
    """Returns the result as outlines, and a flat list of them. Each new set of shapes runs once, on the meta device."""
    key = func, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values()))
    if key not in _OUTLINES:
        meta_operands: list[Tensor] = []

        def on_meta(value: Any) -> Any:
            if isinstance(value, Tensor):
                meta_operand = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
                meta_operands.append(meta_operand)
                return meta_operand
            return torch.device("meta") if isinstance(value, torch.device) else value

        def outlined(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            operand = next((index for index, each in enumerate(meta_operands) if each is value), None)
            return _Outline(value.shape, value.stride(), value.dtype, value.untyped_storage().nbytes(), operand)

        meta_args, meta_kwargs = tree_map(on_meta, (args, kwargs))
        if not operands:
            meta_kwargs["device"] = "meta"
        result = func(*meta_args, **meta_kwargs)
        outlines = [outlined(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        _OUTLINES[key] = tree_map(outlined, result), outlines
    return _OUTLINES[key]


def _filled(result: Any, operands: list[Tensor]) -> Any:
    """Returns `result` with a tensor in place of each outline."""
    if isinstance(result, _Outline):
        if result.operand is not None:
            return operands[result.operand]
        return hollow_tensor(result.shape, result.strides, result.dtype, result.storage_bytes)
    if isinstance(result, list | tuple):
        return type(result)(_filled(part, operands) for part in result)
    return result


@functools.cache
def _name_if_skippable(func: Any) -> str | None:
    """Returns None for an operator that always runs."""
    name = func.overloadpacket.__name__
    is_free = func.is_view or torch.Tag.inplace_view in func.tags or name in METADATA_ONLY
    if is_free or name in _NEED_VALUES or func.namespace != "aten":
        return None
    return name


def run_hollow(
    func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor], on_device: bool, largest: int = _LARGEST_MASK
) -> Any:
    """Computes integers and masks of up to `largest` elements, and the host's small floats. The rest is hollow."""
    if on_device and func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
        return func(*args) or 1e-30  # Megatron takes a short cut where a gradient's norm is exactly zero.
    name = _name_if_skippable(func)
    if name is None:
        return func(*args, **kwargs)
    most_elements = max(map(Tensor.numel, operands), default=0)
    reads_floats = any(map(Tensor.is_floating_point, operands))
    reads_only_small_integers = operands and not reads_floats and most_elements <= _SMALL
    if reads_only_small_integers and largest > _SMALL and "dtype" not in kwargs:
        return func(*args, **kwargs)
    # The shapes of the next two operators' results depend on their operands' values.
    if name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
        return func(*args, **kwargs)
    if name == "repeat_interleave" or (most_elements <= largest and _builds_a_mask_from_floats(name)):
        return func(*args, **kwargs)
    # What comes from the device stays hollow on the host, where an offloaded optimizer has gigabytes of it.
    on_device = on_device or any(vars(operand.untyped_storage()).get("is_hollow") for operand in operands)
    if not func._schema.returns:
        is_real = not on_device and most_elements <= _LARGEST_ON_HOST
        return func(*args, **kwargs) if is_real else None
    result, outlines = _outline(func, args, kwargs, operands)
    for outline in outlines:
        most_elements = max(most_elements, outline.storage_bytes // outline.dtype.itemsize)
    if any(outline.dtype.is_floating_point for outline in outlines):
        is_real = not on_device and most_elements <= _LARGEST_ON_HOST
    elif name == "_to_copy" or not reads_floats:
        is_real = most_elements <= largest
    else:
        is_real = most_elements <= _SMALL
    return func(*args, **kwargs) if is_real else _filled(result, operands)


def _builds_a_mask_from_floats(name: str) -> bool:
    """With `deterministic_mode`, Megatron's router marks each token's experts with floats."""
    return name in ("ones_like", "index_put_") and torch.are_deterministic_algorithms_enabled()


class ShapesOnly(TorchDispatchMode):
    """Runs the inside of a stand-in for a fused kernel, which then checks its arguments and computes nothing large."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        operands = tensors_in((*args, *kwargs.values()))
        return run_hollow(func, args, kwargs, operands, on_device=True, largest=_SMALL)
