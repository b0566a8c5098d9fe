"""A run's training and validation data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Protocol

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.blend import Blend
from mcore_qwen35.trainer.data.cache import digest_of
from mcore_qwen35.trainer.data.corpus import EARLIER_READINGS, Corpus, open_corpus
from mcore_qwen35.trainer.data.gpt_samples import GPTSamples
from mcore_qwen35.trainer.data.indexed import open_indexed
from mcore_qwen35.trainer.data.readers.locations import AbsentError, Location, locate
from mcore_qwen35.trainer.data.samples import Batch, Samples
from mcore_qwen35.trainer.data.settings import DataSettings
from mcore_qwen35.trainer.data.token_rows import IGNORE
from mcore_qwen35.trainer.data.validation import ValidationSample

_LABELS_AT_ONCE = 2**20


class Sequences(Protocol):
    """The training sequences, each found by its position in the run."""

    def __len__(self) -> int:
        """Returns the sequences in an epoch."""

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        """Returns the sequences at these positions of the run.

        Past the end of an epoch the data repeats. With `repeat=False`, those rows are all padding instead.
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
    """Returns the run's data, tokenising whatever is not cached yet.

    Args:
        run: Gives the sources, the tokenizer and the settings.
        resumed_digest: The data's digest in the checkpoint that the run resumes from. A run that began on an earlier
            release's tokens goes on with them, if their cache still exists.
    """
    if resumed_digest:
        # A cache folder that runs share may hold both readings.
        for readings in permutations(EARLIER_READINGS):
            train, valid = open_corpora(run, readings)
            earlier = arrange(run, train, valid)
            if earlier.digest == resumed_digest:
                return earlier
    train, valid = open_corpora(run)
    return arrange(run, train, valid)


def open_corpora(run: Run, earlier_readings: Sequence[int] = (), workers: int = 1) -> tuple[Corpora, Corpora]:
    """Returns the sources of data.train and of data.valid, before any split. All are located before any is read.

    Args:
        run: Gives the sources, the tokenizer and the settings.
        earlier_readings: See `open_corpus`.
        workers: How many processes tokenise.
    """
    data = run.config.data
    if data.train is None and run.config.train.train_iters != 0:
        raise UserError("data.train is missing. Name a file, such as a .jsonl of conversations or a .txt.")
    _check_keys(data)
    try:
        train = [locate("data.train", source) for source in data.train or ()]
        valid = [locate("data.valid", source) for source in data.valid or ()]
    except AbsentError as error:
        raise UserError(f"{error}.") from None

    def open_all(locations: list[Location]) -> Corpora:
        corpora = {}
        for name, location in zip(_names(locations), locations, strict=True):
            if location.kind == "indexed":
                corpora[name] = open_indexed(location, run.architecture.vocab_size, run.cache_root)
            else:
                corpora[name] = open_corpus(location, DataSettings.of(run), earlier_readings, workers)
        return corpora

    return open_all(train), open_all(valid)


