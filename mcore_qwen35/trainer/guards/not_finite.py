"""Finds where a NaN or an infinity arose, by running the batch again with a check after each layer.

Megatron's rerun state machine tells whether a result recurs, and not where it comes from.
"""

import contextlib
import math
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mcore_qwen35.errors import RunError
from mcore_qwen35.layout.placement import HIDDEN, mtp_hiddens
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.trainer.groups import gathered
from mcore_qwen35.trainer.step.trainer import NotFiniteError, Trainer

_SHOWN_ROWS = 20


class Finding(NamedTuple):
    order: float  # when a pass reaches this place. The least is the cause, and the others follow from it.
    place: str
    rank: int
    host: str
    rows: list[str]  # of the data, where they can be told


def explain(trainer: Trainer, error: NotFiniteError, group: dist.ProcessGroup) -> RunError:
    """Returns an error that names the place, the rank and the rows. All ranks call it, and can't train afterwards."""
    probe = _Probe(trainer, error)
    with probe.checking_outputs():
        trainer.pipeline.forward(error.samples, error.first, repeat=not error.in_validation)
    found = probe.gathered(group)
    if not found and not error.in_validation:
        with probe.checking_gradients():
            trainer.compute_gradients(error.samples)
        found = probe.gathered(group)

    when = f"{error}, so the run stops and saves nothing of it."
    if not found:
        return RunError(
            f"{when} When the batch was run again, every layer's output and gradient was finite. If the same command "
            "gets past this iteration, the fault came from the hardware. If not, gradients overflow as they are "
            f"summed: lower optimizer.lr. {_way_out(trainer, error)}"
        ).as_kind("not_finite")
    first = min(found)
    # A weight's gradient is a sum over all rows. Only the gradient that leaves a stage tells the rows apart.
    with_rows = sorted(finding for finding in found if finding.rows)
    if with_rows:
        source = with_rows[0]
        named = [row for finding in with_rows if finding.order == source.order for row in finding.rows]
        rows = list(dict.fromkeys(named))
        which = "these rows"
    else:
        source = first
        rows = probe.all_rows()
        which = "one of these rows"
    listed = "; ".join(rows[:_SHOWN_ROWS])
    if len(rows) > _SHOWN_ROWS:
        listed += f"; and {len(rows) - _SHOWN_ROWS:,} more"
    return RunError(
        f"{when} The first value that is not finite is {first.place}, on rank {source.rank} on {source.host}, for "
        f"{which}: {listed}. {_way_out(trainer, error)}"
    ).as_kind("not_finite", (source.rank, source.host))


def _way_out(trainer: Trainer, error: NotFiniteError) -> str:
    if error.in_validation:
        return "Take such rows out of data.valid, which may change at a resume."
    skipped = sorted({*trainer.run.config.train.iterations_to_skip, error.iteration})
    return (
        f"To get past it, resume with train.iterations_to_skip={','.join(map(str, skipped))}. If most rows are named, "
        "the weights have diverged: go back to an earlier checkpoint with a lower optimizer.lr."
    )


@contextlib.contextmanager
def _after_each_call(
    stage: ModelChunk, method: str, look: Callable[[ModelChunk, MicroBatch, dict[str, Tensor]], None]
) -> Iterator[None]:
    """A forward hook for a method that takes the micro-batch last, and returns the named states."""
    original = getattr(stage, method)

    def run_and_look(*arguments: Any) -> dict[str, Tensor]:
        states: dict[str, Tensor] = original(*arguments)
        look(stage, arguments[-1], states)
        return states

    setattr(stage, method, run_and_look)
    try:
        yield
    finally:
        delattr(stage, method)


