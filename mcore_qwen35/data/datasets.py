"""A run's training and validation data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from mcore_qwen35.config.run import Run
from mcore_qwen35.data.corpus import open_corpus
from mcore_qwen35.data.samples import Batch, Samples
from mcore_qwen35.errors import UserError


class Sequences(Protocol):
    def __len__(self) -> int:
        """Sequences in an epoch."""

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        """The sequences at these positions of the run. Past the end, the data repeats, or the rows are all padding."""


@dataclass(frozen=True)
class Datasets:
    train: Sequences | None  # a run of no iterations needs none
    valid: dict[str, Sequences]  # by source
    digest: str | None  # changes with anything but ORDER_KEYS that would put another sample at a position of `train`
    summary: list[str]  # lines for the console


def open_datasets(run: Run) -> Datasets:
    data = run.config.data
    if data.train is None and run.config.train.train_iters != 0:
        raise UserError("data.train is missing. Name a .txt or .jsonl file.")
    train, valid = (
        Samples(open_corpus(run, key, path), data.seq_length, data.packing, shuffle, run.config.train.seed)
        if path
        else None
        for key, path, shuffle in (("data.train", data.train, data.shuffle), ("data.valid", data.valid, False))
    )
    summary = [
        f"{name} data {samples.corpus.describe()}; {len(samples):,} sequences"
        for name, samples in (("Training", train), ("Validation", valid))
        if samples
    ]
    return Datasets(train, {"valid": valid} if valid else {}, train.corpus.digest if train else None, summary)


def absent_files(run: Run) -> list[str]:
    """A line for each file that the config names and this machine lacks."""
    paths = {"data.train": run.config.data.train, "data.valid": run.config.data.valid}
    return [f"{key}: {path} does not exist here." for key, path in paths.items() if path and not path.exists()]
