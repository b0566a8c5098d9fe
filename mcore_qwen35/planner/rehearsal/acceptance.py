"""Counts the acceptance meter apart, since what it does in a long step can't be extrapolated from short ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

from mcore_qwen35.model.microbatch import DraftStep
from mcore_qwen35.model.output_layer import OutputLayer
from mcore_qwen35.pipeline.acceptance import AcceptanceMeter, training_stride
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.forward_backward import Pipeline


@contextmanager
def _uncounted() -> Iterator[None]:
    before = {name: counter.copy() for name, counter in vars(COUNTS).items()}
    yield
    vars(COUNTS).update(before)


class UncountedMeter(AcceptanceMeter):
    """It stands in the short steps, where it takes its memory and notes what it is given."""

    given: ClassVar[tuple[OutputLayer, Tensor, torch.Size, torch.dtype] | None] = None

    def add(
        self, head: OutputLayer, weight: Tensor, drafts: Sequence[DraftStep], rows: Sequence[Tensor], teacher: Tensor
    ) -> None:
        UncountedMeter.given = head, weight.detach(), teacher.shape, teacher.dtype
        with _uncounted():
            super().add(head, weight, drafts, rows, teacher)

    def settle(self) -> None:
        with _uncounted():
            super().settle()


def count_meter(pipeline: Pipeline, samples: Sequences) -> None:
    """Runs the meter alone over the job's second global batch, if this rank has the drafter's loss."""
    if not UncountedMeter.given:
        return
    (head, weight, shape, dtype), run = UncountedMeter.given, pipeline.run
    with _uncounted():
        microbatches = pipeline.inputs(samples, run.sizes.global_batch, repeat=True)
        stride = training_stride(run.sizes.global_batch * run.config.data.seq_length)
        meter = AcceptanceMeter(len(microbatches[0].drafts), pipeline.device, pipeline.sampling, stride)
    teacher = weight.new_empty(shape, dtype=dtype)
    for inputs in microbatches:
        rows = [teacher.new_empty(len(step.targets.rows), shape[1]) for step in inputs.drafts]
        meter.add(head, weight, inputs.drafts, rows, teacher)
    meter.settle()
