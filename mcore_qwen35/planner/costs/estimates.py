"""Costs from a device's figures: GEMMs at its FLOP rate, other work at its memory's, and collectives at its links'."""

from dataclasses import dataclass

from mcore_qwen35.model.architecture.shapes import (
    MTP_BLOCKS,
    Block,
    Widths,
    linears,
    mixing_flops,
    projection_flops,
    weight_flops,
)
from mcore_qwen35.planner.costs.activations import block_bytes, later_step_bytes, loss_bytes, routed_bytes
from mcore_qwen35.planner.costs.constants import FITTED, Constants
from mcore_qwen35.planner.costs.parts import Cost, Costs, Part, Rates, in_turn, memory_only, parts_of
from mcore_qwen35.planner.costs.state import block_parameters
from mcore_qwen35.planner.costs.workload import Workload
from mcore_qwen35.trainer.config.cluster_section import Device
from mcore_qwen35.trainer.config.sizes import Sizes

_BANDWIDTH_REACHED = 0.8  # by NCCL's rings and sends
_TILE_ROWS = 128  # A GEMM computes whole tiles, so an expert's last one is half empty on average.
_FP8_SPEEDUP = 1.5  # of a large GEMM, assumed. The tensor cores' own is 2.
# For each element that is cast to FP8: it is read, and written in two layouts. A tensor's scale takes a read more.
_FP8_CAST_BYTES = {"block": 4, "tensor": 6}
_FP32_SLOWDOWN = 15  # torch's fp32 GEMMs don't use the tensor cores
_MIXING_BACKWARD = 2.5  # the FLOPs of attention's or the delta rule's backward pass, over those of its forward pass
# How often a pass reads or writes the bytes that its block keeps.
_FORWARD_TRAFFIC = 3
_BACKWARD_TRAFFIC = 5
# The bytes that the fused loss reads and writes for each logit.
_LOGIT_BYTES_ON_CPU = 40
_LOGIT_BYTES_ON_GPU = 6
_ACCUMULATION_BYTES = 8  # for each parameter: its fp32 gradient is read and written
_ADAM_BYTES = 44  # for each parameter: clearing, the norm, clipping, the moments and both weights


def estimate(work: Workload, sizes: Sizes, device: Device, constants: Constants = FITTED) -> Costs:
    """Returns the costs of a workload on a kind of GPU, with nothing measured."""
    estimator = Estimator(work, device, constants=constants)
    # The pipeline is Megatron's outermost dimension, so it is the first to leave a node.
    pipeline_stride = device.linked_ranks if sizes.world > device.linked_ranks else 1
    along_pipeline = 2 * estimator.collective_rate(2, pipeline_stride)
    rates = Rates(
        send=along_pipeline,
        replicas=along_pipeline,
        gradients=2 * estimator.collective_rate(sizes.dp * sizes.cp, sizes.tp),
        expert_gradients=2 * estimator.collective_rate(sizes.expert_dp, sizes.ep * sizes.etp),
        update=estimator.memory_seconds(_ADAM_BYTES),
    )
    return Costs(
        work=work,
        parts={part: estimator.part(part) for part in parts_of(work)},
        rates=rates,
        source="estimated",
        device=device.name,
        memory_bytes=device.memory_gib * 2**30,
        expert_all_to_all=estimator.expert_all_to_all(),
        launch_seconds=device.launch_microseconds * 1e-6,
        peak_tflops=device.tflops,
        constants=constants,
    )


