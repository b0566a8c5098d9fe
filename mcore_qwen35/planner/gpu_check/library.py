"""The case that takes one step with `Bridge`, in a loop of stock Megatron parts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from mcore_qwen35.compat.device import start_device
from mcore_qwen35.model.kernel_check.comparison import relative_error
from mcore_qwen35.planner.gpu_check.launcher import Launcher
from mcore_qwen35.planner.gpu_check.parity import ADAM_EPS
from mcore_qwen35.planner.gpu_check.reference import IGNORE, Row
from mcore_qwen35.planner.gpu_check.report import Findings
from mcore_qwen35.planner.gpu_check.samples import Samples

_LIMIT = 1e-3  # A step is the difference of two weights, which fp32 has rounded.


def check_library(ranks: int, samples: Samples, launcher: Launcher) -> Findings:
    """Compares how each weight moves with how it does on one CPU rank."""
    before = samples.weights()

    def step_taken(pp: int, on_cpu: bool) -> dict[str, Tensor]:
        out = launcher.new_folder() / "hf"
        arguments = {"model": samples.text_run()["model"]["path"], "rows": samples.rows[:2], "pp": pp, "out": str(out)}
        launcher.task("library", arguments, ranks=pp, on_cpu=on_cpu)
        after = {}
        for path in out.glob("*.safetensors"):
            after.update(load_file(path))
        return {name: after[name] - weight for name, weight in before.items()}

    found = step_taken(ranks, on_cpu=False)
    expected = step_taken(1, on_cpu=True)
    errors = {name: relative_error(found[name], expected[name]) for name in before}
    worst = max(errors, key=errors.__getitem__)
    has_moved = all(step.any() for step in expected.values())
    summary = f"the step of {worst} differs most, by {errors[worst]:.1e} (limit {_LIMIT:.1e})"
    if not has_moved:
        summary = "some weights didn't move"
    return Findings(has_moved and errors[worst] <= _LIMIT, summary, {"error": errors[worst], "limit": _LIMIT})


def run_task(model: str, rows: list[Row], pp: int, out: str) -> None:
    """On each of `pp` ranks: takes the step, and saves the weights in `out`."""
    device = start_device()
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func

    from mcore_qwen35.bridge.bridge import Bridge
    from mcore_qwen35.trainer.groups import join_world

    join_world(device, timeout_minutes=10)
    parallel_state.initialize_model_parallel(
        pipeline_model_parallel_size=pp, virtual_pipeline_model_parallel_size=2 if pp > 1 else None
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1234)
    bridge = Bridge.from_pretrained(
        model,
        dtype=torch.float32,
        pipeline_model_parallel_layout="Ett|tt|m|L" if pp > 1 else None,
        calculate_per_token_loss=True,
        mtp_loss_scaling_factor=0.1,
    )
    chunks = bridge.get_model()
    bridge.load_weights(chunks)
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = [DistributedDataParallel(bridge.config, ddp, chunk) for chunk in chunks]
    adam = OptimizerConfig(lr=1.0, adam_eps=ADAM_EPS, weight_decay=0, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(adam, wrapped)
    seq_length = max(len(row["input_ids"]) for row in rows)
    get_forward_backward_func()(
        forward_step_func=partial(_forward_step, device, seq_length),
        data_iterator=[iter(rows) for _ in wrapped],
        model=wrapped,
        num_microbatches=len(rows),
        seq_length=seq_length,
        micro_batch_size=1,
    )
    optimizer.step()
    bridge.save_weights(chunks, out)
    torch.distributed.destroy_process_group()


def _forward_step(
    device: torch.device, seq_length: int, rows: Iterator[Row], chunk: torch.nn.Module
) -> tuple[Tensor, Any]:
    row = next(rows)
    padding = seq_length - len(row["input_ids"])
    tokens = F.pad(torch.tensor([row["input_ids"]]), (0, padding)).to(device)
    labels = F.pad(torch.tensor([row["labels"][1:]]), (0, padding + 1), value=IGNORE).to(device)
    mask = (labels != IGNORE).float()

    def loss_of(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        return (losses * mask).sum(), mask.sum().int(), {}

    return chunk(tokens, None, None, labels=labels, loss_mask=mask), loss_of
