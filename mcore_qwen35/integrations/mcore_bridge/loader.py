"""A mixin for any mcore-bridge loader: it builds chunks that may hold the MTP head or the loss alone."""

import functools
from typing import Any

from mcore_bridge.model import GPTModel, MultimodalGPTModel
from mcore_bridge.model.register import ModelLoader

from mcore_qwen35.compat.groups import keep_embedding_group, replace_embedding_group
from mcore_qwen35.integrations.mcore_bridge.model import SplitGPTModel, SplitMultimodalGPTModel
from mcore_qwen35.integrations.mcore_bridge.placement import check_supported, refusal, split_placement
from mcore_qwen35.integrations.mcore_bridge.releases import spec_for_the_head
from mcore_qwen35.layout.placement import EMBEDDING

_SPLIT_MODELS = {GPTModel: SplitGPTModel, MultimodalGPTModel: SplitMultimodalGPTModel}


class SplitLoader(ModelLoader):
    """Chooses the split model's class, and puts the ranks that hold the embedding in Megatron's embedding group."""

    model_cls: type

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        placement = split_placement(config)
        self._is_split = placement is not None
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
        if self._is_split:
            transformer_layer_spec = spec_for_the_head(self, transformer_layer_spec)
        return super().get_mtp_block_spec(transformer_layer_spec, vp_stage=vp_stage)


@functools.cache
def watch_other_models() -> None:
    """Has every model that the plugin leaves alone, of any family, claim Megatron's own embedding group.

    A process has one such group, so a model that needs other ranks in it is then refused.
    """
    initialize = ModelLoader.__init__

    @functools.wraps(initialize)
    def initialize_and_keep_group(loader: ModelLoader, config: Any) -> None:
        initialize(loader, config)
        if isinstance(loader, SplitLoader) and split_placement(config) is not None:
            return
        # Megatron sums nothing over the group for a model with one copy of the embedding.
        has_copies = config.mtp_num_layers or not config.untie_embeddings_and_output_weights
        if has_copies and config.pipeline_model_parallel_size > 1:
            keep_embedding_group()

    ModelLoader.__init__ = initialize_and_keep_group
