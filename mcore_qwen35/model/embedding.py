"""The token embedding, split by vocabulary over TP."""

import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mcore_qwen35.kernels.main_grad import embedding


class _WordEmbeddings(tensor_parallel.VocabParallelEmbedding):
    """Before 0.20, Megatron's allocates a gradient of the whole table for the few rows that a micro-batch reads."""

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp_group.size() == 1:
            return embedding(tokens, self.weight)
        local = tokens - self.vocab_start_index
        clamped = local.clamp(0, len(self.weight) - 1)
        rows = embedding(clamped, self.weight)
        rows = rows.masked_fill_((clamped != local)[..., None], 0)  # Those tokens are another TP rank's.
        if self.reduce_scatter_embeddings:
            rows = rows.transpose(0, 1).contiguous()
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, group=self.tp_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(rows, group=self.tp_group)


def build_embedding(config: TransformerConfig, vocab_size: int, tp_group: dist.ProcessGroup) -> LanguageModelEmbedding:
    """Returns Megatron's embedding, with no position embeddings. `vocab_size` includes the padding."""
    module = LanguageModelEmbedding(config, vocab_size, 0, "none", tp_group=tp_group)
    module.word_embeddings.__class__ = _WordEmbeddings  # Megatron has no slot for it.
    return module
