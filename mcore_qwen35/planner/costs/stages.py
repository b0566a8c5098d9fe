"""The cost of a stage, from the costs of the parts that `Placement` gives it."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from mcore_qwen35.layout import Layout, Placement, StagePlan
from mcore_qwen35.model.architecture.shapes import MIXERS, MTP_BLOCKS, Block, projection_flops
from mcore_qwen35.model.architecture.vision import tower_size
from mcore_qwen35.model.drafters.protocol import StandaloneDrafter
from mcore_qwen35.planner.costs.activations import logit_block_bytes, module_bytes
from mcore_qwen35.planner.costs.options import read_options
from mcore_qwen35.planner.costs.parts import Cost, Costs, Part, in_turn, recomputed
from mcore_qwen35.planner.costs.state import (
    Parameters,
    block_parameters,
    optimizer_shards,
    state_bytes,
    table_parameters,
)
from mcore_qwen35.planner.costs.tower import tower_bytes
from mcore_qwen35.trainer.config.run import Run

# For each parameter: its gradient and its weight cross PCIe at 50 GB/s, and a rank's share of the host's memory, at
# about as much, serves Adam's 28 bytes.
_OFFLOAD_SECONDS = (4 + 4 + 28) / 50e9
_OVERLAP_REACHED = 0.9  # An exchange's kernels take some of the GPU from the arithmetic beside them.


class StageCost(NamedTuple):
    """Seconds, then bytes, on one rank. The first four are what a `Simulation` reads."""

    forward: float
    backward: float
    send: float
    send_back: float
    update: float  # once a step: summing gradients over replicas, and the optimizer
    kept: float  # for each micro-batch in flight
    workspace: float
    widening: float  # fp32 copies of narrower gradients, during the optimizer's step
    weights: float
    gradients: float
    optimizer: float
    copies: float  # the part of those three that is for copies of another stage's tables


class _State(NamedTuple):
    update: float
    widening: float
    weights: float
    gradients: float
    optimizer: float


def _total(states: list[_State]) -> _State:
    return _State(*map(sum, zip(_State(0, 0, 0, 0, 0), *states, strict=True)))


class Pricing:
    """For any layout of one run."""

    def __init__(self, run: Run, costs: Costs) -> None:
        self.run, self.costs, self.options = run, costs, read_options(run.config)
        work, self._parts = costs.work, dict(costs.parts)
        self._between: dict[object, StageCost] = {}
        self._keep_less()
        self._recompute_mlp()
        self.hidden_exchange = self._hide_exchanges()
        mlp = block_parameters(work, "mlp")
        self._layers = {
            kind: in_turn([self._parts[MIXERS[kind]], self._parts["mlp"]]) for kind in work.model.layer_types
        }
        self._layer_states = {kind: self._state(block_parameters(work, MIXERS[kind]) + mlp) for kind in self._layers}
        self._table = self._state([table_parameters(work)])
        self._norm = self._state([Parameters(work.model.hidden_size, work.itemsize, work.lm_head_is_trainable)])
        self._head = self._state([held for block in MTP_BLOCKS for held in block_parameters(work, block, in_mtp=True)])
        if run.standalone:
            self._head = self._state([Parameters(run.standalone.size, work.itemsize, trains=True)])
        tower = tower_size(run.vision) if run.vision else 0
        self._tower = self._state([Parameters(tower, work.itemsize, work.trainable.vision == "full")])
        recomputes = self.options.recompute_granularity == "full"
        self._tower_bytes = Cost(0, 0, *(tower_bytes(run, work, recomputes) if run.vision else (0, 0)))

    @cached_property
    def layer_seconds(self) -> float:
        """Returns the seconds of the mean decoder layer, forward and backward."""
        whole = in_turn(self._decoder(range(self.run.architecture.num_layers), whole_model=True))
        return (whole.forward + whole.backward) / self.run.architecture.num_layers

    def stage(self, placement: Placement, plan: StagePlan) -> StageCost:
        work, rates = self.costs.work, self.costs.rates
        passes, received = self._passes(placement, plan), len(plan.receives) * work.state_bytes
        kinds = self.run.architecture.layer_types[plan.layers.start : plan.layers.stop]
        states = [self._layer_states[kind] for kind in kinds] + [self._norm] * plan.has_final_norm
        states += [self._table] * (plan.has_embedding + plan.has_output_weight)
        states += [self._head] * plan.has_drafter + [self._tower] * plan.has_vision
        state, copies = (
            _total(states),
            list(placement.copies_on(plan).values()) if plan.has_embedding or plan.projects else [],
        )
        summed = sum(len(placement.ranks_holding(key)) > 1 for key, _ in copies) * self._table.gradients
        return StageCost(
            passes.forward,
            passes.backward if plan.runs_backward else 0.0,
            len(plan.sends) * work.state_bytes * rates.send,
            plan.returns_gradient * received * rates.send,
            state.update + summed * rates.replicas,
            max(passes.kept, received),  # the schedule holds what a stage received until its backward pass
            passes.workspace,
            *state[1:],
            sum(number > 0 for _, number in copies) * sum(self._table[2:]),
        )

    def between(self, first: int, count: int) -> StageCost:
        """Prices a stage that lies between `E` and `m`, which is the same in every layout that has it."""
        model, placement = self.run.architecture, self.run.placement
        later = model.num_layers - first - count
        # Its place matters only by what the drafter reads of it.
        key = model.layer_types[first : first + count], first if placement.target_layers or not later else None
        if key not in self._between:
            stages = ("E" + "t" * first, "t" * count, "t" * later + "m" * placement.has_drafter + "L")
            placement = replace(placement, layout=Layout(stages, len(stages)))
            self._between[key] = self.stage(placement, placement.stages[1])
        return self._between[key]

    def _passes(self, placement: Placement, plan: StagePlan) -> Cost:
        work, parts = self.costs.work, self._parts
        before = [self._tower_bytes] * plan.has_vision + [parts["embedding"]] * plan.embeds_input
        before += self._decoder(plan.layers)
        before += [Cost(0, 0, work.state_bytes, 0)] * (plan.has_final_norm and not work.frozen_trunk)
        head = [parts["mtp"]] if plan.has_mtp else []
        if head and self.options.recompute_granularity == "full":
            head = [recomputed(head[0], work.state_bytes)]
        if plan.standalone_drafter and self.run.standalone:
            head = [self._standalone_cost(self.run.standalone)]
        loss = [parts["mtp_loss"]] if plan.has_mtp_loss else []
        if plan.has_loss:
            loss = [parts["both_losses" if loss else "lm_loss"]]
        # Where a stage reads its table twice, autograd holds the later use's gradient until it reaches the earlier.
        gradient = work.table_size * work.itemsize * (work.lm_head_is_trainable and not work.fp32_gradients)
        projects_with_table = plan.projects and not plan.has_output_weight

        def beside_gradient(costs: list[Cost], is_held: bool) -> list[Cost]:
            return [cost._replace(workspace=cost.workspace + gradient) for cost in costs] if is_held else costs

        before = beside_gradient(before, plan.embeds_input and (plan.has_mtp or projects_with_table))
        return in_turn(before + beside_gradient(head, projects_with_table) + loss)

    def _standalone_cost(self, drafter: StandaloneDrafter) -> Cost:
        """Prices the drafter and its loss at the rate of the frozen model's own projection."""
        work, lm_loss = self.costs.work, self.costs.parts["lm_loss"]
        projected, own = work.tokens * work.rows.supervised, work.own_tokens / work.tokens
        flops, rows, kept = drafter.work(work.micro_batch / work.cp, work.tokens, projected)
        forward = own * flops * lm_loss.forward / (projected / work.tp * projection_flops(work.model))
        loss = (2 + (drafter.loss != "cross_entropy")) * lm_loss.forward * rows / projected
        teacher = 0 if drafter.loss == "cross_entropy" else logit_block_bytes(work, rows)
        return Cost(forward, 2 * forward + loss, own * kept * work.itemsize, lm_loss.workspace + teacher)

    def _decoder(self, layers: range, whole_model: bool = False) -> list[Cost]:
        options, work = self.options, self.costs.work
        costs = [self._layers[kind] for kind in self.run.architecture.layer_types[layers.start : layers.stop]]
        if options.recompute_granularity != "full" or work.frozen_trunk:
            return costs
        size = options.recompute_num_layers
        if options.recompute_method == "block":
            size *= self.run.sizes.pp if whole_model else 1
            return [recomputed(cost, work.state_bytes) for cost in costs[:size]] + costs[size:]
        return [
            recomputed(in_turn(costs[first : first + size]), work.state_bytes) for first in range(0, len(costs), size)
        ]

    def _change(self, block: Block, forward: float = 0, backward: float = 0, kept: float = 0) -> None:
        """Adds to the cost of a block, in the decoder's layers and in the head."""
        work, added = self.costs.work, Cost(forward, backward, kept, 0)
        counts: dict[Part, int] = {"mtp": work.mtp_steps * (block in MTP_BLOCKS)}
        if block != "join":
            counts[block] = not work.frozen_trunk
        for part, count in counts.items():
            if cost := self._parts.get(part):
                self._parts[part] = Cost(*(own + count * more for own, more in zip(cost, added, strict=True)))

    def _keep_less(self) -> None:
        """Takes out the modules that are offloaded, whose copies cost no time here, and the small recomputed ones."""
        options, mlp = self.options, self._parts["mlp"]
        for block in ("gdn", "attention", "mlp"):
            for name, size in module_bytes(self.costs.work, block).items():
                if name in options.offloaded_modules:  # Offload takes the activation's input, and not its output.
                    self._change(block, kept=-size * (1 + (name == "moe_act")) * options.activation_offload_fraction)
                if name in options.selectively_recomputed and block == "mlp" and mlp.kept:
                    self._change(
                        block, backward=(mlp.forward - self.costs.expert_exchange) * size / mlp.kept / 2, kept=-size
                    )

    def _hide_exchanges(self) -> float:
        """Takes from each pass of a layer the all-to-all that hides behind another's arithmetic, and returns it."""
        exchange = self.costs.expert_exchange
        if not self.options.overlap_moe_expert_parallel_comm:
            return 0.0
        layer = in_turn(self._parts[part] for part in (MIXERS[self.costs.work.model.layer_types[-1]], "mlp"))
        hidden = _OVERLAP_REACHED * min(exchange, (layer.forward + layer.backward) / 2 - exchange)
        # Recomputation runs by itself, and hides nothing.
        self._change("mlp", -hidden, -hidden + hidden * (self.options.recompute_granularity == "full"))
        return hidden

    def _recompute_mlp(self) -> None:
        """Recomputes it selectively, in the MTP layer too. The norm before it is not recomputed."""
        work, parts = self.costs.work, self._parts
        if work.frozen_trunk or ("moe" if work.model.experts else "mlp") not in self.options.selectively_recomputed:
            return
        plain, steps = parts["mlp"], work.mtp_steps
        parts["mlp"] = recomputed(plain, 2 * work.state_bytes)
        if head := parts.get("mtp"):
            saved = max(0.0, plain.kept - parts["mlp"].kept)
            backward = head.backward + steps * plain.forward
            parts["mtp"] = Cost(head.forward, backward, head.kept - steps * saved, head.workspace + saved)

    def _state(self, parameters: list[Parameters]) -> _State:
        sizes, options, rates, states = self.run.sizes, self.options, self.costs.rates, []
        for held in parameters:
            size, shards = state_bytes(held, sizes, options), optimizer_shards(sizes, options, held.is_expert)
            owned = held.trains * held.size / shards
            # The distributed optimizer scatters gradients and gathers weights, where an all-reduce gathers gradients.
            exchanged = held.trains * (size.gradients + (size.weights if shards > 1 else size.gradients)) / 2
            update = owned * rates.update + exchanged * (rates.expert_gradients if held.is_expert else rates.gradients)
            update += owned * options.offloaded * _OFFLOAD_SECONDS
            states.append(_State(update, 4 * owned * (size.gradients < 4 * held.size), *size))
        return _total(states)
