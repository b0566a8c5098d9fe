"""`capture` beside a forward pass of the resident model, and an epoch from its store beside an online epoch.

The model is the demo's, with 24 layers. Times are the CPU seconds of all of a process's threads, so reading and writing
count in full even where they overlap the compute.
"""

import json
import os
import random
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.peak import peak_growth
from harness.commands import command, into
from harness.ranks import on_one_rank
from harness.scenarios import merged, start_trainer
from harness.tiny import write_rows

DEMO = Path(__file__).parent.parent / "examples" / "demo" / "prepare.py"
SEQ = 256
SEQUENCES = 256
CAPTURED_AT_ONCE = 16  # sequences, as `capture` chooses at this length


def write_run(folder: Path, sequences: int, **changes: int) -> dict[str, Any]:
    """Writes a model with random weights and its rows, and returns a run that trains its head for an epoch."""
    folder.mkdir()
    config = runpy.run_path(str(DEMO))["MODEL"] | changes
    (folder / "config.json").write_text(json.dumps(config))
    start = {"model": {"path": str(folder), "init": "random", "dtype": "float32"}, "train": {"train_iters": 0}}
    command("train", start, into(folder / "start", export=True)).succeeded()
    generator = random.Random(0)
    rows = [{"input_ids": generator.choices(range(config["vocab_size"]), k=SEQ)} for _ in range(sequences)]
    return {
        "model": {"path": str(folder / "start" / "hf"), "dtype": "float32"},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows)), "seq_length": SEQ},
        "train": {"trainable": "mtp", "epochs": 1, "micro_batch_size": CAPTURED_AT_ONCE, "check_kernels": False},
    }


def _command(name: str, document: dict[str, Any], folder: Path) -> tuple[float, int]:
    """On a rank: the CPU seconds of a whole command but for its imports, and the growth of its resident memory."""
    from mcore_qwen35.cli.main import run_command

    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    path = folder.with_suffix(".yaml")
    path.write_text(yaml.safe_dump(merged(document, into(folder))))
    seconds = []

    def run() -> None:
        started = time.process_time()
        assert run_command([name, str(path)]) == 0
        seconds.append(time.process_time() - started)

    growth = peak_growth(run)
    return seconds[0], growth


def _resident_forward(document: dict[str, Any]) -> float:
    """On a rank: the CPU seconds of the trunk's forward passes alone, with its weights and inputs already in memory."""
    torch.set_num_threads(1)
    trainer, data = start_trainer(document)
    (stage,) = trainer.stages
    stage.eval()
    firsts = range(0, len(data.train), trainer.run.sizes.global_batch)
    microbatches = [inputs for first in firsts for inputs in trainer.pipeline.inputs(data.train, first, repeat=True)]
    started = time.process_time()
    with torch.no_grad():
        for inputs in microbatches:
            stage.run_layers(stage.preprocess(inputs), inputs)
    return time.process_time() - started


def speed(folder: Path) -> None:
    online = write_run(folder / "model", SEQUENCES, num_hidden_layers=24)
    stored = merged(online, {"data": {"hidden_states": str(folder / "store")}})
    forward = on_one_rank(_resident_forward, merged(online, into(folder / "forward")))
    capture, _ = on_one_rank(_command, "capture", stored, folder / "capture")
    print(
        f"{SEQUENCES * SEQ:,} tokens. Forward pass {forward:.1f} s, capture {capture:.1f} s: {capture / forward:.2f}x"
    )
    online_epoch, _ = on_one_rank(_command, "train", online, folder / "online")
    stored_epoch, _ = on_one_rank(_command, "train", stored, folder / "stored")
    print(
        f"An epoch online {online_epoch:.1f} s, from the store {stored_epoch:.1f} s: {online_epoch / stored_epoch:.1f}x"
    )


def memory(folder: Path) -> None:
    """With 64 experts, the weights outweigh the rest of the process."""
    for layers in (24, 48):
        run = write_run(folder / f"model-{layers}", sequences=4, num_hidden_layers=layers, num_experts=64)
        weights = sum(path.stat().st_size for path in Path(run["model"]["path"]).glob("*.safetensors"))
        stored = merged(run, {"data": {"hidden_states": str(folder / f"store-{layers}")}})
        _, growth = on_one_rank(_command, "capture", stored, folder / f"capture-{layers}")
        print(f"{layers} layers, {weights / 2**20:.0f} MiB of weights: capture adds {growth / 2**20:.0f} MiB")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        speed(Path(scratch))
        memory(Path(scratch))


if __name__ == "__main__":
    main()
