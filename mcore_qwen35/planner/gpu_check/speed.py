"""The case that times one rank's training beside transformers'. It fails only if ours can't run."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch

from mcore_qwen35.compat.device import start_device
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.model.architecture.presets import RELEASES
from mcore_qwen35.model.architecture.shapes import flops_per_token
from mcore_qwen35.planner.gpu_check.launcher import Launcher, WorkerError
from mcore_qwen35.planner.gpu_check.machine import Machine
from mcore_qwen35.planner.gpu_check.parity import MTP_FACTOR
from mcore_qwen35.planner.gpu_check.reference import Row, WholeModel, keep_transformers_off_the_gpu_kernels
from mcore_qwen35.planner.gpu_check.report import Findings
from mcore_qwen35.planner.gpu_check.samples import SMALL_MODEL, random_rows, write_config, write_rows
from mcore_qwen35.trainer.config.cuda_environment import set_cuda_environment
from mcore_qwen35.trainer.config.loading import validate_config
from mcore_qwen35.trainer.config.run import resolve_run
from mcore_qwen35.trainer.data.datasets import open_datasets

# Four layers of the 35B with a quarter of its experts: transformers' whole logits and its Adam fit in 64 GiB.
_ON_A_GPU: dict[str, Any] = RELEASES["Qwen3.5-35B-A3B"] | {"num_hidden_layers": 4, "num_experts": 64}
GPU_BYTES_NEEDED = 64 * 2**30
_BATCH = 8
_UNTIMED_STEPS = 2
_TIMED_STEPS = 4
_DEVIATION = 0.02  # of the random weights


def check_speed(machine: Machine, launcher: Launcher) -> Findings:
    config = _ON_A_GPU if machine.is_real_gpu else SMALL_MODEL
    seq = 4096 if machine.is_real_gpu else 128
    dtype = "bfloat16" if machine.is_real_gpu else "float32"
    folder = launcher.new_folder()
    rows = random_rows([seq] * _BATCH, config["vocab_size"])
    run = {
        "model": {"path": write_config(folder / "model", config), "init": "random", "dtype": dtype},
        "data": {"train": write_rows(folder / "rows.jsonl", rows), "seq_length": seq, "cache_dir": str(folder)},
        "train": {"global_batch_size": _BATCH},
        "output": {"dir": str(folder / "run")},
    }
    arguments = {"run": run, "model_config": config, "rows": rows}
    sides = {"ours": launcher.task("speed", arguments | {"side": "ours"})}
    flops = flops_per_token(read_architecture(config, "the timed model"), seq)
    lines = [f"one rank, {dtype}, {seq} tokens a micro-batch, our {machine.default_backend} backend"]
    try:
        sides["transformers"] = launcher.task("speed", arguments | {"side": "transformers"})
    except WorkerError as error:
        lines.append(f"{'':8}transformers could not train here: {str(error).splitlines()[-1]}")
    for side, figures in sides.items():
        figures["tokens_per_second"] = _BATCH * seq / figures["step_seconds"]
        figures["tflops"] = figures["tokens_per_second"] * flops / 1e12
        lines.append(
            f"{'':8}{side:14}{figures['tokens_per_second']:9,.0f} tokens/s{figures['tflops']:9.2f} TFLOP/s"
            f"{figures['peak_bytes'] / 2**30:7.1f} GiB"
        )
    return Findings(True, "\n".join(lines), {"sides": sides})


def run_task(side: str, run: dict[str, Any], model_config: dict[str, Any], rows: list[Row]) -> dict[str, float]:
    """On a worker: returns a side's median step and its memory, which on a CPU is what it holds at the end."""
    dtype = getattr(torch, run["model"]["dtype"])
    step = _our_step(run) if side == "ours" else _their_step(model_config, rows, dtype)
    on_gpu = torch.cuda.is_available()
    seconds = []
    for _ in range(_UNTIMED_STEPS + _TIMED_STEPS):
        started = time.perf_counter()
        step()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss
    return {"step_seconds": statistics.median(seconds[_UNTIMED_STEPS:]), "peak_bytes": peak}


def _our_step(config: dict[str, Any]) -> Callable[[], object]:
    """It leaves out `train`'s save, which would take longer than all the steps."""
    run = resolve_run(validate_config(config))
    set_cuda_environment(run.config)
    device = start_device()
    from mcore_qwen35.trainer.checkpoint.start import initial_weights
    from mcore_qwen35.trainer.groups import join_world
    from mcore_qwen35.trainer.megatron_config import attention_kernel_of
    from mcore_qwen35.trainer.settings import megatron_settings
    from mcore_qwen35.trainer.step.trainer import Trainer

    join_world(device, timeout_minutes=10)
    settings = megatron_settings(run, device.type)
    attention_kernel_of(run, settings.transformer, device)
    trainer = Trainer(run, settings, initial_weights(run, _DEVIATION, _DEVIATION))
    samples = open_datasets(run).train
    assert samples
    return partial(trainer.step, samples, prefetch=True)


def _their_step(config: dict[str, Any], rows: list[Row], dtype: torch.dtype) -> Callable[[], object]:
    """On a GPU it has its own fast kernels, and torch's fused AdamW."""
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        keep_transformers_off_the_gpu_kernels()
    with torch.device("cuda" if on_gpu else "cpu"):
        model = WholeModel(config, dtype, experts="grouped_mm")
    for weight in model.parameters():
        weight.data.normal_(std=_DEVIATION)
    adam = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        adam.zero_grad()
        for row in rows:
            lm_loss, mtp_loss = model.losses([row])
            loss = (lm_loss + MTP_FACTOR * mtp_loss) / len(rows)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()

    return step
