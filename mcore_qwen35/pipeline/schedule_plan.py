"""One micro-batch on one stage, cut into nodes for `overlap_moe_expert_parallel_comm`.

Megatron pairs a forward pass with another micro-batch's backward pass, and runs the experts' all-to-all of each beside
the other's compute. A layer's nodes, and their order within a pair, are Megatron's. Its plan for a whole chunk knows
neither the relay nor a head that runs several times, so that is ours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.pipeline_parallel import utils
from torch import Tensor, nn

from mcore_qwen35.compat.schedule_nodes import DelayedWeightGradients, LayerPlan, recompute, stage_node
from mcore_qwen35.layout.placement import HIDDEN, mtp_hiddens
from mcore_qwen35.model.drafters.protocol import DraftLayer
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.model.rope import rotary_angles
from mcore_qwen35.model.router_replay import LayerChoices, choosing

if TYPE_CHECKING:
    from mcore_qwen35.pipeline.chunk import ModelChunk

States = dict[str, Tensor]
Hook = Callable[..., Any] | None


class _CarryGradients(torch.autograd.Function):
    """Returns `passed_on`. Its backward pass gives each of `values` the gradient that its leaf has collected."""

    @staticmethod
    def forward(ctx: Any, passed_on: Tensor, leaves: list[Tensor], *values: Tensor) -> Tensor:
        ctx.leaves = leaves
        return passed_on.view_as(passed_on)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leaves = ctx.leaves
        ctx.leaves = None
        return grad, None, *(leaf.grad for leaf in leaves)


def share(passed_on: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Returns `passed_on`, and stand-ins for `values` that later nodes may read.

    Each node has an autograd graph of its own, and passes one tensor on. The gradients that the later nodes leave on
    the stand-ins enter this node's graph when its backward pass reaches `passed_on`.
    """
    leaves = [value.detach().requires_grad_(value.requires_grad) for value in values]
    if any(value.requires_grad for value in values):
        passed_on = _CarryGradients.apply(passed_on, leaves, *values)
    return passed_on, leaves


class _Stage:
    """What the nodes around the layers compute.

    It refers to no node, so no reference cycle keeps a micro-batch's tensors until the garbage collector runs.
    """

    def __init__(self, chunk: ModelChunk, inputs: MicroBatch, finish: Callable[[States], Tensor]) -> None:
        self.chunk = chunk
        self.inputs = inputs
        self.finish = finish
        self.states: States = {}
        self.keys_and_values: list[tuple[Tensor, Tensor]] = []  # of the draft steps so far
        # A frozen trunk has no backward pass to overlap, so it runs inside one node.
        self.trunk_has_nodes = not chunk.placement.frozen_trunk
        # A recomputed head stays in one node, under its own checkpoint.
        self.steps: Sequence[DraftLayer] = ()
        if chunk.drafter and chunk.plan.has_drafter and chunk.config.recompute_granularity != "full":
            self.steps = chunk.drafter.layers(chunk, inputs)
        # The output of the trunk, and then of each draft step, has a norm and a name.
        trunk_norm = chunk.decoder.final_layernorm if self.trunk_has_nodes and chunk.plan.has_final_norm else None
        self.norms = [trunk_norm, *(step.norm for step in self.steps)]
        self.names = [HIDDEN, *mtp_hiddens(len(self.steps))]

    def begin(self) -> Tensor:
        """The first node. It returns the first layer's input, and keeps the other named tensors for later nodes."""
        states = self._preprocess()
        hidden = states.pop(HIDDEN)
        hidden, others = share(hidden, list(states.values()))
        self.states = dict(zip(states, others, strict=True))
        return hidden

    def open_step(self, number: int, attend_and_route: Callable[..., Any], before: Tensor) -> tuple[Tensor, Tensor]:
        """A draft step's first node. `before` is the output of the trunk or of the step before, without its norm."""
        step = self.steps[number]
        chain = self.keys_and_values
        hidden = self._normed(before, number)
        hidden, (stand_in,) = share(hidden, [hidden])
        self.states[self.names[number]] = stand_in
        with step.layer.self_attention.drafting(chain):
            tokens, probabilities = attend_and_route(step.join(hidden, self.states))
        if number + 1 < len(self.steps):
            # The later steps attend to this one's keys and values.
            probabilities, (key, value) = share(probabilities, chain[-1])
            chain[-1] = (key, value)
        return tokens, probabilities

    def end(self, before: Tensor | None = None) -> Tensor:
        """The last node. It returns what the chunk's `forward` would."""
        if before is None:  # A stage with no layer to overlap is this one node.
            self.states = self._preprocess()
            before = self.states[HIDDEN]
        last = self._normed(before, len(self.steps))
        states = self.states | {self.names[-1]: last}
        self.states = {}
        self.keys_and_values = []
        if not self.steps:
            states = self.chunk.run_drafter(states, self.inputs)
        output = self.finish(states)
        # Megatron starts a backward pass from every loss, though nothing on a frozen stage may learn from it.
        return output.requires_grad_() if self.chunk.plan.has_loss else output

    def _preprocess(self) -> States:
        states = self.chunk.preprocess(self.inputs)
        return states if self.trunk_has_nodes else self.chunk.run_layers(states, self.inputs)

    def _normed(self, output: Tensor, number: int) -> Tensor:
        norm = self.norms[number]
        return output if norm is None else norm(output)


