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

from mcore_qwen35.compat.versions import capturing_graphs, take_router_losses, wait_for_own_parameters
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.model.gdn import GatedDeltaNet
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.config.run import Run

_MODULES = ("attn", "moe_router")
_RANDOM = ("attention_dropout", "hidden_dropout", "moe_input_jitter_eps", "moe_router_force_load_balancing")
_MIXER_PARTS = {"qkv_linear", "core_attn", "attn_proj"}


def graphed_modules(config: TransformerConfig) -> set[str]:
    is_on = getattr(config, "cuda_graph_impl", "none") != "none"
    return {module.name for module in config.cuda_graph_modules} if is_on else set()


def check_graphs(run: Run, config: TransformerConfig) -> None:
    modules, trainable = graphed_modules(config), run.config.train.trainable
    if config.cuda_graph_impl != "transformer_engine" or not modules or modules - set(_MODULES):
        raise UserError(
            f"CUDA graphs need megatron.cuda_graph_impl: transformer_engine, and cuda_graph_modules from "
            f"{', '.join(_MODULES)}. The experts' and the losses' shapes change with each micro-batch."
        )
    has_mixers, has_routers = (name in modules for name in _MODULES)
    recomputed = config.recompute_modules if config.recompute_granularity else ()
    reasons = {
        "data.packing, for attn: flash-linear-attention's delta rule has no backward pass for a graph over documents "
        "of changing lengths. moe_router works with packing": has_mixers and run.config.data.packing,
        "images in a micro-batch above 1, for attn: their positions change shape": (
            has_mixers and run.vision and run.sizes.micro_batch > 1
        ),
        "offloading parts of attn: a replay would not start the copies": (
            has_mixers and _MIXER_PARTS.intersection(config.offload_modules or ())
        ),
        "a language model that isn't trained in full: graphs hold its own weights' passes, and no adapters": (
            trainable.language_model != "full"
        ),
        "FP8: a replay would not keep its scales and rounded weights up to date": config.fp8 or config.fp4,
        "dropout or a random router: each step seeds new generators, which a graph would not read": any(
            getattr(config, name) for name in _RANDOM
        ),
        "a router loss other than aux_loss, for moe_router: it reads more than the layer's input": (
            has_routers and config.moe_router_load_balancing_type not in ("aux_loss", "none")
        ),
        "overlapping or recomputing the shared expert, for moe_router: its graph runs once, in one piece": (
            has_routers and (config.moe_shared_expert_overlap or "shared_experts" in recomputed)
        ),
        "delay_wgrad_compute before Transformer Engine 2.13: a replay would not hand those gradients to DDP": (
            config.delay_wgrad_compute and not is_te_min_version("2.13.0")
        ),
        "cuda_graph_warmup_steps: 0: the order of the graphs is recorded in an eager step": (
            not config.cuda_graph_warmup_steps
        ),
    }
    for reason in filter(reasons.get, reasons):
        raise UserError(f"megatron.cuda_graph_impl can't work with {reason}.")


@contextlib.contextmanager
def on_a_side_stream() -> Iterator[None]:
    """DDP keeps autograd nodes that belong to the stream that made them, and no capture may touch the default one."""
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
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
    """Of a module's inputs or outputs, only the first has a gradient."""
    if isinstance(values, Tensor):
        return _Boundary.apply(values, before_backward)
    return _Boundary.apply(values[0], before_backward), *(x.clone() for x in values[1:])


def _tensors_of(output: Any) -> Any:
    """A mixer also returns None for a bias, which the graphs' shared buffers for gradients have no place for."""
    return output[0] if isinstance(output, tuple) and output[1] is None else output


class _Captured(nn.Module):
    def __init__(self, module: nn.Module, eager: Callable[..., Any], delays: bool) -> None:
        super().__init__()
        self.module, self._eager, self._delays = module, eager, delays

    def forward(self, hidden: Tensor, *others: Tensor) -> Any:
        if not self._delays:
            return _tensors_of(self._eager(hidden, *others))
        # A delayed product reads the input and the output's gradient after other graphs have had their buffers.
        return _across(_tensors_of(self._eager(hidden.clone(), *others)))


def _mixer_inputs(module: nn.Module, hidden: Tensor, rotary_pos_emb: Tensor, **_: Any) -> tuple[Tensor, ...]:
    return (hidden,) if isinstance(module, GatedDeltaNet) else (hidden, rotary_pos_emb)


def _router_inputs(_: nn.Module, hidden: Tensor, padding_mask: Tensor | None = None, *__: Any, **___: Any) -> Any:
    """A micro-batch that has no padding comes with no mask."""
    return hidden, hidden.new_zeros(hidden.shape[:2], dtype=torch.bool) if padding_mask is None else padding_mask


