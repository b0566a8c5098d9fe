"""How full packed conversations are, and how preparing them scales with the data and the cores.

python -m benchmarks.data_preparation GSM8K.jsonl TOKENIZER [--chat-template FILE]
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mcore_qwen35.trainer.config.loading import validate_config
from mcore_qwen35.trainer.config.run import resolve_run
from mcore_qwen35.trainer.data.datasets import arrange, open_corpora

SEQ_LENGTH = 4096


def _open(arguments: argparse.Namespace, rows: Path, cache: str, shuffle: bool = True, workers: int = 1) -> Any:
    data = {"train": rows, "seq_length": SEQ_LENGTH, "shuffle": shuffle, "chat_template": arguments.chat_template}
    document = {
        "model": {"path": "qwen3.5-0.8b", "tokenizer": arguments.tokenizer},
        "data": data | {"cache_dir": cache},
    }
    run = resolve_run(validate_config(document))
    return arrange(run, *open_corpora(run, workers=workers)).train


def fill(arguments: argparse.Namespace, shuffle: bool) -> float:
    with tempfile.TemporaryDirectory() as cache:
        packs = _open(arguments, arguments.rows, cache, shuffle)
        return sum(map(sum, packs.batch(range(len(packs))).lengths)) / (len(packs) * SEQ_LENGTH)


def prepare(arguments: argparse.Namespace, copies: int, workers: int) -> tuple[int, float, int]:
    """Returns the tokens, the seconds, and the largest process's peak resident bytes. A first row pays for imports."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    text = arguments.rows.read_text().strip() + "\n"
    with tempfile.TemporaryDirectory() as folder:
        (first := Path(folder, "first.jsonl")).write_text(text.partition("\n")[0])
        _open(arguments, first, folder)
        with (rows := Path(folder, "rows.jsonl")).open("w") as file:
            file.writelines(text for _ in range(copies))
        started = time.perf_counter()
        tokens = _open(arguments, rows, folder, workers=workers).size
        peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return tokens, time.perf_counter() - started, peak * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--chat-template")
    parser.add_argument("--copies", type=int, default=4, help="of the rows, in the smaller file")
    parser.add_argument("--cores", type=int, default=2)
    arguments = parser.parse_args()
    results = []
    for times, workers in ((1, arguments.cores), (10, arguments.cores), (10, 1)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            results.append(fresh.submit(prepare, arguments, times * arguments.copies, workers).result())
        tokens, seconds, peak = results[-1]
        print(f"{tokens:,} tokens, {workers} workers: {seconds:.1f} s, peak {peak / 1e6:,.0f} MB")
    small, large, alone = results
    print(f"ten times the data: {large[1] / small[1]:.1f}x the time, {large[2] / small[2]:.2f}x the memory")
    print(f"{arguments.cores} workers are {alone[1] / large[1]:.2f} times as fast as one")
    print(f"fill at {SEQ_LENGTH}: {fill(arguments, True):.2%} shuffled, {fill(arguments, False):.2%} in file order")


if __name__ == "__main__":
    main()
