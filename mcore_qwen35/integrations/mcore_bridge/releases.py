"""What differs between mcore-bridge 1.6 and 1.8. ms-swift 4.6 is written for 1.6, and installs 1.8."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

_NO_PIPELINE = {
    "pipeline_model_parallel_layout": None,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
}


def let_ms_swift_import() -> None:
    """ms-swift 4.6 imports `unwrap_model` from mcore-bridge, which 1.8 has dropped. It only ever called Megatron's."""
    import mcore_bridge
    from megatron.core.utils import unwrap_model

    if not hasattr(mcore_bridge, "unwrap_model"):
        mcore_bridge.unwrap_model = unwrap_model


@contextlib.contextmanager
def _without_pipeline(config: Any) -> Iterator[None]:
    """Changes the config itself, since a spec may keep the config that it was made with."""
    kept = {name: getattr(config, name) for name in _NO_PIPELINE}
    vars(config).update(_NO_PIPELINE)
    try:
        yield
    finally:
        vars(config).update(kept)


def spec_for_the_head(loader: Any, stage_spec: Any) -> Any:
    """Returns a block whose last layer the MTP head is to copy. 1.6 would look for that layer on the head's stage."""
    if hasattr(loader, "decoder_layer_specs"):
        return stage_spec
    with _without_pipeline(loader.config):
        whole = loader.get_transformer_layer_spec(vp_stage=None)
    # These are the replacements that `build_model` makes in a stage's own layers.
    loader._set_shared_expert_gate(whole)
    loader._set_transformer_layer(whole)
    loader._replace_mla_attention(whole)
    loader._replace_router(whole)
    return dataclasses.replace(whole, layer_specs=whole.layer_specs[-1:])


def may_start_a_new_head(config: Any) -> bool:
    """Returns whether a head that the model's files lack is drawn at random. 1.6 always does that."""
    return bool(getattr(config, "mtp_allow_random_init", True))


def deferred_tensors(bridge: Any, hf_prefix: str) -> Iterator[Any]:
    """Yields what the layer that was just saved has left to be streamed after it, as 1.8 lets a layer do."""
    if getattr(bridge, "_pending_export_iter", None) is not None:
        yield from bridge._drain_pending_export(hf_prefix)