def _static_parts(layer: Any, modules: set[str]) -> Iterator[tuple[nn.Module, Callable[..., tuple[Tensor, ...]]]]:
    if "attn" in modules:
        yield layer.self_attention, _mixer_inputs
    if "moe_router" in modules:
        yield layer.mlp.router, _router_inputs
        yield layer.mlp.shared_experts, lambda _, hidden: (hidden,)


class LayerGraphs:
    """An event is numbered as Transformer Engine's `_order` has it.

    For the n-th part, n is a forward pass, -n a backward pass, and -n - 0.5 its delayed weight gradients.
    """

    def __init__(self, config: TransformerConfig, stages: Sequence[ModelChunk]) -> None:
        self._config, self._steps = config, 0
        self._parts: list[_Captured] = []
        self._order: list[float] = []
        self._samples: dict[int, tuple[Tensor, ...]] = {}
        self._graphs: Sequence[Any] = ()
        self._calls = Counter[float]()  # in this step
        self._is_recording = False
        for layer in (layer for stage in stages for layer in stage.decoder.layers):
            for module, inputs_of in _static_parts(layer, graphed_modules(config)):
                self._parts.append(_Captured(module, module.forward, config.delay_wgrad_compute))
                module.forward = partial(self._forward, len(self._parts), module.forward, inputs_of)
                if any(hasattr(each, "wgrad_store") for each in module.modules()):
                    vars(module).update(replay_backward_dw=partial(self._backward_dw, len(self._parts)))

    def begin_step(self) -> None:
        """Call it before the step's gradients are zeroed, since the capture leaves noise in them."""
        if self._is_recording and self._parts:
            self._capture()
        self._steps += 1
        self._is_recording = self._steps == self._config.cuda_graph_warmup_steps
        self._calls.clear()

    def _note(self, event: float) -> None:
        if self._is_recording:
            self._order.append(event)
        elif self._order[self._calls.total() :][:1] != [event]:
            raise RunError("The layers ran in another order than their CUDA graphs were captured in.")
        self._calls[event] += 1

    def _graph_for(self, number: int, event: float) -> Any:
        return self._graphs[(number - 1) * len(self._graphs) // len(self._parts) + self._calls[event] - 1]

    def _forward(self, number: int, eager: Any, inputs_of: Any, *args: Any, **kwargs: Any) -> Any:
        module = self._parts[number - 1].module
        if not (module.training and (self._graphs or self._is_recording)):
            return eager(*args, **kwargs)
        hidden, *others = inputs_of(module, *args, **kwargs)
        self._note(number)
        if self._is_recording:
            self._samples.setdefault(number, tuple(x.detach().clone() for x in (hidden, *others)))
            run = eager
        else:
            for each in module.modules():  # A replay runs none of the hooks that wait for a weight's gather.
                wait_for_own_parameters(each)
            run = self._graph_for(number, number)
        output = _across(_tensors_of(run(_across(hidden), *others)), partial(self._note, -number))
        return (output, None) if inputs_of is _mixer_inputs else output

    def _backward_dw(self, number: int) -> None:
        if self._config.delay_wgrad_compute and self._calls[-number] > self._calls[-number - 0.5]:
            self._note(-number - 0.5)
            if self._graphs:
                self._graph_for(number, -number - 0.5).backward_dw()

    def _capture(self) -> None:
        from transformer_engine.pytorch import make_graphed_callables

        # A part takes over the input buffers of one whose backward pass is done, so few of these stay.
        buffers, free, busy = list[Any](), dict[Any, list[Any]](), dict[int, list[Any]]()
        for event in self._order:
            sample = self._samples[number := int(abs(event))]
            spare = free.setdefault(tuple((x.shape, x.dtype) for x in sample), [])
            if event > 0:
                inputs = spare.pop(0) if spare else (sample[0].clone().requires_grad_(), *map(Tensor.clone, sample[1:]))
                busy.setdefault(number, []).append(inputs)
                buffers.append((number, inputs))
            elif event == -number:
                spare.append(busy[number].pop(0))
        with capturing_graphs():
            self._graphs = make_graphed_callables(
                tuple(part.train() for part in self._parts),  # A validation may have come last.
                tuple(inputs for _, inputs in sorted(buffers, key=lambda each: each[0])),
                num_warmup_iters=1,
                allow_unused_input=True,
                _order=self._order,
                _num_layers_per_chunk=[1] * len(self._parts),
                _reuse_graph_input_output_buffers=True,
            )
        self._samples.clear()
        take_router_losses(keep_buffers=True)
