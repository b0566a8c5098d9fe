"""Compiles every stage's GPU kernels at the same time, before the first step.

Triton compiles and tunes a kernel when it is first launched. In a pipeline's first step each stage would do that only
once the stage before had finished, and the last ones would wait for longer than the collectives' timeout.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.pipeline_parallel.utils import set_streams
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter

from mcore_qwen35.compat import offload
from mcore_qwen35.compat.versions import reset_router_loss_scale, take_router_losses
from mcore_qwen35.model.microbatch import MicroBatch
from mcore_qwen35.pipeline.acceptance import AcceptanceMeter
from mcore_qwen35.pipeline.chunk import ModelChunk
from mcore_qwen35.pipeline.objective import LossAccumulator
from mcore_qwen35.trainer.checkpoint.fp8_state import reset_fp8_state
from mcore_qwen35.trainer.data.datasets import Sequences
from mcore_qwen35.trainer.step.forward_backward import PipelineRunner
from mcore_qwen35.trainer.step.trainer import Trainer

# torch.compile compiles a function again, for any size, when it meets a second one, as the experts' inputs have.
_MICROBATCHES = 2


def warm_up(trainer: Trainer, samples: Sequences) -> None:
    """Runs this rank's chunks forward and backward on noise, with no transfer between stages. It leaves no trace."""
    pipeline = trainer.pipeline
    reset_router_loss_scale(pipeline.device)
    microbatches = pipeline.inputs(samples, trainer.consumed_samples, repeat=True)
    for inputs in islice(cycle(microbatches), _MICROBATCHES):
        losses = torch.zeros(1 + len(inputs.drafts), dtype=torch.float64, device=pipeline.device)
        meter = _meter_of_last_chain(inputs, pipeline)
        accumulator = LossAccumulator([1.0] * len(losses), losses, meter, in_place=True)
        for stage, chunk in zip(trainer.stages, pipeline.chunks, strict=True):
            received = None
            if stage.plan.receives:
                shape = pipeline.boundary_shape(stage.plan.receives, inputs)
                received = torch.randn(shape, dtype=stage.config.pipeline_dtype, device=losses.device).requires_grad_()
            stage.set_input_tensor([received])
            with chunk.no_sync(), offload.paused(stage.config), _meeting_before_deep_ep(stage):
                _both_passes(stage, inputs, accumulator)
        meter.settle()
    del microbatches  # before the collection below
    for chunk in pipeline.chunks:
        chunk.zero_grad_buffer()
        for router in chunk.modules():
            if isinstance(router, TopKRouter):
                router.reset_global_aux_loss_tracker()
    take_router_losses()
    reset_fp8_state(trainer)
    gc.collect()
    gc.freeze()  # What lives now lives to the end, and later collections need not look at it.


@contextmanager
def _meeting_before_deep_ep(stage: ModelChunk) -> Iterator[None]:
    """In the block, an expert group's ranks wait for each other before each dispatch and combine, in both passes.

    DeepEP gives up on a peer after 100 s, and a node that compiles can be that far behind one that has a cache.
    """
    uses_deep_ep = stage.config.moe_token_dispatcher_type == "flex"
    layers = [module for module in stage.modules() if uses_deep_ep and isinstance(module, MoELayer)]
    with ExitStack() as restore:
        for layer in layers:
            dispatcher = layer.token_dispatcher
            for name in ("token_dispatch", "token_combine"):
                all_to_all = getattr(dispatcher, name)
                setattr(dispatcher, name, partial(_after_a_barrier, dispatcher.tp_ep_group, all_to_all))
                restore.callback(delattr, dispatcher, name)
        yield


def _after_a_barrier(group: dist.ProcessGroup, all_to_all: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    dist.barrier(group, device_ids=[torch.cuda.current_device()])
    result = all_to_all(*args, **kwargs)
    tokens = result[0] if isinstance(result, tuple) else result
    if tokens.grad_fn is not None:
        tokens.grad_fn.register_prehook(lambda _: dist.barrier(group, device_ids=[torch.cuda.current_device()]))
    return result


def _meter_of_last_chain(inputs: MicroBatch, pipeline: PipelineRunner) -> AcceptanceMeter:
    """The meter has kernels of its own, and a step's stride may choose none of a micro-batch's chains."""
    last = max((int(step.origins.max()) for step in inputs.drafts if len(step.origins)), default=0)
    return AcceptanceMeter(len(inputs.drafts), pipeline.device, pipeline.sampling, stride=max(2, last))


def _both_passes(stage: ModelChunk, inputs: MicroBatch, accumulator: LossAccumulator) -> None:
    gradient_for = torch.ones_like if stage.plan.has_loss else torch.randn_like
    if stage.config.overlap_moe_expert_parallel_comm:
        set_streams(high_priority=stage.config.high_priority_a2a_comm_stream)
        plan = stage.build_schedule_plan(microbatch=inputs, accumulator=accumulator)
        with get_fp8_context(stage.config) if stage.config.fp8_recipe == "delayed" else nullcontext():
            # `run` takes a plan to run forward, and one to run backward. With no name, the gradient is freed early.
            plan.run(None, plan, gradient_for(plan.run(plan, None)))
    else:
        output = stage(microbatch=inputs, accumulator=accumulator)
        if output.requires_grad:
            output.backward(gradient_for(output))
