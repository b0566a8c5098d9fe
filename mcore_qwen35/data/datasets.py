"""A run's training and validation data."""

from dataclasses import dataclass

from mcore_qwen35.config.run import Run
from mcore_qwen35.data.corpus import open_corpus
from mcore_qwen35.data.samples import Samples
from mcore_qwen35.errors import UserError


@dataclass(frozen=True)
class Datasets:
    train: Samples | None  # a run of no iterations needs none
    valid: Samples | None

    @property
    def digest(self) -> str | None:
        return self.train.corpus.digest if self.train else None


def open_datasets(run: Run) -> Datasets:
    data, train = run.config.data, run.config.train
    if data.train is None and train.train_iters:
        raise UserError("data.train is missing. Name a .txt or .jsonl file.")
    return Datasets(
        *(
            Samples(open_corpus(run, key, path), data.seq_length, data.packing, shuffle, train.seed) if path else None
            for key, path, shuffle in (("data.train", data.train, data.shuffle), ("data.valid", data.valid, False))
        )
    )
