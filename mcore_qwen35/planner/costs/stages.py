"""The cost of a stage, from the costs of the parts that `Placement` gives it."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from mcore_qwen35.bridge.description import ModelDescription
from mcore_qwen35.layout import Layout, Placement, StagePlan
from mcore_qwen35.model.architecture.shapes import MIXERS, MTP_BLOCKS, Block, projection_flops
from mcore_qwen35.model.architecture.vision import tower_size
from mcore_qwen35.model.drafters.protocol import StandaloneDrafter
from mcore_qwen35.planner.costs.activations import logit_block_bytes, module_bytes
from mcore_qwen35.planner.costs.launches import Launches, block_launches, total
from mcore_qwen35.planner.costs.options import Options
from mcore_qwen35.planner.costs.parts import Cost, Costs, Part, in_turn, memory_only, recomputed
from mcore_qwen35.planner.costs.state import (
    Parameters,
    block_parameters,
    optimizer_shards,
    state_bytes,
    table_parameters,
)
from mcore_qwen35.planner.costs.tower import tower_cost
from mcore_qwen35.trainer.config.sizes import Sizes

# For each parameter: its gradient and its weight cross PCIe at 50 GB/s, and a rank's share of the host's memory, at
# about the same rate, serves Adam's 28 bytes.
_OFFLOAD_SECONDS = (4 + 4 + 28) / 50e9


class StageCost(NamedTuple):
    """Seconds, then bytes, on one rank. The first four are what a `Simulation` reads."""

    forward: float
    backward: float
    send: float
    send_back: float
    update: float  # once a step: summing gradients over replicas, and the optimizer
    kept: float  # for each micro-batch in flight
    workspace: float
    upcast_gradients: float  # fp32 copies of 16-bit gradients, during the optimizer's step
    weights: float
    gradients: float
    optimizer: float
    copies: float  # the part of those three that is for copies of another stage's tables


class _State(NamedTuple):
    """The fields of `StageCost` that follow from the parameters alone."""

    update: float
    upcast_gradients: float
    weights: float
    gradients: float
    optimizer: float


def _total(states: list[_State]) -> _State:
    by_field = zip(_State(0, 0, 0, 0, 0), *states, strict=True)
    return _State(*map(sum, by_field))


def _with_more_workspace(costs: list[Cost], size: float) -> list[Cost]:
    return [cost._replace(workspace=cost.workspace + size) for cost in costs]


def _side_by_side(device_seconds: float, host_seconds: float) -> float:
    """Returns a soft maximum. Kernels differ in length, so the queue runs dry at times even if the host is faster."""
    return math.pow(device_seconds**4 + host_seconds**4, 1 / 4)


class Pricing:
    """Prices the stages of any layout of one model.

    Args:
        costs: Each part's cost with nothing recomputed, offloaded or overlapped.
        model: What is trained. Its own layout is only a starting point.
        sizes: The parallel and batch sizes.
        options: Megatron's settings for recomputation, offload, overlap and the optimizer.
        image_side: The side of each sequence's image in tokens, where the model has a vision tower.
    """

    def __init__(
        self, costs: Costs, model: ModelDescription, sizes: Sizes, options: Options, image_side: int = 0
    ) -> None:
        self.costs = costs
        self.architecture = model.architecture
        self.placement = model.placement
        self.sizes = sizes
        self.options = options
        self._standalone = model.drafter if isinstance(model.drafter, StandaloneDrafter) else None
        self._recomputes_in_full = options.recompute_granularity == "full"
        self._middle_stages: dict[object, StageCost] = {}
        work = costs.work
        mlp_module = "moe" if work.model.experts else "mlp"
        self._recomputes_mlp = mlp_module in options.selectively_recomputed and not work.frozen_trunk

        self._parts = dict(costs.parts)
        self._offload_or_recompute_modules()
        self._recompute_mlp()
        self.hidden_all_to_all = self._hide_all_to_all()

        self.host_slowdown = 1.0  # a layer's time over the device's own, in the kind of layer that waits most
        self._layer_costs: dict[str, Cost] = {}
        self._layer_states: dict[str, _State] = {}
        for kind in work.model.layer_types:
            mixer = MIXERS[kind]
            on_device = in_turn([self._parts[mixer], self._parts["mlp"]])
            layer = self._with_host(on_device, [mixer, "mlp"], in_mtp=False)
            self._layer_costs[kind] = layer
            slowdown = (layer.forward + layer.backward) / (on_device.forward + on_device.backward)
            self.host_slowdown = max(self.host_slowdown, slowdown)
            self._layer_states[kind] = self._state(block_parameters(work, mixer) + block_parameters(work, "mlp"))
        if work.mtp_steps:
            self._parts["mtp"] = self._with_host(self._parts["mtp"], [*MTP_BLOCKS] * work.mtp_steps, in_mtp=True)
        self._table_state = self._state([table_parameters(work)])
        self._norm_state = self._state([Parameters(work.model.hidden_size, work.itemsize, work.lm_head_is_trainable)])
        self._drafter_state = self._state(self._drafter_parameters())

        self._tower_cost = memory_only()
        self._tower_state = _total([])
        if model.vision:
            tower = Parameters(tower_size(model.vision), work.itemsize, trains=work.trainable.vision == "full")
            self._tower_cost = tower_cost(model.vision, work, image_side, self._recomputes_in_full)
            self._tower_state = self._state([tower])

    @cached_property
    def layer_seconds(self) -> float:
        """Returns the seconds of the mean decoder layer, forward and backward."""
        num_layers = self.architecture.num_layers
        whole = in_turn(self._decoder(range(num_layers), whole_model=True))
        return (whole.forward + whole.backward) / num_layers

    def stage(self, placement: Placement, plan: StagePlan) -> StageCost:
        """Returns the cost of `plan`, which is one of the stages of `placement`."""
        rates = self.costs.rates
        passes = self._passes(plan)
        state = self._stage_state(plan)
        sent_bytes = len(plan.sends) * self.costs.work.state_bytes
        received_bytes = len(plan.receives) * self.costs.work.state_bytes

        summed_tables = 0  # whose gradients are all-reduced with another pipeline rank's
        copied_tables = 0
        if plan.has_embedding or plan.projects:
            for key, copy_number in placement.copies_on(plan).values():
                if len(placement.ranks_holding(key)) > 1:
                    summed_tables += 1
                if copy_number > 0:
                    copied_tables += 1
        table = self._table_state

        return StageCost(
            forward=passes.forward,
            backward=passes.backward if plan.runs_backward else 0.0,
            send=sent_bytes * rates.send,
            send_back=received_bytes * rates.send if plan.returns_gradient else 0.0,
            update=state.update + summed_tables * table.gradients * rates.replicas,
            kept=max(passes.kept, received_bytes),  # the schedule holds a stage's input until its backward pass
            workspace=passes.workspace,
            upcast_gradients=state.upcast_gradients,
            weights=state.weights,
            gradients=state.gradients,
            optimizer=state.optimizer,
            copies=copied_tables * (table.weights + table.gradients + table.optimizer),
        )

    def middle_stage(self, first: int, count: int) -> StageCost:
        """Prices a stage between `E` and `m`, with `count` layers from `first`. It costs the same in every layout."""
        later = self.architecture.num_layers - first - count
        # Its position matters only if the drafter reads some layers' outputs, or if it has the last layer.
        position = first if self.placement.target_layers or not later else None
        key = (self.architecture.layer_types[first : first + count], position)
        if key not in self._middle_stages:
            ending = "mL" if self.placement.has_drafter else "L"
            stages = ("E" + "t" * first, "t" * count, "t" * later + ending)
            placement = replace(self.placement, layout=Layout(stages, len(stages)))
            self._middle_stages[key] = self.stage(placement, placement.stages[1])
        return self._middle_stages[key]

    # One micro-batch's forward and backward passes.

    def _passes(self, plan: StagePlan) -> Cost:
        work = self.costs.work
        trunk = []
        if plan.has_vision:
            trunk.append(self._tower_cost)
        if plan.embeds_input:
            trunk.append(self._parts["embedding"])
        trunk += self._decoder(plan.layers)
        if plan.has_final_norm and not work.frozen_trunk:
            trunk.append(memory_only(kept=work.state_bytes))
        drafter = self._drafter(plan)

        # Where a stage reads its table twice, autograd holds the later use's gradient until it reaches the earlier.
        if work.lm_head_is_trainable and not work.fp32_gradients:
            table_gradient = work.table_size * work.itemsize
            projects_with_embedding = plan.projects and not plan.has_output_weight
            if plan.embeds_input and (plan.has_mtp or projects_with_embedding):
                trunk = _with_more_workspace(trunk, table_gradient)
            if projects_with_embedding:
                drafter = _with_more_workspace(drafter, table_gradient)
        return in_turn(trunk + drafter + self._loss(plan))

    def _decoder(self, layers: range, whole_model: bool = False) -> list[Cost]:
        work = self.costs.work
        kinds = self.architecture.layer_types[layers.start : layers.stop]
        costs = [self._layer_costs[kind] for kind in kinds]
        if not self._recomputes_in_full or work.frozen_trunk:
            return costs
        count = self.options.recompute_num_layers
        if self.options.recompute_method == "block":
            if whole_model:
                count *= self.sizes.pp
            return [recomputed(cost, work.state_bytes) for cost in costs[:count]] + costs[count:]
        groups = [costs[first : first + count] for first in range(0, len(costs), count)]
        return [recomputed(in_turn(group), work.state_bytes) for group in groups]

    def _drafter(self, plan: StagePlan) -> list[Cost]:
        if plan.standalone_drafter and self._standalone:
            return [self._standalone_cost(self._standalone)]
        if not plan.has_mtp:
            return []
        if self._recomputes_in_full:
            return [recomputed(self._parts["mtp"], self.costs.work.state_bytes)]
        return [self._parts["mtp"]]

    def _loss(self, plan: StagePlan) -> list[Cost]:
        if plan.has_loss and plan.has_mtp_loss:
            return [self._parts["both_losses"]]
        if plan.has_loss:
            return [self._parts["lm_loss"]]
        if plan.has_mtp_loss:
            return [self._parts["mtp_loss"]]
        return []

    def _standalone_cost(self, drafter: StandaloneDrafter) -> Cost:
        """Prices the drafter and its loss at the rate of the frozen model's own loss, which is one GEMM."""
        work = self.costs.work
        lm_loss = self.costs.parts["lm_loss"]
        supervised = work.tokens * work.rows.supervised
        own_share = work.own_tokens / work.tokens
        flops, rows, kept_elements = drafter.work(work.micro_batch / work.cp, work.tokens, supervised)

        lm_loss_flops = supervised / work.tp * projection_flops(work.model)
        forward = own_share * flops * lm_loss.forward / lm_loss_flops

        uses_teacher_logits = drafter.loss != "cross_entropy"
        loss_gemms = 3 if uses_teacher_logits else 2  # forward, dgrad, and the teacher's
        if drafter.has_selector:
            loss_gemms += 1  # It finds its candidates in a pass of its own.
        loss_seconds = loss_gemms * lm_loss.forward * rows / supervised
        teacher_logits = logit_block_bytes(work, rows) if uses_teacher_logits else 0
        return Cost(
            forward=forward,
            backward=2 * forward + loss_seconds,
            kept=own_share * kept_elements * work.itemsize,
            workspace=lm_loss.workspace + teacher_logits,
        )

    # What Megatron's options change in the parts' costs.

    def _add_to_block(self, block: Block, forward: float = 0, backward: float = 0, kept: float = 0) -> None:
        """Adds to the cost of a block, in the decoder's layers and in each step of the MTP head."""
        work = self.costs.work
        counts: dict[Part, int] = {}
        if block in MTP_BLOCKS:
            counts["mtp"] = work.mtp_steps
        if block != "join" and not work.frozen_trunk:
            counts[block] = 1
        for part, count in counts.items():
            cost = self._parts.get(part)
            if cost:
                self._parts[part] = cost._replace(
                    forward=cost.forward + count * forward,
                    backward=cost.backward + count * backward,
                    kept=cost.kept + count * kept,
                )

    def _offload_or_recompute_modules(self) -> None:
        """Takes out what offloaded modules and small recomputed ones keep. Offloading is taken to cost no time."""
        options = self.options
        mlp = self._parts["mlp"]
        mlp_compute = mlp.forward - self.costs.expert_all_to_all
        for block in ("gdn", "attention", "mlp"):
            for name, size in module_bytes(self.costs.work, block).items():
                if name in options.offloaded_modules:
                    # Offload takes the activation's input, which is twice as wide as its output.
                    offloadable = 2 * size if name == "moe_act" else size
                    self._add_to_block(block, kept=-offloadable * options.activation_offload_fraction)
                if name in options.selectively_recomputed and block == "mlp" and mlp.kept:
                    self._add_to_block(block, backward=mlp_compute * size / mlp.kept / 2, kept=-size)

    def _recompute_mlp(self) -> None:
        """Recomputes the whole MLP or MoE selectively, in the MTP layer too. The norm before it is not recomputed."""
        work = self.costs.work
        if not self._recomputes_mlp:
            return
        plain = self._parts["mlp"]
        self._parts["mlp"] = recomputed(plain, 2 * work.state_bytes)
        mtp = self._parts.get("mtp")
        if mtp:
            saved = max(0.0, plain.kept - self._parts["mlp"].kept)
            self._parts["mtp"] = mtp._replace(
                backward=mtp.backward + work.mtp_steps * plain.forward,
                kept=mtp.kept - work.mtp_steps * saved,
                workspace=mtp.workspace + saved,
            )

    def _hide_all_to_all(self) -> float:
        """Takes from each pass of a layer the all-to-all that overlaps another pass's compute, and returns it."""
        if not self.options.overlap_moe_expert_parallel_comm:
            return 0.0
        all_to_all = self.costs.expert_all_to_all
        mixer = MIXERS[self.costs.work.model.layer_types[-1]]
        layer = in_turn([self._parts[mixer], self._parts["mlp"]])
        compute = (layer.forward + layer.backward) / 2 - all_to_all
        hidden = self.costs.constants.overlap_hides * min(all_to_all, compute)
        # Recomputation runs by itself, so the backward pass pays again what the forward pass hid.
        self._add_to_block("mlp", forward=-hidden, backward=0 if self._recomputes_in_full else -hidden)
        return hidden

    def _with_host(self, on_device: Cost, blocks: list[Block], in_mtp: bool) -> Cost:
        """Returns the cost of a layer, with the time for which the device waits for the host's launches."""
        costs = self.costs
        counts = []
        for block in blocks:
            count = block_launches(costs.work, block, self.options, costs.constants, in_mtp)
            counts.append(count)
            if block == "mlp" and self._recomputes_mlp:
                counts.append(Launches(0, count.forward))
        launches = total(counts)
        seconds = costs.launch_seconds
        if self.options.overlap_moe_expert_parallel_comm:
            seconds *= costs.constants.overlap_host_factor
        forward = _side_by_side(on_device.forward, launches.forward * seconds)
        backward = _side_by_side(on_device.backward, launches.backward * seconds) if on_device.backward else 0.0
        return on_device._replace(forward=forward, backward=backward)

    # Weights, gradients and the optimizer.

    def _drafter_parameters(self) -> list[Parameters]:
        work = self.costs.work
        if self._standalone:
            return [Parameters(self._standalone.size, work.itemsize, trains=True)]
        return [held for block in MTP_BLOCKS for held in block_parameters(work, block, in_mtp=True)]

    def _stage_state(self, plan: StagePlan) -> _State:
        kinds = self.architecture.layer_types[plan.layers.start : plan.layers.stop]
        states = [self._layer_states[kind] for kind in kinds]
        if plan.has_final_norm:
            states.append(self._norm_state)
        if plan.has_embedding:
            states.append(self._table_state)
        if plan.has_output_weight:
            states.append(self._table_state)
        if plan.has_drafter:
            states.append(self._drafter_state)
        if plan.has_vision:
            states.append(self._tower_state)
        return _total(states)

    def _state(self, parameters: list[Parameters]) -> _State:
        return _total([self._state_of(held) for held in parameters])

    def _state_of(self, held: Parameters) -> _State:
        size = state_bytes(held, self.sizes, self.options)
        if not held.trains:
            return _State(0.0, 0.0, size.weights, size.gradients, size.optimizer)
        rates = self.costs.rates
        shards = optimizer_shards(self.sizes, self.options, held.is_expert)
        owned = held.size / shards

        # The distributed optimizer scatters gradients and gathers weights, where an all-reduce gathers gradients.
        gathered = size.weights if shards > 1 else size.gradients
        rate = rates.expert_gradients if held.is_expert else rates.gradients
        collectives = (size.gradients + gathered) / 2 * rate
        offload = owned * self.options.offloaded * _OFFLOAD_SECONDS
        update = owned * rates.update + collectives + offload

        has_16_bit_gradients = size.gradients < 4 * held.size
        upcast_gradients = 4 * owned if has_16_bit_gradients else 0.0
        return _State(update, upcast_gradients, size.weights, size.gradients, size.optimizer)
