"""What must not grow faster than it should: GDN with the sequence, memory with the iterations; and start-up times."""

import json
import os
import tempfile
import timeit
from pathlib import Path
from typing import Any

import torch

from benchmarks.peak import peak_bytes, peak_growth
from benchmarks.shapes import BENCHMARK
from harness import tiny
from harness.commands import command, into
from harness.processes import run_process
from harness.ranks import on_one_rank
from harness.scenarios import start_trainer

CONFIGS = Path(__file__).parent.parent / "configs"
ITERATIONS = 500


def gdn_layer(document: dict[str, Any], seq: int) -> tuple[float, int]:
    """Seconds and bytes of one layer's forward and backward passes."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    layer = start_trainer(document)[0].stages[0].decoder.layers[0].self_attention

    def work(length: int = seq) -> None:
        layer(torch.randn(length, 1, BENCHMARK["hidden_size"], requires_grad=True))[0].sum().backward()

    work(64)
    size = peak_growth(work)
    return min(timeit.repeat(work, number=1, repeat=3)), size


def show_memory_as_it_trains() -> None:
    from mcore_qwen35.trainer.step.trainer import Trainer

    step = Trainer.step

    def measured(trainer: Trainer, samples: Any) -> Any:
        if trainer.iteration % (ITERATIONS // 5) == ITERATIONS // 5 - 1:
            print(f"resident at {trainer.iteration + 1}: {peak_bytes() / 1e6:.1f} MB at most so far")
        return step(trainer, samples)

    Trainer.step = measured


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "config.json").write_text(json.dumps(BENCHMARK | {"num_hidden_layers": 1}))
        rows = str(tiny.write_rows(scratch / "rows.jsonl", tiny.ragged_rows(2000)))
        run = {"model": {"path": name, "init": "random", "dtype": "float32"}, "data": {"train": rows}, **into(scratch)}
        short, long = (on_one_rank(gdn_layer, run, seq) for seq in (2048, 20480))
        print(f"GDN at 2,048 and 20,480 tokens: {short[0]:.2f} and {long[0]:.2f} s ({long[0] / short[0]:.1f} times),")
        print(f"{short[1] / 1e6:.0f} and {long[1] / 1e6:.0f} MB ({long[1] / short[1]:.1f} times)")

        (scratch / "config.json").write_text(json.dumps(tiny.text_config(layers=(tiny.GDN, tiny.ATTENTION))))
        run["data"] |= {"valid": rows, "seq_length": 64}
        run["train"] = {"train_iters": ITERATIONS, "global_batch_size": 1, "save_interval": 50, "eval_interval": 50}
        lines = command("train", run, prepare=show_memory_as_it_trains, timeout=3600).succeeded().out.splitlines()
        print(*(line for line in lines if line.startswith("resident")), sep="\n")

    for title, words in {
        "--help": ["--help"],
        "a config error": ["train", CONFIGS / "397b-pp16.yaml", "train.train_itres=1"],
        **{f"plan {config.name}": ["plan", config] for config in sorted(CONFIGS.glob("*.yaml"))},
    }.items():
        start = f"from mcore_qwen35.cli.main import run_command; run_command({list(map(str, words))})"
        seconds = min(timeit.repeat(lambda start=start: run_process("-c", start), number=1, repeat=3))
        print(f"{title}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
