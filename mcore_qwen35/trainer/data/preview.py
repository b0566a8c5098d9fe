"""Samples as text, with their supervised tokens marked."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from pathlib import Path

from mcore_qwen35.trainer.data.chat.tokenizer import has_tokenizer, load_tokenizer
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.images.rows import IMAGE_TOKEN
from mcore_qwen35.trainer.data.token_rows import IGNORE

OPEN = "⟦"
CLOSE = "⟧"
_IMAGE = re.compile(f"(?:{re.escape(IMAGE_TOKEN)}){{2,}}")


def decoder(tokenizer_folder: Path | None) -> Callable[[list[int]], str]:
    """Returns a function from tokens to text. Without a tokenizer, it shows their ids."""
    if not has_tokenizer(tokenizer_folder):
        return lambda ids: f" {' '.join(map(str, ids))} "
    tokenizer = load_tokenizer(tokenizer_folder)
    return lambda ids: tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def marked_samples(corpus: Corpus, count: int, seq_length: int, decode: Callable[[list[int]], str]) -> Iterator[str]:
    """Yields the first `count` documents, up to `seq_length` tokens each, from the cache that training reads."""
    for start, document_end in pairwise(corpus.bounds[: count + 1].tolist()):
        end = min(document_end, start + seq_length)
        corpus.check(start, end)
        tokens = corpus.tokens[start:end].tolist()
        labels = corpus.labels[start:end].tolist()
        # Nothing predicts a document's first token.
        supervised = [index > 0 and label != IGNORE for index, label in enumerate(labels)]
        texts = []
        for is_supervised, pairs in groupby(zip(supervised, tokens, strict=True), key=lambda pair: pair[0]):
            text = decode([token for _, token in pairs])
            texts.append(OPEN + text + CLOSE if is_supervised else text)
        yield _IMAGE.sub(_abbreviated, "".join(texts))


def _abbreviated(placeholders: re.Match[str]) -> str:
    return f"{IMAGE_TOKEN}*{len(placeholders[0]) // len(IMAGE_TOKEN)}"
