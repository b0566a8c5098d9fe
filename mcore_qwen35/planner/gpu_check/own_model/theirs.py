"""The user's model in transformers, in fp32 on the CPU, as parts that are built one at a time."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcore_qwen35.planner.gpu_check import reference
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.quantised import Weight


class TheirParts:
    """It matches tensors to parameters by their Hugging Face names alone, and never asks our table of weights."""

    def __init__(self, config: dict[str, Any], weights: Mapping[str, Weight], prefix: str) -> None:
        """`weights` are dequantised, and have any adapter merged. `prefix` stands before `layers.0` in their names."""
        self.config = reference.text_config_of(config)
        self._weights = weights
        self._prefix = prefix
        self._is_tied = config.get("tie_word_embeddings", self.config.tie_word_embeddings)

    def embeddings(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self._read(f"{self._prefix}embed_tokens.weight")).float()

    def output_weight(self) -> Tensor:
        return self._read(f"{self._prefix}embed_tokens.weight" if self._is_tied else "lm_head.weight").float()

    def layer(self, index: int, with_final_norm: bool) -> Any:
        """Returns a model of just this layer, for `reference.run_layers`."""
        model = reference.one_layer_model(self.config, self.config.layer_types[index])
        self._fill(model.layers[0], f"{self._prefix}layers.{index}.")
        if with_final_norm:
            self._fill(model.norm, f"{self._prefix}norm.")
        else:
            model.norm = nn.Identity()
        return model

    def final_norm(self) -> nn.Module:
        norm = reference.one_layer_model(self.config, "full_attention").norm
        self._fill(norm, f"{self._prefix}norm.")
        return norm

    def head(self) -> Any:
        """Returns the MTP head, for `reference.run_head`."""
        head = reference.mtp_head(self.config)
        self._fill(head, "mtp.")
        return head

    def _fill(self, module: nn.Module, prefix: str) -> None:
        for name, parameter in module.named_parameters():
            if prefix + name in self._weights:
                weight = self._weights[prefix + name]
                whole = Box.whole(weight.shape)
                for block in whole.blocks():
                    parameter.data[block.inside(whole)] = weight.read(block)
            else:
                self._stack_experts(parameter.data, prefix + name)

    def _stack_experts(self, stacked: Tensor, name: str) -> None:
        """transformers holds a layer's experts in two tensors, where a release may store three for each expert."""
        experts, _, leaf = name.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[leaf]
        for index, expert in enumerate(stacked):
            expert.copy_(torch.cat([self._read(f"{experts}.{index}.{part}.weight") for part in parts]))

    def _read(self, name: str) -> Tensor:
        weight = self._weights[name]
        return weight.read(Box.whole(weight.shape))
