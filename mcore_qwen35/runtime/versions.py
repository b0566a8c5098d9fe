"""What differs between megatron-core 0.16, 0.19 and 0.21. Only `runtime` looks at the version."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import megatron.core
import torch
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from packaging.version import Version

from mcore_qwen35.errors import UserError

VERSION = Version(megatron.core.__version__.split("+")[0])
_BEFORE_19 = VERSION.release < (0, 17)
_BEFORE_21 = VERSION.release < (0, 21)


def mend_missing_transformer_engine() -> None:
    """Megatron's fallbacks for an absent Transformer Engine are incomplete, on a GPU as on a CPU."""
    # 0.16 defines this name only if the import succeeds, and reads it either way.
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None
    # 0.21 calls isinstance with a mock. We never build the inference layers that it looks for.
    if hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False


def experts_slot(module: type) -> Any:
    """What a spec provider's `grouped_mlp_modules` returns for an experts class that needs no submodules."""
    return (module, None) if _BEFORE_19 else module


def _mtp_layer_field(holder: Any) -> str:
    return "mtp_model_layer" if hasattr(holder, "mtp_model_layer") else "transformer_layer"


def layer_inside_mtp(mtp_layer: Any) -> Any:
    """The decoder layer of a built MTP layer, or the decoder layer's spec of an MTP layer's spec."""
    holder = mtp_layer.submodules if isinstance(mtp_layer, ModuleSpec) else mtp_layer
    return getattr(holder, _mtp_layer_field(holder))


def keep_padding_mask(layer: torch.nn.Module) -> None:
    """0.16's `recompute_method: block` drops `padding_mask` for the layers that it doesn't recompute.

    It does pass `attention_mask`, which our token mixers don't read, so callers give the mask as both.
    """

    def restore(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, "padding_mask": kwargs["attention_mask"]}

    if _BEFORE_19:
        layer.register_forward_pre_hook(restore, with_kwargs=True)


def average_router_losses(router: Any, calls: int) -> None:
    """For a router that runs several times in a micro-batch. Only later versions can, and only for their own loop."""
    attach = router.attach_and_log_load_balancing_loss

    def attach_a_share(activation: Any, coefficient: float, loss: Any, *others: Any, **named: Any) -> Any:
        return attach(activation, coefficient, loss / calls, *others, **named)

    router.attach_and_log_load_balancing_loss = attach_a_share
    if router.config.moe_z_loss_coeff:
        router.config = copy.copy(router.config)
        router.config.moe_z_loss_coeff /= calls


@contextlib.contextmanager
def detached_fp32_shards(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Before 0.21 the distributed optimizer takes attached views of fp32 parameters, which CPU offload refuses."""
    wide = [parameter for parameter in parameters if _BEFORE_21 and parameter.dtype == torch.float32]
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

    if _BEFORE_21 and getattr(optimizer, "gpu_optimizer", None):
        optimizer.gpu_optimizer.register_step_pre_hook(hand_over_gradients)


def check_p2p(config: Any) -> None:
    interleaved_pair = config.pipeline_model_parallel_size == 2 and config.virtual_pipeline_model_parallel_size
    if _BEFORE_21 and interleaved_pair and config.batch_p2p_comm:
        raise UserError(
            f"megatron.batch_p2p_comm: with an interleaved layout on 2 pipeline ranks, megatron-core {VERSION} "
            "swaps activations with gradients. Remove the key, or use 0.21 or later."
        )


def check_recompute(config: Any, layers_of_stages: list[int] | None) -> None:
    """With None, the layout is still `auto`, and a stage may get any number of layers."""
    uniform = config.recompute_granularity == "full" and config.recompute_method == "uniform"
    if _BEFORE_19 and uniform and any(layers % config.recompute_num_layers for layers in layers_of_stages or [1]):
        held = ", ".join(map(str, sorted(set(layers_of_stages or ())))) or "any number, with the layout auto"
        raise UserError(
            f"megatron.recompute_num_layers {config.recompute_num_layers}: megatron-core {VERSION} needs it to divide "
            f"every stage's layers ({held}). Use 1, or 0.19 or later."
        )


def take_router_losses() -> dict[str, torch.Tensor]:
    """This rank's router losses since the last call, each summed over layers and micro-batches, by name."""
    if _BEFORE_19:
        tracker = moe_utils.get_moe_layer_wise_logging_tracker()
        losses = {name: entry["values"].sum() for name, entry in tracker.items()}
    else:
        from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

        tracker = get_moe_metrics_tracker().metrics
        losses = {name: entry.values.sum() for name, entry in tracker.items()}
    tracker.clear()
    return losses
