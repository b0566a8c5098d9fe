"""Gated attention: Megatron's parameters, with our split of the heads over TP and CP."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from torch import Tensor

from mcore_qwen35.compat.offload import offloaded
from mcore_qwen35.compat.packages import uses_flash_linear
from mcore_qwen35.compat.versions import core_attention_of, gate_output, wait_for_own_parameters
from mcore_qwen35.kernels import fused
from mcore_qwen35.kernels.draft_attention import draft_attention
from mcore_qwen35.model.backends import CoreAttention
from mcore_qwen35.model.context_parallel import to_all_heads, to_whole_sequence
from mcore_qwen35.model.microbatch import Packing


def core_attention_config(config: TransformerConfig) -> TransformerConfig:
    """Returns the config for core attention, which after CP's all-to-all has the whole sequence of fewer heads."""
    tp = config.tensor_model_parallel_size
    cp = config.context_parallel_size
    core = copy.copy(config)
    core.context_parallel_size = 1
    core.num_attention_heads = config.num_attention_heads // cp
    core.num_query_groups = tp * max(1, config.num_query_groups // (tp * cp))
    return core


def uses_te_attention(config: TransformerConfig) -> bool:
    """`attention_backend: local` puts torch's attention between Transformer Engine's projections."""
    return config.transformer_impl != "local" and config.attention_backend.name != "local"


class GatedAttention(SelfAttention):
    """The full-attention mixer. `rotary_amplitude` is YaRN's factor on the rotated channels."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: SelfAttentionSubmodules,
        rotary_amplitude: float = 1.0,
        **kwargs: Any,
    ) -> None:
        def core_attention(config: TransformerConfig, **arguments: Any) -> Any:
            build = submodules.core_attention if uses_te_attention(config) else CoreAttention
            return build(config=core_attention_config(config), **arguments)

        super().__init__(config, replace(submodules, core_attention=core_attention), **kwargs)
        self._rotary_amplitude = rotary_amplitude
        self._is_fused = uses_flash_linear(config, torch.device(torch.cuda.current_device()).type)
        self._draft_steps: list[tuple[Tensor, Tensor]] | None = None  # the keys and values of each step so far

    @contextlib.contextmanager
    def drafting(self, keys_and_values: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
        """Inside the block each call is one more draft step, which attends to those in the list and joins it."""
        self._draft_steps = keys_and_values
        try:
            yield
        finally:
            self._draft_steps = None

    def forward(
        self,
        hidden: Tensor,
        rotary_pos_emb: Tensor,
        packed_seq_params: Packing | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        cp_group = self.pg_collection.cp
        chain = self._draft_steps
        query, gate, key, value = self.project(hidden, rotary_pos_emb)
        if cp_group.size() > 1:
            query, key, value = self._to_whole_sequence(query, key, value)
        if chain is not None:
            chain.append((key, value))
        if chain and len(chain) > 1:
            documents = packed_seq_params.documents if packed_seq_params else None
            dropout = self.config.attention_dropout if self.training else 0.0
            output = draft_attention(query, chain, documents, dropout)
        else:
            output = offloaded(self.config, "core_attn", self._attend, query, key, value, packed_seq_params)
        return self.project_back(to_all_heads(output.reshape(*query.shape[:2], -1), cp_group), gate)

    def project(self, hidden: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns this TP rank's queries, gates, keys and values, with the queries and keys normed and rotated.

        The gates are [seq, batch, KV heads, heads for each, dim], and the others [seq, batch, heads, dim]. Where TP is
        above the KV heads, several ranks share one, and Megatron before 0.17 gives each of them all of its gates.
        """
        config = self.config
        tp_group = self.pg_collection.tp
        per_kv_head = config.num_attention_heads // config.num_query_groups
        ranks_per_kv_head = max(1, tp_group.size() // config.num_query_groups)
        qkv = offloaded(config, "qkv_linear", self.linear_qkv, hidden)[0]
        if ranks_per_kv_head > 1:
            qkv = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(qkv, group=tp_group)
            qkv = qkv.chunk(config.num_query_groups, dim=-1)[tp_group.rank() // ranks_per_kv_head]
        # The projection's rows hold, for each KV head: its queries, their gates, its key, its value.
        by_kv_head = qkv.unflatten(-1, (-1, 2 * per_kv_head + 2, config.kv_channels))
        if ranks_per_kv_head > 1:
            query, gate, key_and_value = by_kv_head.split([per_kv_head, per_kv_head, 2], dim=3)
            own = tp_group.rank() % ranks_per_kv_head
            own_parts = [part.chunk(ranks_per_kv_head, dim=3)[own] for part in (query, gate)]
            by_kv_head = torch.cat([*own_parts, key_and_value], dim=3)
        if not self._is_fused:
            return self._normed_and_rotated(by_kv_head, angles)
        wait_for_own_parameters(self.q_layernorm)
        wait_for_own_parameters(self.k_layernorm)
        weights = (self.q_layernorm.weight, self.k_layernorm.weight)
        return fused.attention_inputs(by_kv_head, *weights, config.layernorm_epsilon, angles, self._rotary_amplitude)

    def _normed_and_rotated(self, by_kv_head: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Does the fused kernel's work with the backend's own modules."""
        per_kv_head = by_kv_head.shape[3] // 2 - 1
        query, gate, key, value = by_kv_head.split([per_kv_head, per_kv_head, 1, 1], dim=3)
        query, key, value = (part.flatten(2, 3) for part in (query, key, value))
        query = apply_rotary_pos_emb(self.q_layernorm(query), angles, self.config, cp_group=self.pg_collection.cp)
        key = apply_rotary_pos_emb(self.k_layernorm(key), angles, self.config, cp_group=self.pg_collection.cp)
        if self._rotary_amplitude != 1:
            # The fused rotation takes no amplitude. The scores are the same if the queries carry the keys' too.
            rotated, plain = query.tensor_split([angles.shape[-1]], dim=-1)
            query = torch.cat([rotated * self._rotary_amplitude**2, plain], dim=-1)
        return query, gate, key, value

    def project_back(self, attended: Tensor, gate: Tensor) -> tuple[Tensor, None]:
        """Applies the gate and the output projection."""
        return offloaded(self.config, "attn_proj", self.linear_proj, gate_output(self, attended, gate))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, packing: Packing | None) -> Tensor:
        value = value.contiguous()
        if packing:  # The `thd` format has no batch axis.
            query = query.squeeze(1)
            key = key.squeeze(1)
            value = value.squeeze(1)
        attend = core_attention_of(self)
        return attend(query, key, value, None, attn_mask_type=self.attn_mask_type, packed_seq_params=packing)

    def _to_whole_sequence(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """CP's all-to-all: turns [seq / CP, batch, heads, dim] into [seq, batch, heads / CP, dim]."""
        cp_group = self.pg_collection.cp
        cp = cp_group.size()
        kv_heads = key.shape[2]
        if kv_heads < cp:  # Each rank needs a KV head.
            key = key.repeat_interleave(cp // kv_heads, dim=2)
            value = value.repeat_interleave(cp // kv_heads, dim=2)
        whole = to_whole_sequence([part.flatten(2) for part in (query, key, value)], cp_group)
        heads = [part.shape[2] // cp for part in (query, key, value)]
        parts = whole.unflatten(-1, (-1, self.config.kv_channels)).split(heads, dim=2)
        return tuple(part.contiguous() for part in parts)
