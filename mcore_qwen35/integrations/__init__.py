"""Pipeline stages that hold only the MTP head or the loss, for mcore-bridge and ms-swift."""

import dataclasses
import functools
from pathlib import Path

from mcore_qwen35.errors import UserError, did_you_mean

__all__ = ["MS_SWIFT_PLUGIN", "register"]

# The file to give to ms-swift's --external_plugins.
MS_SWIFT_PLUGIN = Path(__file__).parent / "ms_swift" / "mcore_qwen35_plugin.py"


def register(*model_types: str) -> None:
    """Wraps the loader and the bridge of these entries in mcore-bridge's registry: by default Qwen3.5 and Qwen3-Next.

    Call it on every rank before making a `ModelConfig`. Calling it again changes nothing.

    Args:
        model_types: Keys of mcore-bridge's `MODEL_MAPPING`, such as `qwen3_5`.
    """
    from mcore_qwen35.integrations.mcore_bridge.hooks import check_hooks, under_ms_swift

    check_hooks()

    from mcore_bridge.model.register import MODEL_MAPPING, register_model

    from mcore_qwen35.integrations.mcore_bridge.bridge import OwnershipBridge
    from mcore_qwen35.integrations.mcore_bridge.loader import SplitLoader, watch_other_models

    for name in model_types or ("qwen3_5", "qwen3_next"):
        if name not in MODEL_MAPPING:
            entries = [key for key, meta in MODEL_MAPPING.items() if name in meta.model_types]
            hint = f" It lists that model under {entries[0]!r}." if entries else did_you_mean(name, MODEL_MAPPING)
            raise UserError(f"mcore-bridge's registry has no entry {name!r}.{hint}")
        meta = MODEL_MAPPING[name]
        loader = _with_mixin(SplitLoader, meta.loader)
        bridge = _with_mixin(OwnershipBridge, meta.bridge_cls)
        register_model(dataclasses.replace(meta, loader=loader, bridge_cls=bridge), exist_ok=True)
    watch_other_models()
    if under_ms_swift():
        from mcore_qwen35.integrations.mcore_bridge.arguments import (
            guard_backend,
            guard_new_tokens,
            keep_out_of_checkpoints,
        )

        guard_backend()
        guard_new_tokens()
        keep_out_of_checkpoints(MS_SWIFT_PLUGIN)


@functools.cache
def _with_mixin(mixin: type, base: type) -> type:
    """Returns a subclass of both. It keeps the name of `base`, which mcore-bridge and ms-swift print."""
    if issubclass(base, mixin):
        return base
    return type(base.__name__, (mixin, base), {"__module__": mixin.__module__})
