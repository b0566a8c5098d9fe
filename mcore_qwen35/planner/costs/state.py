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
    if options.use_distributed_optimizer is False or options.optimizer == "muon":
        return 1
    replicas = sizes.expert_dp if is_expert else sizes.dp * sizes.cp
    return max(1, replicas // options.num_distributed_optimizer_instances)


def state_bytes(held: Parameters, sizes: Sizes, options: Options) -> StateBytes:
    """Returns the bytes that one rank's device holds for some parameters."""
    weights = held.size * held.itemsize
    if not held.trains:
        return StateBytes(weights, 0, 0)
    gradient_itemsize = 4 if options.grad_reduce_in_fp32 else held.itemsize
    adam_itemsize = _main_param_itemsize(held, options) + options.exp_avg_dtype + options.exp_avg_sq_dtype
    sharded_itemsize = adam_itemsize / optimizer_shards(sizes, options, held.is_expert)
    optimizer = held.size * sharded_itemsize * (1 - options.offloaded)
    return StateBytes(weights, held.size * gradient_itemsize, optimizer)


def _main_param_itemsize(held: Parameters, options: Options) -> int:
    if held.itemsize == 4:  # An fp32 weight is its own main parameter.
        return 0
    if options.use_precision_aware_optimizer and options.store_param_remainders and not options.optimizer_cpu_offload:
        return 2
    return options.main_params_dtype


def table_parameters(work: Workload) -> Parameters:
    return Parameters(work.table_size, work.itemsize, work.lm_head_is_trainable)


def block_parameters(work: Workload, block: Block, in_mtp: bool = False) -> list[Parameters]:
    """Returns the block's parameters, with its norms and adapters."""
    model = work.model
    prefix = "mtp." if in_mtp else "decoder."
    mode = work.trainable.mode_of(prefix)
    trains = mode == "full"

    held = []
    for linear in linears(model, block):
        is_expert = linear.target == "experts"
        count = 1
        tp = work.tp
        if is_expert and model.experts:
            count = model.experts.num_experts // work.ep
            tp = work.etp
        inputs = linear.inputs if linear.splits_outputs else linear.inputs // tp
        outputs = linear.outputs // tp if linear.splits_outputs else linear.outputs
        held.append(Parameters(count * inputs * outputs, work.itemsize, trains, is_expert))
        if mode == "lora" and linear.target in work.lora.targets:
            adapter = work.lora.rank * (linear.projections * inputs + outputs)
            held.append(Parameters(count * adapter, work.itemsize, trains=True, is_expert=is_expert))

    norms = 3 if block == "join" else 1
    held.append(Parameters(norms * model.hidden_size, work.itemsize, trains))
    if block == "gdn":
        width = Widths.of(model)
        heads = model.linear_num_value_heads // work.tp
        convolution = (2 * width.gdn_keys + width.gdn_values) // work.tp * model.linear_conv_kernel_dim
        held.append(Parameters(convolution + heads, work.itemsize, trains))  # with `dt_bias`
        held.append(Parameters(heads + model.linear_value_head_dim, 4, trains))  # `A_log` and the gated norm, in fp32
    elif block == "attention":
        held.append(Parameters(2 * model.head_dim, work.itemsize, trains))  # the norms of queries and keys
    elif block == "mlp" and model.experts:
        held.append(Parameters(model.hidden_size, work.itemsize, trains))  # the shared expert's gate
        router_trains = work.trainable.mode_of(prefix + "mlp.router.weight") == "full"
        held.append(Parameters(model.hidden_size * model.experts.num_experts, work.itemsize, router_trains))
    return held
