"""Training on this machine's CPU cores: ours, transformers with its MtpModel, and Megatron's stock local modules."""

import argparse
import os
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

import torch

from benchmarks.shapes import BENCHMARK, DENSE_TIED, LONG_CHAT
from benchmarks.sides import Timing, measure, prepare
from harness.scenarios import merged
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.model.architecture.shapes import flops_per_token, projection_flops

# The model, the sequence length, and whether the rows are packed conversations.
SHAPES = {"moe": (BENCHMARK, 1024, False), "dense": (DENSE_TIED, 1024, False), "chat": (LONG_CHAT, 4096, True)}


def gemm_rate() -> float:
    """FLOP/s in fp32 on all cores: the best of several large products."""
    square = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=8))


def needed_flops(config: dict[str, Any], seq: int, chat: bool) -> float:
    """For a token. A conversation's attention stays in its document, and only its replies need logits."""
    model = read_architecture(config, "the benchmark")
    if not chat:
        return flops_per_token(model, seq)
    return flops_per_token(model, seq * 5 // 8) - 6 * projection_flops(model) * 7 / 8


def compare(name: str, arguments: argparse.Namespace) -> None:
    config, seq, chat = SHAPES[name]
    cores = len(os.sched_getaffinity(0))
    arrangements = {
        side: [(side, 1), (side, cores)]
        + [(f"{side}, eager experts", 1)] * (side == "transformers" and name != "dense")
        for side in ("transformers", "stock Megatron", "ours")
    }
    turns: dict[tuple[str, int], list[Timing]] = {}

    def speeds(arrangement: tuple[str, int]) -> list[float]:
        return [speed for turn in turns[arrangement] for speed in turn.tokens_per_second]

    def best(side: str) -> tuple[str, int]:
        return max(arrangements[side], key=lambda arrangement: statistics.median(speeds(arrangement)))

    with tempfile.TemporaryDirectory() as scratch:
        run = prepare(Path(scratch), config, seq, arguments.batch or cores, arguments.steps, "float32", chat)
        rates = [gemm_rate()]
        for side, ranks in (arrangement for listed in arrangements.values() for arrangement in listed):
            turns[side, ranks] = [measure(side, run, ranks)]
        for side, ranks in [best(side) for side in arrangements] * (arguments.rounds - 1):
            turns[side, ranks].append(measure(side, run, ranks))
        if name == "moe":
            turns["ours, head only", cores] = [measure("ours", merged(run, {"train": {"trainable": "mtp"}}), cores)]
        rates.append(gemm_rate())

    flops, theirs = needed_flops(config, seq, chat), statistics.median(speeds(best("transformers")))
    print(f"\n{name}: {flops * seq / 1e9:.0f} GFLOP a sequence; {cores} cores at {max(rates) / 1e9:.0f} GFLOP/s")
    print(f"{'':28}{'ranks':>6}{'tokens/s':>9}{'range':>12}{'ratio':>7}{'of GEMM':>9}{'peak MB':>9}{'above rest':>11}")
    for (side, ranks), held in turns.items():
        values = speeds((side, ranks))
        speed, spread = statistics.median(values), f"{min(values):.0f}-{max(values):.0f}"
        share = "" if "head only" in side else f"{speed * flops / max(rates):.0%}"
        peak, above = max((turn.peak_bytes / 1e6, (turn.peak_bytes - turn.resting_bytes) / 1e6) for turn in held)
        print(f"{side:28}{ranks:6}{speed:9.0f}{spread:>12}{speed / theirs:7.2f}{share:>9}{peak:9.0f}{above:11.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="after the first, only each side's best arrangement runs")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a turn")
    parser.add_argument("--batch", type=int, help="sequences in a step; default: one for each core")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in arguments.shape or SHAPES:
        compare(name, arguments)


if __name__ == "__main__":
    main()