def arrange(run: Run, train: Corpora, valid: Corpora) -> Datasets:
    """Splits, packs, shuffles and blends what `open_corpora` returned."""
    data = run.config.data
    seed = run.config.train.seed
    if data.split:
        # A run of the first generation of defaults keeps its boundary.
        train, valid = _split_all(train, data.split, keeps_rows_whole=run.defaults > 1)
    if len(valid) == 1:
        valid = {corpus.location.source.name or "valid": corpus for corpus in valid.values()}

    sources = {name: _samples(corpus, data, data.shuffle, seed, run.cache_root) for name, corpus in train.items()}
    summary = [f"Training data {_describe(samples)}" for samples in sources.values()]
    sequences, digest = _combine(list(sources.values()))
    if isinstance(sequences, Blend):
        summary.append(_describe_blend(sequences, list(sources)))

    held_out = {name: _samples(corpus, data, False, seed, run.cache_root) for name, corpus in valid.items()}
    summary += [f"Validation data {_describe(samples)}" for samples in held_out.values()]
    sample_size = run.config.train.eval_iters * run.sizes.global_batch
    validation = {name: ValidationSample(samples, sample_size) for name, samples in held_out.items()}
    for name, sample in validation.items():
        if sample.stands_for > 1:
            summary.append(
                f"Each validation reads {len(sample):,} of the {len(sample.whole):,} sequences of {name}: "
                "a fixed sample of all of it. train.eval_iters sets its size"
            )
    if data.valid:
        in_both = sorted(_files_of(train) & _files_of(valid))
        summary += [f"warning: {path} is in both data.train and data.valid" for path in in_both[:3]]

    trains_on_images = any(corpus.images for corpus in train.values())
    validates_on_images = any(corpus.images for corpus in valid.values())
    return Datasets(
        train=sequences,
        valid=validation,
        digest=digest,
        summary=summary,
        has_images=trains_on_images or validates_on_images,
        trains_on_images=trains_on_images,
        corpora=tuple(train.values()),
    )


def _combine(sources: list[Samples | GPTSamples]) -> tuple[Sequences | None, str | None]:
    """Returns the training sequences, and the digest that checkpoints store for them."""
    if not sources:
        return None, None
    if len(sources) == 1:
        return sources[0], sources[0].corpus.digest
    weights = [source.corpus.location.source.weight or source.size for source in sources]
    blend = Blend(sources, weights)
    parts = [(source.corpus.digest, str(share)) for source, share in zip(sources, blend.shares, strict=True)]
    return blend, digest_of(parts)


def _describe(samples: Samples | GPTSamples) -> str:
    filled = samples.size / (len(samples) * samples.seq_length)
    return f"{samples.corpus.describe()}; {len(samples):,} sequences, {filled:.1%} full"


def _describe_blend(blend: Blend, names: list[str]) -> str:
    total = sum(source.size for source in blend.sources)
    shares = []
    for name, share, source in zip(names, blend.shares, blend.sources, strict=True):
        epochs = float(share) * total / source.size
        shares.append(f"{name} {float(share):.1%} (read {epochs:.2f} times)")
    return f"An epoch of the blend has {len(blend):,} sequences. Its tokens: {', '.join(shares)}"


def _files_of(corpora: Corpora) -> set[Path]:
    """Leaves Hugging Face datasets out, since their splits share a folder."""
    files: set[Path] = set()
    for corpus in corpora.values():
        if corpus.location.kind != "dataset":
            files.update(path.resolve() for path in corpus.location.files)
    return files


def _samples(corpus: Corpus, data: DataSection, shuffle: bool, seed: int, cache_root: Path) -> Samples | GPTSamples:
    """Uses Megatron's GPTDataset where it can.

    That always shuffles and packs, gives only whole sequences, and can't take a part of a document. It also cuts the
    documents elsewhere in each epoch, so no stored hidden states could serve it.
    """
    suits_megatron = corpus.location.kind == "indexed" and corpus.size >= data.seq_length and corpus.num_documents > 1
    if suits_megatron and shuffle and data.packing and not data.hidden_states:
        return GPTSamples(corpus, data.seq_length, seed, cache_root)
    return Samples(corpus, data.seq_length, data.packing, shuffle, seed)


def _split_all(corpora: Corpora, split: str, keeps_rows_whole: bool) -> tuple[Corpora, Corpora]:
    train = {}
    valid = {}
    for name, corpus in corpora.items():
        train[name], held_out = _split(corpus, split, keeps_rows_whole)
        if held_out is not None:
            valid[name] = held_out
    return train, valid


