"""A stage's part of the objective: the LM loss, the drafter's losses, or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from mcore_qwen35.kernels.main_grad import as_leaf
from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.model.microbatch import MicroBatch, chain_table
from mcore_qwen35.model.output_layer import LossTerm, OutputLayer
from mcore_qwen35.pipeline.acceptance import AcceptanceMeter


@dataclass(frozen=True)
class LossAccumulator:
    """Collects a global batch's losses. Each sequence has an entry for the LM loss, then one for each draft step."""

    scales: Sequence[float]  # of a token's loss in the objective
    losses: Tensor  # unscaled sums, which stages add to
    acceptance: AcceptanceMeter | None = None
    # What the schedule multiplies the last stage's objective by. A loss that runs in a backward pass asks for it then.
    schedule_scale: Callable[[], float | Tensor] = lambda: 1.0
    # It promises that each objective gets one backward pass, with just that scale. The projection's gradient then goes
    # straight into `main_grad`.
    in_place: bool = False


class Objective:
    """Runs the losses through the fused kernel, which needs each token's scale as it computes the loss."""

    def __init__(self, head: OutputLayer, cp_group: Any, drafter: Drafter | None, frozen_trunk: bool) -> None:
        self.head, self.cp_group, self.frozen_trunk = head, cp_group, frozen_trunk
        self.uses_teacher_logits = drafter is not None and drafter.loss != "cross_entropy"
        self.chains_steps = drafter is not None and drafter.loss == "tv"
        self.drafts_move_weight = not (frozen_trunk or (drafter and drafter.detach))

    def on_last_stage(
        self,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
    ) -> Tensor:
        targets = inputs.lm_targets
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen_trunk):
            lm = LossTerm(
                self.head.flattened(hidden).index_select(0, targets.rows),
                targets.labels,
                accumulator.scales[0],
                targets.weights,
            )
            if drafted and self.drafts_move_weight and not self.uses_teacher_logits:
                return self._add(
                    [lm, *self._draft_terms(hidden, drafted, weight, inputs, accumulator)], 0, weight, accumulator
                )
            objective = self._add([lm], 0, weight, accumulator)
        return objective + self._of_drafts(hidden, drafted, weight, inputs, accumulator) if drafted else objective

    def attach_draft_losses(
        self,
        sent: Tensor,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
    ) -> Tensor:
        """Returns `sent`, with the drafter's losses hung on its backward pass.

        The fused kernel makes the projection's whole gradient as it makes the loss. Run in the forward pass, it would
        keep the next stage waiting.
        """
        hidden = hidden.detach()

        def loss(weight: Tensor, *drafted: Tensor) -> Tensor:
            scale = accumulator.schedule_scale()
            known = replace(accumulator, schedule_scale=lambda: scale, in_place=True)
            return self._of_drafts(hidden, drafted, weight, inputs, known) * scale

        if torch.is_grad_enabled():
            return _LossInBackward.apply(sent, loss, weight, *drafted)
        loss(weight, *drafted)
        return sent

    def _of_drafts(
        self,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
    ) -> Tensor:
        terms = self._draft_terms(hidden, drafted, weight, inputs, accumulator)
        chains = None
        if self.chains_steps:
            chains = chain_table([step.origins for step in inputs.drafts]).to(hidden.device, non_blocking=True)
        return self._add(terms, 1, weight if self.drafts_move_weight else weight.detach(), accumulator, chains)

    def _add(
        self,
        terms: Sequence[LossTerm],
        first: int,
        weight: Tensor,
        accumulator: LossAccumulator,
        chains: Tensor | None = None,
    ) -> Tensor:
        backward_scale = accumulator.schedule_scale() if accumulator.in_place else None
        objective, sums = self.head.fused_loss(terms, weight, backward_scale, chains)
        accumulator.losses[first : first + len(terms)] += sums
        return objective

    def _draft_terms(
        self,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
    ) -> list[LossTerm]:
        terms = []
        teacher = self._whole_sequence(hidden) if self.uses_teacher_logits or accumulator.acceptance else None
        # A drafter gives each step an output of its own, or all of them one.
        for number, (step, states) in enumerate(zip(inputs.drafts, cycle(map(self.head.flattened, drafted))), start=1):
            rows = states.index_select(0, step.targets.rows)
            targets = (
                teacher[step.teacher_rows] if teacher is not None and self.uses_teacher_logits else step.targets.labels
            )
            terms.append(LossTerm(rows, targets, accumulator.scales[number], step.targets.weights))
        if teacher is not None and accumulator.acceptance:
            accumulator.acceptance.add(self.head, weight, inputs.drafts, [term.hidden for term in terms], teacher)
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
        leaves = list(map(as_leaf, ctx.saved_tensors))
        with torch.enable_grad():
            loss = ctx.loss(*leaves)
        found = iter(torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], allow_unused=True))
        return grad, None, *(next(found) if x.requires_grad else None for x in leaves)
