"""The two backends, as Megatron's spec providers: which class fills each slot of a layer."""

from typing import Any, Literal

from megatron.core.models.backends import LocalSpecProvider

from mcore_qwen35.model.torch_modules import CoreAttention, NormColumnLinear, RMSNorm, StackedExperts
from mcore_qwen35.runtime.packages import Backend
from mcore_qwen35.runtime.versions import experts_slot


class TorchSpecProvider(LocalSpecProvider):
    def fuse_layernorm_and_linear(self) -> Literal[True]:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return NormColumnLinear

    def layer_norm(self, *args: Any, **kwargs: Any) -> type:
        return RMSNorm

    def core_attention(self) -> type:
        return CoreAttention

    def grouped_mlp_modules(self, *args: Any, **kwargs: Any) -> Any:
        return experts_slot(StackedExperts)


def spec_provider(backend: Backend) -> Any:
    if backend == "torch":
        return TorchSpecProvider()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    return TESpecProvider()
