"""mcore-bridge's model, with the MTP head on one stage and its loss on another.

Up to the head's stage a boundary carries what mcore-bridge sends: the hidden state, and for a multimodal model the
embeddings too. From there on it carries the hidden state and the output of each MTP step.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from mcore_bridge.model import GPTModel, MultimodalGPTModel
from torch import Tensor

from mcore_qwen35.integrations.mcore_bridge.behaviour import check_head_output, expect_head_gradient, misbehaviour
from mcore_qwen35.integrations.mcore_bridge.placement import local_stage, refusal, split_placement
from mcore_qwen35.layout.placement import MTP_HIDDEN


class _HeadHasRunError(Exception):
    """Carries the head's output out of mcore-bridge's `_postprocess`, which would go on to the losses."""


class _WholeLastStage:
    """A stage as mcore-bridge expects the last one, with the head and the loss. `mtp` is called for the head.

    So the head's arguments and the MTP loss are always those of mcore-bridge's own code.
    """

    post_process = True
    mtp_process = True

    def __init__(self, model: GPTModel, mtp: Callable[..., Tensor], **others: Any) -> None:
        self._model = model
        self.mtp = mtp
        vars(self).update(others)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class SplitGPTModel(GPTModel):
    """A chunk that may hold the MTP head without the loss, or the loss without the head."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        placement = split_placement(config)
        assert placement is not None
        self.plan = local_stage(placement, self.vp_stage)
        self._head_gradient_is_checked = not config.mtp_loss_scaling_factor
        if self.plan.has_loss and not self.plan.has_output_weight:
            # Megatron allocates this beside the embedding that it projects with, and then refuses to save it.
            self.output_layer.weight = None

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        """mcore-bridge 1.8 keeps this empty entry only where the layer has no weight, which depends on the layout."""
        state: dict[str, Any] = super().sharded_state_dict(prefix, *args, **kwargs)
        state.pop(f"{prefix}output_layer._extra_state", None)
        return state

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
            return self._head_output(hidden_states, inputs | {"decoder_input": decoder_input})
        return super()._postprocess(hidden_states=hidden_states, decoder_input=decoder_input, **inputs)

    def _head_output(self, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        """Runs mcore-bridge's last stage as far as its head."""

        def run_head(**arguments: Any) -> Tensor:
            raise _HeadHasRunError(self.mtp(**arguments))

        if inputs["input_ids"] is None:
            raise refusal(self.config, "this trainer gives the MTP head's stage no input_ids.")
        stage = _WholeLastStage(self, run_head, share_embeddings_and_output_weights=False)
        try:
            # mcore-bridge runs the head only beside labels. The head reads none, and ms-swift gives this stage none.
            GPTModel._postprocess(stage, hidden_states=hidden, **inputs | {"labels": inputs["input_ids"]})
        except _HeadHasRunError as ending:
            (output,) = ending.args
        else:
            raise misbehaviour("doesn't run the MTP head")
        check_head_output(output, hidden, self.config.mtp_unroll_steps)
        return cast(Tensor, output)

    def _losses(self, hidden: Tensor, head_output: Tensor, inputs: dict[str, Any]) -> Tensor:
        """Runs mcore-bridge's last stage, with the head's output as it was received."""
        is_training = self.training and torch.is_grad_enabled()
        labels = inputs["labels"]
        if is_training and labels is None and inputs.get("loss_mask") is None:
            # mcore-bridge then skips the head. Here it has run, and its router loss would move the trunk.
            raise refusal(
                self.config,
                "this trainer gives the model no labels, so it trains no MTP head. "
                "Put m and L on one stage, or remove m and mtp_num_layers.",
            )
        calls = []

        def received_output(hidden_states: Tensor, **_: Any) -> Tensor:
            calls.append(hidden_states)
            return torch.cat([hidden_states, head_output])

        if is_training and labels is not None and not self._head_gradient_is_checked:
            self._head_gradient_is_checked = expect_head_gradient(head_output, labels)
        stage = _WholeLastStage(self, received_output, embedding=None)
        output: Tensor = GPTModel._postprocess(stage, hidden_states=hidden, **inputs)
        if is_training and len(calls) != 1:
            raise misbehaviour(f"calls the MTP head {len(calls)} times for a micro-batch's losses")
        return output


class SplitMultimodalGPTModel(MultimodalGPTModel):
    language_model_cls = SplitGPTModel
