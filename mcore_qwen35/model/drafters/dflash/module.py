"""The DFlash drafter: plain Qwen3 layers that draft a block of tokens in one pass.

Its queries are a block's slots. Its keys and values are the block's own and the context's, which it makes from the
model's relayed layer outputs. A row is one slot of one block, and the caller's `attend` says which rows see which.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import layer_output
from mcore_qwen35.model.drafters.dflash.config import DFlashConfig
from mcore_qwen35.model.parameters import uninitialised

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [rows, 1, dim]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # a layer's number, queries, keys and values


class Reach(NamedTuple):
    """How far a layer sees. Ours see everything; some published drafters' layers are causal, or have a window."""

    causal: bool
    window: int | None

    def bias(self, visible: Tensor, distance: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns what to add to the scores. `distance` is a query's position less a key's."""
        if self.causal:
            visible = visible & (distance >= 0)
        if self.window:
            visible = visible & (distance.abs() < self.window)
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class DFlash(nn.Module):
    """Its parameters have their published names."""

    def __init__(self, drafter: DFlashConfig, config: TransformerConfig) -> None:
        from transformers.models.qwen3 import modeling_qwen3 as qwen3

        super().__init__()
        self.drafter = drafter
        self.recomputes = config.recompute_granularity == "full"
        hidden = drafter.hidden_size
        with uninitialised():
            try:
                settings = qwen3.Qwen3Config.from_dict(dict(drafter.config))
                self.rotary = qwen3.Qwen3RotaryEmbedding(settings)
                self.fc = nn.Linear(len(drafter.target_layer_ids) * hidden, hidden, bias=False)
                self.hidden_norm = qwen3.Qwen3RMSNorm(hidden, settings.rms_norm_eps)
                self.layers: Any = nn.ModuleList(
                    qwen3.Qwen3DecoderLayer(settings, index) for index in range(drafter.num_hidden_layers)
                )
                self.norm = qwen3.Qwen3RMSNorm(hidden, settings.rms_norm_eps)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # its checks raise huggingface_hub's errors as well as the built-in ones
                raise UserError(f"The drafter's config is no Qwen3 config: {' '.join(str(error).split())}") from None
        # The first is the dflash package's spelling, and the second vLLM's.
        causal = drafter.config.get("is_causal", drafter.config["dflash_config"].get("causal"))
        self.reaches: list[Reach] = []
        for kind in settings.layer_types:
            slides = kind == "sliding_attention"
            is_causal = slides if causal is None else bool(causal)
            self.reaches.append(Reach(is_causal, settings.sliding_window if slides else None))

    def context(self, states: Mapping[str, Tensor]) -> Tensor:
        """Returns the states that every layer makes the context's keys and values from."""
        layer_outputs = [states[layer_output(layer)] for layer in self.drafter.target_layer_ids]
        return self.hidden_norm(self.fc(torch.cat(layer_outputs, dim=-1)))

    def rotation(self, positions: Tensor) -> Rotation:
        cos, sin = self.rotary(self.fc.weight, positions[None])
        return cos[0, :, None], sin[0, :, None]

    def keys_and_values(self, number: int, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Returns a layer's keys and values, each [rows, KV heads, dim], of the context or a block's normed states."""
        attention = self.layers[number].self_attn
        heads = (self.drafter.num_key_value_heads, self.drafter.head_dim)
        keys = attention.k_norm(attention.k_proj(x).unflatten(-1, heads))
        return _rotated(keys, rotation), attention.v_proj(x).unflatten(-1, heads)

    def forward(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Takes the blocks' [blocks, slots, hidden] embeddings, and the position of each row.

        The output in slot k predicts the token k after the anchor.
        """
        x = embeddings
        rotation = self.rotation(positions)
        for number in range(len(self.layers)):
            if self.recomputes and torch.is_grad_enabled():
                x = checkpoint(self._layer, number, x, rotation, attend, use_reentrant=False, preserve_rng_state=False)
            else:
                x = self._layer(number, x, rotation, attend)
        return self.norm(x)

    def _layer(self, number: int, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        layer = self.layers[number]
        x = x + self._attention(number, layer.input_layernorm(x), rotation, attend)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def _attention(self, number: int, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        attention = self.layers[number].self_attn
        rows = x.flatten(0, 1)
        queries = attention.q_norm(attention.q_proj(rows).unflatten(-1, (-1, self.drafter.head_dim)))
        attended = attend(number, _rotated(queries, rotation), *self.keys_and_values(number, rows, rotation))
        return attention.o_proj(attended.flatten(1)).view_as(x)


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def masked_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Attends with [rows, heads, dim] queries to [keys, KV heads, dim], with a [rows, keys] bias.

    The KV heads stand as the batch, since the fused GPU kernel that takes a bias has no grouped heads.
    """
    grouped = queries.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    per_kv_head = grouped.shape[1]
    keys = keys.transpose(0, 1)[:, None].expand(-1, per_kv_head, -1, -1)
    values = values.transpose(0, 1)[:, None].expand(-1, per_kv_head, -1, -1)
    return F.scaled_dot_product_attention(grouped, keys, values, bias).permute(2, 0, 1, 3).flatten(1, 2)
