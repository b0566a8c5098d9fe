"""A mixin for any mcore-bridge loader: the MTP head is described by the whole model, not by its own stage."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from mcore_bridge.model import GPTModel, MultimodalGPTModel
from mcore_bridge.model.register import ModelLoader

from mcore_qwen35.compat.groups import keep_embedding_group, replace_embedding_group
from mcore_qwen35.integrations.mcore_bridge.model import SplitGPTModel, SplitMultimodalGPTModel
from mcore_qwen35.integrations.mcore_bridge.placement import check_supported, refusal, split_placement
from mcore_qwen35.layout.placement import EMBEDDING

_SPLIT_MODELS = {GPTModel: SplitGPTModel, MultimodalGPTModel: SplitMultimodalGPTModel}
_NO_PIPELINE = {
    "pipeline_model_parallel_layout": None,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
}


@contextlib.contextmanager
def _without_pipeline(config: Any) -> Iterator[None]:
    """Changes the config itself, since a spec may keep the config that it was made with."""
    kept = {name: getattr(config, name) for name in _NO_PIPELINE}
    vars(config).update(_NO_PIPELINE)
    try:
        yield
    finally:
        vars(config).update(kept)


class WholeModelLoader(ModelLoader):
    """Gives the MTP block the spec of the whole model's last layer, so that its stage needs no layer of its own."""

    model_cls: type

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        placement = split_placement(config)
        self._placement = placement
        if placement is None:
            return
        check_supported(config, placement)
        if self.model_cls not in _SPLIT_MODELS:
            raise refusal(
                config,
                f"{self.model_cls.__name__} has a forward of its own, which mcore-qwen35 can't split. "
                "Keep the final decoder layer, m and L on one stage, as in ...tmL.",
            )
        self.model_cls = _SPLIT_MODELS[self.model_cls]
        embedding_ranks = placement.ranks_holding(EMBEDDING) if placement.replicas else [0]
        replace_embedding_group(embedding_ranks)

    def get_mtp_block_spec(self, transformer_layer_spec: Any, vp_stage: int | None = None) -> Any:
        if self._placement is not None:
            whole = self._whole_model_spec()
            transformer_layer_spec = dataclasses.replace(whole, layer_specs=whole.layer_specs[-1:])
        return super().get_mtp_block_spec(transformer_layer_spec, vp_stage=vp_stage)

    def _whole_model_spec(self) -> Any:
        """Returns every decoder layer, after the replacements that `build_model` makes in a stage's own."""
        with _without_pipeline(self.config):
            spec = self.get_transformer_layer_spec(vp_stage=None)
        self._set_shared_expert_gate(spec)
        self._set_transformer_layer(spec)
        self._replace_mla_attention(spec)
        self._replace_router(spec)
        return spec


@functools.cache
def watch_other_models() -> None:
    """Has every model that the plugin leaves alone, of any family, claim Megatron's own embedding group.

    A process has one such group, so a model that needs other ranks in it is then refused.
    """
    initialize = ModelLoader.__init__

    @functools.wraps(initialize)
    def initialize_and_keep_group(loader: ModelLoader, config: Any) -> None:
        initialize(loader, config)
        if isinstance(loader, WholeModelLoader) and split_placement(config) is not None:
            return
        # Megatron sums nothing over the group for a model with one copy of the embedding.
        has_copies = config.mtp_num_layers or not config.untie_embeddings_and_output_weights
        if has_copies and config.pipeline_model_parallel_size > 1:
            keep_embedding_group()

    ModelLoader.__init__ = initialize_and_keep_group
