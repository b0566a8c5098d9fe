"""One rank of one side of the training benchmark: `python -m benchmarks.steps SIDE RUN_AS_JSON RESULT_FILE`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peak import peak_bytes, resting_bytes
from benchmarks.sides import MTP_FACTOR
from harness.chat import documents
from harness.scenarios import make_run
from mcore_qwen35.compat.device import start_device
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.datasets import Sequences, open_datasets

Step = Callable[[Sequences, int], object]  # over the global batch that begins at a position


def own_documents(run: Run, data: Sequences, first: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """For the sides whose GDN can't pack: this rank's tokens and labels, a document at a time, with no padding."""
    positions = range(first, first + run.sizes.global_batch)[dist.get_rank() :: run.sizes.dp]
    for document in documents(data, positions):
        yield tuple(torch.tensor([values], device=device) for values in document)


def ours(run: Run, device: torch.device) -> Step:
    from mcore_qwen35.trainer.checkpoint.start import initial_weights
    from mcore_qwen35.trainer.settings import megatron_settings
    from mcore_qwen35.trainer.step.trainer import Trainer

    trainer = Trainer(run, megatron_settings(run, device.type), initial_weights(run, 0.02, 0.02))
    return lambda data, first: trainer.step(data)


def transformers(experts: str, run: Run, device: torch.device) -> Step:
    """With fused AdamW, and logits for the supervised tokens alone."""
    from transformers import logging

    from harness.reference import Reference

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    options = {"experts_implementation": experts} if run.architecture.experts else {}
    reference = Reference(run.source.folder, getattr(torch, run.config.model.dtype), **options)
    reference.to(device)
    weights = list(reference.named_parameters().values())
    adam = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    def loss(states: Tensor, targets: Tensor) -> Tensor:
        kept = (targets != -100).nonzero()[:, 0]
        return F.cross_entropy(reference.model.lm_head(states[kept]).float(), targets[kept])

    def step(data: Sequences, first: int) -> None:
        adam.zero_grad()
        for ids, labels in own_documents(run, data, first, device):
            hidden, drafted = reference.states(ids)
            total = loss(hidden[0], labels[0, 1:]) + MTP_FACTOR * loss(drafted[0], labels[0, 2:])
            (total / run.sizes.global_batch).backward()
        for summing in [dist.all_reduce(weight.grad, async_op=True) for weight in weights if run.sizes.dp > 1]:
            summing.wait()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adam.step()

    return step


def stock(run: Run, device: torch.device) -> Step:
    from benchmarks.stock import stock_step

    step = stock_step(run)
    return lambda data, first: step(list(own_documents(run, data, first, device)))


SIDES = {
    "ours": ours,
    "transformers": partial(transformers, "grouped_mm"),
    "transformers, eager experts": partial(transformers, "eager"),
    "stock Megatron": stock,
}


def main(side: str, document: dict[str, Any], result: Path) -> None:
    device, run = start_device(), make_run(document)  # every side gets our settings of the allocator
    from mcore_qwen35.trainer.groups import join_world

    join_world(device, timeout_minutes=10)
    data, batch, on_gpu = open_datasets(run).train, run.sizes.global_batch, device.type == "cuda"
    step, speeds = SIDES[side](run, device), []
    step(data, 0)
    resting = torch.cuda.memory_allocated() if on_gpu else resting_bytes()
    step(data, 0)  # measuring that gave the free pages back, and this step faults them in again
    for number in range(1, run.train_iters):
        dist.barrier()
        started = time.perf_counter()
        step(data, number * batch)
        torch.cuda.synchronize()
        speeds.append(batch * run.config.data.seq_length / (time.perf_counter() - started))
    if dist.get_rank() == 0:
        peak = torch.cuda.max_memory_allocated() if on_gpu else peak_bytes()
        result.write_text(json.dumps({"tokens_per_second": speeds, "peak_bytes": peak, "resting_bytes": resting}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
