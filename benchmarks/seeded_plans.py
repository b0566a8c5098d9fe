"""Plans seeded jobs from a model, GPUs, a length and a batch alone, and rehearses each winner's fullest rank."""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from harness.processes import run_process

# Each model, with the numbers of H100s that are worth trying for training all of it.
_GPUS = {
    "qwen3.5-0.8b": (1, 2, 8),
    "qwen3.5-27b": (16, 32),
    "qwen3.5-35b-a3b": (16, 32),
    "qwen3.5-122b-a10b": (64, 128),
    "qwen3.5-397b-a17b": (128, 256),
}
_DEVICES = ("h100", "h200", "b200", "gb200")
_LENGTHS = (4096, 8192, 32768)
_MODES = ("all", "all", "lora", "mtp")


def seeded_jobs(count: int) -> Iterator[dict[str, Any]]:
    generator = random.Random(0)
    for number in range(count):
        model = list(_GPUS)[number % len(_GPUS)]
        device = _DEVICES[number % len(_DEVICES)]
        mode = generator.choice(_MODES)
        gpus = generator.choice(_GPUS[model])
        if device != "h100":
            gpus = max(1, gpus // 2)
        if mode != "all":
            gpus = max(1, gpus // 4)
        yield {
            "model": {"path": model},
            "cluster": {"device": device, "world_size": gpus},
            "data": {"seq_length": generator.choice(_LENGTHS)},
            "train": {"trainable": mode, "global_batch_size": gpus * generator.choice((2, 4, 8))},
        }


def _command(name: str, document: dict[str, Any], *options: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.yaml"
        path.write_text(yaml.safe_dump(document))
        output, _ = run_process("-m", "mcore_qwen35", name, path, "--json", *options)
    return dict(json.loads(output))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, default=range(20), help="of the jobs to run; default: 0 to 19")
    numbers = parser.parse_args().numbers
    jobs = list(seeded_jobs(max(numbers) + 1))
    print("| Job | Model | GPUs | Length | Trains | `plan`, GiB | Rehearsed | Error | Limit |\n" + "|---" * 9 + "|")
    failures = 0
    for number in numbers:
        job = jobs[number]
        plan = _command("plan", job)
        planned = [rank["memory_bytes"] for rank in plan["ranks"]]
        fullest = planned.index(max(planned))
        options = ("--rehearse", "--pipeline-ranks", str(fullest), "cluster.memory_limit_gib=10000")
        rehearsed = _command("check", plan["config"], *options)["ranks"][fullest]["peak_bytes"]
        limit = plan["memory_limit_bytes"]
        error = planned[fullest] / rehearsed - 1
        failures += rehearsed > limit or abs(error) > 0.05
        print(
            f"| {number} | {job['model']['path']} | {job['cluster']['world_size']} {job['cluster']['device']} "
            f"| {job['data']['seq_length']} | {job['train']['trainable']} | {planned[fullest] / 2**30:.1f} "
            f"| {rehearsed / 2**30:.1f} | {error:+.1%} | {limit / 2**30:.1f} |",
            flush=True,
        )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