@dataclass(frozen=True)
class Estimator:
    """Estimates what each part costs one rank's device for one micro-batch. Nothing overlaps or waits for the host."""

    work: Workload
    device: Device
    on_gpu: bool = True
    constants: Constants = FITTED

    def compute_seconds(self, flops: float) -> float:
        slowdown = _FP32_SLOWDOWN if self.work.dtype == "float32" and self.on_gpu else 1
        return flops * slowdown / (self.device.tflops * 1e12 * self.device.efficiency)

    def memory_seconds(self, size: float) -> float:
        """Returns the seconds to read or write so many bytes of the device's memory."""
        return size / (self.device.memory_gb_per_second * 1e9 * self.constants.memory_share)

    def collective_rate(self, ranks: int, stride: int, all_to_all: bool = False) -> float:
        """Returns seconds for each byte that is gathered or scattered among `ranks` that lie `stride` apart."""
        ranks_on_node = min(ranks, max(1, self.device.linked_ranks // stride))
        share_leaving_rank = (ranks - 1) / ranks
        if ranks_on_node == ranks:
            share_leaving_node = 0.0
        elif all_to_all:
            share_leaving_node = 1 - ranks_on_node / ranks
        else:  # A ring leaves a node over all of its members' network links together.
            share_leaving_node = share_leaving_rank / ranks_on_node
        over_links = share_leaving_rank / self.device.link_gb_per_second
        over_network = share_leaving_node / self.device.network_gb_per_second
        return max(over_links, over_network) / (1e9 * _BANDWIDTH_REACHED)

    def part(self, part: Part) -> Cost:
        mtp_steps = self.work.mtp_steps
        if part == "embedding":
            return self._embedding()
        if part == "mtp":
            return self._mtp()
        if part == "lm_loss":
            return self._losses(with_lm_loss=True, mtp_steps=0)
        if part == "both_losses":
            return self._losses(with_lm_loss=True, mtp_steps=mtp_steps)
        if part == "mtp_loss":
            # On `m`, the loss runs in the backward pass, and only its hidden states are kept until then.
            loss = self._losses(with_lm_loss=False, mtp_steps=mtp_steps)
            kept = (1 + mtp_steps) * self.work.state_bytes
            return Cost(0, loss.forward + loss.backward, kept, loss.kept + loss.workspace)
        block = self._block(part)
        if self.work.frozen_trunk:
            return Cost(block.forward, 0, 0, block.kept + block.workspace / 2)
        return block

    def _mtp(self) -> Cost:
        steps = self.work.mtp_steps
        one_step = [self._block(block, in_mtp=True) for block in MTP_BLOCKS]
        later_steps = memory_only(kept=(steps - 1) * later_step_bytes(self.work))
        return in_turn([self._embedding(), later_steps, *(one_step * steps)])

    def _tp_collective(self) -> float:
        """Returns the seconds of one all-gather or reduce-scatter of a hidden state."""
        work = self.work
        return work.tokens * work.model.hidden_size * work.itemsize * self.collective_rate(work.tp, 1)

    def _embedding(self) -> Cost:
        work = self.work
        forward = self.memory_seconds(4 * work.tp * work.state_bytes) + self._tp_collective()
        if not work.lm_head_is_trainable:
            return Cost(forward, 0, 0, 2 * work.state_bytes)
        # Unless the table's gradient goes into an fp32 `main_grad`, torch makes a whole one, and Megatron adds that.
        gradient_size = 0 if work.fp32_gradients else work.table_size
        backward = forward + self.memory_seconds(gradient_size * (2 * work.itemsize + _ACCUMULATION_BYTES))
        return Cost(forward, backward, 0, gradient_size * work.itemsize + 2 * work.state_bytes)

    def _block(self, block: Block, in_mtp: bool = False) -> Cost:
        work = self.work
        parameters = block_parameters(work, block, in_mtp)
        gradient_sizes = [parameter.size for parameter in parameters if parameter.trains]

        kept, workspace = block_bytes(work, block, self.on_gpu)
        if work.backend != "transformer_engine":  # Transformer Engine accumulates weight gradients in place.
            largest_gradient = max(gradient_sizes, default=0) * work.itemsize
            expert_inputs = routed_bytes(work)[0] if block == "mlp" and self.on_gpu else 0
            workspace = max(workspace, largest_gradient + expert_inputs)

        weight_bytes = sum(parameter.size * parameter.itemsize for parameter in parameters)
        in_each_pass = self._collectives(block) + self.memory_seconds(weight_bytes)

        forward_gemms = self._gemms(block)
        mixing = self._mixing(block)
        input_casts, gradient_casts = self._fp8_cast_bytes(block)
        forward_traffic = self.memory_seconds(_FORWARD_TRAFFIC * kept + input_casts)
        forward = in_each_pass + forward_gemms + mixing + forward_traffic

        trains_in_full = work.trainable.mode_of("mtp." if in_mtp else "decoder.") == "full"
        dgrad_gemms = forward_gemms
        wgrad_gemms = forward_gemms if trains_in_full else 0
        backward_gemms = dgrad_gemms + wgrad_gemms
        accumulation = _ACCUMULATION_BYTES * sum(gradient_sizes)
        backward_traffic = self.memory_seconds(_BACKWARD_TRAFFIC * kept + gradient_casts + accumulation)
        backward = in_each_pass + backward_gemms + _MIXING_BACKWARD * mixing + backward_traffic
        return Cost(forward, backward, kept, workspace)

    def _gemms(self, block: Block) -> float:
        """Returns the seconds of a forward pass's arithmetic. Reading its operands is counted apart."""
        work = self.work
        experts = work.model.experts
        flops = weight_flops(work.model, block) * work.tokens / work.tp
        expert_flops = 0.0
        if block == "mlp" and experts:
            of_one_row = 2 * 3 * work.model.hidden_size * experts.moe_intermediate_size
            flops -= of_one_row * experts.num_experts_per_tok * work.tokens / work.tp
            empty_rows = experts.num_experts / work.ep / work.etp * _TILE_ROWS / 2 if self.on_gpu else 0
            expert_flops = of_one_row * (work.routed_tokens + empty_rows)
        if work.fp8_scaling:
            flops /= _FP8_SPEEDUP
            expert_flops /= self.constants.fp8_expert_speedup if work.fp8_scaling == "tensor" else _FP8_SPEEDUP
        return self.compute_seconds(flops + expert_flops)

    def _mixing(self, block: Block) -> float:
        """Returns the seconds of attention's or the delta rule's forward pass."""
        work = self.work
        flops = mixing_flops(work.model, block, work.context) * work.tokens / work.tp
        if block == "gdn" and self.on_gpu:
            return flops / (self.device.tflops * 1e12 * self.constants.delta_rule_share)
        return self.compute_seconds(flops)

    def _fp8_cast_bytes(self, block: Block) -> tuple[float, float]:
        """Returns the bytes moved to cast the linear layers' inputs, and their outputs' gradients."""
        work = self.work
        if not work.fp8_scaling:
            return 0, 0
        inputs = 0.0
        outputs = 0.0
        for linear in linears(work.model, block):
            rows = work.routed_tokens if linear.target == "experts" else work.tokens / work.tp
            inputs += rows * linear.inputs
            outputs += rows * linear.outputs
        size = _FP8_CAST_BYTES[work.fp8_scaling]
        return size * inputs, size * outputs

    def _cp_collectives(self, block: Block) -> float:
        """Returns the seconds of a block's CP collectives in one pass."""
        work = self.work
        width = Widths.of(work.model)
        if block == "gdn" and self.on_gpu and work.itemsize == 2:
            # The ranks all-gather an affine map of each head's state, in fp32.
            key_dim = work.model.linear_key_head_dim
            map_width = width.gdn_values + work.model.linear_num_value_heads * key_dim
            maps_bytes = work.cp * work.micro_batch * key_dim * map_width / work.tp * 4
            return maps_bytes * self.collective_rate(work.cp, work.tp)

        if block == "gdn":
            cp_width = width.gdn_keys + width.gdn_values
        elif block == "attention":
            cp_width = width.queries + width.keys
        else:
            return 0.0
        cp_bytes = 2 * cp_width / work.tp * work.tokens * work.itemsize
        return cp_bytes * self.collective_rate(work.cp, work.tp, all_to_all=True)

    def _collectives(self, block: Block) -> float:
        """Returns the seconds of a block's CP, EP and TP collectives in one pass."""
        work = self.work
        seconds = self._cp_collectives(block)
        if block == "mlp" and work.model.experts:
            routed = 2 * work.routed_tokens * work.model.hidden_size * work.itemsize
            expert_tp = routed * work.etp * self.collective_rate(work.etp, 1)
            seconds += self.expert_all_to_all() + expert_tp
        return seconds + 2 * self._tp_collective()

    def expert_all_to_all(self) -> float:
        """Returns the seconds of a layer's dispatch and combine."""
        work = self.work
        if not work.model.experts:
            return 0.0
        top_k = work.model.experts.num_experts_per_tok
        nodes = max(1, work.ep * work.etp / self.device.linked_ranks)

        def others_reached(places: float) -> float:
            return (places - 1) * (1 - (1 - 1 / places) ** top_k)

        # Each is in nanoseconds for one byte of a token, at full bandwidth.
        if work.uses_flex_dispatcher:
            # A token goes to a node once, however many of its experts are there, and then once to each rank.
            over_links = others_reached(work.ep) / self.device.link_gb_per_second
            over_network = others_reached(nodes) / self.device.network_gb_per_second
        else:
            over_links = top_k * (1 - 1 / work.ep) / self.device.link_gb_per_second
            over_network = top_k * (1 - 1 / nodes) / self.device.network_gb_per_second
        nanoseconds_a_byte = max(over_links, over_network)
        return 2 * work.state_bytes * work.imbalance * nanoseconds_a_byte / (1e9 * self.constants.dispatch_share)

    def _losses(self, with_lm_loss: bool, mtp_steps: int) -> Cost:
        """Returns the cost of the fused loss, which makes its gradients in the forward pass."""
        work = self.work
        lm_terms = 1 if with_lm_loss else 0
        terms = lm_terms + mtp_steps
        uses_teacher_logits = mtp_steps > 0 and work.mtp_loss != "cross_entropy"
        lm_wgrads = lm_terms if work.lm_head_is_trainable else 0
        mtp_wgrads = mtp_steps if work.lm_head_is_trainable and not work.mtp_detach else 0

        # Each of these is the size of the output projection.
        forward_gemms = terms
        dgrad_gemms = mtp_steps if work.frozen_trunk else terms
        wgrad_gemms = lm_wgrads + mtp_wgrads
        teacher_gemms = mtp_steps if uses_teacher_logits else 0
        gemms = forward_gemms + dgrad_gemms + wgrad_gemms + teacher_gemms

        rows = work.tokens * work.rows.supervised / work.tp
        gemm_seconds = self.compute_seconds(gemms * rows * projection_flops(work.model))
        logits = (forward_gemms + teacher_gemms) * rows * work.model.vocab_size
        bytes_per_logit = _LOGIT_BYTES_ON_GPU if self.on_gpu else _LOGIT_BYTES_ON_CPU
        logit_seconds = self.memory_seconds(bytes_per_logit * logits)
        collectives = terms * self._tp_collective()

        # Without an fp32 `main_grad` to go into, each call of the loss makes a whole gradient of the projection.
        if work.fp32_gradients or not wgrad_gemms:
            table_gradients = 0
        elif uses_teacher_logits and lm_wgrads and mtp_wgrads:
            table_gradients = 2
        else:
            table_gradients = 1
        clearing = self.memory_seconds(4 * table_gradients * work.table_size)
        accumulating = self.memory_seconds(24 * table_gradients * work.table_size)

        kept, workspace = loss_bytes(work, terms, uses_teacher_logits, table_gradients, self.on_gpu)
        return Cost(gemm_seconds + logit_seconds + collectives + clearing, collectives + accumulating, kept, workspace)
