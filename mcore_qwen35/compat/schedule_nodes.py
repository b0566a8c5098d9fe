"""Megatron's nodes for overlapping the experts' all-to-all, bound to a layer of a model that isn't `GPTModel`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common import model_chunk_schedule_plan as megatron_plan
from megatron.core.pipeline_parallel import utils
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mcore_qwen35.compat.versions import routing_with_padding
from mcore_qwen35.errors import UserError

# A layer's first node: attention and the router, as a function of the layer's input.
_AttendAndRoute = Callable[[Tensor], tuple[Tensor, Tensor]]
# Runs in place of a layer's first node. It is given that node, and the tensor from the node before.
Opening = Callable[[_AttendAndRoute, Tensor], tuple[Tensor, Tensor]]

# Megatron's nodes read these fields of a chunk's state, and our layers need none of them.
_UNUSED_STATE = (
    "attention_mask",
    "rotary_pos_cos",
    "rotary_pos_sin",
    "sequence_len_offset",
    "input_ids",
    "position_ids",
    "mtp_input_mask",
    "mtp_hidden_states",
)


class DelayedWeightGradients:
    """Computes the weights' gradients that `delay_wgrad_compute` has left waiting in some modules.

    Megatron's own wrappers take one from each module, and so fail on a frozen one.
    """

    def __init__(self, *modules: nn.Module) -> None:
        self._modules = modules

    def backward_dw(self) -> None:
        for root in self._modules:
            for module in root.modules():
                _compute_delayed_gradients(module)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Megatron looks among these for the hooks of FSDP, which we don't use."""
        return iter(())


def _compute_delayed_gradients(module: Any) -> None:
    replay_graph = vars(module).get("replay_backward_dw")  # Only a module in a CUDA graph has it.
    if replay_graph:
        replay_graph()
    store = getattr(module, "wgrad_store", None)
    waiting = getattr(store, "context", None)
    if not waiting or waiting.empty():
        return
    if not module.wgrad_accumulation_and_reduce_hooks:
        raise UserError(
            "With delay_wgrad_compute, DDP would reduce gradients that are not yet computed. "
            "Pass delay_wgrad_compute=True to its DistributedDataParallelConfig too."
        )
    # A draft head leaves one GEMM waiting for each draft step. After each, DDP's hook wants to see the stand-in
    # gradient, and then takes it away.
    stand_ins = {weight: weight.grad for weight in module.parameters()}
    while not waiting.empty():
        for weight, stand_in in stand_ins.items():
            weight.grad = stand_in
        module.backward_dw()


class LayerPlan(megatron_plan.TransformerLayerSchedulePlan):
    """One call of a layer, as four nodes: up to the router, the dispatch, the experts, and the combine."""

    def __init__(
        self,
        layer: Any,
        event: Any,
        angles: Tensor,
        packing: Any,
        padding: Tensor | None,
        opening: Opening,
        precision: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
    ) -> None:
        """Makes the nodes.

        Args:
            layer: A decoder layer with experts.
            event: The CUDA event that orders the nodes of one micro-batch.
            angles: The rotary embedding.
            packing: The micro-batch's `packed_seq_params`.
            padding: The router's `padding_mask`.
            opening: Wraps the first node, to compute the layer's input inside it.
            precision: Returns the FP8 or FP4 context to run each node in. By default it is the layer's own.
        """
        state = SimpleNamespace(
            **dict.fromkeys(_UNUSED_STATE),
            rotary_pos_emb=angles,
            packed_seq_params=packing,
            padding_mask=padding,
            model=SimpleNamespace(decoder=SimpleNamespace(final_layernorm=None)),  # The plan applies that norm.
        )
        super().__init__(layer, event, state, utils.get_comp_stream, utils.get_comm_stream, {})
        self._precision = precision or layer.get_inner_quantization_context
        first_node = self.pre_dispatch_computation
        attend_and_route = first_node.submodule

        def open_layer(node: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
            with routing_with_padding(layer.mlp, padding):
                return opening(lambda x: attend_and_route(node, x), hidden)

        first_node.submodule = open_layer
        first_node.bwd_dw_callables = [DelayedWeightGradients(layer.self_attention, layer.mlp.shared_experts)]
        self.mlp.bwd_dw_callables = [DelayedWeightGradients(layer.mlp.experts)]

    @contextlib.contextmanager
    def get_low_precision_context(self) -> Iterator[None]:
        """Megatron enters this around each node. Its own plan forgets each TP rank's own RNG stream for dropout."""
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(self._precision())
            if self.config.sequence_parallel:
                contexts.enter_context(tensor_parallel.get_cuda_rng_tracker().fork())
            yield


def recompute(layers: Sequence[LayerPlan], config: TransformerConfig) -> None:
    """Has a stage's layers recomputed, in the groups that `recompute_method` makes without the overlap."""
    if config.recompute_method == "uniform":
        group_size = config.recompute_num_layers
        starts = range(0, len(layers), group_size)
    else:
        group_size = 1
        starts = range(min(config.recompute_num_layers, len(layers)))
    for start in starts:
        group = list(layers[start : start + group_size])
        megatron_plan.RecomputeSegment(group, group[0].chunk_state, start)


def stage_node(function: Callable[..., Tensor], event: Any, name: str) -> Any:
    """Returns a node on the compute stream."""
    return utils.ScheduleNode(function, utils.get_comp_stream, event, name=name)
