"""A stage's part of the objective: the LM loss, the drafter's losses, or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from mcore_qwen35.config.run import Run
from mcore_qwen35.model.head import LossTerm, OutputLayer
from mcore_qwen35.model.inputs import Inputs


@dataclass(frozen=True)
class Tally:
    """One global batch. Each sequence has an entry for the LM loss, and then one for each draft step."""

    scales: Sequence[float]  # of a token's loss in the objective
    losses: Tensor  # unscaled sums, which stages add to
    agreements: Tensor | None  # where they are counted: rows on which a step picks the model's own likeliest token


class Objective:
    def __init__(self, run: Run, head: OutputLayer, cp_group: Any) -> None:
        self.head, self.cp_group = head, cp_group
        self.frozen_trunk = run.placement.frozen_trunk
        self.is_taught = (run.config.dflash.loss if run.dflash else run.config.mtp.loss) == "kl"
        self.drafts_move_weight = not (self.frozen_trunk or run.config.mtp.detach)
        # What Megatron's schedule multiplies the last stage's objective by.
        self.schedules_factor = run.sizes.cp / run.sizes.microbatches

    def on_last_stage(
        self, hidden: Tensor, drafted: Sequence[Tensor], weight: Tensor, inputs: Inputs, tally: Tally
    ) -> Tensor:
        targets = inputs.lm_targets
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen_trunk):
            lm = LossTerm(self.head.flattened(hidden).index_select(0, targets.rows), targets.labels, tally.scales[0])
            if drafted and self.drafts_move_weight and not self.is_taught:
                return self._add([lm, *self._draft_terms(hidden, drafted, weight, inputs, tally)], 0, weight, tally)
            objective = self._add([lm], 0, weight, tally)
        return objective + self._of_drafts(hidden, drafted, weight, inputs, tally) if drafted else objective

    def on_mtp_stage(
        self, sent: Tensor, hidden: Tensor, drafted: Sequence[Tensor], weight: Tensor, inputs: Inputs, tally: Tally
    ) -> Tensor:
        """Returns `sent`, with the drafter's losses hung on its backward pass.

        The fused kernel makes the projection's whole gradient as it makes the loss. Run in the forward pass, it would
        hold one for each micro-batch in flight, and keep the next stage waiting.
        """
        hidden = hidden.detach()

        def loss(weight: Tensor, *drafted: Tensor) -> Tensor:
            return self._of_drafts(hidden, drafted, weight, inputs, tally) * self.schedules_factor

        if torch.is_grad_enabled():
            return _LossInBackward.apply(sent, loss, weight, *drafted)
        loss(weight, *drafted)
        return sent

    def _of_drafts(
        self, hidden: Tensor, drafted: Sequence[Tensor], weight: Tensor, inputs: Inputs, tally: Tally
    ) -> Tensor:
        terms = self._draft_terms(hidden, drafted, weight, inputs, tally)
        return self._add(terms, 1, weight if self.drafts_move_weight else weight.detach(), tally)

    def _add(self, terms: Sequence[LossTerm], first: int, weight: Tensor, tally: Tally) -> Tensor:
        objective, sums = self.head(terms, weight)
        tally.losses[first : first + len(terms)] += sums
        return objective

    def _draft_terms(
        self, hidden: Tensor, drafted: Sequence[Tensor], weight: Tensor, inputs: Inputs, tally: Tally
    ) -> list[LossTerm]:
        terms = []
        teacher = self._whole_sequence(hidden) if self.is_taught or tally.agreements is not None else None
        # Each MTP step has an output of its own, and DFlash's slots share one.
        for number, (step, states) in enumerate(zip(inputs.drafts, cycle(map(self.head.flattened, drafted))), start=1):
            rows = states.index_select(0, step.targets.rows)
            targets = teacher[step.teacher_rows] if teacher is not None and self.is_taught else step.targets.labels
            terms.append(LossTerm(rows, targets, tally.scales[number]))
            if teacher is not None and tally.agreements is not None:
                drafts, wanted = (self.head.likeliest(x, weight) for x in (rows, teacher[step.teacher_rows]))
                tally.agreements[number] += (drafts == wanted).sum()
        return terms

    @torch.no_grad()
    def _whole_sequence(self, hidden: Tensor) -> Tensor:
        """A row's teacher lies a few tokens on, which may be on the next CP rank."""
        return tensor_parallel.gather_from_sequence_parallel_region(self.head.flattened(hidden), group=self.cp_group)


class _LossInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, loss: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(*arguments)
        return sent.clone()  # Megatron frees what a stage sends, and the MTP layer has saved this

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
        with torch.enable_grad():
            loss = ctx.loss(*leaves)
        # Zeros for a projection that the loss doesn't move: Megatron's overlapped reduction waits for its gradient.
        found = iter(torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], materialize_grads=True))
        return grad, None, *(next(found) if x.requires_grad else None for x in leaves)
