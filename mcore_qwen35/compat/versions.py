"""What differs between the releases of megatron-core from 0.16 to 0.21. Only `compat` looks at the version.

The differences are named at the top. The functions that hide them follow by subject: settings that a release can't
run, patches, specs, attention, the MoE router, DDP, and the optimizer's CPU offload.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import megatron.core
import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer import TransformerConfig, multi_token_prediction
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe import moe_utils, shared_experts
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from packaging.version import Version

from mcore_qwen35.errors import SettingError, UserError

VERSION = Version(megatron.core.__version__.split("+")[0])
_MINOR = VERSION.release[:2]

# Interfaces, each with the first release that has it.
_EXPERTS_SLOT_TAKES_A_BUILDER = _MINOR >= (0, 17)
_ROUTER_KNOWS_MTP_LAYERS = _MINOR >= (0, 17)
_NORM_MAY_RETURN_RESIDUAL = _MINOR >= (0, 17)
_MLP_SLOT_TAKES_A_BUILDER = _MINOR >= (0, 18)
_HAS_MOE_METRICS_TRACKER = _MINOR >= (0, 18)
_HAS_FUSED_SHARED_EXPERT = _MINOR >= (0, 19)
CLIPS_HEAD_APART = _MINOR >= (0, 19)  # The optimizer reads a parameter's `grad_norm_group`.

# Faults, each with the first release that is free of it.
_UNIFORM_RECOMPUTE_OVERRUNS = _MINOR < (0, 17)
_BLOCK_RECOMPUTE_DROPS_PADDING_MASK = _MINOR < (0, 18)
_FREES_OUTPUT_DURING_SEND = _MINOR < (0, 18)
_OVERLAP_DROPS_PADDING_MASK = _MINOR < (0, 20)
_BATCHED_P2P_SWAPS_DIRECTIONS = _MINOR < (0, 20)
FP32_SHARDS_ARE_ATTACHED = _MINOR < (0, 20)
OPTIMIZER_MISINDEXES_MIXED_GROUPS = _MINOR < (0, 20)
OPTIMIZER_SAVES_PAST_A_BUCKET = _MINOR < (0, 21)
OFFLOAD_SKIPS_FP32_SHARDS = _MINOR < (0, 21)

# Settings that older releases can't run: the first release that can, and what those before it do.
_FIRST_RELEASES = {
    "megatron.cuda_graph_impl": ("0.18", "has other keys and scopes for its graphs"),
    "optimizer.optimizer: muon": ("0.19", "has no Muon for attention with an output gate"),
    "megatron.overlap_moe_expert_parallel_comm": ("0.19.2", "can't run this model in its overlapped schedule"),
    "megatron.fine_grained_activation_offloading": ("0.19", "can't pause its offload for validation"),
    "megatron.moe_expert_rank_capacity_factor": ("0.21", "has no experts of ours that take counts on the GPU"),
}


# Settings that a release can't run.


def supports(setting: str) -> bool:
    """Returns whether the installed release can run a setting of `_FIRST_RELEASES`."""
    first_release, _ = _FIRST_RELEASES[setting]
    return Version(first_release).release <= VERSION.release


HAS_EXPERT_OVERLAP = supports("megatron.overlap_moe_expert_parallel_comm")


def require_support(setting: str) -> None:
    """Refuses a setting of `_FIRST_RELEASES`, such as `megatron.cuda_graph_impl`, if the release is too old."""
    if supports(setting):
        return
    first_release, reason = _FIRST_RELEASES[setting]
    prefix = "{megatron}" if setting.startswith("megatron.") else ""
    raise SettingError(
        prefix + "{name}: megatron-core {version} {reason}. Use {first_release} or later, which needs Python 3.12.",
        name=setting.removeprefix("megatron."),
        version=str(VERSION),
        reason=reason,
        first_release=first_release,
    )


def swaps_shapes(pp_size: int, vp_size: int) -> bool:
    """Returns whether Megatron's own transfers confuse the two directions' shapes, unless they are overlapped."""
    return _BATCHED_P2P_SWAPS_DIRECTIONS and pp_size == 2 and vp_size > 1


def check_p2p(config: TransformerConfig) -> None:
    """Refuses `batch_p2p_comm` where it would swap activations with gradients."""
    two_interleaved_ranks = config.pipeline_model_parallel_size == 2 and config.virtual_pipeline_model_parallel_size
    if _BATCHED_P2P_SWAPS_DIRECTIONS and two_interleaved_ranks and config.batch_p2p_comm:
        raise SettingError(
            "{megatron}batch_p2p_comm: with an interleaved layout on 2 pipeline ranks, megatron-core {version} "
            "swaps activations with gradients. Remove the key, or use 0.20 or later.",
            version=str(VERSION),
        )


def check_stock_transfers(config: TransformerConfig) -> None:
    """Refuses what goes wrong in Megatron's own communicator, and not in `PlannedCommunicator`."""
    vp_size = config.virtual_pipeline_model_parallel_size or 1
    if swaps_shapes(config.pipeline_model_parallel_size, vp_size):
        sends_shapes = config.mtp_standalone or config.variable_seq_lengths
        if sends_shapes and not config.overlap_p2p_comm:
            raise UserError(
                f"On 2 interleaved pipeline ranks, megatron-core {VERSION} swaps the shapes of activations and "
                "gradients unless their transfers overlap. Pass overlap_p2p_comm=True, or use 0.20 or later."
            )
    if _FREES_OUTPUT_DURING_SEND and config.overlap_p2p_comm and config.deallocate_pipeline_outputs:
        raise UserError(
            f"megatron-core {VERSION} frees a stage's output while an overlapped send still reads it. "
            "Pass deallocate_pipeline_outputs=False, or use 0.18 or later."
        )


