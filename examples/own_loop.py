"""Fine-tunes Qwen3.5 and its MTP head in a loop of stock Megatron parts, and saves it for Hugging Face.

torchrun --nproc-per-node 3 examples/own_loop.py MODEL rows.jsonl out/hf --layout 'Et*24|m|L' --pp 3

Each line of rows.jsonl has `input_ids`, and perhaps `labels` with -100 for the tokens that are only context.
"""

import argparse
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import mcore_qwen35

mcore_qwen35.setup()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("rows", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layout", help="default: an even split")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    sizes = {"tp": 1, "pp": 1, "vp": 1, "cp": 1, "ep": 1, "seq-length": 1024, "microbatches": 8, "steps": 10}
    for name, default in (sizes | {"lr": 1e-5, "adam-eps": 1e-8, "router-loss": 1e-3}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    return parser.parse_args(words)


def start_megatron(args: argparse.Namespace) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(
        args.tp,
        args.pp,
        args.vp if args.vp > 1 else None,
        context_parallel_size=args.cp,
        expert_model_parallel_size=args.ep,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1234)


def batches(args: argparse.Namespace) -> Iterator[torch.Tensor]:
    """Yields this rank's [tokens and shifted labels, 1, seq / CP], padded on the right."""
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    dp_rank = parallel_state.get_data_parallel_rank()
    dp = parallel_state.get_data_parallel_world_size()
    cp_rank = parallel_state.get_context_parallel_rank()
    for row in itertools.islice(itertools.cycle(rows), dp_rank, None, dp):
        tokens = torch.tensor(row["input_ids"])
        labels = torch.tensor(row.get("labels", row["input_ids"]))[1:]
        both = [F.pad(x, (0, args.seq_length - len(x)), value=value) for x, value in ((tokens, 0), (labels, -100))]
        # Megatron gives a CP rank one piece from each end of the sequence.
        pieces = torch.stack(both)[:, None].chunk(2 * args.cp, dim=-1)
        yield torch.cat([pieces[cp_rank], pieces[-1 - cp_rank]], dim=-1).to(torch.cuda.current_device())


def loss_of(mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    total = (losses * mask).sum()
    count = mask.sum()
    return total, count.int(), torch.stack([total.detach(), count])


def forward_step(data: Iterator[torch.Tensor], chunk: torch.nn.Module) -> tuple[torch.Tensor, Any]:
    tokens, labels = next(data)
    mask = (labels != -100).float()
    return chunk(tokens, None, None, labels=labels, loss_mask=mask), partial(loss_of, mask)


def main(words: Sequence[str] | None = None) -> tuple[mcore_qwen35.Bridge, list[Any]]:
    args = parse(words)
    start_megatron(args)
    dtype = getattr(torch, args.dtype)
    bridge = mcore_qwen35.Bridge.from_pretrained(
        args.model,
        dtype=dtype,
        pipeline_model_parallel_layout=args.layout,
        calculate_per_token_loss=True,
        moe_aux_loss_coeff=args.router_loss,
        mtp_loss_scaling_factor=0.1,  # Naming it lets the head's loss train the trunk too.
    )
    chunks = bridge.get_model()
    bridge.load_weights(chunks)

    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    model = [DistributedDataParallel(bridge.config, ddp, chunk) for chunk in chunks]
    precision = {"bf16": bridge.config.bf16, "params_dtype": dtype}
    adam = OptimizerConfig(
        lr=args.lr, adam_eps=args.adam_eps, weight_decay=0, use_distributed_optimizer=True, **precision
    )
    optimizer = get_megatron_optimizer(adam, model)
    data = [batches(args) for _ in model]
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        for chunk in model:
            chunk.zero_grad_buffer()
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=model,
            num_microbatches=args.microbatches,
            seq_length=args.seq_length,
            micro_batch_size=1,
        )
        optimizer.step()
        totals = sum(results, torch.zeros(2, device=torch.cuda.current_device()))
        dist.all_reduce(totals)
        mtp_losses = bridge.take_mtp_losses(chunks)
        if dist.get_rank() == 0:
            print(f"step {step}  lm_loss {totals[0] / totals[1]:.4f}", *(f" mtp_loss {x:.4f}" for x in mtp_losses))
    bridge.save_weights(chunks, args.out)
    return bridge, chunks


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
