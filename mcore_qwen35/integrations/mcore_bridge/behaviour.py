"""Checks what mcore-bridge does with a split model, as it is loaded and in its first step.

A release could keep every name and signature, and still leave a weight unloaded or the head untrained. These checks
catch that on the user's own model before any weight is updated, and pass whatever else a release has changed.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.compat.fp8_weights import is_quantised
from mcore_qwen35.errors import UserError
from mcore_qwen35.integrations.mcore_bridge.hooks import TESTED
from mcore_qwen35.integrations.mcore_bridge.releases import may_start_a_new_head


def misbehaviour(what: str) -> UserError:
    return UserError(
        f"With a layout that separates the final decoder layer from the loss, this mcore-bridge {what}. "
        f"Install mcore-bridge=={TESTED['mcore-bridge']} or a later mcore-qwen35, or end the layout with tmL."
    )


@contextlib.contextmanager
def loading_every_weight(model: Any) -> Iterator[None]:
    """Raises unless the block writes each of the language model's parameters. It marks them with a NaN to tell."""
    may_stay_new = ["lora_", "modules_to_save"]
    if may_start_a_new_head(model.config):
        may_stay_new.append("mtp.")
    marked = {}
    for name, parameter in model.named_parameters():
        if parameter.numel() and not is_quantised(parameter) and not any(part in name for part in may_stay_new):
            parameter.data.view(-1)[:1].fill_(torch.nan)
            marked[name] = parameter
    yield
    for name, parameter in marked.items():
        if parameter.data.view(-1)[0].isnan():
            raise misbehaviour(f"left {name} unloaded, or the model's files lack it")


def check_head_output(output: Any, hidden: Tensor, steps: int) -> None:
    """The loss stage cuts what the head's stage sends into the hidden state and each step's output."""
    if not isinstance(output, Tensor) or output.shape != ((1 + steps) * len(hidden), *hidden.shape[1:]):
        raise misbehaviour("has an MTP head that returns more than the hidden state and each step's output")


def expect_head_gradient(head_output: Tensor, labels: Tensor) -> bool:
    """Has the backward pass raise if no loss reaches the head. Returns False if these labels give the head none."""
    is_supervised = labels >= 0
    if not (is_supervised[:, :-1] & is_supervised[:, 1:]).any():
        return False

    def check(gradient: Tensor) -> None:
        if not gradient.any():
            raise misbehaviour("gives the MTP head no gradient")

    head_output.register_hook(check)
    return True
