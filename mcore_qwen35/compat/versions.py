"""What differs between the releases of megatron-core from 0.16 to 0.21. Only `compat` looks at the version."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import megatron.core
import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe import moe_utils, shared_experts
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from packaging.version import Version

from mcore_qwen35.errors import UserError

VERSION = Version(megatron.core.__version__.split("+")[0])
_MINOR = VERSION.release[:2]

# Interfaces, each with the first release that has it.
_EXPERTS_SLOT_TAKES_A_BUILDER = _MINOR >= (0, 17)
_ROUTER_KNOWS_MTP_LAYERS = _MINOR >= (0, 17)
_MLP_SLOT_TAKES_A_BUILDER = _MINOR >= (0, 18)
_HAS_MOE_METRICS_TRACKER = _MINOR >= (0, 18)
_HAS_FUSED_SHARED_EXPERT = _MINOR >= (0, 19)

# Faults, each with the first release that is free of it.
_UNIFORM_RECOMPUTE_OVERRUNS = _MINOR < (0, 17)
_BLOCK_RECOMPUTE_DROPS_PADDING_MASK = _MINOR < (0, 18)
_FREES_OUTPUT_DURING_SEND = _MINOR < (0, 18)
_OVERLAP_DROPS_PADDING_MASK = _MINOR < (0, 20)
_BATCHED_P2P_SWAPS_DIRECTIONS = _MINOR < (0, 20)
_FP32_SHARDS_ARE_ATTACHED = _MINOR < (0, 20)
_OPTIMIZER_MISINDEXES_MIXED_GROUPS = _MINOR < (0, 20)
_OFFLOAD_SKIPS_FP32_SHARDS = _MINOR < (0, 21)

# Settings that older releases can't run: the first release that can, and what those before it do.
_FIRST_RELEASES = {
    "megatron.cuda_graph_impl": ("0.18", "has other keys and scopes for its graphs"),
    "optimizer.optimizer: muon": ("0.19", "has no Muon for attention with an output gate"),
    "megatron.overlap_moe_expert_parallel_comm": ("0.19.2", "can't run this model in its overlapped schedule"),
    "megatron.fine_grained_activation_offloading": ("0.19", "can't pause its offload for validation"),
}


def supports(setting: str) -> bool:
    first_release, _ = _FIRST_RELEASES[setting]
    return Version(first_release).release <= VERSION.release


def require_support(setting: str) -> None:
    if not supports(setting):
        first_release, reason = _FIRST_RELEASES[setting]
        raise UserError(
            f"{setting}: megatron-core {VERSION} {reason}. Use {first_release} or later, which needs Python 3.12."
        )


HAS_EXPERT_OVERLAP = supports("megatron.overlap_moe_expert_parallel_comm")


def mend_missing_transformer_engine() -> None:
    """Megatron's fallbacks for an absent Transformer Engine are incomplete, on a GPU as on a CPU."""
    # 0.16 defines this name only if the import succeeds, and reads it either way.
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None
    # From 0.20 this calls isinstance with a mock. We never build the inference layers that it looks for.
    if hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False


@cache
def mend_optimizer_index() -> None:
    """Makes the distributed optimizer's checkpoints right for a group of fp32 and bf16 parameters, as GDN's is.

    Before 0.20 it numbers a group's parameters in the order of DDP's buffers, and then moves the fp32 ones to the
    front. Sorting them first changes nothing else, and nothing at all for a group of one dtype.
    """
    if not _OPTIMIZER_MISINDEXES_MIXED_GROUPS:
        return
    build_ranges = DistributedOptimizer._build_optimizer_group_ranges

    def build_with_fp32_first(*arguments: Any, **named: Any) -> tuple[dict[Any, tuple[int, int]], list[Any]]:
        index, groups = build_ranges(*arguments, **named)
        for group_number, group in enumerate(groups):
            group["params"].sort(key=lambda parameter: parameter.dtype != torch.float32)
            for position, parameter in enumerate(group["params"]):
                index[parameter] = (group_number, position)
        return index, groups

    DistributedOptimizer._build_optimizer_group_ranges = staticmethod(build_with_fp32_first)


def experts_slot(module: type) -> Any:
    """Returns what a spec provider's `grouped_mlp_modules` returns for an experts class that needs no submodules."""
    return module if _EXPERTS_SLOT_TAKES_A_BUILDER else (module, None)


def _mtp_layer_field(holder: Any) -> str:
    return "mtp_model_layer" if hasattr(holder, "mtp_model_layer") else "transformer_layer"


def layer_inside_mtp(mtp_layer: Any) -> Any:
    """Returns the decoder layer of a built MTP layer, or the decoder layer's spec of an MTP layer's spec."""
    holder = mtp_layer.submodules if isinstance(mtp_layer, ModuleSpec) else mtp_layer
    return getattr(holder, _mtp_layer_field(holder))


