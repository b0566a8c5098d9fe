"""Lays a mixin over a class that is known only at run time."""

from functools import cache


@cache
def with_mixin(mixin: type, base: type) -> type:
    """The subclass keeps the name of `base`, which mcore-bridge and ms-swift print."""
    return base if issubclass(base, mixin) else type(base.__name__, (mixin, base), {"__module__": mixin.__module__})
