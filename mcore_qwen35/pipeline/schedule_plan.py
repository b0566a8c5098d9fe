"""One micro-batch on one stage, cut into nodes for `overlap_moe_expert_parallel_comm`.

Megatron pairs a forward pass with another micro-batch's backward pass, and runs the experts' all-to-all of each beside
the other's arithmetic. A layer's nodes, and their order within a pair, are Megatron's. Its plan for a whole chunk knows
neither the relay nor a head that runs several times, so that is ours.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from megatron.core.pipeline_parallel import utils
from torch import Tensor

from mcore_qwen35.compat.schedule_nodes import DelayedWeightGradients, LayerPlan, recompute, stage_node
from mcore_qwen35.layout.placement import HIDDEN, mtp_hiddens
from mcore_qwen35.model.drafters.protocol import DraftLayer
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.model.rope import rotary_angles

States = dict[str, Tensor]
Hook = Callable[..., Any] | None


class _CarryGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passed_on: Tensor, leaves: list[Tensor], *values: Tensor) -> Tensor:
        ctx.leaves = leaves
        return passed_on.view_as(passed_on)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leaves, ctx.leaves = ctx.leaves, None
        return grad, None, *(leaf.grad for leaf in leaves)


def share(passed_on: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Returns `passed_on`, and stand-ins for `values` that later nodes may read.

    Each node has an autograd graph of its own, and passes one tensor on. The gradients that the later nodes leave on
    the stand-ins enter this node's graph when its backward pass reaches `passed_on`.
    """
    leaves = [value.detach().requires_grad_(value.requires_grad) for value in values]
    needed = any(value.requires_grad for value in values)
    return _CarryGradients.apply(passed_on, leaves, *values) if needed else passed_on, leaves


class _Stage:
    """The nodes' work. It refers to none of them, so no cycle keeps a micro-batch's tensors until a collection."""

    def __init__(self, chunk: Any, inputs: MicroBatch, finish: Callable[[States], Tensor]) -> None:
        self.chunk, self.inputs, self.finish = chunk, inputs, finish
        self.states: States = {}
        self.keys_and_values: list[tuple[Tensor, Tensor]] = []  # of the draft steps so far
        self.cuts_trunk = not chunk.placement.frozen_trunk
        # A recomputed head stays in one node, under its own checkpoint.
        cuts_head = chunk.plan.has_drafter and chunk.config.recompute_granularity != "full"
        self.steps: Sequence[DraftLayer] = chunk.drafter.layers(chunk, inputs) if cuts_head else ()
        has_norm = self.cuts_trunk and chunk.plan.has_final_norm
        # The output of the trunk, and then of each draft step, has a norm and a name.
        self.norms = [chunk.decoder.final_layernorm if has_norm else None, *(step.norm for step in self.steps)]
        self.names = [HIDDEN, *mtp_hiddens(len(self.steps))]

    def _received(self) -> States:
        states = self.chunk.preprocess(self.inputs)
        return states if self.cuts_trunk else self.chunk.run_layers(states, self.inputs)

    def begin(self) -> Tensor:
        states = self._received()
        hidden, others = share(states.pop(HIDDEN), list(states.values()))
        self.states = dict(zip(states, others, strict=True))
        return hidden

    def _normed(self, output: Tensor, number: int) -> Tensor:
        norm = self.norms[number]
        return output if norm is None else norm(output)

    def open_step(self, number: int, attend_and_route: Callable[..., Any], before: Tensor) -> tuple[Tensor, Tensor]:
        step, hidden, chain = self.steps[number], self._normed(before, number), self.keys_and_values
        hidden, (self.states[self.names[number]],) = share(hidden, [hidden])
        with step.layer.self_attention.drafting(chain):
            tokens, probabilities = attend_and_route(step.join(hidden, self.states))
        if number + 1 < len(self.steps):
            probabilities, (key, value) = share(probabilities, chain[-1])
            chain[-1] = key, value
        return tokens, probabilities

    def end(self, before: Tensor | None = None) -> Tensor:
        if before is None:  # A stage with no layer to overlap is this one node.
            self.states = self._received()
            before = self.states[HIDDEN]
        last = self._normed(before, len(self.steps))
        states, self.states, self.keys_and_values = self.states | {self.names[-1]: last}, {}, []
        output = self.finish(states if self.steps else self.chunk.run_drafter(states, self.inputs))
        # Megatron starts a backward pass from every loss, though nothing on a frozen stage may learn from it.
        return output.requires_grad_() if self.chunk.plan.has_loss else output