@contextlib.contextmanager
def passing_padding_mask(layers: Iterable[torch.nn.Module], mask: torch.Tensor | None) -> Iterator[None]:
    """Before 0.18, `recompute_method: block` drops `padding_mask` for the layers that it doesn't recompute."""

    def restore(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, "padding_mask": mask}

    with contextlib.ExitStack() as hooks:
        for layer in layers if _BLOCK_RECOMPUTE_DROPS_PADDING_MASK and mask is not None else ():
            hooks.enter_context(layer.register_forward_pre_hook(restore, with_kwargs=True))
        yield


@contextlib.contextmanager
def routing_with_padding(moe_layer: Any, mask: torch.Tensor | None) -> Iterator[None]:
    """Before 0.20 the overlapped schedule gives the router no `padding_mask`, so padding would count in its loss."""
    with contextlib.ExitStack() as hooks:
        if _OVERLAP_DROPS_PADDING_MASK and mask is not None:
            hooks.enter_context(moe_layer.router.register_forward_pre_hook(lambda _, args: (args[0], mask.T)))
        yield


def dense_mlp_spec(submodules: MLPSubmodules) -> Any:
    """Returns what fills a layer's `mlp` slot: a spec before 0.18, and a function that builds the module later."""
    if _MLP_SLOT_TAKES_A_BUILDER:
        return partial(MLP.as_mlp_submodule, submodules=submodules)
    return ModuleSpec(MLP, submodules=submodules)


def moe_spec(provider: Any, shared: MLPSubmodules) -> Any:
    """Returns what fills the `mlp` slot of a layer with grouped experts and a shared one."""
    submodules = _moe_submodules(provider, shared)
    if _MLP_SLOT_TAKES_A_BUILDER:
        return partial(MoELayer, submodules=submodules)
    return ModuleSpec(MoELayer, submodules=submodules, metainfo={"fuse_pre_mlp_layernorm": False})


def _moe_submodules(provider: Any, shared: MLPSubmodules) -> MoESubmodules:
    if _EXPERTS_SLOT_TAKES_A_BUILDER:
        return MoESubmodules(provider.grouped_mlp_modules(True), partial(_shared_expert, submodules=shared))
    module, submodules = provider.grouped_mlp_modules(True, False)
    if submodules is not None:
        submodules.activation_func = shared.activation_func
    return MoESubmodules(ModuleSpec(module, submodules=submodules), ModuleSpec(SharedExpertMLP, submodules=shared))


def _shared_expert(*, config: Any, **arguments: Any) -> torch.nn.Module:
    fused = _HAS_FUSED_SHARED_EXPERT and config.use_grouped_gemm_for_shared_expert
    return (shared_experts.FusedSharedExpertMLP if fused else SharedExpertMLP)(config=config, **arguments)


def gate_output(attention: Any, attended: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Multiplies by the gate's sigmoid, in Megatron's compiled kernel."""
    return attention._apply_output_gate(attended, gate)


def core_attention_of(attention: Any) -> Callable[..., torch.Tensor]:
    """Returns the layer's attention kernel, under a checkpoint if the config recomputes it."""
    recomputes = attention.checkpoint_core_attention and attention.training
    return attention._checkpointed_attention_forward if recomputes else attention.core_attention


def _gathering_hooks(module: torch.nn.Module) -> dict[Callable[..., None], DistributedDataParallel]:
    """With `overlap_param_gather`, DDP leaves a hook on every module. Through it, a host need not pass us its DDP."""
    hooks = filter(inspect.isfunction, module._forward_pre_hooks.values())
    owners = {hook: inspect.getclosurevars(hook).nonlocals.get("self") for hook in hooks}
    return {hook: owner for hook, owner in owners.items() if isinstance(owner, DistributedDataParallel)}


def wait_for_own_parameters(module: torch.nn.Module) -> None:
    """Waits for the overlapped gather of a module whose parameters are read without calling it."""
    for hook in _gathering_hooks(module):
        hook(module, ())


def gather_parameters(chunk: Any) -> None:
    """With `overlap_param_gather`, a rank has only its own share of a step's update until the next forward pass."""
    found = set()
    while chunk is not None:
        found |= {chunk} if isinstance(chunk, DistributedDataParallel) else set(_gathering_hooks(chunk).values())
        chunk = getattr(chunk, "module", None)
    for ddp in found:
        if ddp.ddp_config.overlap_param_gather:
            buckets = ddp.bucket_groups + ddp.expert_parallel_bucket_groups
            undispatched = [each for each in buckets if not each.param_gather_dispatched]
            ddp.start_param_sync(force_sync=True)
            # The optimizer may not have stepped yet, and Megatron would then skip the gather that its step needs.
            for each in undispatched:
                each.param_gather_dispatched = False


def reset_router_loss_scale(device: torch.device) -> None:
    """Megatron's schedules copy into this scale, and a backward pass outside them would give it another shape."""
    moe_utils.MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1, device=device))


def average_router_losses(router: Any, calls: int) -> None:
    """Averages the losses of a router that runs several times in a micro-batch."""
    attach = router.attach_and_log_load_balancing_loss

    def attach_a_share(activation: Any, coefficient: float, loss: Any, *others: Any, **named: Any) -> Any:
        return attach(activation, coefficient, loss / calls, *others, **named)

    router.attach_and_log_load_balancing_loss = attach_a_share
    if router.config.moe_z_loss_coeff:
        router.config = copy.copy(router.config)
        router.config.moe_z_loss_coeff /= calls


