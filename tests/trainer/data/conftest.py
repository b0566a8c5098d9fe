import functools
import os
from itertools import groupby

import pytest

from harness.chat import CHATML, documents, opened, write_tokenizer
from harness.tiny import text_config, write_checkpoint, write_rows

# The library reports each load to its makers unless it is offline.
os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("chat"), text_config(vocab_size=400), {})
    return write_tokenizer(folder, ["Hello there. What is the weather? It is fine.\n\n" * 9], 400, CHATML)


@pytest.fixture(scope="session")
def tokenizer(chat_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def data(chat_model, tmp_path):
    """`data(**keys under data)`"""
    return functools.partial(opened, chat_model, tmp_path)


@pytest.fixture(scope="session")
def marked(tokenizer):
    """`marked(sequences)`: each document's text, with «» round its supervised tokens."""

    def mark(tokens, labels):
        assert all(label in (token, -100) for token, label in zip(tokens, labels, strict=True))
        runs = groupby(zip(tokens, labels, strict=True), key=lambda pair: pair[1] != -100)
        texts = ((learnt, tokenizer.decode([token for token, _ in run])) for learnt, run in runs)
        return "".join(f"«{text}»" if learnt else text for learnt, text in texts)

    return lambda sequences: [mark(*document) for document in documents(sequences)]


@pytest.fixture(params=["think", "nothink"])
def template(request, shared_data):
    return shared_data / "templates" / f"qwen3_5_{request.param}.jinja"


@pytest.fixture
def chat(data, tmp_path):
    return lambda *rows, **keys: data(train=write_rows(tmp_path / "chat.jsonl", rows), **keys)
