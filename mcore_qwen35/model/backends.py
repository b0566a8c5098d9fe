"""The two backends, as Megatron's spec providers, and the torch backend's modules.

Those have Transformer Engine's structure and checkpoint keys, so one checkpoint serves both backends.
"""

from typing import Any, Literal

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.process_groups_config import ProcessGroupCollection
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
    """Returns an uninitialised parameter. Every parameter is filled from a source of weights once it is built."""
    return nn.Parameter(torch.empty(*shape, dtype=dtype, device=torch.cuda.current_device()))


def _norm_weight(config: TransformerConfig, size: int) -> nn.Parameter:
    weight = new_parameter(size, dtype=config.params_dtype)
    vars(weight).update(sequence_parallel=config.sequence_parallel)
    return weight


def zero_centred_norm(config: TransformerConfig, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm that multiplies by 1 + weight.

    bf16 can't hold that sum, so it is upcast. torch's fused kernel takes no fp32 weight with bf16 input.
    """
    kernel = flash_linear.rms_norm if uses_flash_linear(config, x.device.type) else rms_norm
    return kernel(x, 1 + weight.float(), eps)


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.config = config
        self.eps = eps
        self.weight = _norm_weight(config, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return zero_centred_norm(self.config, x, self.weight, self.eps)


class NormColumnLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(input_size, output_size, config=config, **kwargs)
        self.layer_norm_weight = _norm_weight(config, input_size)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        normed = zero_centred_norm(self.config, x, self.layer_norm_weight, self.config.layernorm_epsilon)
        return super().forward(normed)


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
        documents = packed_seq_params.documents
        return causal_attention(query[:, None], key[:, None], value[:, None], documents, dropout).flatten(1)


class _GroupedLinear(nn.Module):
    def __init__(self, *shape: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = new_parameter(*shape, dtype=dtype)

    def forward(self, x: Tensor, counts: list[int]) -> tuple[Tensor, None]:
        return grouped_linear(x, counts, self.weight), None


class StackedExperts(nn.Module):
    """This rank's routed experts, each projection of them in one parameter."""

    def __init__(
        self, num_local_experts: int, config: TransformerConfig, pg_collection: ProcessGroupCollection, **_: Any
    ) -> None:
        super().__init__()
        self.groups = pg_collection
        self.fuses_activation = config.bias_activation_fusion
        hidden = config.hidden_size
        width = config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.linear_fc1 = _GroupedLinear(num_local_experts, 2 * width, hidden, dtype=config.params_dtype)
        self.linear_fc2 = _GroupedLinear(num_local_experts, hidden, width, dtype=config.params_dtype)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        counts = tokens_per_expert.tolist()
        projected, _ = self.linear_fc1(tokens, counts)
        if self.fuses_activation:
            activated = weighted_bias_swiglu_impl(projected, None, probs[:, None])
        else:
            activated = scaled_swiglu(projected, probs)
        return self.linear_fc2(activated, counts)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        fc1 = self._by_expert(f"{prefix}experts.linear_fc1.weight", self.linear_fc1.weight, axis=0, parts=2)
        fc2 = self._by_expert(f"{prefix}experts.linear_fc2.weight", self.linear_fc2.weight, axis=1, parts=1)
        return {f"{prefix}linear_fc1.weight": fc1, f"{prefix}linear_fc2.weight": fc2}

    def _by_expert(self, key: str, weight: Tensor, axis: int, parts: int) -> ShardedTensorFactory:
        """Makes each expert's `parts` (gate, then up) shards of [all experts, rows, columns]. TP splits `axis`."""
        ep = self.groups.ep
        tp = self.groups.expt_tp

        def split(key: str, stacked: Tensor, replica_id: Any, flattened_range: None) -> list[ShardedTensor]:
            shards = []
            for index, expert in enumerate(stacked.detach()):
                # An offset is an axis, this shard's place along it, and the number of shards along it.
                expert_offset = (0, ep.rank() * len(stacked) + index, ep.size() * len(stacked))
                for number, part in enumerate(expert.chunk(parts)):
                    tp_offset = (1 + axis, number * tp.size() + tp.rank(), parts * tp.size())
                    shard = ShardedTensor.from_rank_offsets(
                        key, part, expert_offset, tp_offset, replica_id=replica_id, prepend_axis_num=1
                    )
                    shards.append(shard)
            return shards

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
    """Returns the object that names the backend's class for each kind of module in a spec."""
    if backend == "torch":
        return TorchSpecProvider()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    return TESpecProvider()
