"""Our training speed beside transformers' with its MtpModel, on this machine's CPU cores."""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.shapes import BENCHMARK
from benchmarks.sides import Timing, prepare, time_ours, time_transformers
from mcore_qwen35.runtime.launch import cpu_count
from tests.support.scenarios import merged

SEQ, BATCH = 1024, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side gets")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a turn")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as scratch:
        run = prepare(Path(scratch), BENCHMARK, SEQ, BATCH, arguments.steps, "float32")
        sides: dict[str, Callable[[], Timing]] = {
            "transformers, grouped_mm experts": partial(time_transformers, run, "grouped_mm"),
            "ours, one rank": partial(time_ours, run),
            "transformers, eager experts": partial(time_transformers, run, "eager"),
            "ours, DP2": partial(time_ours, merged(run, {"cluster": {"world_size": 2}})),
            "ours, one rank, head only": partial(time_ours, merged(run, {"train": {"trainable": "mtp"}})),
        }
        rounds = [{name: side() for name, side in sides.items()} for _ in range(arguments.rounds)]
    speeds = {name: [speed for turn in rounds for speed in turn[name].tokens_per_second] for name in sides}
    best = max(statistics.median(values) for name, values in speeds.items() if name.startswith("transformers"))
    print(f"{cpu_count()} cores, fp32, {BATCH} micro-batches of {SEQ} tokens a step")
    print(f"{'':34}{'tokens/s':>9}{'range':>14}{'ratio':>7}{'peak GB':>9}")
    for name, values in speeds.items():
        speed, peak = statistics.median(values), max(turn[name].peak_bytes for turn in rounds)
        print(f"{name:34}{speed:9.0f}{f'{min(values):.0f}-{max(values):.0f}':>14}{speed / best:7.2f}{peak / 1e9:9.2f}")
    share = statistics.median(speeds["ours, one rank"]) / statistics.median(speeds["ours, one rank, head only"])
    print(f"A head-only step takes {share:.0%} of a full one.")


if __name__ == "__main__":
    main()
