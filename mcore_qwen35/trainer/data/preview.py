"""Samples as text, with their supervised tokens marked."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise

from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.chat.tokenizer import has_tokenizer, load_tokenizer
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.images.rows import IMAGE_TOKEN
from mcore_qwen35.trainer.data.token_rows import IGNORE

OPEN, CLOSE = "⟦", "⟧"
_IMAGE = re.compile(f"(?:{re.escape(IMAGE_TOKEN)}){{2,}}")


def decoder(run: Run) -> Callable[[list[int]], str]:
    """Without a tokenizer, tokens are shown by their ids."""
    if not has_tokenizer(folder := run.tokenizer_folder()):
        return lambda ids: f" {' '.join(map(str, ids))} "
    tokenizer = load_tokenizer(folder)
    return lambda ids: tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def marked_samples(corpus: Corpus, count: int, seq_length: int, decode: Callable[[list[int]], str]) -> Iterator[str]:
    """Yields the first documents, from the cache that training reads. Nothing predicts a document's first token."""
    for start, end in pairwise(corpus.bounds[: count + 1].tolist()):
        held = slice(start, min(end, start + seq_length))
        corpus.check(held.start, held.stop)
        learnt = [at > 0 and label != IGNORE for at, label in enumerate(corpus.labels[held].tolist())]
        runs = groupby(zip(learnt, corpus.tokens[held].tolist(), strict=True), key=lambda pair: pair[0])
        texts = ((marked, decode([token for _, token in run])) for marked, run in runs)
        shown = "".join(OPEN + text + CLOSE if marked else text for marked, text in texts)
        yield _IMAGE.sub(lambda run: f"{IMAGE_TOKEN}*{len(run[0]) // len(IMAGE_TOKEN)}", shown)
