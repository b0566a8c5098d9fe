"""Runs whole optimizer steps of one side, in processes of its own, on rows and weights that all sides share."""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness.processes import run_process
from harness.scenarios import merged
from harness.tiny import write_rows
from mcore_qwen35.trainer.runtime.launch import run_local_ranks

MTP_FACTOR = 0.1


@dataclass(frozen=True)
class Timing:
    tokens_per_second: list[float]  # of each step after two that warm up
    peak_bytes: int  # of the first rank: on its GPU, else resident
    resting_bytes: int  # between steps: imports, weights, gradients and the optimizer's state


def train(folder: Path, document: dict[str, Any], **environment: str) -> tuple[list[dict[str, Any]], int]:
    """Our `train` command, into `folder`: its metrics and peak memory."""
    folder.mkdir(parents=True)
    (folder / "run.yaml").write_text(yaml.safe_dump(merged(document, {"output": {"dir": str(folder)}})))
    _, peak = run_process("-m", "mcore_qwen35", "train", folder / "run.yaml", **environment)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()], peak


def prepare(
    folder: Path, config: dict[str, Any], seq: int, batch: int, steps: int, dtype: str, chat: bool = False
) -> dict[str, Any]:
    """Writes random weights and rows, and returns the run that all sides make."""
    (folder / "config.json").write_text(json.dumps(config))
    start = {
        "model": {"path": str(folder), "init": "random", "dtype": dtype},
        "train": {"train_iters": 0},
        "output": {"export": True},
    }
    train(folder / "start", start)
    generator, rows = random.Random(0), []
    for _ in range(batch * (1 + steps)):
        for length in (seq * 3 // 4, seq // 4) if chat else (seq,):
            ids = generator.choices(range(config["vocab_size"]), k=length)
            # In a conversation, the last 64 of each 512 tokens are a reply.
            labels = [-100 if chat and at % 512 < 448 else token for at, token in enumerate(ids)]
            rows.append({"input_ids": ids, "labels": labels})
    path = str(write_rows(folder / "rows.jsonl", rows))
    return {
        "model": {"path": str(folder / "start" / "hf"), "dtype": dtype},
        "data": {"train": path, "seq_length": seq, "shuffle": False, "packing": chat},
        "mtp": {"loss_scaling_factor": MTP_FACTOR},
        "train": {"train_iters": 1 + steps, "global_batch_size": batch},
        "megatron": {"moe_aux_loss_coeff": 0},
        "output": {"dir": str(folder / "out")},
    }


def measure(side: str, document: dict[str, Any], ranks: int = 1) -> Timing:
    """`side` is one of `steps.SIDES`. Several ranks are data-parallel, and share the cores."""
    with tempfile.TemporaryDirectory() as scratch:
        result, run = Path(scratch) / "timing.json", json.dumps(merged(document, {"cluster": {"world_size": ranks}}))
        if run_local_ranks(["-m", "benchmarks.steps", side, run, str(result)], ranks):
            raise RuntimeError(f"{side} failed")
        return Timing(**json.loads(result.read_text()))
