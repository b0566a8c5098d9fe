"""Costs from a device's figures: matrix products at its rate, other work at its memory's, exchanges at its links'."""

from dataclasses import dataclass

from mcore_qwen35.model.architecture.shapes import (
    MTP_BLOCKS,
    Block,
    Widths,
    mixing_flops,
    projection_flops,
    weight_flops,
)
from mcore_qwen35.planner.costs.activations import block_bytes, later_step_bytes, loss_bytes, routed_bytes
from mcore_qwen35.planner.costs.parts import Cost, Costs, Part, Rates, in_turn, parts_of
from mcore_qwen35.planner.costs.state import block_parameters
from mcore_qwen35.planner.costs.workload import Workload
from mcore_qwen35.trainer.config.cluster_section import Device
from mcore_qwen35.trainer.config.sizes import Sizes

_BANDWIDTH_REACHED = 0.8
_FP32_SLOWDOWN = 15  # torch's fp32 products don't use the tensor cores
_PASSES = (3, 5)  # over the bytes that a block keeps, forward and backward
_LOGIT_BYTES = {False: 40, True: 6}  # read and written for each logit by the fused loss, on a CPU and on a GPU
_ADAM_BYTES = 44  # for each parameter: clearing, the norm, clipping, the moments and both weights


def estimate(work: Workload, sizes: Sizes, device: Device) -> Costs:
    estimator = Estimator(work, device)
    # The pipeline is Megatron's outermost dimension, so it is the first to leave a node.
    along_pipeline = 2 * estimator.ring(2, device.linked_ranks if sizes.world > device.linked_ranks else 1)
    rates = Rates(
        send=along_pipeline,
        replicas=along_pipeline,
        gradients=2 * estimator.ring(sizes.dp * sizes.cp, sizes.tp),
        expert_gradients=2 * estimator.ring(sizes.expert_dp, sizes.ep * sizes.etp),
        update=estimator.moving(_ADAM_BYTES),
    )
    parts = {part: estimator.part(part) for part in parts_of(work)}
    return Costs(
        work,
        parts,
        rates,
        "estimated",
        device.name,
        device.memory_gib * 2**30,
        expert_exchange=estimator.expert_exchange(),
    )