def check_recompute(config: TransformerConfig, layers_of_stages: list[int] | None) -> None:
    """Refuses a `recompute_num_layers` with which 0.16 would run past a stage's last layer.

    Args:
        config: The model's config.
        layers_of_stages: The number of decoder layers on each stage. None while the layout is still `auto`.
    """
    is_uniform = config.recompute_granularity == "full" and config.recompute_method == "uniform"
    if not (_UNIFORM_RECOMPUTE_OVERRUNS and is_uniform):
        return
    if layers_of_stages:
        counts = sorted(set(layers_of_stages))
        described = ", ".join(str(count) for count in counts)
    else:
        counts = [1]  # A stage may get any number of layers.
        described = "any number, with the layout auto"
    if any(count % config.recompute_num_layers for count in counts):
        raise SettingError(
            "{megatron}recompute_num_layers {size}: megatron-core {version} needs it to divide "
            "every stage's layers ({counts}). Use 1, or 0.17 or later.",
            size=config.recompute_num_layers,
            version=str(VERSION),
            counts=described,
        )


# Patches that `device.import_megatron` applies.


def mend_missing_transformer_engine() -> None:
    """Completes Megatron's fallbacks for an absent Transformer Engine, on a GPU as on a CPU."""
    # 0.16 defines this name only if the import succeeds, and reads it either way.
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None
    # From 0.20 this calls isinstance with a mock. We never build the inference layers that it looks for.
    if hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False


# Specs.


def dense_mlp_spec(submodules: MLPSubmodules) -> Any:
    """Returns what fills a layer's `mlp` slot: a spec before 0.18, and a function that builds the module later."""
    if _MLP_SLOT_TAKES_A_BUILDER:
        return partial(MLP.as_mlp_submodule, submodules=submodules)
    return ModuleSpec(MLP, submodules=submodules)


def norm_before_moe(provider: Any) -> Any:
    """Returns the norm's class. With `fused_residual_rmsnorm`, its backward pass adds the residual's gradient."""
    if _NORM_MAY_RETURN_RESIDUAL:
        return provider.layer_norm(rms_norm=True, has_residual=True)
    return provider.layer_norm(rms_norm=True)


