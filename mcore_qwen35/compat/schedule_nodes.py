"""Megatron's nodes for overlapping the experts' all-to-all, bound to a layer of a model that isn't `GPTModel`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common import model_chunk_schedule_plan as megatrons
from megatron.core.pipeline_parallel import utils
from torch import Tensor, nn

from mcore_qwen35.compat.versions import routing_with_padding
from mcore_qwen35.errors import UserError

# It is given the layer's first node, as a function of the layer's input, and the tensor from the node before.
Opening = Callable[[Callable[[Tensor], tuple[Tensor, Tensor]], Tensor], tuple[Tensor, Tensor]]


class DelayedWeightGradients:
    """Computes the weights' gradients that `delay_wgrad_compute` has left waiting in some modules.

    Megatron's own wrappers take one from each module, and so fail on a frozen one.
    """

    def __init__(self, *modules: nn.Module) -> None:
        self._modules = modules

    def backward_dw(self) -> None:
        module: Any
        for module in (each for root in self._modules for each in root.modules()):
            if replay := vars(module).get("replay_backward_dw"):  # It is in a CUDA graph.
                replay()
            waiting = getattr(getattr(module, "wgrad_store", None), "context", None)
            if not waiting or waiting.empty():
                continue
            if not module.wgrad_accumulation_and_reduce_hooks:
                raise UserError(
                    "With delay_wgrad_compute, DDP would reduce gradients that are not yet computed. "
                    "Pass delay_wgrad_compute=True to its DistributedDataParallelConfig too."
                )
            # DDP's hook takes away the stand-in gradient that it wants to see, and a draft head waits once a step.
            stand_ins = {weight: weight.grad for weight in module.parameters()}
            while not waiting.empty():
                for weight, stand_in in stand_ins.items():
                    weight.grad = stand_in
                module.backward_dw()

    def parameters(self) -> Iterator[nn.Parameter]:
        """Megatron looks among these for the hooks of FSDP, which we don't use."""
        return iter(())


class LayerPlan(megatrons.TransformerLayerSchedulePlan):
    """One call of a layer, as four nodes: up to the router, the dispatch, the experts, and the combine."""

    def __init__(
        self,
        layer: Any,
        event: Any,
        angles: Tensor,
        packing: Any,
        padding: Tensor | None,
        opening: Opening = lambda attend_and_route, hidden: attend_and_route(hidden),
        precision: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
    ) -> None:
        unused = "attention_mask rotary_pos_cos rotary_pos_sin sequence_len_offset input_ids position_ids"
        state = SimpleNamespace(
            **dict.fromkeys((*unused.split(), "mtp_input_mask", "mtp_hidden_states")),
            rotary_pos_emb=angles,
            packed_seq_params=packing,
            padding_mask=padding,
            model=SimpleNamespace(decoder=SimpleNamespace(final_layernorm=None)),  # The plan applies that norm.
        )
        super().__init__(layer, event, state, utils.get_comp_stream, utils.get_comm_stream, {})
        self._precision = precision or layer.get_inner_quantization_context
        first, stock = self.pre_dispatch_computation, self.pre_dispatch_computation.submodule

        def open_layer(node: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
            with routing_with_padding(layer.mlp, padding):
                return opening(lambda x: stock(node, x), hidden)

        first.submodule = open_layer
        first.bwd_dw_callables = [DelayedWeightGradients(layer.self_attention, layer.mlp.shared_experts)]
        self.mlp.bwd_dw_callables = [DelayedWeightGradients(layer.mlp.experts)]

    @contextlib.contextmanager
    def get_low_precision_context(self) -> Iterator[None]:
        """Megatron enters this around each node. Its own plan forgets the TP ranks' separate streams for dropout."""
        apart = self.config.sequence_parallel
        with self._precision(), tensor_parallel.get_cuda_rng_tracker().fork() if apart else contextlib.nullcontext():
            yield


def recompute(layers: Sequence[LayerPlan], config: Any) -> None:
    """Has a stage's layers recomputed, in the groups that `recompute_method` makes without the overlap."""
    size = config.recompute_num_layers
    starts, length = (range(0, len(layers), size), size) if config.recompute_method == "uniform" else (range(size), 1)
    for start in starts:
        if group := list(layers[start : start + length]):
            megatrons.RecomputeSegment(group, group[0].chunk_state, start)


def stage_node(function: Callable[..., Tensor], event: Any, name: str) -> Any:
    """Returns a node on the compute stream."""
    return utils.ScheduleNode(function, utils.get_comp_stream, event, name=name)
