"""Whole optimizer steps, by us or by transformers, each in a process of its own on the same weights and rows."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tests.support.scenarios import merged
from tests.support.tiny import write_rows

WARM_UP_STEPS = 2
MTP_FACTOR = 0.1


@dataclass(frozen=True)
class Timing:
    tokens_per_second: list[float]  # of each step after the warm-up
    peak_bytes: int  # of the GPU, else the largest process's resident memory


def run_process(*words: object, **environment: str) -> tuple[str, int]:
    """A Python process's output, and the peak resident bytes of it or its largest child."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], stdout=out, stderr=err, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        out.seek(0), err.seek(0)
        if status:
            raise RuntimeError(err.read()[-3000:])
        return out.read(), usage.ru_maxrss * 1024


def train(folder: Path, document: dict[str, Any], **environment: str) -> tuple[list[dict[str, Any]], int]:
    """Our `train` command, into `folder`: its metrics and peak memory."""
    folder.mkdir(parents=True)
    (folder / "run.yaml").write_text(yaml.safe_dump(merged(document, {"output": {"dir": str(folder)}})))
    _, peak = run_process("-m", "mcore_qwen35", "train", folder / "run.yaml", **environment)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()], peak


def prepare(folder: Path, config: dict[str, Any], seq: int, batch: int, steps: int, dtype: str) -> dict[str, Any]:
    """Writes random weights and rows, and returns the run that both sides make."""
    (folder / "config.json").write_text(json.dumps(config))
    start = {
        "model": {"path": str(folder), "init": "random", "dtype": dtype},
        "train": {"train_iters": 0},
        "output": {"export": True},
    }
    train(folder / "start", start)
    generator = random.Random(0)
    rows = [
        {"input_ids": generator.choices(range(config["vocab_size"]), k=seq)}
        for _ in range(batch * (WARM_UP_STEPS + steps))
    ]
    return {
        "model": {"path": str(folder / "start" / "hf"), "dtype": dtype},
        "data": {
            "train": str(write_rows(folder / "rows.jsonl", rows)),
            "seq_length": seq,
            "shuffle": False,
            "packing": False,
        },
        "mtp": {"loss_scaling_factor": MTP_FACTOR},
        "train": {"train_iters": WARM_UP_STEPS + steps, "global_batch_size": batch},
        "megatron": {"moe_aux_loss_coeff": 0},
    }


def time_ours(document: dict[str, Any]) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        metrics, peak = train(Path(scratch) / "run", document)
    speeds = [row["tokens"] / row["step_seconds"] for row in metrics[WARM_UP_STEPS:]]
    return Timing(speeds, metrics[-1].get("peak_memory_bytes", peak))


def time_transformers(document: dict[str, Any], experts: str) -> Timing:
    output, peak = run_process("-m", "benchmarks.sides", json.dumps(document), experts)
    result = json.loads(output.splitlines()[-1])
    return Timing(result["speeds"][WARM_UP_STEPS:], result["gpu_bytes"] or peak)


def _train_with_transformers(document: dict[str, Any], experts: str) -> None:
    import torch

    from mcore_qwen35.runtime.device import tune_cpu
    from tests.support.reference import Reference

    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        tune_cpu()  # our allocator and subnormal settings help it too
    reference = Reference(
        document["model"]["path"], getattr(torch, document["model"]["dtype"]), experts_implementation=experts
    )
    reference.to("cuda" if on_gpu else "cpu")
    weights = list(reference.named_parameters().values())
    adam, batch = torch.optim.AdamW(weights, lr=1e-5, fused=True), document["train"]["global_batch_size"]
    rows, speeds = [json.loads(line) for line in Path(document["data"]["train"]).read_text().splitlines()], []
    for first in range(0, len(rows), batch):
        started = time.perf_counter()
        adam.zero_grad()
        for row in rows[first : first + batch]:
            lm_loss, mtp_loss = reference.losses([row])
            ((lm_loss + MTP_FACTOR * mtp_loss) / batch).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adam.step()
        if on_gpu:
            torch.cuda.synchronize()
        speeds.append(batch * document["data"]["seq_length"] / (time.perf_counter() - started))
    print(json.dumps({"speeds": speeds, "gpu_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0}))


if __name__ == "__main__":
    _train_with_transformers(json.loads(sys.argv[1]), sys.argv[2])
