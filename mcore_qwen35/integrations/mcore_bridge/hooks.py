"""Checks that mcore-bridge and ms-swift have the functions that the plugin wraps or calls, with those parameters.

What those functions do is checked on the model itself, before any weight is updated: see `behaviour.py`.
"""

import inspect
import pkgutil
import sys

from mcore_qwen35.errors import UserError

_Hooks = dict[str, tuple[str, ...]]  # the parameters that each must begin with
_BRIDGE = "mcore_bridge.bridge.gpt_bridge:GPTBridge"
_PART = ("self", "mg_model", "hf_state_dict", "hf_prefix", "to_mcore")
_MCORE_BRIDGE: _Hooks = {
    "mcore_bridge.model.register:ModelLoader.__init__": ("self", "config"),
    "mcore_bridge.model.register:ModelLoader.get_mtp_block_spec": ("self", "transformer_layer_spec", "vp_stage"),
    "mcore_bridge.model.gpt_model:GPTModel._preprocess": ("self", "input_ids", "position_ids", "decoder_input"),
    "mcore_bridge.model.gpt_model:GPTModel._postprocess": (
        "self",
        "hidden_states",
        "input_ids",
        "position_ids",
        "labels",
    ),
    f"{_BRIDGE}._convert": ("self", "mg_models", "hf_state_dict", "hf_prefix", "to_mcore", "tqdm_desc"),
    f"{_BRIDGE}._convert_pre_process": _PART,
    f"{_BRIDGE}._convert_post_process": _PART,
    f"{_BRIDGE}._convert_mtp_layer": ("self", "lm_model", "hf_state_dict", "hf_prefix", "layer_idx", "to_mcore"),
    f"{_BRIDGE}._set_final_layernorm": ("self", "lm_model", "hf_state_dict", "to_mcore"),
}
_MS_SWIFT: _Hooks = {
    "swift.arguments.base_args.base_args:BaseArguments.save_args": ("self", "output_dir"),
    "swift.megatron.arguments.megatron_args:MegatronArguments._check_bridge_backend": ("self",),
    "swift.megatron.trainers.base:BaseMegatronTrainer._initialize_embedding": ("model",),
}
TESTED = {"mcore-bridge": "1.8.0", "ms-swift": "4.6.0"}


def _parameters(hook: str) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(pkgutil.resolve_name(hook)).parameters)
    except (ImportError, AttributeError, TypeError):
        return ()


def _check(package: str, hooks: _Hooks) -> None:
    changed = [hook.partition(":")[2] for hook, known in hooks.items() if _parameters(hook)[: len(known)] != known]
    if changed:
        raise UserError(
            f"mcore-qwen35 can't work with this {package}: {', '.join(changed)} is missing or takes other arguments. "
            f"Install {package}=={TESTED[package]}, or a later mcore-qwen35."
        )


def under_ms_swift() -> bool:
    """Returns whether this process is one of ms-swift's `megatron` commands."""
    return "swift.megatron" in sys.modules


def check_hooks() -> None:
    """Refuses an mcore-bridge that is absent, and an mcore-bridge or ms-swift that lacks a function above."""
    try:
        import mcore_bridge.model  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"mcore-bridge can't be imported ({error}). Install this project's `mcore-bridge` and `gpu` extras."
        ) from error
    _check("mcore-bridge", _MCORE_BRIDGE)
    if under_ms_swift():
        _check("ms-swift", _MS_SWIFT)
