"""Runs a capture's slices on the hollow GPU. It reads its request on standard input, and answers on standard output."""

import contextlib
import math
import os
import pickle
import sys
from dataclasses import replace

import torch
import torch.distributed as dist

from mcore_qwen35.compat.packages import choose_backend
from mcore_qwen35.errors import RunError
from mcore_qwen35.planner.rehearsal.routing import force_routing
from mcore_qwen35.planner.rehearsal.weights import NO_WEIGHTS
from mcore_qwen35.planner.rehearsal.worker import start_hollow_gpu
from mcore_qwen35.planner.virtual_gpu.counts import MEMORY
from mcore_qwen35.trainer.hidden_states.sizes import Capture

_COMPUTED = 2  # micro-batches. The second runs while the first one's results are held.


def _peak_of_a_wave(capture: Capture, wave_tokens: int) -> tuple[str, int]:
    """Returns the backend and the peak. A few micro-batches pass through every layer, and the others only take room."""
    run = replace(capture.run, sizes=replace(capture.run.sizes, world=1))
    start_hollow_gpu(run)
    from mcore_qwen35.bridge.bridge import Bridge
    from mcore_qwen35.trainer.groups import create_groups
    from mcore_qwen35.trainer.hidden_states.slices import SlicedTrunk, packed
    from mcore_qwen35.trainer.megatron_config import attention_kernel_of, transformer_config

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    if run.architecture.experts:
        force_routing(run.architecture.experts.num_experts, expert_ranks=1)
    backend = choose_backend(run.config.model.backend, "cuda")
    config = transformer_config(run, backend, "cuda")
    attention_kernel_of(run, config, torch.device("cuda"))
    create_groups(run)
    bridge = Bridge(run.description, config)

    tokens = torch.zeros(capture.microbatch_tokens, dtype=torch.int64)
    lengths = [run.config.data.seq_length] * run.sizes.micro_batch
    wave = [packed(bridge, tokens, lengths) for _ in range(math.ceil(wave_tokens / len(tokens)))]
    shape = (len(tokens), config.hidden_size)
    waiting = [torch.empty(shape, dtype=config.params_dtype, device=bridge.device) for _ in wave[_COMPUTED:]]
    with contextlib.closing(SlicedTrunk(bridge, NO_WEIGHTS, capture.target_layers)) as trunk:
        trunk.run(wave[:_COMPUTED], keep=lambda number, name, states: None, advance=lambda tokens: None)
    del waiting
    return backend, MEMORY.peak


def main() -> None:
    capture, wave_tokens = pickle.load(sys.stdin.buffer)
    answer = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever is printed goes to standard error.
    outcome: object
    try:
        outcome = _peak_of_a_wave(capture, wave_tokens)
    except RunError as error:
        outcome = error
    os.write(answer, pickle.dumps(outcome))
    os._exit(0)


if __name__ == "__main__":
    main()