def moe_spec(provider: Any, shared_expert: type, shared: MLPSubmodules) -> Any:
    """Returns what fills the `mlp` slot of a layer with grouped experts and a shared one.

    Args:
        provider: The backend's spec provider, which names the grouped experts' class.
        shared_expert: The shared expert's class.
        shared: The shared expert's submodules.
    """
    submodules = _moe_submodules(provider, shared_expert, shared)
    if _MLP_SLOT_TAKES_A_BUILDER:
        return partial(MoELayer, submodules=submodules)
    return ModuleSpec(MoELayer, submodules=submodules, metainfo={"fuse_pre_mlp_layernorm": False})


def _moe_submodules(provider: Any, shared_expert: type, shared: MLPSubmodules) -> MoESubmodules:
    use_grouped_gemm = True
    if _EXPERTS_SLOT_TAKES_A_BUILDER:
        build_experts = provider.grouped_mlp_modules(use_grouped_gemm)
        return MoESubmodules(build_experts, partial(_build_shared_expert, shared_expert, submodules=shared))
    use_legacy_grouped_gemm = False
    module, submodules = provider.grouped_mlp_modules(use_grouped_gemm, use_legacy_grouped_gemm)
    if submodules is not None:
        submodules.activation_func = shared.activation_func
    return MoESubmodules(ModuleSpec(module, submodules=submodules), ModuleSpec(shared_expert, submodules=shared))


def _build_shared_expert(shared_expert: type, *, config: TransformerConfig, **arguments: Any) -> torch.nn.Module:
    if _HAS_FUSED_SHARED_EXPERT and config.use_grouped_gemm_for_shared_expert:
        return shared_experts.FusedSharedExpertMLP(config=config, **arguments)
    return shared_expert(config=config, **arguments)


def experts_slot(module: type) -> Any:
    """Returns what a spec provider's `grouped_mlp_modules` returns for an experts class that needs no submodules."""
    return module if _EXPERTS_SLOT_TAKES_A_BUILDER else (module, None)


def layer_inside_mtp(mtp_layer: Any) -> Any:
    """Returns the decoder layer of a built MTP layer, or the decoder layer's spec of an MTP layer's spec."""
    holder = mtp_layer.submodules if isinstance(mtp_layer, ModuleSpec) else mtp_layer
    if hasattr(holder, "mtp_model_layer"):
        return holder.mtp_model_layer
    return holder.transformer_layer


# Attention.


def gate_output(attention: Any, attended: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Multiplies by the gate's sigmoid, in Megatron's compiled kernel."""
    return attention._apply_output_gate(attended, gate)


def core_attention_of(attention: Any) -> Callable[..., torch.Tensor]:
    """Returns the layer's attention kernel, under a checkpoint if the config recomputes it."""
    if attention.checkpoint_core_attention and attention.training:
        return attention._checkpointed_attention_forward
    return attention.core_attention


# The MoE router: its padding mask and its losses.


@contextlib.contextmanager
def passing_padding_mask(layers: Iterable[torch.nn.Module], mask: torch.Tensor | None) -> Iterator[None]:
    """Gives every layer `padding_mask`. Before 0.18, `recompute_method: block` drops it for those not recomputed."""

    def add_mask(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, "padding_mask": mask}

    with contextlib.ExitStack() as hooks:
        if _BLOCK_RECOMPUTE_DROPS_PADDING_MASK and mask is not None:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(add_mask, with_kwargs=True))
        yield


