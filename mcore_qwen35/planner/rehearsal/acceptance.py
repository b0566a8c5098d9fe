"""Counts the acceptance meter separately, since its work in a long step can't be extrapolated from short ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mcore_qwen35.model.drafters.dflash2.selector import Selector
from mcore_qwen35.model.microbatch import DraftStep
from mcore_qwen35.model.output_layer import OutputLayer
from mcore_qwen35.pipeline.acceptance import AcceptanceMeter, training_stride
from mcore_qwen35.planner.virtual_gpu.counts import COUNTS
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.step.forward_backward import PipelineRunner


@contextmanager
def _uncounted() -> Iterator[None]:
    before = {name: counter.copy() for name, counter in vars(COUNTS).items()}
    yield
    vars(COUNTS).update(before)


class _Call(NamedTuple):
    """What `count_meter` needs of the arguments of `AcceptanceMeter.add`."""

    head: OutputLayer
    weight: Tensor
    teacher_shape: torch.Size
    teacher_dtype: torch.dtype
    selector: Selector | None


class UncountedMeter(AcceptanceMeter):
    """The meter of the short steps. Its memory is counted and its launches are not."""

    last_call: ClassVar[_Call | None] = None

    def add(
        self,
        head: OutputLayer,
        weight: Tensor,
        drafts: Sequence[DraftStep],
        rows: Sequence[Tensor],
        teacher: Tensor,
        selector: Selector | None = None,
    ) -> None:
        UncountedMeter.last_call = _Call(head, weight.detach(), teacher.shape, teacher.dtype, selector)
        with _uncounted():
            super().add(head, weight, drafts, rows, teacher, selector)

    def settle(self) -> None:
        with _uncounted():
            super().settle()


def count_meter(pipeline: PipelineRunner, samples: Sequences) -> None:
    """Runs the meter alone over the job's second global batch, if this rank has the drafter's loss."""
    if UncountedMeter.last_call is None:
        return
    head, weight, shape, dtype, selector = UncountedMeter.last_call
    run = pipeline.run
    with _uncounted():
        microbatches = pipeline.inputs(samples, run.sizes.global_batch, repeat=True)
        stride = training_stride(run.sizes.global_batch * run.config.data.seq_length)
        meter = AcceptanceMeter(len(microbatches[0].drafts), pipeline.device, pipeline.sampling, stride)
    teacher = weight.new_empty(shape, dtype=dtype)
    for inputs in microbatches:
        rows = [teacher.new_empty(len(step.targets.rows), shape[1]) for step in inputs.drafts]
        meter.add(head, weight, inputs.drafts, rows, teacher, selector)
    meter.settle()
