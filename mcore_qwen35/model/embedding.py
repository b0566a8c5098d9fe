"""The token embedding, split by vocabulary over TP."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mcore_qwen35.kernels.main_grad import embedding


class _WordEmbeddings(tensor_parallel.VocabParallelEmbedding):
    """Before 0.20, Megatron's makes a whole table of gradient for the few rows that a micro-batch reads."""

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp_group.size() == 1:
            return embedding(tokens, self.weight)
        local = tokens - self.vocab_start_index
        own = local.clamp(0, len(self.weight) - 1)
        rows = embedding(own, self.weight).masked_fill_((own != local)[..., None], 0)
        if self.reduce_scatter_embeddings:
            rows = rows.transpose(0, 1).contiguous()
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, group=self.tp_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(rows, group=self.tp_group)


def build_embedding(config: TransformerConfig, vocab_size: int, tp_group: Any) -> LanguageModelEmbedding:
    module = LanguageModelEmbedding(config, vocab_size, 0, "none", tp_group=tp_group)
    module.word_embeddings.__class__ = _WordEmbeddings  # Megatron has no slot for it.
    return module
