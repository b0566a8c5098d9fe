"""The two backends, as Megatron's spec providers, and the torch backend's modules.

Those have Transformer Engine's structure and checkpoint keys, so one checkpoint serves both backends.
"""

from typing import Any, Literal

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.compat.packages import Backend, uses_flash_linear
from mcore_qwen35.compat.versions import experts_slot
from mcore_qwen35.kernels import flash_linear
from mcore_qwen35.kernels.attention import causal_attention
from mcore_qwen35.kernels.experts import grouped_linear, scaled_swiglu
from mcore_qwen35.kernels.norm import rms_norm
from mcore_qwen35.model.microbatch import Packing


def new_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Leaves it uninitialised: every parameter is filled from a source of weights once it is built."""
    return nn.Parameter(torch.empty(*shape, dtype=dtype, device=torch.cuda.current_device()))


def _norm_weight(config: TransformerConfig, size: int) -> nn.Parameter:
    weight = new_parameter(size, dtype=config.params_dtype)
    vars(weight).update(sequence_parallel=config.sequence_parallel)
    return weight


def zero_centred_norm(config: TransformerConfig, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It multiplies by 1 + weight, which bf16 can't hold. torch's fused kernel takes no fp32 weight with bf16 input."""
    kernel = flash_linear.rms_norm if uses_flash_linear(config, x.device.type) else rms_norm
    return kernel(x, 1 + weight.float(), eps)


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.config, self.eps = config, eps
        self.weight = _norm_weight(config, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return zero_centred_norm(self.config, x, self.weight, self.eps)


class NormColumnLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(input_size, output_size, config=config, **kwargs)
        self.layer_norm_weight = _norm_weight(config, input_size)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return super().forward(zero_centred_norm(self.config, x, self.layer_norm_weight, self.config.layernorm_epsilon))


class CoreAttention(nn.Module):
    """Causal attention over [seq, batch, heads, dim], or over packed [seq, heads, dim]."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.dropout = config.attention_dropout

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Packing | None = None, **_: Any
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if packed_seq_params is None:
            return causal_attention(query, key, value, None, dropout).flatten(2)
        query, key, value = (x[:, None] for x in (query, key, value))
        return causal_attention(query, key, value, packed_seq_params.documents, dropout).flatten(1)


class _GroupedLinear(nn.Module):
    def __init__(self, *shape: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = new_parameter(*shape, dtype=dtype)

    def forward(self, x: Tensor, counts: list[int]) -> tuple[Tensor, None]:
        return grouped_linear(x, counts, self.weight), None


class StackedExperts(nn.Module):
    """This rank's routed experts, each projection of them in one parameter."""

    def __init__(self, num_local_experts: int, config: TransformerConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.groups, self.fuses_activation = pg_collection, config.bias_activation_fusion
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.linear_fc1 = _GroupedLinear(num_local_experts, 2 * width, hidden, dtype=config.params_dtype)
        self.linear_fc2 = _GroupedLinear(num_local_experts, hidden, width, dtype=config.params_dtype)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        counts = tokens_per_expert.tolist()
        projected, _ = self.linear_fc1(tokens, counts)
        if self.fuses_activation:
            return self.linear_fc2(weighted_bias_swiglu_impl(projected, None, probs[:, None]), counts)
        return self.linear_fc2(scaled_swiglu(projected, probs), counts)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        return {
            f"{prefix}{name}.weight": self._by_expert(f"{prefix}experts.{name}.weight", module.weight, axis, parts)
            for name, module, axis, parts in (
                ("linear_fc1", self.linear_fc1, 0, 2),
                ("linear_fc2", self.linear_fc2, 1, 1),
            )
        }

    def _by_expert(self, key: str, weight: Tensor, axis: int, parts: int) -> ShardedTensorFactory:
        """Makes each expert's `parts` (gate, then up) shards of [all experts, rows, columns]. TP splits `axis`."""
        ep, tp = self.groups.ep, self.groups.expt_tp

        def split(key: str, stacked: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    part,
                    (0, ep.rank() * len(stacked) + index, ep.size() * len(stacked)),
                    (1 + axis, number * tp.size() + tp.rank(), parts * tp.size()),
                    replica_id=replica_id,
                    prepend_axis_num=1,
                )
                for index, expert in enumerate(stacked.detach())
                for number, part in enumerate(expert.chunk(parts))
            ]

        def merge(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces).view_as(weight)

        return ShardedTensorFactory(key, weight, split, merge, (0, 0, self.groups.expt_dp.rank()))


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
