"""A run's training and validation data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Protocol

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.config.defaults import CURRENT_DEFAULTS
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.blend import Blend
from mcore_qwen35.trainer.data.cache import cache_root, digest_of
from mcore_qwen35.trainer.data.corpus import EARLIER_READINGS, Corpus, open_corpus
from mcore_qwen35.trainer.data.gpt_samples import GPTSamples
from mcore_qwen35.trainer.data.indexed import open_indexed
from mcore_qwen35.trainer.data.readers.locations import AbsentError, Location, locate
from mcore_qwen35.trainer.data.samples import Batch, Samples
from mcore_qwen35.trainer.data.splitting import split_corpus
from mcore_qwen35.trainer.data.validation import ValidationSample


class Sequences(Protocol):
    def __len__(self) -> int:
        """Returns the sequences in an epoch."""

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        """Returns the sequences at these positions of the run.

        Past the end, the data repeats, or the rows are all padding.
        """

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        """Returns where each document of a sequence came from, and its length there."""


@dataclass(frozen=True)
class Datasets:
    train: Sequences | None  # a run of no iterations needs none
    valid: dict[str, ValidationSample]  # by source
    digest: str | None  # changes with anything but ORDER_KEYS that would put another sample at a position of `train`
    summary: list[str]  # lines for the console
    has_images: bool
    trains_on_images: bool
    corpora: tuple[Corpus, ...]  # those of `train`


Corpora = dict[str, Corpus]  # by name


def open_datasets(run: Run, resumed_digest: str | None = None) -> Datasets:
    """A run that began with an earlier release's tokens, and has the digest of those, goes on with them."""
    if resumed_digest and run.defaults < CURRENT_DEFAULTS:
        # A cache folder that runs share may hold both readings.
        for readings in permutations(EARLIER_READINGS):
            earlier = arrange(run, *open_corpora(run, readings))
            if earlier.digest == resumed_digest:
                return earlier
    return arrange(run, *open_corpora(run))


def open_corpora(run: Run, earlier_readings: Sequence[int] = (), workers: int = 1) -> tuple[Corpora, Corpora]:
    """Returns the sources of data.train and data.valid, whole. All are found before any is read."""
    data = run.config.data
    if data.train is None and run.config.train.train_iters != 0:
        raise UserError("data.train is missing. Name a file, such as a .jsonl of conversations or a .txt.")
    _check_keys(data)
    try:
        found = [[locate(f"data.{use}", source) for source in getattr(data, use) or ()] for use in ("train", "valid")]
    except AbsentError as error:
        raise UserError(f"{error}.") from None
    train, valid = (
        {
            name: open_indexed(run, location)
            if location.kind == "indexed"
            else open_corpus(run, location, earlier_readings, workers)
            for name, location in zip(_names(locations), locations, strict=True)
        }
        for locations in found
    )
    return train, valid