class SchedulePlan(utils.AbstractSchedulePlan):
    def __init__(self, chunk: Any, inputs: MicroBatch, finish: Callable[[States], Tensor]) -> None:
        """`finish` turns the stage's named tensors into what its forward pass returns."""
        self.chunk, self.vp_stage, self.event = chunk, chunk.vp_stage, torch.cuda.Event()
        self._received, self._learns, stage = chunk.received, False, _Stage(chunk, inputs, finish)
        self._layers: list[LayerPlan] = []
        if stage.cuts_trunk and chunk.plan.layers:
            where = rotary_angles(chunk.architecture, inputs.positions), inputs.packing, inputs.padding
            self._layers += [LayerPlan(layer, self.event, *where) for layer in chunk.decoder.layers]
        if chunk.config.recompute_granularity == "full":
            recompute(self._layers, chunk.config)
        for number, step in enumerate(stage.steps):
            where = step.angles, inputs.packing, inputs.drafts[number].padding
            opening = partial(stage.open_step, number)
            self._layers.append(LayerPlan(step.layer, self.event, *where, opening, step.precision))
        self._first = stage_node(stage.begin, self.event, "preprocess") if self._layers else None
        self._last = stage_node(stage.end, self.event, "postprocess")

    @staticmethod
    def run(
        f_schedule_plan: "SchedulePlan | None",
        b_schedule_plan: "SchedulePlan | None",
        b_grad: Tensor | None = None,
        pre_forward: Hook = None,
        pre_backward: Hook = None,
        post_forward: Hook = None,
        post_backward: Hook = None,
    ) -> Tensor | None:
        """Runs one plan forward and the other backward, and returns the first's output. The hooks are transfers."""
        forward, backward, output = f_schedule_plan, b_schedule_plan, None
        # Megatron times a pair as a forward pass, and leaves out a backward pass that runs alone.
        timers = backward.chunk.config.timers if backward and not forward else None
        if timers:
            timers("backward-compute", log_level=2).start()
        if forward:
            output = forward._start_forward(pre_forward)
        if backward:
            b_grad = backward._start_backward(b_grad, pre_backward)
        backward_layers = backward._layers[::-1] if backward else []
        for ahead, behind in zip_longest(forward._layers if forward else (), backward_layers):
            # The last layer's delayed gradients wait until the stage has sent its own.
            is_last = behind is not None and behind is backward_layers[-1]
            output, b_grad = LayerPlan.run(ahead, behind, output, b_grad, is_last)
            if behind:
                behind.release_state()
        # What is sent goes first. The loss and the embedding's gradient send nothing, and so they run beside transfers.
        if forward and not forward.chunk.plan.has_loss:
            output = forward._finish_forward(output)
        if backward and not backward.chunk.plan.embeds_input:
            backward._finish_backward(b_grad)
        if forward and post_forward:
            with torch.cuda.stream(utils.get_comm_stream()):
                forward.event.wait(torch.cuda.current_stream())
                post_forward(output, forward.vp_stage)
        if backward:
            backward.event.wait(torch.cuda.current_stream())
            if post_backward:
                post_backward(backward._gradient_to_send(), backward.vp_stage)
            if backward.chunk.plan.embeds_input:
                backward._finish_backward(b_grad)
            if backward.chunk.config.delay_wgrad_compute:
                DelayedWeightGradients(backward.chunk).backward_dw()
        if forward and forward.chunk.plan.has_loss:
            output = forward._finish_forward(output)
        for plan in filter(None, (forward, backward)):
            plan.event.wait(torch.cuda.current_stream())
        if timers:
            timers("backward-compute").stop()
        return output

    def _start_forward(self, wait_for_input: Hook) -> Tensor | None:
        if wait_for_input:
            wait_for_input(self.vp_stage)
        self.event.record(torch.cuda.current_stream())
        return self._first.forward() if self._first else None

    def _finish_forward(self, hidden: Tensor | None) -> Tensor:
        output = self._last.forward(() if hidden is None else hidden)
        self._learns = output.requires_grad
        return output

    def _start_backward(self, grad: Tensor | None, wait_for_gradient: Hook) -> Tensor | None:
        if wait_for_gradient:
            wait_for_gradient(self.vp_stage)
        self.event.record(torch.cuda.current_stream())
        return self._last.backward(grad) if self._learns else None

    def _finish_backward(self, grad: Tensor | None) -> None:
        if self._first and grad is not None:
            self._first.backward(grad)
        self._first, self._layers = None, []

    def _gradient_to_send(self) -> Tensor | None:
        received, self._received = self._received, None
        if received is None or self.chunk.plan.returns_gradient:
            return None if received is None else received.grad
        return received.new_zeros(()).expand_as(received)