@dataclass(frozen=True)
class Estimator:
    work: Workload
    device: Device
    on_gpu: bool = True

    def computing(self, flops: float) -> float:
        slowdown = _FP32_SLOWDOWN if self.work.dtype == "float32" and self.on_gpu else 1
        return flops * slowdown / (self.device.tflops * 1e12 * self.device.efficiency)

    def moving(self, size: float) -> float:
        return size / (self.device.memory_gb_per_second * 1e9 * _BANDWIDTH_REACHED)

    def ring(self, ranks: int, stride: int, all_to_all: bool = False) -> float:
        """Returns seconds for each byte that is gathered or scattered among `ranks` that lie `stride` apart."""
        near, others = min(ranks, max(1, self.device.linked_ranks // stride)), (ranks - 1) / ranks
        # A ring leaves a node over all of its members' network links together.
        far = 0 if near == ranks else 1 - near / ranks if all_to_all else others / near
        slowest = max(others / self.device.link_gb_per_second, far / self.device.network_gb_per_second)
        return slowest / (1e9 * _BANDWIDTH_REACHED)

    def part(self, part: Part) -> Cost:
        work, steps = self.work, self.work.mtp_steps
        if part == "embedding":
            return self._embedding()
        if part == "mtp":
            step = [self._block(block, in_mtp=True) for block in MTP_BLOCKS]
            return in_turn([self._embedding(), Cost(0, 0, (steps - 1) * later_step_bytes(work), 0), *step * steps])
        if part == "gdn" or part == "attention" or part == "mlp":
            cost = self._block(part)
            return Cost(cost.forward, 0, 0, cost.kept + cost.workspace / 2) if work.frozen_trunk else cost
        if part == "mtp_loss":
            cost = self._losses(0, steps)
            return Cost(0, cost.forward + cost.backward, (1 + steps) * work.state_bytes, cost.kept + cost.workspace)
        return self._losses(1, steps if part == "both_losses" else 0)

    def _across_tp(self) -> float:
        """Returns the seconds of one gather or scatter of a hidden state."""
        work = self.work
        return work.tokens * work.model.hidden_size * work.itemsize * self.ring(work.tp, 1)

    def _embedding(self) -> Cost:
        """Unless the table's gradient goes into an fp32 `main_grad`, torch makes it whole, and Megatron adds that."""
        work, size = self.work, self.work.itemsize
        table = work.table_size if work.lm_head_is_trainable and not work.fp32_gradients else 0
        forward = self.moving(4 * work.tp * work.state_bytes) + self._across_tp()
        backward = forward + self.moving(table * (2 * size + 8)) if work.lm_head_is_trainable else 0
        return Cost(forward, backward, 0, table * size + 2 * work.state_bytes)

    def _block(self, block: Block, in_mtp: bool = False) -> Cost:
        work, held = self.work, block_parameters(self.work, block, in_mtp)
        trains = work.trainable.mode_of("mtp." if in_mtp else "decoder.") == "full"
        weights = self.computing(weight_flops(work.model, block) * work.tokens / work.tp)
        mixing = self.computing(mixing_flops(work.model, block, work.context) * work.tokens / work.tp)
        kept, workspace = block_bytes(work, block, self.on_gpu)
        read = sum(each.size * each.itemsize for each in held)
        gradients = [each.size for each in held if each.trains]
        if work.backend != "transformer_engine":  # That adds up weights' gradients in place.
            beside = routed_bytes(work)[0] * (block == "mlp" and self.on_gpu)
            workspace = max(workspace, max(gradients, default=0) * work.itemsize + beside)
        common = self._exchanges(block) + self.moving(read)
        forward = common + weights + mixing + self.moving(_PASSES[0] * kept)
        backward = common + weights * (1 + trains) + 2.5 * mixing + self.moving(_PASSES[1] * kept + 8 * sum(gradients))
        return Cost(forward, backward, kept, workspace)

    def _exchanges(self, block: Block) -> float:
        """Returns the seconds in one direction. Routing is taken to be even, and nothing to overlap."""
        work, width, experts = self.work, Widths.of(self.work.model), self.work.model.experts
        traded = {"gdn": width.gdn_keys + width.gdn_values, "attention": width.queries + width.keys}.get(block, 0)
        seconds = 2 * traded / work.tp * work.tokens * work.itemsize * self.ring(work.cp, work.tp, all_to_all=True)
        if experts and block == "mlp":
            routed = 2 * work.state_bytes * experts.num_experts_per_tok
            seconds += self.expert_exchange() + routed * work.etp * self.ring(work.etp, 1)
        return seconds + 2 * self._across_tp()

    def expert_exchange(self) -> float:
        """Returns the seconds of a layer's dispatch and combine. The flex dispatcher sends a token to a node once."""
        work, device = self.work, self.device
        if not (experts := work.model.experts):
            return 0.0
        chosen = experts.num_experts_per_tok
        if work.settings.get("megatron.moe_token_dispatcher_type") != "flex":
            return 2 * work.state_bytes * chosen * self.ring(work.ep, work.etp, all_to_all=True)

        def reached(places: float) -> float:
            return (places - 1) * (1 - (1 - 1 / places) ** chosen)

        nodes = max(1, work.ep * work.etp / device.linked_ranks)
        slowest = max(reached(work.ep) / device.link_gb_per_second, reached(nodes) / device.network_gb_per_second)
        return 2 * work.state_bytes * slowest / (1e9 * _BANDWIDTH_REACHED)

    def _losses(self, lm: int, steps: int) -> Cost:
        """The fused loss makes its gradients along with the loss."""
        work, taught = self.work, steps > 0 and self.work.mtp_loss != "cross_entropy"
        lm_moves, drafts_move = (
            bool(lm and work.lm_head_is_trainable),
            bool(steps and work.lm_head_is_trainable and not work.mtp_detach),
        )
        products = lm * (1 + (not work.frozen_trunk) + lm_moves) + steps * (2 + drafts_move + taught)
        tables = lm_moves + drafts_move if taught else int(lm_moves or drafts_move)
        rows = work.tokens * work.rows.supervised / work.tp
        logits = (lm + steps * (1 + taught)) * rows * work.model.vocab_size
        exchanges = (lm + steps) * self._across_tp()
        forward = self.computing(products * rows * projection_flops(work.model)) + self.moving(
            _LOGIT_BYTES[self.on_gpu] * logits
        )
        clearing, adding = (
            self.moving(size * tables * work.table_size * (not work.fp32_gradients)) for size in (4, 24)
        )
        return Cost(
            forward + exchanges + clearing,
            exchanges + adding,
            *loss_bytes(work, lm + steps, taught, tables, self.on_gpu),
        )
