"""mcore-bridge's model, with the MTP head on one stage and its loss on another.

Up to the head's stage a boundary carries what mcore-bridge sends: the hidden state, and for a multimodal model the
embeddings too. From there on it carries the hidden state and the output of each MTP step.
"""

from typing import Any

import torch
from mcore_bridge.model import GPTModel, MultimodalGPTModel
from torch import Tensor

from mcore_qwen35.integrations.mcore_bridge.placement import local_stage, refusal, split_placement
from mcore_qwen35.layout.placement import MTP_HIDDEN

_HEAD_ARGUMENTS = (
    "input_ids",
    "position_ids",
    "attention_mask",
    "inference_params",
    "rotary_pos_emb",
    "rotary_pos_cos",
    "rotary_pos_sin",
    "packed_seq_params",
    "sequence_len_offset",
)


class _WithRemoteHead:
    """The loss stage as if it held the MTP head, so that the MTP loss is mcore-bridge's own."""

    mtp_process = True
    embedding = None

    def __init__(self, model: GPTModel, head_output: Tensor) -> None:
        self._model = model
        self._head_output = head_output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def mtp(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return torch.cat([hidden_states, self._head_output])


class SplitGPTModel(GPTModel):
    """A chunk that may hold the MTP head without the loss, or the loss without the head."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        placement = split_placement(config)
        assert placement is not None
        self.plan = local_stage(placement, self.vp_stage)
        if self.plan.has_loss and not self.plan.has_output_weight:
            # Megatron allocates this beside the embedding that it projects with, and then refuses to save it.
            self.output_layer.weight = None

    def _preprocess(self, *, decoder_input: Tensor | None = None, **inputs: Any) -> tuple[Any, ...]:
        if MTP_HIDDEN not in self.plan.receives:
            return super()._preprocess(decoder_input=decoder_input, **inputs)
        received = self.get_input_tensor()
        seq = len(received) // (1 + self.config.mtp_unroll_steps)
        hidden = received[:seq]
        head_output = received[seq:]
        self.set_input_tensor(hidden)
        # Given an input, mcore-bridge leaves what was received whole. The second result comes back to `_postprocess`
        # as `decoder_input`.
        hidden, _, *rotary = super()._preprocess(decoder_input=hidden, **inputs)
        return hidden, head_output, *rotary

    def _postprocess(self, *, hidden_states: Tensor, decoder_input: Tensor | None, **inputs: Any) -> Tensor:
        plan = self.plan
        if MTP_HIDDEN in plan.receives:
            assert decoder_input is not None
            if plan.has_loss:
                return self._losses(hidden_states, decoder_input, inputs)
            return torch.cat([hidden_states, decoder_input])
        if plan.has_mtp and not plan.has_loss:
            # The head reads no labels, and ms-swift gives this stage none.
            return self.mtp(
                hidden_states=hidden_states,
                embedding=self.embedding,
                decoder_input=decoder_input if self.config.is_multimodal else None,
                **{name: inputs[name] for name in _HEAD_ARGUMENTS},
                **(inputs["extra_block_kwargs"] or {}),
            )
        return super()._postprocess(hidden_states=hidden_states, decoder_input=decoder_input, **inputs)

    def _losses(self, hidden: Tensor, head_output: Tensor, inputs: dict[str, Any]) -> Tensor:
        if inputs["labels"] is None and self.training and torch.is_grad_enabled():
            # mcore-bridge skips the head without labels. Here it has run, and its router loss would move the trunk.
            raise refusal(
                self.config,
                "this trainer gives the model no labels, so it trains no MTP head. "
                "Put m and L on one stage, or remove m and mtp_num_layers.",
            )
        return GPTModel._postprocess(_WithRemoteHead(self, head_output), hidden_states=hidden, **inputs)


class SplitMultimodalGPTModel(MultimodalGPTModel):
    language_model_cls = SplitGPTModel
