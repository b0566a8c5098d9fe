"""A training loop that knows nothing of us but the library's public names, and transformers' side of its steps."""

import os
import runpy
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

EXAMPLES = Path(__file__).parents[1] / "examples"


def join():
    from mcore_qwen35.compat.device import start_device
    from mcore_qwen35.trainer.groups import join_world

    os.environ["LOCAL_RANK"] = "0"
    join_world(start_device(), timeout_minutes=2)


def run_example(name, *words):
    join()
    return runpy.run_path(str(EXAMPLES / name))["main"](list(map(str, words)))


def start_megatron(tp=1, pp=1, vp=None, cp=1, ep=1, **others):
    from megatron.core import parallel_state, tensor_parallel

    join()
    parallel_state.initialize_model_parallel(
        tp, pp, vp, context_parallel_size=cp, expert_model_parallel_size=ep, **others
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)


def loaded(folder, layout=None, **fields):
    from mcore_qwen35 import Bridge

    fields = {"dtype": torch.float32, "mtp_loss_scaling_factor": 0.1} | fields
    bridge = Bridge.from_pretrained(folder, pipeline_model_parallel_layout=layout, **fields)
    chunks = bridge.get_model()
    bridge.load_weights(chunks)
    return bridge, chunks


def exported(bridge, chunks, **options):
    return {name: tensor.cpu().clone() for name, tensor in bridge.export_weights(chunks, **options)}


def gradients_of(bridge, chunks):
    """It overwrites the weights with them, to have them under Hugging Face's names."""
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.data.copy_(getattr(parameter, "main_grad", parameter.grad))
    return exported(bridge, chunks)


def own_slice(x, lengths=None):
    """This CP rank's tokens of [batch, seq], by Megatron's rule: of each document, one piece from each end."""
    from megatron.core import parallel_state

    rank, cp = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()
    pieces = [document.chunk(2 * cp, dim=1) for document in x.split(lengths or x.shape[1], dim=1)]
    own = x if cp == 1 else torch.cat([each[at] for each in pieces for at in (rank, -1 - rank)], dim=1)
    return own.to(torch.cuda.current_device())


def run_schedule(bridge, chunks, batches, forward_step, seq_length, ddp=None, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.pipeline_parallel import get_forward_backward_func

    model = ddp or [DistributedDataParallel(bridge.config, DistributedDataParallelConfig(), chunk) for chunk in chunks]
    results = get_forward_backward_func()(
        forward_step_func=lambda data, chunk: forward_step(next(data), chunk),
        data_iterator=[iter(batches) for _ in model],
        model=model,
        num_microbatches=len(batches),
        seq_length=seq_length,
        micro_batch_size=1,
        **options,
    )
    dist.barrier()
    return results


def token_losses(reference, row):
    """transformers' loss for each label of a row, which is 0 for -100: the model's, and the head's."""
    ids, labels = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])
    return [
        F.cross_entropy(logits[0, : len(labels[ahead:])], labels[ahead:], reduction="none")
        for ahead, logits in enumerate(reference.logits(ids[None]), start=1)
    ]


def gradients_from(reference, loss):
    named = reference.named_parameters()
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))
