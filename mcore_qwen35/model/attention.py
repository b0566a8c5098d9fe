"""Gated attention: Megatron's parameters, with our split of the heads over TP and CP."""

import copy
from dataclasses import replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from torch import Tensor

from mcore_qwen35.config.architecture import Architecture
from mcore_qwen35.kernels.draft_attention import draft_attention
from mcore_qwen35.model.context_parallel import to_all_heads, to_whole_sequence
from mcore_qwen35.model.inputs import Packing

Chain = list[tuple[Tensor, Tensor]]  # the keys and values of each draft step so far


def rotary_angles(model: Architecture, positions: Tensor) -> Tensor:
    """[seq, 1, 1, rotary dim], from each token's own position, so packing and CP need no case of their own.

    M-RoPE's [3, seq, batch] positions give [seq, batch, 1, rotary dim]. Its frequencies follow time, height and width
    in turn, and time alone once height's or width's section is used up.
    """
    steps = torch.arange(0, model.rotary_dim, 2, dtype=torch.float32, device=positions.device)
    angles = positions.float()[..., None] * (1.0 / model.rope_theta ** (steps / model.rotary_dim))
    if positions.dim() == 1:
        return torch.cat([angles, angles], dim=-1)[:, None, None]
    for axis in (1, 2):
        followed = slice(axis, 3 * model.mrope_section[axis], 3)
        angles[0, ..., followed] = angles[axis, ..., followed]
    return torch.cat([angles[0], angles[0]], dim=-1)[:, :, None]


def _as_core_attention_sees_it(config: TransformerConfig) -> TransformerConfig:
    """The whole sequence, and a CP-th of the heads."""
    tp, cp = config.tensor_model_parallel_size, config.context_parallel_size
    seen = copy.copy(config)
    seen.context_parallel_size = 1
    seen.num_attention_heads = config.num_attention_heads // cp
    seen.num_query_groups = tp * max(1, config.num_query_groups // (tp * cp))
    return seen


class GatedAttention(SelfAttention):
    def __init__(self, config: TransformerConfig, submodules: SelfAttentionSubmodules, **kwargs: Any) -> None:
        def core_attention(config: TransformerConfig, **arguments: Any) -> Any:
            return submodules.core_attention(config=_as_core_attention_sees_it(config), **arguments)

        super().__init__(config, replace(submodules, core_attention=core_attention), **kwargs)

    def forward(
        self,
        hidden: Tensor,
        rotary_pos_emb: Tensor,
        packed_seq_params: Packing | None = None,
        attention_bias: Chain | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Megatron's layer hands `attention_bias` on unread, so the MTP head's chain of steps travels in it."""
        cp_group, chain = self.pg_collection.cp, attention_bias
        query, gate, key, value = self.project(hidden, rotary_pos_emb)
        if cp_group.size() > 1:
            query, key, value = self._trade_tokens_for_heads(query, key, value)
        if chain is not None:
            chain.append((key, value))
        if chain and len(chain) > 1:
            documents = packed_seq_params.documents if packed_seq_params else None
            output = draft_attention(query, chain, documents, self.config.attention_dropout * self.training)
        else:
            output = self._attend(query, key, value, packed_seq_params)
        return self.project_back(to_all_heads(output.reshape(*query.shape[:2], -1), cp_group), gate)

    def project(self, hidden: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `_project`, with the queries and keys normed and rotated."""
        query, gate, key, value = self._project(hidden)
        query = apply_rotary_pos_emb(self.q_layernorm(query), angles, self.config, cp_group=self.pg_collection.cp)
        key = apply_rotary_pos_emb(self.k_layernorm(key), angles, self.config, cp_group=self.pg_collection.cp)
        return query, gate, key, value

    def project_back(self, attended: Tensor, gate: Tensor) -> tuple[Tensor, None]:
        return self.linear_proj(self._apply_output_gate(attended, gate))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, packing: Packing | None) -> Tensor:
        query, key, value = (x.squeeze(1) if packing else x for x in (query, key, value.contiguous()))
        recompute = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recompute else self.core_attention
        return attend(query, key, value, None, attn_mask_type=self.attn_mask_type, packed_seq_params=packing)

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """This TP rank's queries, gates, keys and values, each [seq, batch, heads, dim].

        The projection's rows hold, for each KV head: its queries, their gates, its key, its value. Where TP is above
        the KV heads, several ranks share one, and Megatron before 0.21 gives each of them all of its gates.
        """
        config, tp = self.config, self.pg_collection.tp
        per_kv_head = config.num_attention_heads // config.num_query_groups
        sharing = max(1, tp.size() // config.num_query_groups)
        mixed = self.linear_qkv(hidden)[0]
        if sharing > 1:
            mixed = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed, group=tp)
            mixed = mixed.chunk(config.num_query_groups, dim=-1)[tp.rank() // sharing]
        by_kv_head = mixed.unflatten(-1, (-1, 2 * per_kv_head + 2, config.kv_channels))
        query, gate, key, value = (x.flatten(2, 3) for x in by_kv_head.split([per_kv_head, per_kv_head, 1, 1], dim=3))
        if sharing > 1:
            query, gate = (x.chunk(sharing, dim=2)[tp.rank() % sharing] for x in (query, gate))
        return query, gate, key, value

    def _trade_tokens_for_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        cp_group = self.pg_collection.cp
        if key.shape[2] < cp_group.size():
            key, value = (x.repeat_interleave(cp_group.size() // x.shape[2], dim=2) for x in (key, value))
        mixed = to_whole_sequence([x.flatten(2) for x in (query, key, value)], cp_group)
        heads = [x.shape[2] // cp_group.size() for x in (query, key, value)]
        return tuple(x.contiguous() for x in mixed.unflatten(-1, (-1, self.config.kv_channels)).split(heads, dim=2))
