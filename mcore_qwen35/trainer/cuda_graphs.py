"""Replays the static parts of the decoder's layers as CUDA graphs: token mixers, routers and shared experts.

A rank's graphs share one pool of memory, which is right only if they are replayed in the order of their capture.
Megatron's helper works that order out for its own `GPTModel`. Here it is recorded in an eager step, so it holds for any
layout and schedule, and each replay is checked against it. Transformer Engine does the capture.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import is_te_min_version
from torch import Tensor, nn

from mcore_qwen35.bridge.description import ModelDescription
from mcore_qwen35.compat.packages import allows_flash_linear, uses_flash_linear
from mcore_qwen35.compat.versions import capturing_graphs, take_router_losses, wait_for_own_parameters
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.model.gdn import GatedDeltaNet
from mcore_qwen35.model.microbatch import Packing
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.config.cuda_graphs import conflict_with_graphs

_MODULES = ("attn", "moe_router")


def graphed_modules(config: TransformerConfig) -> set[str]:
    """Returns the names in `cuda_graph_modules`, or none if CUDA graphs are off."""
    is_on = getattr(config, "cuda_graph_impl", "none") != "none"
    return {module.name for module in config.cuda_graph_modules} if is_on else set()


def check_graphs(
    config: TransformerConfig, model: ModelDescription, packed: bool, micro_batch: int, device_type: str
) -> None:
    """Refuses the settings that a replayed graph would get wrong."""
    modules = graphed_modules(config)
    if config.cuda_graph_impl != "transformer_engine" or not modules or modules - set(_MODULES):
        raise UserError(
            f"CUDA graphs need megatron.cuda_graph_impl: transformer_engine, and cuda_graph_modules from "
            f"{', '.join(_MODULES)}. The experts' and the losses' shapes change with each micro-batch."
        )
    # `check` builds on the meta device, with flash-linear-attention hidden, and often away from the cluster.
    has_flash_linear = allows_flash_linear(config) if device_type == "meta" else uses_flash_linear(config, device_type)
    if "attn" in modules and packed and not has_flash_linear:
        raise UserError(
            "megatron.cuda_graph_impl can't work with data.packing, for attn, unless GDN runs on "
            "flash-linear-attention: torch's kernels read the documents' lengths on the host. "
            "moe_router works with packing."
        )
    conflict = conflict_with_graphs(modules, vars(config), model, micro_batch)
    if conflict:
        raise UserError(f"megatron.cuda_graph_impl can't work with {conflict}.")
    if config.delay_wgrad_compute and not is_te_min_version("2.13.0"):
        raise UserError(
            "megatron.cuda_graph_impl can't work with delay_wgrad_compute before Transformer Engine 2.13: "
            "a replay would not hand those gradients to DDP."
        )


@contextlib.contextmanager
def on_a_side_stream() -> Iterator[None]:
    """DDP keeps autograd nodes that belong to the stream that made them, and no capture may touch the default one."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


class _Boundary(torch.autograd.Function):
    """Copies a tensor into or out of a graph, and its gradient too. The pool reuses their memory sooner than we do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, before_backward: Callable[[], object] = lambda: None) -> Tensor:
        ctx.before_backward = before_backward
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.before_backward()
        return grad.clone(), None


def _across(values: Any, before_backward: Callable[[], object] = lambda: None) -> Any:
    """Copies a module's inputs or outputs across a graph's boundary. Only the first of them has a gradient."""
    if isinstance(values, Tensor):
        return _Boundary.apply(values, before_backward)
    return _Boundary.apply(values[0], before_backward), *(x.clone() for x in values[1:])


def _tensors_of(output: Any) -> Any:
    """A mixer also returns None for a bias, which the graphs' shared buffers for gradients have no place for."""
    return output[0] if isinstance(output, tuple) and output[1] is None else output


class _Captured(nn.Module):
    """What Transformer Engine captures of one part: its eager forward pass, with tensors alone in and out."""

    def __init__(self, module: nn.Module, eager: Callable[..., Any], delays_wgrad: bool) -> None:
        super().__init__()
        self.module = module
        self._eager = eager
        self._delays_wgrad = delays_wgrad

    def forward(self, hidden: Tensor, *others: Tensor) -> Any:
        if not self._delays_wgrad:
            return _tensors_of(self._eager(hidden, *others))
        # A delayed wgrad GEMM reads the input and the output's gradient after other graphs have reused their buffers.
        output = self._eager(hidden.clone(), *others)
        return _across(_tensors_of(output))


# Given a part and the arguments of its call, it returns the tensors that the part's graph takes.
_InputsOf = Callable[..., tuple[Tensor, ...]]


def _mixer_inputs(
    module: nn.Module, hidden: Tensor, rotary_pos_emb: Tensor, packed_seq_params: Packing | None = None, **_: Any
) -> tuple[Tensor, ...]:
    if not isinstance(module, GatedDeltaNet):
        return hidden, rotary_pos_emb
    return (hidden, packed_seq_params.documents.positions) if packed_seq_params else (hidden,)