def arrange(run: Run, train: Corpora, valid: Corpora) -> Datasets:
    data = run.config.data
    if data.split:
        # A run that an earlier release began keeps its boundary.
        keeps_rows_whole = run.defaults == CURRENT_DEFAULTS
        parts = {name: split_corpus(corpus, data.split, keeps_rows_whole) for name, corpus in train.items()}
        train = {name: part for name, (part, _) in parts.items()}
        valid = {name: part for name, (_, part) in parts.items() if part}
    if len(valid) == 1:
        valid = {corpus.location.source.name or "valid": corpus for corpus in valid.values()}
    sources = [_samples(run, corpus, data.shuffle) for corpus in train.values()]
    held_out = {name: _samples(run, corpus, shuffle=False) for name, corpus in valid.items()}
    summary = [
        f"{use} data {samples.corpus.describe()}; {len(samples):,} sequences, "
        f"{samples.size / (len(samples) * data.seq_length):.1%} full"
        for use, listed in (("Training", sources), ("Validation", list(held_out.values())))
        for samples in listed
    ]
    sample_size = run.config.train.eval_iters * run.sizes.global_batch
    sampled = {name: ValidationSample(samples, sample_size) for name, samples in held_out.items()}
    summary += [
        f"Each validation reads {len(sample):,} of the {len(sample.whole):,} sequences of {name}: a fixed sample "
        "of all of it. train.eval_iters sets its size"
        for name, sample in sampled.items()
        if sample.stands_for > 1
    ]
    if data.valid:
        summary += [f"warning: {path} is in both data.train and data.valid" for path in _in_both(train, valid)[:3]]
    in_train, in_valid = (any(corpus.images for corpus in corpora.values()) for corpora in (train, valid))
    contents = (in_train or in_valid, in_train, tuple(train.values()))
    if len(sources) < 2:
        only = sources[0] if sources else None
        return Datasets(only, sampled, only.corpus.digest if only else None, summary, *contents)
    blend = Blend(sources, [source.corpus.location.source.weight or source.size for source in sources])
    total = sum(source.size for source in sources)
    shares = (
        f"{name} {float(share):.1%} (read {float(share) * total / source.size:.2f} times)"
        for name, share, source in zip(train, blend.shares, sources, strict=True)
    )
    summary.insert(len(sources), f"An epoch of the blend has {len(blend):,} sequences. Its tokens: {', '.join(shares)}")
    digest = digest_of(
        [(source.corpus.digest, str(share)) for source, share in zip(sources, blend.shares, strict=True)]
    )
    return Datasets(blend, sampled, digest, summary, *contents)


def _in_both(train: Corpora, valid: Corpora) -> list[Path]:
    trained, held_out = (
        {
            path.resolve()
            for corpus in corpora.values()
            if corpus.location.kind != "dataset"
            for path in corpus.location.files
        }
        for corpora in (train, valid)
    )
    return sorted(trained & held_out)


def _samples(run: Run, corpus: Corpus, shuffle: bool) -> Samples | GPTSamples:
    """GPTDataset always shuffles and packs, gives only whole sequences, and can't take a part of a document."""
    data, seed = run.config.data, run.config.train.seed
    suits_megatron = corpus.location.kind == "indexed" and corpus.size >= data.seq_length and len(corpus.bounds) > 2
    if suits_megatron and shuffle and data.packing:
        return GPTSamples(corpus, data.seq_length, seed, cache_root(run))
    return Samples(corpus, data.seq_length, data.packing, shuffle, seed)


def _check_keys(data: DataSection) -> None:
    if data.split and data.valid:
        raise UserError("data.split and data.valid both say what to validate on. Keep one.")
    if len({source.weight is None for source in data.train or ()}) > 1:
        raise UserError("data.train: give every source a `weight`, or none.")
    if any(source.weight for source in data.valid or ()):
        raise UserError("data.valid: each source has a loss of its own, so it takes no `weight`.")
    for key, sources in (("data.train", data.train), ("data.valid", data.valid)):
        names = [source.name for source in sources or () if source.name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{key}: two sources have the name {twice[0]}.")


def _names(locations: list[Location]) -> list[str]:
    """Its `name`, else its file's stem, or its folder for a glob. Any that clash get their place in the list."""
    names = []
    for location in locations:
        plain = [part for part in Path(location.source.path).parts if not set(part) & set("*?[")]
        names.append(location.source.name or (plain or ["source"])[-1].partition(".")[0] or "source")
    return [
        name if location.source.name or names.count(name) == 1 else f"{name}.{place}"
        for place, (name, location) in enumerate(zip(names, locations, strict=True))
    ]


def absent_files(run: Run) -> list[str]:
    """Returns a line for each file that the config names and this machine lacks.

    A mistake among the keys is an error.
    """
    data, lines = run.config.data, []
    _check_keys(data)
    for use in ("train", "valid"):
        for source in getattr(data, use) or ():
            try:
                locate(f"data.{use}", source)
            except AbsentError as error:
                lines.append(f"{error} here.")
    if data.chat_template and not data.chat_template.exists():
        lines.append(f"data.chat_template: {data.chat_template} does not exist here.")
    return lines
