"""The parameters that a rank holds, and their bytes with gradients and the optimizer's state."""

from typing import NamedTuple

from mcore_qwen35.model.architecture.shapes import Block, Widths, linears
from mcore_qwen35.planner.costs.options import Options
from mcore_qwen35.planner.costs.workload import Workload
from mcore_qwen35.trainer.config.sizes import Sizes


class Parameters(NamedTuple):
    size: int  # on one rank
    itemsize: int
    trains: bool
    is_expert: bool = False


class StateBytes(NamedTuple):
    weights: float
    gradients: float
    optimizer: float


def optimizer_shards(sizes: Sizes, options: Options, is_expert: bool) -> int:
    """Returns the ranks that share a parameter's optimizer state.

    It is distributed by default wherever there are replicas.
    """
    replicas = sizes.expert_dp if is_expert else sizes.dp * sizes.cp
    instances = options.num_distributed_optimizer_instances
    is_whole = options.use_distributed_optimizer is False or options.optimizer == "muon"
    return 1 if is_whole else max(1, replicas // instances)


def state_bytes(held: Parameters, sizes: Sizes, options: Options) -> StateBytes:
    weight = held.itemsize
    if not held.trains:
        return StateBytes(held.size * weight, 0, 0)
    offload = options.optimizer_cpu_offload
    remainder = options.use_precision_aware_optimizer and options.store_param_remainders and not offload
    master = 0 if weight == 4 else 2 if remainder else options.main_params_dtype
    adam = (master + options.exp_avg_dtype + options.exp_avg_sq_dtype) / optimizer_shards(
        sizes, options, held.is_expert
    )
    gradient = 4 if options.grad_reduce_in_fp32 else weight
    return StateBytes(held.size * weight, held.size * gradient, held.size * adam * (1 - options.offloaded))


def table_parameters(work: Workload) -> Parameters:
    return Parameters(work.table_size, work.itemsize, work.lm_head_is_trainable)


def block_parameters(work: Workload, block: Block, in_mtp: bool = False) -> list[Parameters]:
    """Returns the block's parameters, with its norms and adapters."""
    model, tp, prefix = work.model, work.tp, "mtp." if in_mtp else "decoder."
    mode, hidden, width = work.trainable.mode_of(prefix), model.hidden_size, Widths.of(model)
    held = []

    def add(size: int, itemsize: int = work.itemsize, trains: bool = mode == "full", is_expert: bool = False) -> None:
        held.append(Parameters(size, itemsize, trains, is_expert))

    for linear in linears(model, block):
        is_expert = linear.target == "experts"
        count, ways = (model.experts.num_experts // work.ep, work.etp) if model.experts and is_expert else (1, tp)
        inputs, outputs = linear.inputs, linear.outputs
        inputs, outputs = (inputs, outputs // ways) if linear.splits_outputs else (inputs // ways, outputs)
        add(count * inputs * outputs, is_expert=is_expert)
        if mode == "lora" and linear.target in work.lora.targets:
            add(count * work.lora.rank * (linear.projections * inputs + outputs), trains=True, is_expert=is_expert)
    add(3 * hidden if block == "join" else hidden)
    if block == "gdn":
        heads = model.linear_num_value_heads // tp
        add((2 * width.gdn_keys + width.gdn_values) // tp * model.linear_conv_kernel_dim + heads)
        add(heads + model.linear_value_head_dim, itemsize=4)
    elif block == "attention":
        add(2 * model.head_dim)
    elif block == "mlp" and model.experts:
        add(hidden)
        add(hidden * model.experts.num_experts, trains=work.trainable.mode_of(prefix + "mlp.router.weight") == "full")
    return held
