"""Runs the frozen trunk as slices that follow one another in time, on one device.

A slice is a stage of the layout `E|t|t|...|t`. A wave of micro-batches passes through one slice, and its states wait on
the device for the next. Meanwhile a thread reads that next slice's weights. So two slices are held at a time.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.layout import Layout, Placement, StagePlan
from mcore_qwen35.layout.placement import HIDDEN, layer_output
from mcore_qwen35.model.config import backend_of
from mcore_qwen35.model.microbatch import IGNORE, MicroBatch
from mcore_qwen35.model.specs import describe_model
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.progress import note_progress

# It is given a micro-batch's place in its wave, a tensor's name, and that tensor as [tokens, hidden] on the device.
Keep = Callable[[int, str, Tensor], None]
_FIRST_LAYER = "decoder.layers.0."


def slices_of(num_layers: int, target_layers: tuple[int, ...]) -> tuple[StagePlan, ...]:
    """Returns the embedding, and then each decoder layer. The last of those has the final norm."""
    stages = ("E", *"t" * num_layers, "mL")
    placement = Placement(Layout(stages, len(stages)), frozen_trunk=True, target_layers=target_layers)
    return placement.stages[:-1]


def packed(bridge: Bridge, tokens: Tensor, lengths: Sequence[int]) -> MicroBatch:
    """Returns a micro-batch of documents that lie end to end in `tokens`, with no padding."""
    row = tokens[None]
    return bridge.make_microbatch(row, torch.full_like(row, IGNORE), [lengths], packed=True)


@dataclass(frozen=True)
class _AsFirstLayer:
    """Megatron numbers a rank's layers from 0. This source gives that first layer the weights of another."""

    weights: Source
    layer: int

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        self.weights.read_into(key.replace(_FIRST_LAYER, f"decoder.layers.{self.layer}."), box, out)


class SlicedTrunk:
    """The trunk of `bridge`'s model, which must be frozen, with one pipeline stage and no TP, CP or EP.

    Args:
        bridge: Builds the slices.
        weights: What they are loaded from. Only one thread reads it.
        target_layers: The layers whose outputs are kept, beside the final hidden state.
    """

    def __init__(self, bridge: Bridge, weights: Source, target_layers: tuple[int, ...]) -> None:
        self.slices = slices_of(bridge.architecture.num_layers, target_layers)
        self._bridge = bridge
        self._weights = weights
        self._spec = describe_model(bridge.architecture, backend_of(bridge.config))
        self._reader = ThreadPoolExecutor(1, "weights")
        # On a stream of their own, the copies to the GPU don't wait for the layer that is computing.
        self._stream = torch.cuda.Stream() if bridge.device.type == "cuda" else None

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    @torch.no_grad()
    def run(self, wave: Sequence[MicroBatch], keep: Keep, advance: Callable[[int], None]) -> None:
        """Passes the micro-batches through the whole trunk. `advance` is told their tokens after each slice's pass."""
        hidden: dict[int, Tensor] = {}  # by micro-batch
        for chunk in self._loaded_in_turn():
            plan = chunk.plan
            for number, inputs in enumerate(wave):
                if plan.embeds_input:
                    states = chunk.preprocess(inputs)
                else:
                    states = chunk.run_layers({HIDDEN: hidden.pop(number)}, inputs)
                for name in map(layer_output, plan.taps):
                    keep(number, name, states[name][:, 0])
                if plan.has_final_norm:
                    keep(number, HIDDEN, states[HIDDEN][:, 0])
                else:
                    hidden[number] = states[HIDDEN]
                note_progress()
                advance(inputs.real_tokens)

    def _loaded_in_turn(self) -> Iterator[ModelChunk]:
        """Yields each slice while the next is being read, and frees it afterwards."""
        following = self._start_loading(self.slices[0])
        for number in range(1, len(self.slices) + 1):
            chunk = following.result()
            if number < len(self.slices):
                following = self._start_loading(self.slices[number])
            yield chunk
            # A chunk has reference cycles, so its memory would otherwise wait for the garbage collector.
            for parameter in chunk.parameters():
                parameter.data = parameter.data.new_empty(0)

    def _start_loading(self, plan: StagePlan) -> Future[ModelChunk]:
        chunk = self._bridge.build_chunk(plan, self._spec).eval()
        if self._stream is not None:  # The new parameters may have the memory of a layer that is still computing.
            self._stream.wait_stream(torch.cuda.current_stream())
        return self._reader.submit(self._load, chunk)

    def _load(self, chunk: ModelChunk) -> ModelChunk:
        source = _AsFirstLayer(self._weights, chunk.plan.layers.start)
        with self._on_own_stream():
            for held in chunk.sharded_parameters:
                held.load(source)
        return chunk

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._bridge.device)  # A new thread begins on the first GPU.
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
