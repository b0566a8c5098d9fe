"""Finds where a NaN or an infinity arose, by running the batch again with a check after each layer.

Megatron's rerun state machine tells whether a result recurs, and not where it comes from.
"""

import contextlib
import math
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.errors import RunError
from mcore_qwen35.layout.placement import HIDDEN, mtp_hiddens
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.step import NotFiniteError, Trainer

_SHOWN_ROWS = 20


class Finding(NamedTuple):
    order: float  # The least is the cause, and the others follow from it.
    place: str
    rank: int
    host: str
    rows: list[str]


def explain(trainer: Trainer, error: NotFiniteError, group: dist.ProcessGroup) -> RunError:
    """All ranks call it. The trainer is of no use afterwards."""
    probe, when = _Probe(trainer, error), f"{error}, so the run stops and saves nothing of it."
    with probe.checking_outputs():
        trainer.pipeline.forward(error.samples, error.first, repeat=not error.in_validation)
    if not (found := probe.gathered(group)) and not error.in_validation:
        with probe.checking_gradients():
            trainer.compute_gradients(error.samples)
        found = probe.gathered(group)
    if not found:
        return RunError(
            f"{when} When the batch was run again, every layer's output and gradient was finite. If the same command "
            "gets past this iteration, the fault came from the hardware. If not, gradients overflow as they are "
            f"summed: lower optimizer.lr. {_way_out(trainer, error)}"
        ).as_kind("not_finite")
    first = min(found)
    # A layer's weights have one gradient for all rows, which only what leaves a stage tells apart.
    with_rows = [each for each in found if each.rows]
    source = min(with_rows, default=first)
    rows = list(dict.fromkeys(row for each in sorted(with_rows) if each.order == source.order for row in each.rows))
    rows = rows or probe.all_rows()
    more = f"; and {len(rows) - _SHOWN_ROWS:,} more" * (len(rows) > _SHOWN_ROWS)
    return RunError(
        f"{when} The first value that is not finite is {first.place}, on rank {source.rank} on {source.host}, for "
        f"{'these rows' if with_rows else 'one of these rows'}: {'; '.join(rows[:_SHOWN_ROWS])}{more}. "
        + _way_out(trainer, error)
    ).as_kind("not_finite", (source.rank, source.host))


def _way_out(trainer: Trainer, error: NotFiniteError) -> str:
    if error.in_validation:
        return "Take such rows out of data.valid, which may change at a resume."
    skipped = sorted({*trainer.run.config.train.iterations_to_skip, error.iteration})
    return (
        f"To get past it, resume with train.iterations_to_skip={','.join(map(str, skipped))}. If most rows are named, "
        "the weights have diverged: go back to an earlier checkpoint with a lower optimizer.lr."
    )


