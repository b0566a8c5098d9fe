"""Finds the parameters that a chunk computes with now, after a host has replaced or wrapped some of them."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.shards import ShardedParameter


def current_parameters(chunk: nn.Module, built: Mapping[ShardedParameter, str]) -> list[ShardedParameter]:
    """Returns `built` with the chunk's present parameters, or refuses a change that no exported tensor could hold.

    Args:
        chunk: The chunk as it is now.
        built: Its parameters as they were built, with their names.
    """
    by_name = dict(chunk.named_parameters())
    # A wrapper, such as torch.compile's, changes a name and keeps the parameter. A parametrisation changes its value.
    still_used = {id(parameter) for name, parameter in by_name.items() if ".parametrizations." not in name}
    current = []
    for sharded, name in built.items():
        parameter = by_name.get(name)
        if parameter is None and id(sharded.parameter) in still_used:
            parameter = sharded.parameter
        if parameter is None or parameter.shape != sharded.parameter.shape:
            raise _changed(f"{name} has been removed, wrapped or resized")
        current.append(replace(sharded, parameter=parameter))
    # A module that the host has put beside ours, such as a value head, is its own business.
    our_modules = {_top_module(name) for name in built.values()}
    known = {id(sharded.parameter) for sharded in current}
    for name, parameter in by_name.items():
        if id(parameter) not in known and _top_module(name) in our_modules:
            raise _changed(f"{name} has been added")
    return current


def _top_module(name: str) -> str:
    return name.partition(".")[0]


def _changed(problem: str) -> UserError:
    return UserError(
        f"The model's parameter {problem} since it was built, so its weights no longer are Hugging Face's. "
        "Merge the change into the original modules, and put those back."
    )