def _split(corpus: Corpus, split: str, keeps_rows_whole: bool) -> tuple[Corpus, Corpus | None]:
    """Applies `data.split`: the first documents train, and those after them validate.

    It splits at the same documents as Megatron. A text that is one document is split by its tokens. With
    `keeps_rows_whole`, the documents of one row, such as a conversation's turns, all fall on one side.
    """
    shares = np.array([*map(float, split.split(",")), 0.0])
    by_tokens = corpus.is_text and corpus.num_documents == 1
    count = corpus.size if by_tokens else corpus.num_documents
    edges = np.cumsum(shares / shares.sum())
    train_end = round(float(edges[0]) * count)
    valid_end = round(float(edges[1]) * count)
    if keeps_rows_whole and not by_tokens:
        train_end = corpus.provenance.first_of_row(train_end)
        valid_end = corpus.provenance.first_of_row(valid_end)

    def part(start: int, end: int, use: str, notes: list[str]) -> Corpus:
        bounds = np.array([start, end]) if by_tokens else corpus.bounds[start : end + 1]
        if not _has_supervised_token(corpus, bounds[0], bounds[-1]):
            raise UserError(
                f"{corpus.location}: data.split {split} leaves nothing supervised for {use} "
                f"among its {corpus.num_documents:,} documents. Raise that share."
            )
        digest = corpus.digest if end - start == count else digest_of(corpus.digest, start, end)
        return replace(corpus, bounds=bounds, digest=digest, notes=notes, first_document=start)

    notes = [f"before data.split: {'; '.join(corpus.notes)}"] if corpus.notes else []
    train = part(0, train_end, "training", notes)
    valid = part(train_end, valid_end, "validation", []) if shares[1] else None
    return train, valid


def _has_supervised_token(corpus: Corpus, start: int, end: int) -> bool:
    """The first token doesn't count, since nothing predicts it."""
    for first in range(start + 1, end, _LABELS_AT_ONCE):
        labels = corpus.labels[first : min(first + _LABELS_AT_ONCE, end)]
        if corpus.is_text or (labels != IGNORE).any():
            return True
    return False


def _check_keys(data: DataSection) -> None:
    if data.split and data.valid:
        raise UserError("data.split and data.valid both say what to validate on. Keep one.")
    if len({source.weight is None for source in data.train or ()}) > 1:
        raise UserError("data.train: give every source a `weight`, or none.")
    if any(source.weight for source in data.valid or ()):
        raise UserError("data.valid: each source has a loss of its own, so it takes no `weight`.")
    for key, sources in (("data.train", data.train), ("data.valid", data.valid)):
        names = [source.name for source in sources or () if source.name]
        twice = [name for name in names if names.count(name) > 1]
        if twice:
            raise UserError(f"{key}: two sources have the name {twice[0]}.")


def _names(locations: list[Location]) -> list[str]:
    """Returns each source's `name`, or else one from its path. Those from paths get a number where they clash."""
    wanted = [location.source.name or _name_from_path(location.source.path) for location in locations]
    names = []
    for index, (name, location) in enumerate(zip(wanted, locations, strict=True)):
        needs_number = not location.source.name and wanted.count(name) > 1
        names.append(f"{name}.{index}" if needs_number else name)
    return names


def _name_from_path(path: str) -> str:
    """Returns the file's stem, or for a glob its folder."""
    literal_parts = [part for part in Path(path).parts if not set(part) & set("*?[")]
    stem = literal_parts[-1].partition(".")[0] if literal_parts else ""
    return stem or "source"


def absent_files(run: Run) -> list[str]:
    """Returns a line for each file that the config names and this machine lacks.

    Keys of `data:` that contradict each other raise a `UserError`.
    """
    data = run.config.data
    _check_keys(data)
    lines = []
    for key, sources in (("data.train", data.train), ("data.valid", data.valid)):
        for source in sources or ():
            try:
                locate(key, source)
            except AbsentError as error:
                lines.append(f"{error} here.")
    if data.chat_template and not data.chat_template.exists():
        lines.append(f"data.chat_template: {data.chat_template} does not exist here.")
    return lines