def _open_layer(
    layer: nn.Module, choices: Sequence[LayerChoices] | None, attend_and_route: Callable[..., Any], hidden: Tensor
) -> tuple[Tensor, Tensor]:
    """A decoder layer's first node."""
    with choosing([layer], choices):
        return attend_and_route(hidden)


class SchedulePlan(utils.AbstractSchedulePlan):
    def __init__(self, chunk: ModelChunk, inputs: MicroBatch, finish: Callable[[States], Tensor]) -> None:
        """`finish` turns the stage's named tensors into what its forward pass returns."""
        self.chunk = chunk
        self.vp_stage = chunk.vp_stage
        self.event = torch.cuda.Event()
        self._received = chunk.received
        self._needs_backward = False
        stage = _Stage(chunk, inputs, finish)

        self._layers: list[LayerPlan] = []
        if stage.trunk_has_nodes and chunk.plan.layers:
            angles = rotary_angles(chunk.architecture, inputs.positions)
            for index, layer in enumerate(chunk.decoder.layers):
                choices = [inputs.expert_choices[index]] if inputs.expert_choices else None
                opening = partial(_open_layer, layer, choices)
                self._layers.append(LayerPlan(layer, self.event, angles, inputs.packing, inputs.padding, opening))
        if chunk.config.recompute_granularity == "full":
            recompute(self._layers, chunk.config)
        for number, step in enumerate(stage.steps):
            padding = inputs.drafts[number].padding
            opening = partial(stage.open_step, number)
            self._layers.append(
                LayerPlan(step.layer, self.event, step.angles, inputs.packing, padding, opening, step.precision)
            )
        self._first = stage_node(stage.begin, self.event, "preprocess") if self._layers else None
        self._last = stage_node(stage.end, self.event, "postprocess")

    @staticmethod
    def run(
        f_schedule_plan: SchedulePlan | None,
        b_schedule_plan: SchedulePlan | None,
        b_grad: Tensor | None = None,
        pre_forward: Hook = None,
        pre_backward: Hook = None,
        post_forward: Hook = None,
        post_backward: Hook = None,
    ) -> Tensor | None:
        """Runs one plan forward and the other backward, and returns the first's output. The hooks are transfers."""
        forward = f_schedule_plan
        backward = b_schedule_plan
        output = None
        # Megatron times a pair as a forward pass, and leaves out a backward pass that runs alone.
        timers = backward.chunk.config.timers if backward and not forward else None
        if timers:
            timers("backward-compute", log_level=2).start()
        if forward:
            output = forward._start_forward(pre_forward)
        if backward:
            b_grad = backward._start_backward(b_grad, pre_backward)

        forward_layers = forward._layers if forward else []
        backward_layers = backward._layers[::-1] if backward else []
        for forward_layer, backward_layer in zip_longest(forward_layers, backward_layers):
            # The last layer's delayed gradients wait until the stage has sent its own.
            is_last = backward_layer is not None and backward_layer is backward_layers[-1]
            output, b_grad = LayerPlan.run(forward_layer, backward_layer, output, b_grad, is_last)
            if backward_layer:
                backward_layer.release_state()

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

        if forward:
            forward.event.wait(torch.cuda.current_stream())
        if backward:
            backward.event.wait(torch.cuda.current_stream())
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
        self._needs_backward = output.requires_grad
        return output

    def _start_backward(self, grad: Tensor | None, wait_for_gradient: Hook) -> Tensor | None:
        if wait_for_gradient:
            wait_for_gradient(self.vp_stage)
        self.event.record(torch.cuda.current_stream())
        return self._last.backward(grad) if self._needs_backward else None

    def _finish_backward(self, grad: Tensor | None) -> None:
        if self._first and grad is not None:
            self._first.backward(grad)
        self._first = None
        self._layers = []

    def _gradient_to_send(self) -> Tensor | None:
        received = self._received
        self._received = None
        if received is None:
            return None
        if self.chunk.plan.returns_gradient:
            return received.grad
        return received.new_zeros(()).expand_as(received)
