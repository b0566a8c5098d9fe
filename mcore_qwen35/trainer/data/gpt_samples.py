"""Shuffled, packed sequences of a .bin and .idx, as Megatron's own GPTDataset draws them."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from mcore_qwen35.trainer.data.cache import cached
from mcore_qwen35.trainer.data.checksums import Checker
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.samples import Batch
from mcore_qwen35.trainer.data.token_rows import IGNORE

# A smaller source's indices take no time to build, and it may repeat for thousands of epochs.
_CACHED_FROM_TOKENS = 2**26
_INDICES = ("document", "sample", "shuffle")


class GPTSamples:
    """Builds a GPTDataset for each epoch. The order of one for the whole run would depend on the run's length."""

    def __init__(self, corpus: Corpus, seq_length: int, seed: int, cache_root: Path) -> None:
        self.corpus = corpus
        self.seq_length = seq_length
        self.seed = seed
        self.cache_root = cache_root
        self.size = len(self) * seq_length
        self._epoch: int | None = None
        self._dataset: Any = None  # that epoch's GPTDataset
        self._files: Any = None  # opened once, so that later epochs read these files even if their names are reused

    def __len__(self) -> int:
        return self.corpus.size // self.seq_length

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        positions = list(positions)
        tokens = np.zeros((len(positions), self.seq_length), dtype=np.int64)
        labels = np.full_like(tokens, IGNORE)
        lengths: list[list[int]] = []
        for row, position in enumerate(positions):
            epoch, index = divmod(position, len(self))
            if epoch and not repeat:
                lengths.append([])
                continue
            dataset = self.epoch(epoch)
            lengths.append([length for _, length in _documents(dataset, index)])
            tokens[row] = dataset[index]["tokens"].numpy()
            labels[row] = tokens[row]
        return Batch(tokens, labels, lengths, [[] for _ in lengths])

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        epoch, index = divmod(position, len(self))
        provenance = self.corpus.provenance
        documents = _documents(self.epoch(epoch), index)
        return [(provenance.name(provenance.bounds[document], length), length) for document, length in documents]

    def epoch(self, number: int) -> Any:
        """Returns this epoch's GPTDataset. The first has the run's own seed, and so Megatron-LM's order."""
        if number != self._epoch:
            seed = self.seed if number == 0 else int(np.random.RandomState([self.seed, number]).randint(2**31))
            self._dataset = self._build(seed)
            self._epoch = number
        return self._dataset

    def _build(self, seed: int) -> Any:
        from mcore_qwen35.compat.device import start_device

        start_device()
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        from megatron.core.datasets.utils import Split

        corpus = self.corpus
        cache_root = self.cache_root
        identity = (corpus.digest, self.seq_length, seed)

        class SharedIndices(GPTDataset):
            """Megatron's cache is written by rank 0 alone, behind a barrier. Here any rank may come first."""

            checkers: dict[str, Checker] | None = None  # by index, where those are cached

            def _build_document_sample_shuffle_indices(self) -> Any:
                build = super()._build_document_sample_shuffle_indices
                if corpus.size < _CACHED_FROM_TOKENS:
                    return build()

                def save(folder: Path) -> None:
                    for name, index in zip(_INDICES, build(), strict=True):
                        np.save(folder / f"{name}.npy", index)

                folder = cached(cache_root, identity, save, corpus.location.files)
                indices = tuple(np.load(folder / f"{name}.npy", mmap_mode="r") for name in _INDICES)
                self.checkers = dict(zip(_INDICES, map(Checker, indices), strict=True))
                return indices

        # With no blend and no cache path, GPTDataset builds its indices in memory on whichever rank asks.
        config = GPTDatasetConfig(
            random_seed=seed,
            sequence_length=self.seq_length,
            tokenizer=SimpleNamespace(vocab_size=None, eod=None, eos=None, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
            add_extra_token_to_sequence=False,  # labels are unshifted here
        )
        prefix = str(corpus.location.files[0].with_suffix(""))
        documents = corpus.first_document + np.arange(corpus.num_documents, dtype=np.int32)
        if self._files is None:
            self._files = IndexedDataset(prefix)
        return SharedIndices(self._files, prefix, documents, None, Split.train, config)


def _documents(dataset: Any, index: int) -> list[tuple[int, int]]:
    """Returns each document's number and length in a sequence.

    It reads the indices and not end-of-text tokens, which a corpus may lack, or hold inside a document.
    """

    def read(name: str, start: int, stop: int) -> Any:
        if dataset.checkers:
            dataset.checkers[name](start, stop)
        return getattr(dataset, f"{name}_index")[start:stop].tolist()

    (sample,) = read("shuffle", index, index + 1)
    # A row of the sample index is a place in the document index, and an offset into that document.
    (first, start_offset), (last, end_offset) = read("sample", sample, sample + 2)
    documents = read("document", first, last + 1)
    lengths = dataset.dataset.sequence_lengths[documents].tolist()
    lengths[-1] = end_offset
    lengths[0] -= start_offset
    return [(document, length) for document, length in zip(documents, lengths, strict=True) if length]
