"""Runs the command line on forked ranks, as torchrun would, without paying for the imports each time."""

import contextlib
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import yaml

from harness.ranks import started_ranks, wait_for
from harness.scenarios import make_run, merged
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.sources.checkpoints import newest_checkpoint


@dataclass
class Result:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def assert_refused(self, *words, status=2):
        """One message, however many ranks, and no traceback."""
        assert self.status == status, self.err
        assert self.err.count("error:") == 1 and "Traceback" not in self.err, self.err
        assert all(word in self.err for word in words), self.err


def _run(folder, words, prepare, alone):
    from mcore_qwen35.cli.main import run_command

    if alone:
        del os.environ["RANK"]
    for name, number in (("out", 1), ("err", 2)):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), number)
    if prepare:
        prepare()
    status = run_command(words)
    sys.stdout.flush()
    os._exit(status)


@contextlib.contextmanager
def started_command(name, *documents, arguments=(), ranks=None, prepare=None, timeout=180):
    """Yields the processes, and a function that waits for their result."""
    document = merged(*documents)
    count = ranks or (make_run(document).sizes.world if name == "train" else 1)
    alone = name != "train" and count == 1
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "run.yaml").write_text(yaml.safe_dump(document))
        for stream in ("out", "err"):
            (folder / stream).touch()
        words = [name, str(folder / "run.yaml"), *map(str, arguments)]
        with started_ranks(count, _run, folder, words, prepare, alone) as processes:
            yield (
                processes,
                lambda: Result(
                    wait_for(processes, timeout), (folder / "out").read_text(), (folder / "err").read_text()
                ),
            )


def command(name, *documents, **options):
    with started_command(name, *documents, **options) as (_, result):
        return result()


def in_folder(folder, *words):
    """Runs the words on one rank, with `folder` as the working directory."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for stream in ("out", "err"):
            (scratch / stream).touch()
        with started_ranks(1, _run, scratch, list(map(str, words)), partial(os.chdir, folder), True) as processes:
            return Result(wait_for(processes), (scratch / "out").read_text(), (scratch / "err").read_text())


def into(folder, **output):
    return {"output": {"dir": str(folder), **output}}


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def read_checkpoint(output_dir):
    """Every tensor of the newest checkpoint, whole: weights and optimizer state."""
    with contextlib.closing(CheckpointTensors(newest_checkpoint(output_dir).folder)) as stored:
        tensors = {
            key: torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]))
            for key, entry in stored.index.items()
        }
        for key, tensor in tensors.items():
            stored.read_into(key, Box.whole(tensor.shape), tensor)
    return tensors


def read_safetensors(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def assert_identical(actual, expected):
    assert {name: (t.dtype, t.shape) for name, t in actual.items()} == {
        name: (t.dtype, t.shape) for name, t in expected.items()
    }
    raw = lambda tensor: tensor.contiguous().view(-1).view(torch.uint8)  # noqa: E731
    assert not [name for name in expected if not torch.equal(raw(actual[name]), raw(expected[name]))]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_trained(folder):
    return lambda: (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size


def read_failure(folder):
    return json.loads((folder / "failure.json").read_text())
