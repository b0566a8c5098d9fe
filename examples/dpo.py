"""Direct preference optimisation of Qwen3.5 on any pipeline layout.

The MTP head learns the chosen replies meanwhile. It is detached, so only the DPO loss moves the policy.

torchrun --nproc-per-node 3 examples/dpo.py MODEL pairs.jsonl out/hf --layout 'Et*24|m|L'

Each line of pairs.jsonl has three lists of token ids: `prompt`, `chosen` and `rejected`. Each rank is one stage.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import mcore_qwen35

mcore_qwen35.setup()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("pairs", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--reference", help="default: the model as it starts")
    parser.add_argument("--layout", help="default: an even split")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    for name, default in {"pairs-per-step": 8, "beta": 0.1, "lr": 1e-6}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    return parser.parse_args(words)


def as_batch(pair: dict[str, list[int]]) -> tuple[Tensor, Tensor]:
    """Returns the tokens and shifted labels of two rows: the chosen reply, and the rejected one."""
    prompt = pair["prompt"]
    replies = (pair["chosen"], pair["rejected"])
    tokens = [torch.tensor(prompt + reply) for reply in replies]
    labels = [torch.tensor([-100] * (len(prompt) - 1) + reply + [-100]) for reply in replies]
    device = torch.cuda.current_device()
    return pad_sequence(tokens, True).to(device), pad_sequence(labels, True, -100).to(device)


def log_probabilities(losses: Tensor, non_loss_data: bool = True) -> Tensor:
    """Returns each reply's. A token whose label is -100 has a loss of 0."""
    return -losses.sum(dim=1)


def dpo_loss(beta: float, reference: Tensor, losses: Tensor) -> tuple[Tensor, float]:
    chosen, rejected = log_probabilities(losses) - reference
    loss = -F.logsigmoid(beta * (chosen - rejected))
    return loss.clone(), loss.item()


def run_pipeline(model: list[Any], pairs: Sequence[Any], loss_functions: Sequence[Any], **options: bool) -> list[Any]:
    def forward_step(data: Iterator[Any], chunk: torch.nn.Module) -> tuple[Tensor, Any]:
        pair, loss_function = next(data)
        tokens, labels = as_batch(pair)
        only_chosen = torch.stack([labels[0] != -100, torch.zeros_like(labels[1], dtype=torch.bool)])
        return chunk(tokens, None, None, labels=labels, loss_mask=only_chosen), loss_function

    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=zip(pairs, loss_functions, strict=True),
        model=model,
        num_microbatches=len(pairs),
        seq_length=0,  # The stages tell each other their shapes.
        micro_batch_size=2,
        **options,
    )


def load(path: str, args: argparse.Namespace) -> tuple[mcore_qwen35.Bridge, list[Any]]:
    bridge = mcore_qwen35.Bridge.from_pretrained(
        path,
        dtype=getattr(torch, args.dtype),
        pipeline_model_parallel_layout=args.layout,
        variable_seq_lengths=True,
    )
    chunks = bridge.get_model()
    bridge.load_weights(chunks)
    return bridge, chunks


def main(words: Sequence[str] | None = None) -> tuple[mcore_qwen35.Bridge, list[Any], list[float]]:
    args = parse(words)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(1234)

    pairs = [json.loads(line) for line in args.pairs.read_text().splitlines()]
    with torch.no_grad():  # Only the last stage gets these, and only it needs them.
        _, frozen = load(args.reference or args.model, args)
        scoring = [log_probabilities] * len(pairs)
        references = run_pipeline(frozen, pairs, scoring, forward_only=True, collect_non_loss_data=True)
        del frozen
    loss_functions = [partial(dpo_loss, args.beta, reference) for reference in references or [None] * len(pairs)]

    bridge, chunks = load(args.model, args)
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = [DistributedDataParallel(bridge.config, ddp, chunk) for chunk in chunks]
    adam = OptimizerConfig(lr=args.lr, bf16=bridge.config.bf16, params_dtype=bridge.config.params_dtype, clip_grad=0)
    optimizer = get_megatron_optimizer(adam, model)
    history = []
    for first in range(0, len(pairs), args.pairs_per_step):
        optimizer.zero_grad()
        model[0].zero_grad_buffer()
        step = slice(first, first + args.pairs_per_step)
        losses = run_pipeline(model, pairs[step], loss_functions[step])
        if losses:
            history.append(sum(losses) / len(losses))
            print(f"step {len(history)}  dpo_loss {history[-1]:.4f}")
        optimizer.step()
    bridge.save_weights(chunks, args.out)
    return bridge, chunks, history


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