def _router_inputs(
    module: nn.Module, hidden: Tensor, padding_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    if padding_mask is None:  # A micro-batch that has no padding comes with no mask.
        padding_mask = hidden.new_zeros(hidden.shape[:2], dtype=torch.bool)
    return hidden, padding_mask


def _shared_expert_inputs(module: nn.Module, hidden: Tensor) -> tuple[Tensor, ...]:
    return (hidden,)


def _static_parts(layer: Any, modules: set[str], packed: bool) -> Iterator[tuple[nn.Module, _InputsOf]]:
    # Attention's kernels need the documents' bounds, whose number changes. GDN can do with each token's position.
    has_fixed_shapes = not packed or isinstance(layer.self_attention, GatedDeltaNet)
    if "attn" in modules and has_fixed_shapes:
        yield layer.self_attention, _mixer_inputs
    if "moe_router" in modules:
        yield layer.mlp.router, _router_inputs
        yield layer.mlp.shared_experts, _shared_expert_inputs


class LayerGraphs:
    """Replaces the `forward` of each static part. It runs eagerly, is recorded for one step, and is then replayed.

    Parts are numbered from 1, and events as Transformer Engine's `_order` has them: for part n, n is a forward pass,
    -n a backward pass, and -n - 0.5 its delayed weight gradients. A part has one graph for each micro-batch.
    """

    def __init__(self, config: TransformerConfig, stages: Sequence[ModelChunk], packed: bool) -> None:
        self._config = config
        self._steps = 0
        self._parts: list[_Captured] = []
        self._order: list[float] = []  # the events of the recorded step
        self._samples: dict[int, tuple[Tensor, ...]] = {}  # each part's inputs in that step
        self._graphs: Sequence[Any] = ()  # by part, and then by micro-batch
        self._calls: Counter[float] = Counter()  # by event, in this step
        self._is_recording = False
        for stage in stages:
            for layer in stage.decoder.layers:
                for module, inputs_of in _static_parts(layer, graphed_modules(config), packed):
                    self._add_part(module, inputs_of)

    def _add_part(self, module: nn.Module, inputs_of: _InputsOf) -> None:
        eager = module.forward
        self._parts.append(_Captured(module, eager, self._config.delay_wgrad_compute))
        number = len(self._parts)
        module.forward = partial(self._forward, number, eager, inputs_of)
        if any(hasattr(inner, "wgrad_store") for inner in module.modules()):
            vars(module).update(replay_backward_dw=partial(self._backward_dw, number))

    def begin_step(self) -> None:
        """Call it before the step's gradients are zeroed, since the capture leaves noise in them."""
        if self._is_recording and self._parts:
            self._capture()
        self._steps += 1
        self._is_recording = self._steps == self._config.cuda_graph_warmup_steps
        self._calls.clear()

    def _note(self, event: float) -> None:
        """Records the event, or checks that it is the one that the record has next."""
        position = self._calls.total()
        if self._is_recording:
            self._order.append(event)
        elif position >= len(self._order) or self._order[position] != event:
            raise RunError("The layers ran in another order than their CUDA graphs were captured in.")
        self._calls[event] += 1

    def _graph_for(self, number: int, event: float) -> Any:
        """Returns the part's graph for the micro-batch whose `event` was noted last."""
        first_of_part = (number - 1) * len(self._graphs) // len(self._parts)
        microbatch = self._calls[event] - 1
        return self._graphs[first_of_part + microbatch]

    def _forward(self, number: int, eager: Callable[..., Any], inputs_of: _InputsOf, *args: Any, **kwargs: Any) -> Any:
        module = self._parts[number - 1].module
        if not module.training or not (self._graphs or self._is_recording):
            return eager(*args, **kwargs)
        hidden, *others = inputs_of(module, *args, **kwargs)
        self._note(number)
        if self._is_recording:
            self._samples.setdefault(number, tuple(x.detach().clone() for x in (hidden, *others)))
            run = eager
        else:
            for inner in module.modules():  # A replay runs none of the hooks that wait for a weight's gather.
                wait_for_own_parameters(inner)
            run = self._graph_for(number, number)
        output = _tensors_of(run(_across(hidden), *others))
        output = _across(output, before_backward=partial(self._note, -number))
        is_mixer = inputs_of is _mixer_inputs
        return (output, None) if is_mixer else output

    def _backward_dw(self, number: int) -> None:
        backward_event = -number
        wgrad_event = -number - 0.5
        if self._config.delay_wgrad_compute and self._calls[backward_event] > self._calls[wgrad_event]:
            self._note(wgrad_event)
            if self._graphs:
                self._graph_for(number, wgrad_event).backward_dw()

    def _input_buffers(self) -> tuple[tuple[Tensor, ...], ...]:
        """Returns the static inputs of each graph, by part and then by micro-batch.

        A forward pass takes over the buffers of one whose backward pass is done, so that few of them are needed.
        """
        buffers: list[tuple[int, tuple[Tensor, ...]]] = []
        free: dict[object, list[tuple[Tensor, ...]]] = {}  # by shapes and dtypes
        busy: dict[int, list[tuple[Tensor, ...]]] = {}  # by part, oldest first
        for event in self._order:
            number = int(abs(event))
            sample = self._samples[number]
            signature = tuple((x.shape, x.dtype) for x in sample)
            spare = free.setdefault(signature, [])
            if event == number:
                if spare:
                    inputs = spare.pop(0)
                else:
                    inputs = tuple(x.clone() for x in sample)
                    inputs[0].requires_grad_()
                busy.setdefault(number, []).append(inputs)
                buffers.append((number, inputs))
            elif event == -number:
                spare.append(busy[number].pop(0))
        buffers.sort(key=lambda entry: entry[0])
        return tuple(inputs for _, inputs in buffers)

    def _capture(self) -> None:
        from transformer_engine.pytorch import make_graphed_callables

        inputs = self._input_buffers()
        with capturing_graphs():
            self._graphs = make_graphed_callables(
                tuple(part.train() for part in self._parts),  # A validation may have come last.
                inputs,
                num_warmup_iters=1,
                allow_unused_input=True,
                _order=self._order,
                _num_layers_per_chunk=[1] * len(self._parts),
                _reuse_graph_input_output_buffers=True,
            )
        self._samples.clear()
        take_router_losses(keep_buffers=True)
