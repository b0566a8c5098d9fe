"""A stage's part of the objective: the LM loss, the drafter's losses, or both.

Megatron's schedule starts a backward pass from what the last stage returns. The MTP loss gets there in one of two ways:

- By default the MTP stage sends the head's outputs on. `on_last_stage` adds their losses to the LM loss, and their
  gradients return through the pipeline like any other.
- With `loss_stage: mtp`, the MTP stage has a copy of the output projection, and computes the head's losses itself.
  It returns no loss, so `attach_draft_losses` hangs them on the tensor that it sends: when that tensor's gradient comes
  back, `_LossInBackward` computes the losses and adds their gradients. A host that computes its own LM loss gets the
  MTP loss in this way too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from mcore_qwen35.kernels.main_grad import as_leaf
from mcore_qwen35.model.drafters.dflash2.selector import Selector
from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.model.microbatch import MicroBatch, chain_table
from mcore_qwen35.model.output_layer import LossTerm, OutputLayer
from mcore_qwen35.pipeline.acceptance import AcceptanceMeter

# Places in a `LossAccumulator`'s scales and losses.
_LM = 0
_FIRST_DRAFT = 1


@dataclass(frozen=True)
class LossAccumulator:
    """Collects a global batch's losses.

    Args:
        scales: The factor on one token's loss in the objective: first for the LM loss, then for each draft step.
        losses: The unscaled sum of each of those losses. Stages add to it.
        acceptance: If given, it measures how often decoding would accept the drafts.
        schedule_scale: Returns what the schedule multiplies the last stage's objective by. A loss that is computed in
            a backward pass calls it then.
        in_place: Promises that each objective gets one backward pass, with just that scale. The output projection's
            gradient then goes straight into `main_grad`.
    """

    scales: Sequence[float]
    losses: Tensor
    acceptance: AcceptanceMeter | None = None
    schedule_scale: Callable[[], float | Tensor] = lambda: 1.0
    in_place: bool = False


class Objective:
    """Runs the losses through the fused kernel, which needs each token's scale as it computes the loss.

    In its methods, `hidden` is the trunk's output after the final norm, `drafted` are the drafter's outputs, and
    `weight` is the output projection's matrix. A drafter's `selector` adds a loss of its own to each step's.
    """

    def __init__(
        self, output_layer: OutputLayer, cp_group: dist.ProcessGroup, drafter: Drafter | None, frozen_trunk: bool
    ) -> None:
        self.output_layer = output_layer
        self.cp_group = cp_group
        self.frozen_trunk = frozen_trunk
        self.uses_teacher_logits = drafter is not None and drafter.loss != "cross_entropy"
        self.uses_total_variation = drafter is not None and drafter.loss == "tv"
        is_detached = drafter is not None and drafter.detach
        self.drafts_train_projection = not (frozen_trunk or is_detached)

    def on_last_stage(
        self,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
        selector: Selector | None = None,
    ) -> Tensor:
        """Returns the scalar objective: the scaled LM loss, plus the scaled losses of `drafted`, if there are any."""
        targets = inputs.lm_targets
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen_trunk):
            supervised = self.output_layer.flattened(hidden).index_select(0, targets.rows)
            lm_term = LossTerm(supervised, targets.labels, accumulator.scales[_LM], targets.weights)
            if drafted and self.drafts_train_projection and not self.uses_teacher_logits:
                # All the losses are of one kind, so one pass over the output projection serves them.
                draft_terms = self._draft_terms(hidden, drafted, weight, inputs, accumulator)
                return self._fused_loss([lm_term, *draft_terms], _LM, weight, accumulator)
            lm_loss = self._fused_loss([lm_term], _LM, weight, accumulator)
        if not drafted:
            return lm_loss
        return lm_loss + self._draft_loss(hidden, drafted, weight, inputs, accumulator, selector)

    def attach_draft_losses(
        self,
        sent: Tensor,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
        selector: Selector | None = None,
    ) -> Tensor:
        """Returns `sent`, with the drafter's losses hung on its backward pass.

        The fused kernel computes the projection's whole gradient along with the loss. In the forward pass, that would
        keep the next stage waiting.
        """
        hidden = hidden.detach()  # It is only the teacher here.
        num_outputs = len(drafted)
        selector_weights = selector.weights if selector else ()

        def scaled_loss(weight: Tensor, *tensors: Tensor) -> Tensor:
            outputs = tensors[:num_outputs]
            own_selector = selector.with_weights(tensors[num_outputs:]) if selector else None
            scale = accumulator.schedule_scale()
            with_known_scale = replace(accumulator, schedule_scale=lambda: scale, in_place=True)
            return self._draft_loss(hidden, outputs, weight, inputs, with_known_scale, own_selector) * scale

        if torch.is_grad_enabled():
            return _LossInBackward.apply(sent, scaled_loss, weight, *drafted, *selector_weights)
        # No backward pass follows, and the accumulator still needs the sums.
        scaled_loss(weight, *drafted, *selector_weights)
        return sent

    def _draft_loss(
        self,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
        selector: Selector | None,
    ) -> Tensor:
        """Returns the sum of the draft steps' scaled losses."""
        terms = self._draft_terms(hidden, drafted, weight, inputs, accumulator, selector)
        chains = None
        if self.uses_total_variation:
            origins = [step.origins for step in inputs.drafts]
            chains = chain_table(origins).to(hidden.device, non_blocking=True)
        if not self.drafts_train_projection:
            weight = weight.detach()
        loss = self._fused_loss(terms, _FIRST_DRAFT, weight, accumulator, chains)
        if not selector:
            return loss
        predecessors = [cast(Tensor, step.predecessors) for step in inputs.drafts]
        selector_loss, sums = selector.loss(terms, predecessors, weight)
        accumulator.losses[_FIRST_DRAFT : _FIRST_DRAFT + len(terms)] += sums
        return loss + selector_loss

    def _draft_terms(
        self,
        hidden: Tensor,
        drafted: Sequence[Tensor],
        weight: Tensor,
        inputs: MicroBatch,
        accumulator: LossAccumulator,
        selector: Selector | None = None,
    ) -> list[LossTerm]:
        """Returns each draft step's supervised rows with their targets, and shows them to the acceptance meter."""
        teacher = None
        if self.uses_teacher_logits or accumulator.acceptance:
            teacher = self._teacher_states(hidden)
        # MTP gives each step an output of its own. DFlash gives one for all steps, and `cycle` gathers it only once.
        outputs = cycle(self.output_layer.flattened(output) for output in drafted)
        terms = []
        for number, step in enumerate(inputs.drafts, start=_FIRST_DRAFT):
            supervised = next(outputs).index_select(0, step.targets.rows)
            if teacher is not None and self.uses_teacher_logits:
                targets = teacher[step.teacher_rows]
            else:
                targets = step.targets.labels
            terms.append(LossTerm(supervised, targets, accumulator.scales[number], step.targets.weights))
        if teacher is not None and accumulator.acceptance:
            rows_by_step = [term.hidden for term in terms]
            accumulator.acceptance.add(self.output_layer, weight, inputs.drafts, rows_by_step, teacher, selector)
        return terms

    @torch.no_grad()
    def _teacher_states(self, hidden: Tensor) -> Tensor:
        """Gathers the whole sequence. A row's teacher lies a few tokens on, which may be on the next CP rank."""
        on_cp_rank = self.output_layer.flattened(hidden)
        return tensor_parallel.gather_from_sequence_parallel_region(on_cp_rank, group=self.cp_group)

    def _fused_loss(
        self,
        terms: Sequence[LossTerm],
        first: int,
        weight: Tensor,
        accumulator: LossAccumulator,
        chains: Tensor | None = None,
    ) -> Tensor:
        """Returns the terms' scaled sum, and adds their unscaled sums to the accumulator's losses from `first` on."""
        backward_scale = accumulator.schedule_scale() if accumulator.in_place else None
        objective, sums = self.output_layer.fused_loss(terms, weight, backward_scale, chains)
        accumulator.losses[first : first + len(terms)] += sums
        return objective


class _LossInBackward(torch.autograd.Function):
    """Passes `sent` on. Its backward pass computes `loss(*arguments)`, and gives the arguments their gradients."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, loss: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(*arguments)
        return sent.clone()  # Megatron frees what a stage sends, and the MTP layer has saved this tensor.

    @staticmethod
    def backward(ctx: Any, grad_of_sent: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [as_leaf(argument) for argument in ctx.saved_tensors]
        with torch.enable_grad():
            loss = ctx.loss(*leaves)
        trainable = [leaf for leaf in leaves if leaf.requires_grad]
        gradients = iter(torch.autograd.grad(loss, trainable, allow_unused=True))
        grads_of_arguments = [next(gradients) if leaf.requires_grad else None for leaf in leaves]
        return grad_of_sent, None, *grads_of_arguments