class _Probe:
    """Hooks that note every place on this rank where a value is not finite."""

    def __init__(self, trainer: Trainer, error: NotFiniteError) -> None:
        self._trainer = trainer
        self._error = error
        self._num_layers = trainer.run.architecture.num_layers
        self._found: list[Finding] = []
        self._inputs: MicroBatch  # the micro-batch whose forward pass is running

    def gathered(self, group: dist.ProcessGroup) -> list[Finding]:
        """Returns all ranks' findings."""
        return [finding for of_rank in gathered(self._found, group) for finding in of_rank]

    def all_rows(self) -> list[str]:
        first = self._error.first
        positions = range(first, first + self._trainer.run.sizes.after(first).global_batch)
        rows = [row for position in positions for row, _ in self._error.samples.rows_at(position)]
        return list(dict.fromkeys(rows))

    @contextlib.contextmanager
    def checking_outputs(self) -> Iterator[None]:
        """The orders are -1 for the embedding, a layer's number and a fraction, and then the head and the losses."""
        with contextlib.ExitStack() as hooks:
            for stage in self._trainer.stages:
                hooks.enter_context(_after_each_call(stage, "preprocess", self._on_inputs))
                hooks.enter_context(_after_each_call(stage, "run_drafter", self._on_drafts))
                hooks.enter_context(stage.register_forward_hook(self._on_losses, with_kwargs=True))
                for number, layer in zip(stage.plan.layers, stage.decoder.layers, strict=True):
                    place = f"the output of decoder layer {number}"
                    check_mixer = partial(self._on_output, number + 0.1, f"{place} (attention or GDN)")
                    check_mlp = partial(self._on_output, number + 0.2, f"{place} (MLP)")
                    hooks.enter_context(layer.self_attention.register_forward_hook(check_mixer))
                    hooks.enter_context(layer.register_forward_hook(check_mlp))
            yield

    @contextlib.contextmanager
    def checking_gradients(self) -> Iterator[None]:
        """The backward pass meets the last layer first, so a layer's order is minus its number."""
        with contextlib.ExitStack() as hooks:
            for stage in self._trainer.stages:
                hooks.enter_context(_after_each_call(stage, "preprocess", self._watch_input_gradient))
            yield
        for held in self._trainer.parameters:
            if not held.parameter.requires_grad or vars(held.parameter)["main_grad"].isfinite().all():
                continue
            key = held.shards[0].key
            if key.startswith("decoder.layers."):
                layer = int(key.split(".")[2])
                self._add(-layer, f"a gradient of decoder layer {layer}", [])
            elif key.startswith(("embedding", "vision")):
                self._add(1, f"a gradient of {key}", [])
            else:  # It comes after the decoder.
                self._add(-math.inf, f"a gradient of {key}", [])

    def _watch_input_gradient(self, stage: ModelChunk, inputs: MicroBatch, states: dict[str, Tensor]) -> None:
        if states[HIDDEN].requires_grad:
            # Just after the stage's first layer. The index orders stages that have no layers.
            order = 0.5 - stage.plan.layers.start - stage.plan.index / 1e6
            place = f"the gradient that leaves stage {stage.plan.index}"
            states[HIDDEN].register_hook(partial(self._check, order, place, inputs))

    def _on_inputs(self, stage: ModelChunk, inputs: MicroBatch, states: dict[str, Tensor]) -> None:
        self._inputs = inputs
        if stage.plan.embeds_input:
            self._check(-1, "the output of the embedding or the vision tower", inputs, states[HIDDEN])

    def _on_output(self, order: float, place: str, module: Any, arguments: Any, output: Any) -> None:
        self._check(order, place, self._inputs, output[0])

    def _on_drafts(self, stage: ModelChunk, inputs: MicroBatch, states: dict[str, Tensor]) -> None:
        if stage.plan.has_mtp:
            for name in mtp_hiddens(len(inputs.drafts)):
                self._check(self._num_layers, "the output of the MTP head", inputs, states[name])

    def _on_losses(self, stage: Any, arguments: Any, named: dict[str, Any], output: Tensor) -> None:
        losses = named["accumulator"].losses
        is_finite = losses.isfinite()
        if not is_finite.all():
            place = "the drafter's output or loss" if is_finite[0] else "the LM loss"
            self._add(self._num_layers + 1, place, self._rows(self._inputs, None))
            losses.zero_()  # or every later micro-batch would be blamed too

    def _check(self, order: float, place: str, inputs: MicroBatch, values: Tensor) -> None:
        is_bad = ~values.isfinite().all(-1).cpu()
        if is_bad.any():
            self._add(order, place, self._rows(inputs, is_bad))

    def _add(self, order: float, place: str, rows: list[str]) -> None:
        self._found.append(Finding(order, place, dist.get_rank(), socket.gethostname(), rows))

    def _rows(self, inputs: MicroBatch, is_bad: Tensor | None) -> list[str]:
        """Names the documents of the tokens that are marked in this rank's [seq, batch] states, or all of them."""
        run = self._trainer.run
        samples = self._error.samples
        marked = torch.ones(run.sizes.micro_batch, run.config.data.seq_length, dtype=torch.bool)
        if is_bad is not None:
            local_seq, batch = is_bad.shape
            marked.zero_()
            shares = marked.view(batch, -1).split(local_seq, dim=1)  # one for each rank that splits the sequence
            shares[inputs.share].copy_(is_bad.T)
        named = []
        for position, tokens in enumerate(marked, start=inputs.first_sample):
            is_past_the_end = self._error.in_validation and position >= len(samples)
            rows = [] if is_past_the_end else samples.rows_at(position)
            lengths = [length for _, length in rows]
            *documents, padding = tokens.split([*lengths, len(tokens) - sum(lengths)])
            bad_rows = [row for (row, _), marks in zip(rows, documents, strict=True) if marks.any()]
            if bad_rows:
                named += bad_rows
            elif is_bad is not None and padding.any():
                named.append("the padding")
        return named
