"""A small tokenizer that splits text as Qwen's does, and data opened with it."""

import json

from harness.scenarios import make_run

# Qwen's: it joins runs of line breaks, and punctuation with the line breaks after it.
_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def write_tokenizer(folder, texts, vocab_size, template=None):
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    added = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(added),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*texts, *["user\nassistant\n\n"] * 1000], trainer)
    tokenizer.add_tokens(added)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"})
    )
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def data_run(model, folder, seed=1, **data):
    return {
        "model": {"path": str(model)},
        "data": {"seq_length": 2048, "shuffle": False, "packing": False, **data},
        "train": {"seed": seed},
        "output": {"dir": str(folder / "out")},
    }


def opened(model, folder, **data):
    from mcore_qwen35.trainer.data.datasets import open_datasets

    return open_datasets(make_run(data_run(model, folder, **data)))


def documents(sequences, positions=None):
    """The (tokens, labels) of each document, as training gets them."""
    batch, found = sequences.batch(positions or range(len(sequences))), []
    for tokens, labels, lengths in zip(batch.tokens.tolist(), batch.labels.tolist(), batch.lengths, strict=True):
        for length in lengths:
            found.append((tokens[:length], labels[:length]))
            tokens, labels = tokens[length:], labels[length:]
    return found