class _Probe:
    def __init__(self, trainer: Trainer, error: NotFiniteError) -> None:
        self._trainer, self._error, self._found = trainer, error, list[Finding]()
        self._inputs: MicroBatch  # the micro-batch whose forward pass is running

    def gathered(self, group: dist.ProcessGroup) -> list[Finding]:
        by_rank: list[Any] = [None] * group.size()
        dist.all_gather_object(by_rank, self._found, group)
        return [finding for found in by_rank for finding in found]

    def all_rows(self) -> list[str]:
        first = self._error.first
        positions = range(first, first + self._trainer.run.sizes.after(first).global_batch)
        return list(dict.fromkeys(row for position in positions for row, _ in self._error.samples.rows_at(position)))

    @contextlib.contextmanager
    def checking_outputs(self) -> Iterator[None]:
        layers = self._trainer.run.architecture.num_layers
        with contextlib.ExitStack() as hooks:
            for stage in self._trainer.stages:
                hooks.enter_context(
                    self._wrapped(stage, "preprocess", partial(self._on_inputs, stage.plan.embeds_input))
                )
                hooks.enter_context(self._wrapped(stage, "run_drafter", partial(self._on_drafts, stage)))
                hooks.enter_context(stage.register_forward_hook(partial(self._on_losses, layers), with_kwargs=True))
                for number, layer in zip(stage.plan.layers, stage.decoder.layers, strict=True):
                    for order, part, name in ((0.1, layer.self_attention, "attention or GDN"), (0.2, layer, "MLP")):
                        check = partial(
                            self._on_output, number + order, f"the output of decoder layer {number} ({name})"
                        )
                        hooks.enter_context(part.register_forward_hook(check))
            yield

    @contextlib.contextmanager
    def checking_gradients(self) -> Iterator[None]:
        """The backward pass meets the last layer first, so the orders are negative."""

        def on_inputs(stage: ModelChunk, inputs: MicroBatch, states: dict[str, Tensor]) -> None:
            if states[HIDDEN].requires_grad:
                order, place = 0.5 - stage.plan.layers.start, f"the gradient that leaves stage {stage.plan.index}"
                states[HIDDEN].register_hook(partial(self._check, order - stage.plan.index / 1e6, place, inputs))

        with contextlib.ExitStack() as hooks:
            for stage in self._trainer.stages:
                hooks.enter_context(self._wrapped(stage, "preprocess", partial(on_inputs, stage)))
            yield
        for held in self._trainer.parameters:
            if held.parameter.requires_grad and not vars(held.parameter)["main_grad"].isfinite().all():
                key = held.shards[0].key
                in_decoder = key.startswith("decoder.layers.")
                order = (
                    -int(key.split(".")[2])
                    if in_decoder
                    else 1
                    if key.startswith(("embedding", "vision"))
                    else -math.inf
                )
                self._add(order, f"a gradient of {f'decoder layer {-order}' if in_decoder else key}", [])

    @staticmethod
    @contextlib.contextmanager
    def _wrapped(stage: ModelChunk, method: str, look: Any) -> Iterator[None]:
        """Shows `look` the micro-batch and the result of each call."""
        run = getattr(stage, method)

        def run_and_look(*arguments: Any) -> Any:
            look(arguments[-1], states := run(*arguments))
            return states

        setattr(stage, method, run_and_look)
        try:
            yield
        finally:
            delattr(stage, method)

    def _on_inputs(self, embeds: bool, inputs: MicroBatch, states: dict[str, Tensor]) -> None:
        self._inputs = inputs
        if embeds:
            self._check(-1, "the output of the embedding or the vision tower", inputs, states[HIDDEN])

    def _on_output(self, order: float, place: str, module: Any, arguments: Any, output: Any) -> None:
        self._check(order, place, self._inputs, output[0])

    def _on_drafts(self, stage: ModelChunk, inputs: MicroBatch, states: dict[str, Tensor]) -> None:
        for name in mtp_hiddens(len(inputs.drafts)) if stage.plan.has_mtp else ():
            self._check(stage.architecture.num_layers, "the output of the MTP head", inputs, states[name])

    def _on_losses(self, layers: int, stage: Any, arguments: Any, named: dict[str, Any], output: Tensor) -> None:
        if not (finite := named["accumulator"].losses.isfinite()).all():
            place = "the drafter's output or loss" if finite[0] else "the LM loss"
            self._add(layers + 1, place, self._rows(self._inputs, None))
            named["accumulator"].losses.zero_()

    def _check(self, order: float, place: str, inputs: MicroBatch, values: Tensor) -> None:
        if (is_bad := ~values.isfinite().all(-1).cpu()).any():
            self._add(order, place, self._rows(inputs, is_bad))

    def _add(self, order: float, place: str, rows: list[str]) -> None:
        self._found.append(Finding(order, place, dist.get_rank(), socket.gethostname(), rows))

    def _rows(self, inputs: MicroBatch, is_bad: Tensor | None) -> list[str]:
        """Names the documents of the tokens that are marked in this rank's [seq, batch] states, or all of them."""
        run, samples = self._trainer.run, self._error.samples
        marked = torch.ones(run.sizes.micro_batch, run.config.data.seq_length, dtype=torch.bool)
        if is_bad is not None:
            whole = marked.view(is_bad.shape[1], -1).zero_()
            whole.split(len(is_bad), dim=1)[inputs.share].copy_(is_bad.T)
        named = []
        for position, tokens in enumerate(marked, start=inputs.first_sample):
            rows = [] if self._error.in_validation and position >= len(samples) else samples.rows_at(position)
            *documents, padding = tokens.split(
                [*(size for _, size in rows), len(tokens) - sum(size for _, size in rows)]
            )
            hit = [row for (row, _), held in zip(rows, documents, strict=True) if held.any()]
            named += hit or ["the padding"] * bool(padding.any() and is_bad is not None)
        return named
