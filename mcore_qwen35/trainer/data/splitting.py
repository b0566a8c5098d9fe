"""`data.split`: a source's first documents train, and those after them validate."""

from dataclasses import replace

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.cache import digest_of
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.token_rows import IGNORE

_BLOCK = 2**20


def split_corpus(corpus: Corpus, split: str, keeps_rows_whole: bool) -> tuple[Corpus, Corpus | None]:
    """Splits at the documents where Megatron does. A text that is one document is split by its tokens.

    With `keeps_rows_whole`, the documents of one row, such as a conversation's turns, all fall on one side.
    """
    shares = np.array([*map(float, split.split(",")), 0.0])
    by_tokens = corpus.is_text and len(corpus.bounds) == 2
    count = corpus.size if by_tokens else len(corpus.bounds) - 1
    middle, last = (round(float(edge) * count) for edge in np.cumsum(shares / shares.sum())[:2])
    if keeps_rows_whole and not by_tokens:
        middle = corpus.provenance.first_of_row(middle)
        last = corpus.provenance.first_of_row(last)

    def part(start: int, end: int, use: str, notes: list[str]) -> Corpus:
        bounds = np.array([start, end]) if by_tokens else corpus.bounds[start : end + 1]
        blocks = (corpus.labels[at : min(at + _BLOCK, bounds[-1])] for at in range(bounds[0] + 1, bounds[-1], _BLOCK))
        if not any(corpus.is_text or (block != IGNORE).any() for block in blocks):
            raise UserError(
                f"{corpus.location}: data.split {split} leaves nothing supervised for {use} "
                f"among its {len(corpus.bounds) - 1:,} documents. Raise that share."
            )
        digest = corpus.digest if end - start == count else digest_of(corpus.digest, start, end)
        return replace(corpus, bounds=bounds, digest=digest, notes=notes, first_document=start)

    notes = [f"before data.split: {'; '.join(corpus.notes)}"] if corpus.notes else []
    return part(0, middle, "training", notes), part(middle, last, "validation", []) if shares[1] else None