@contextlib.contextmanager
def routing_with_padding(moe_layer: MoELayer, mask: torch.Tensor | None) -> Iterator[None]:
    """Gives the router `padding_mask`. Before 0.20 the overlapped schedule doesn't, so its loss would count padding."""
    if not _OVERLAP_DROPS_PADDING_MASK or mask is None:
        yield
        return

    def add_mask(router: torch.nn.Module, args: tuple[Any, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        return args[0], mask.T

    with moe_layer.router.register_forward_pre_hook(add_mask):
        yield


def has_fused_router_for_padding() -> bool:
    """Returns whether the fused router's loss takes a count of tokens on the GPU. Older ones make the host wait for it.

    It is tested with a padding mask from megatron-core 0.19 on.
    """
    bindings = sys.modules.get("transformer_engine_torch")
    return _MINOR >= (0, 19) and hasattr(bindings, "fused_moe_aux_loss_fwd_graph_safe")


def reset_router_loss_scale(device: torch.device) -> None:
    """Sets the router loss's scale to one, with the shape that Megatron's schedules copy into.

    A backward pass outside the schedules would give it another shape.
    """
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


def number_mtp_router(router: Any) -> None:
    """Numbers the MTP layer's router after the decoder's. 0.16 would log its losses as the first decoder layer's."""
    if not _ROUTER_KNOWS_MTP_LAYERS:
        router.layer_number = router.config.num_layers + 1


def take_router_losses(keep_buffers: bool = False) -> dict[str, torch.Tensor]:
    """Returns this rank's router losses since the last call, by name: for each layer, a sum over micro-batches.

    Args:
        keep_buffers: Zero Megatron's buffers and don't drop them. A CUDA graph goes on adding to the buffers that it
            was captured with.
    """
    if _HAS_MOE_METRICS_TRACKER:
        from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

        tracker = get_moe_metrics_tracker().metrics
        buffers = {name: entry.values for name, entry in tracker.items()}
    else:
        tracker = moe_utils.get_moe_layer_wise_logging_tracker()
        buffers = {name: entry["values"] for name, entry in tracker.items()}
    if not keep_buffers:
        tracker.clear()
        return buffers
    losses = {name: values.clone() for name, values in buffers.items()}
    for values in buffers.values():
        values.zero_()
    return losses


# DDP: the overlapped all-gather of parameters, and CUDA graphs.


def _gathering_hooks(module: torch.nn.Module) -> dict[Callable[..., None], DistributedDataParallel]:
    """Returns the hooks that DDP leaves on every module with `overlap_param_gather`, each with its DDP.

    The DDP is found in the hook's closure, so that a host need not pass it to us.
    """
    owners: dict[Callable[..., None], DistributedDataParallel] = {}
    for hook in module._forward_pre_hooks.values():
        if not inspect.isfunction(hook):
            continue
        # `inspect.getclosurevars` disassembles the function, which is too slow for every layer's forward pass.
        cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
        owner = cells["self"].cell_contents if "self" in cells else None
        if isinstance(owner, DistributedDataParallel):
            owners[hook] = owner
    return owners


def wait_for_own_parameters(module: torch.nn.Module) -> None:
    """Waits for the overlapped all-gather of a module whose parameters are read without calling it."""
    for hook in _gathering_hooks(module):
        hook(module, ())


def _ddps_of(chunk: torch.nn.Module) -> set[DistributedDataParallel]:
    """Returns the DDP around a chunk, given the chunk itself or any of its wrappers."""
    found = set()
    module: torch.nn.Module | None = chunk
    while module is not None:
        if isinstance(module, DistributedDataParallel):
            found.add(module)
        else:
            found.update(_gathering_hooks(module).values())
        module = getattr(module, "module", None)
    return found


def gather_parameters(chunk: torch.nn.Module) -> None:
    """All-gathers the parameters of a chunk, wrapped or not.

    With `overlap_param_gather`, a rank has only its own shard of a step's update until the next forward pass.
    """
    for ddp in _ddps_of(chunk):
        if not ddp.ddp_config.overlap_param_gather:
            continue
        bucket_groups = ddp.bucket_groups + ddp.expert_parallel_bucket_groups
        undispatched = [group for group in bucket_groups if not group.param_gather_dispatched]
        ddp.start_param_sync(force_sync=True)
        # The optimizer may not have stepped yet, and Megatron would then skip the all-gather that its step needs.
        for group in undispatched:
            group.param_gather_dispatched = False


@contextlib.contextmanager
def capturing_graphs() -> Iterator[None]:
    """Marks the capture of CUDA graphs, during which DDP's hooks neither gather weights nor take gradients."""
    from megatron.core.transformer import cuda_graphs

    # DDP's autograd nodes were made on another stream. Older releases of torch lack this switch.
    if hasattr(torch.autograd.graph, "set_override_stale_capture_stream"):
        torch.autograd.graph.set_override_stale_capture_stream(True)
    cuda_graphs._set_capture_start()
    try:
        yield
    finally:
        cuda_graphs._set_capture_end()
