"""Plain decoding beside transformers', the time of a token as the context grows, and what drafts gain."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.shapes import BENCHMARK
from benchmarks.small_target import decoded, small_target
from harness.commands import into
from harness.decoding import make_job
from harness.ranks import on_one_rank
from harness.scenarios import CPU
from harness.tiny import random_tensors, write_checkpoint

PROMPT, NEW, TURNS = 64, 32, 3


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _engine(folder: Path, new_tokens: int) -> Any:
    from mcore_qwen35.trainer.decoding.passes import start_engine

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    settings = {"drafter": "none", "max_new_tokens": new_tokens}
    return start_engine(make_job({"model": {"path": str(folder), "dtype": "float32"}, "generate": settings}), CPU)


def _requests(batch: int, length: int) -> list[Any]:
    from mcore_qwen35.trainer.decoding.scheduler import Request

    prompts = np.random.default_rng(0).integers(BENCHMARK["vocab_size"], size=(batch, length), dtype=np.int32)
    return [Request(index, 0, prompt) for index, prompt in enumerate(prompts)]


def beside_transformers(folder: Path) -> list[str]:
    """Both in one process, in turns, so they share its threads and allocator."""
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    engine, lines = _engine(folder, NEW), []
    load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.float32)
    theirs = {name: load(experts_implementation=name) for name in ("eager", "grouped_mm")}
    for batch in (1, 16):
        requests = _requests(batch, PROMPT)
        ids = torch.tensor(np.stack([request.prompt for request in requests])).long()
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW, "eos_token_id": None}
        sides = {f"transformers, {name}": partial(model.generate, ids, **options) for name, model in theirs.items()}
        sides["ours"] = partial(engine.decode, requests, 0, ())
        turns = [{name: batch * NEW / _seconds(side) for name, side in sides.items()} for _ in range(1 + TURNS)][1:]
        speeds = {name: [turn[name] for turn in turns] for name in sides}
        best = max(statistics.median(values) for name, values in speeds.items() if name != "ours")
        for name, values in speeds.items():
            speed = statistics.median(values)
            lines.append(
                f"batch {batch:<3}{name:26}{speed:7.0f} ({min(values):.0f}-{max(values):.0f}){speed / best:7.2f}"
            )
    return lines


def by_context(folder: Path) -> list[str]:
    from mcore_qwen35.trainer.decoding.target import TargetStage

    engine, verify, lines, ends = _engine(folder, 100), TargetStage.verify, [], []
    TargetStage.verify = lambda *arguments: ends.append(time.perf_counter()) or verify(*arguments)
    for length in (128, 1280, 12800):
        engine.decode(_requests(1, length), 0, ())
        lines.append(f"context {length:<7}{np.median(np.diff(ends[-100:])) * 1e3:6.2f} ms a token")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/drafters"), help="of benchmarks.acceptance")
    folder = parser.parse_args().folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        for title, layers, measure in (
            (f"Tokens/s, range and ratio: {PROMPT} tokens in and {NEW} out", {}, beside_transformers),
            ("With GDN layers alone", {"layer_types": ["linear_attention"] * 8}, by_context),
        ):
            config = BENCHMARK | layers
            model = write_checkpoint(Path(scratch) / measure.__name__, config, random_tensors(config))
            print(title, *on_one_rank(measure, model), sep="\n", flush=True)
        print("Three greedy drafts on the small target, on one core")
        for batch in (1, 16):
            keys = {"generate": {"batch_size": batch, "limit": 16 * min(batch, 4), "output_dir": scratch}}
            found = decoded(small_target(folder), into(folder / "kl-0.01-1"), keys, name="eval")
            speed, plain = found["tokens_per_second"], found["plain_tokens_per_second"]
            gain = f"{speed:.0f} tokens/s against {plain:.0f}, {speed / plain:.2f} times"
            print(f"batch {batch:<3}acceptance length {found['acceptance_length']:.2f}: {gain}")


if __name__ == "__main__":
    main()