def log_after_the_decoder(router: Any) -> None:
    """0.16 logs the MTP layer's router losses as the first decoder layer's."""
    if not _ROUTER_KNOWS_MTP_LAYERS:
        router.layer_number = router.config.num_layers + 1


@contextlib.contextmanager
def detached_fp32_shards(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Before 0.20 the distributed optimizer takes attached views of fp32 parameters, which CPU offload refuses."""
    wide = [parameter for parameter in parameters if _FP32_SHARDS_ARE_ATTACHED and parameter.dtype == torch.float32]
    for parameter in wide:
        vars(parameter).update(view=parameter.detach().view)
    try:
        yield
    finally:
        for parameter in wide:
            del parameter.view


def update_fp32_shards_under_offload(optimizer: Any) -> None:
    """Before 0.21 the offloading optimizer gives no gradient to an fp32 parameter that it keeps on the GPU."""

    def hand_over_gradients(*_: Any) -> None:
        for shard, updated in optimizer.param_to_inner_param.items():
            if updated is shard:
                shard.grad = shard.decoupled_grad

    if _OFFLOAD_SKIPS_FP32_SHARDS and getattr(optimizer, "gpu_optimizer", None):
        optimizer.gpu_optimizer.register_step_pre_hook(hand_over_gradients)


@contextlib.contextmanager
def capturing_graphs() -> Iterator[None]:
    """In this block DDP's hooks neither gather weights nor take gradients."""
    from megatron.core.transformer import cuda_graphs

    # DDP's autograd nodes were made on another stream. Older releases of torch lack this switch.
    getattr(torch.autograd.graph, "set_override_stale_capture_stream", lambda _: None)(True)
    cuda_graphs._set_capture_start()
    try:
        yield
    finally:
        cuda_graphs._set_capture_end()


def check_p2p(config: Any) -> None:
    interleaved_pair = config.pipeline_model_parallel_size == 2 and config.virtual_pipeline_model_parallel_size
    if _BATCHED_P2P_SWAPS_DIRECTIONS and interleaved_pair and config.batch_p2p_comm:
        raise UserError(
            f"megatron.batch_p2p_comm: with an interleaved layout on 2 pipeline ranks, megatron-core {VERSION} "
            "swaps activations with gradients. Remove the key, or use 0.20 or later."
        )


def swaps_shapes(pp_size: int, vp_size: int) -> bool:
    """Returns whether Megatron's own transfers confuse the two directions' shapes, unless they are overlapped."""
    return _BATCHED_P2P_SWAPS_DIRECTIONS and pp_size == 2 and vp_size > 1


def check_stock_transfers(config: Any) -> None:
    """Refuses what goes wrong in Megatron's own communicator, and not in `PlannedCommunicator`."""
    swaps = swaps_shapes(config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size or 1)
    if swaps and (config.mtp_standalone or config.variable_seq_lengths) and not config.overlap_p2p_comm:
        raise UserError(
            f"On 2 interleaved pipeline ranks, megatron-core {VERSION} swaps the shapes of activations and gradients "
            "unless their transfers overlap. Pass overlap_p2p_comm=True, or use 0.20 or later."
        )
    if _FREES_OUTPUT_DURING_SEND and config.overlap_p2p_comm and config.deallocate_pipeline_outputs:
        raise UserError(
            f"megatron-core {VERSION} frees a stage's output while an overlapped send still reads it. "
            "Pass deallocate_pipeline_outputs=False, or use 0.18 or later."
        )


def check_recompute(config: Any, layers_of_stages: list[int] | None) -> None:
    """With None, the layout is still `auto`, and a stage may get any number of layers."""
    uniform = config.recompute_granularity == "full" and config.recompute_method == "uniform"
    if not (_UNIFORM_RECOMPUTE_OVERRUNS and uniform):
        return
    if any(layers % config.recompute_num_layers for layers in layers_of_stages or [1]):
        held = ", ".join(map(str, sorted(set(layers_of_stages or ())))) or "any number, with the layout auto"
        raise UserError(
            f"megatron.recompute_num_layers {config.recompute_num_layers}: megatron-core {VERSION} needs it to divide "
            f"every stage's layers ({held}). Use 1, or 0.17 or later."
        )


def take_router_losses(keep_buffers: bool = False) -> dict[str, torch.Tensor]:
    """Returns this rank's router losses since the last call, by name: for each layer, a sum over micro-batches.

    A CUDA graph goes on adding to the buffers that it was captured with.
    """
    if not _HAS_MOE_METRICS_TRACKER:
        tracker = moe_utils.get_moe_layer_wise_logging_tracker()
        buffers = {name: entry["values"] for name, entry in tracker.items()}
    else:
        from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

        tracker = get_moe_metrics_tracker().metrics
        buffers = {name: entry.values for name, entry in tracker.items()}
    losses = {name: values.clone() if keep_buffers else values for name, values in buffers.items()}
    if keep_buffers:
        for values in buffers.values():
            values.zero_()
    else:
        tracker.clear()
    return losses
