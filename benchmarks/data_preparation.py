"""How full packed conversations are, and how preparing them grows with the data.

python -m benchmarks.data_preparation GSM8K.jsonl TOKENIZER [--chat-template FILE]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mcore_qwen35.config.loading import validate_config
from mcore_qwen35.config.run import resolve_run
from mcore_qwen35.data.datasets import open_datasets

SEQ_LENGTH = 4096


def _open(arguments: argparse.Namespace, rows: Path, cache: str, shuffle: bool = True) -> Any:
    data = {"train": rows, "seq_length": SEQ_LENGTH, "shuffle": shuffle, "chat_template": arguments.chat_template}
    document = {
        "model": {"path": "qwen3.5-0.8b", "tokenizer": arguments.tokenizer},
        "data": data | {"cache_dir": cache},
    }
    return open_datasets(resolve_run(validate_config(document))).train


def fill(arguments: argparse.Namespace, shuffle: bool) -> float:
    with tempfile.TemporaryDirectory() as cache:
        packs = _open(arguments, arguments.rows, cache, shuffle)
        return sum(map(sum, packs.batch(range(len(packs))).lengths)) / (len(packs) * SEQ_LENGTH)


def prepare(arguments: argparse.Namespace, copies: int) -> tuple[int, float, float, int]:
    """Tokens, wall and CPU seconds, and the process's peak resident bytes. A first row pays for the imports."""
    text = arguments.rows.read_text().strip() + "\n"
    with tempfile.TemporaryDirectory() as folder:
        (first := Path(folder, "first.jsonl")).write_text(text.partition("\n")[0])
        _open(arguments, first, folder)
        with (rows := Path(folder, "rows.jsonl")).open("w") as file:
            file.writelines(text for _ in range(copies))
        wall, cpu = time.perf_counter(), time.process_time()
        tokens = _open(arguments, rows, folder).size
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return tokens, time.perf_counter() - wall, time.process_time() - cpu, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--chat-template")
    parser.add_argument("--copies", type=int, default=4, help="of the rows, in the smaller file")
    arguments = parser.parse_args()
    results = []
    for copies in (arguments.copies, 10 * arguments.copies):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            results.append(fresh.submit(prepare, arguments, copies).result())
        tokens, wall, cpu, peak = results[-1]
        print(f"{copies} copies, {tokens:,} tokens: {wall:.1f} s, {cpu:.1f} CPU-s, peak {peak / 1e6:,.0f} MB")
    _, wall, cpu, memory = (large / small for small, large in zip(*results, strict=True))
    print(f"ten times the data: {wall:.1f}x the time, {cpu:.1f}x the CPU time, {memory:.2f}x the memory")
    print(f"fill at {SEQ_LENGTH}: {fill(arguments, True):.2%} shuffled, {fill(arguments, False):.2%} in file order")


if __name__ == "__main__":
    main()
