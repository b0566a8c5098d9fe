"""Recognises the upstream functions that the plugin builds on.

A release that changes what crosses a boundary keeps its names and signatures, and would train wrongly in silence. So a
function whose behaviour the plugin relies on is known by a digest of its source, and any release that has the same is
accepted. One that the plugin only wraps need only take the wrapper's arguments.
"""

import hashlib
import inspect
import pkgutil
import sys

from mcore_qwen35.errors import UserError

_Known = dict[str, str | tuple[str, ...]]  # a digest, or the parameters
_MCORE_BRIDGE: _Known = {
    "mcore_bridge.model.register:get_mcore_model": "1c6182d2f676",
    "mcore_bridge.model.register:ModelLoader.__init__": ("self", "config"),
    "mcore_bridge.model.register:ModelLoader.build_model": "b0ff317d17da",
    "mcore_bridge.model.register:ModelLoader.get_mtp_block_spec": "0d5b55a8b46d",
    # Some of these are inherited, so that a new override shows too.
    "mcore_bridge.model.gpts.qwen3_next_gdn:Qwen3NextLoader.build_model": "4fcdaa17654d",
    "mcore_bridge.model.gpts.qwen3_next_gdn:Qwen3NextLoader.get_mtp_block_spec": "0d5b55a8b46d",
    "mcore_bridge.model.gpts.qwen3_next:Qwen3NextLoader.build_model": "b0ff317d17da",
    "mcore_bridge.model.gpts.qwen3_next:Qwen3NextLoader.get_mtp_block_spec": "1191e1733a70",
    "mcore_bridge.model.mm_gpts.qwen3_5:Qwen3_5Loader.build_model": "b0ff317d17da",
    "mcore_bridge.model.mm_gpts.qwen3_5:Qwen3_5Loader.get_mtp_block_spec": "1191e1733a70",
    "mcore_bridge.model.gpt_model:GPTModel.__init__": "b6caa6906c86",
    "mcore_bridge.model.gpt_model:GPTModel.forward": "dfd77d729509",
    "mcore_bridge.model.gpt_model:GPTModel._preprocess": "de79f608511e",
    "mcore_bridge.model.gpt_model:GPTModel._postprocess": "67d05f45793f",
    "mcore_bridge.model.mm_gpt_model:MultimodalGPTModel.__init__": "f995c7dc361c",
    "mcore_bridge.model.mm_gpt_model:MultimodalGPTModel.forward": "e7cc326c349f",
    "mcore_bridge.model.modules.transformer_block:TransformerBlock": "8540ae1f2ff4",
    "mcore_bridge.model.modules.mtp_layer:MultiTokenPredictionLayer.forward": "1e2f95dd9aef",
    "mcore_bridge.patcher:_patch_mtp": "e29a00458e91",
    "mcore_bridge.bridge.gpt_bridge:GPTBridge._convert": "fd60fc6f8853",
    "mcore_bridge.bridge.gpt_bridge:GPTBridge._convert_pre_process": "93849c688c13",
    "mcore_bridge.bridge.gpt_bridge:GPTBridge._convert_mtp_layer": "e86c4795f015",
    "mcore_bridge.bridge.gpt_bridge:GPTBridge._convert_post_process": "83fa988a6667",
}
_MS_SWIFT: _Known = {
    "swift.arguments.base_args.base_args:BaseArguments.save_args": ("self", "output_dir"),
    "swift.megatron.arguments.megatron_args:MegatronArguments._check_bridge_backend": ("self",),
    "swift.megatron.model.utils:get_mcore_model": "0b6d8e8e2cc4",
    "swift.megatron.trainers.utils:get_batch_on_this_pp_rank": "e5c511713ece",
    "swift.megatron.trainers.base:BaseMegatronTrainer._initialize_embedding": ("model",),
    "swift.megatron.trainers.trainer:MegatronTrainer.forward_step": "f753a25fcf7e",
}


def digest(hook: str) -> str | None:
    """Digests a function's or a class's source without blank and comment lines. Returns None if it is gone."""
    try:
        source = inspect.getsource(pkgutil.resolve_name(hook))
    except (ImportError, AttributeError, OSError, TypeError):
        return None
    lines = [line.rstrip() for line in source.splitlines()]
    code = "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _parameters(hook: str) -> tuple[str, ...] | None:
    try:
        return tuple(inspect.signature(pkgutil.resolve_name(hook)).parameters)
    except (ImportError, AttributeError, TypeError):
        return None


def _check(package: str, tested: str, hooks: _Known) -> None:
    changed = []
    for hook, known in hooks.items():
        found = digest(hook) if isinstance(known, str) else _parameters(hook)
        if found != known:
            _, _, name = hook.partition(":")
            changed.append(name)
    if changed:
        raise UserError(
            f"mcore-qwen35 does not recognise this {package}: {', '.join(changed)} is missing or "
            f"different from {tested}'s. Install {package}=={tested}, or a later mcore-qwen35."
        )


def under_ms_swift() -> bool:
    """Returns whether this process is one of ms-swift's `megatron` commands."""
    return "swift.megatron" in sys.modules


def check_hooks() -> None:
    """Refuses an mcore-bridge that is absent, and an mcore-bridge or ms-swift whose functions aren't those above."""
    try:
        import mcore_bridge.model  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"mcore-bridge can't be imported ({error}). Install this project's `mcore-bridge` and `gpu` extras."
        ) from error
    _check("mcore-bridge", "1.6.5", _MCORE_BRIDGE)
    if under_ms_swift():
        _check("ms-swift", "4.6.0", _MS_SWIFT)
