"""Files that Megatron wrote, read by us, and the other way round."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from harness.chat import data_run, documents, opened
from harness.commands import command
from harness.ranks import on_one_rank
from harness.scenarios import merged, parallel, train
from harness.tiny import write_rows
from mcore_qwen35 import UserError

# A document is its own number, repeated, so a piece that spans two shows. Some are empty, and none has an end token.
DOCUMENTS = [[number] * random.Random(number).choice([0, 1, 3, 8, 8, 16, 21]) for number in range(60)]


def _write(prefix):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    for document in DOCUMENTS:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(f"{prefix}.idx")


@pytest.fixture
def prefix(tmp_path):
    on_one_rank(_write, prefix := tmp_path / "corpus.v1")
    return prefix


def _both_readings(model, folder, prefix, cached):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    from mcore_qwen35.trainer.data import gpt_samples

    if cached:
        gpt_samples._CACHED_FROM_TOKENS = 0
    made = opened(model, folder, train=prefix, split="8,1,1", seq_length=8, shuffle=True, packing=True, seed=7)
    config = GPTDatasetConfig(
        random_seed=7,
        sequence_length=8,
        blend=([str(prefix)], None),
        split="8,1,1",
        path_to_cache=str(folder / "megatron"),
        tokenizer=SimpleNamespace(vocab_size=400, eod=399, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        add_extra_token_to_sequence=False,
    )
    train, valid, _ = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()
    theirs = [train[index]["tokens"].tolist() for index in range(len(train))], valid.indices.tolist()
    epochs = [range(epoch * len(made.train), (epoch + 1) * len(made.train)) for epoch in (0, 1)]
    pieces = [documents(made.train, epoch) for epoch in epochs]
    return made.train.batch(epochs[0]).tokens.tolist(), pieces, documents(made.valid["valid"]), theirs


@pytest.mark.versions
@pytest.mark.parametrize("cached", [False, True])
def test_samples_and_split_are_megatrons_with_documents_apart(chat_model, tmp_path, prefix, cached):
    ours, epochs, valid, (theirs, held_out) = on_one_rank(_both_readings, chat_model, tmp_path, prefix, cached)
    assert ours == theirs and epochs[0] != epochs[1]
    by_change = [np.split(row, np.flatnonzero(np.diff(row)) + 1) for row in np.array(theirs)]
    assert epochs[0] == [(piece.tolist(), piece.tolist()) for row in by_change for piece in row]
    assert all(len(set(tokens)) == 1 and tokens[0] < held_out[0] for tokens, _ in epochs[1])
    assert [token for tokens, _ in valid for token in tokens] == [t for number in held_out for t in DOCUMENTS[number]]
    assert len(list(tmp_path.glob("out/cache/*/shuffle.npy"))) == 2 * cached


def test_blend_with_a_bin_trains_alike_on_one_rank_and_on_two(base, prefix):
    data = {"train": [str(prefix), base()["data"]["train"]], "valid": None, "split": "8,2"}
    document = merged(base(moe=False), {"data": data | {"shuffle": True, "packing": True}})
    alone, spread = (train(document, parallel(world=ranks), steps=1) for ranks in (1, 2))
    assert {"valid_lm_loss/corpus", "valid_mtp_loss/train"} <= alone.validation.keys()
    assert spread.validation == pytest.approx(alone.validation, rel=1e-5)
    assert spread.metrics[0]["lm_loss"] == pytest.approx(alone.metrics[0]["lm_loss"], rel=1e-5)


def test_unshuffled_and_unpacked_it_is_read_in_order(data, prefix):
    train = data(train=f"{prefix}.idx", seq_length=24).train
    assert [tokens for tokens, _ in documents(train)] == [document for document in DOCUMENTS if document]


def test_damaged_pair_is_refused(data, prefix):
    tokens, index = (prefix.with_name(prefix.name + suffix) for suffix in (".bin", ".idx"))
    for path, damage, message in [
        (tokens, lambda whole: whole[:-2], "does not describe"),
        (tokens, lambda whole: whole[:-2] + b"\xff\xff", "token id 65535 is outside"),
        (index, lambda whole: whole[:100], "cut short"),
        (index, lambda whole: b"other", "not a Megatron index"),
    ]:
        path.write_bytes(damage(whole := path.read_bytes()))
        with pytest.raises(UserError, match=message):
            data(train=prefix)
        path.write_bytes(whole)
    index.unlink()
    with pytest.raises(UserError, match="corpus.v1.idx does not exist"):
        data(train=prefix)


def _read(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    return [dataset[index].tolist() for index in range(len(dataset))]


@pytest.mark.versions
def test_prepare_writes_text_that_megatron_reads(chat_model, tokenizer, tmp_path):
    texts = ["Hello there.", "Zwölf 猫\n\n", "It is fine."]
    train, valid = (write_rows(tmp_path / f"{at}.jsonl", [{"text": text} for text in texts[at:]]) for at in (0, 2))
    run = data_run(chat_model, tmp_path, train=str(train), valid=str(valid))
    command("prepare", run, arguments=["--output-prefix", tmp_path / "new" / "corpus"]).succeeded()
    assert on_one_rank(_read, tmp_path / "new" / "corpus") == [[*tokenizer.encode(text), 0] for text in texts]
    assert on_one_rank(_read, tmp_path / "new" / "corpus_valid") == [[*tokenizer.encode(texts[2]), 0]]


def test_prepare_keeps_a_bin_that_is_not_megatrons(chat_model, tmp_path):
    (foreign := tmp_path / "train.bin").write_bytes(b"mine")
    run = data_run(chat_model, tmp_path, train=str(write_rows(tmp_path / "a.jsonl", [{"text": "Hello"}])))
    command("prepare", run, arguments=["--output-prefix", tmp_path / "train"]).assert_refused("train.bin exists")
    assert foreign.read_bytes() == b"mine"


def _tokens_after_replacing(model, folder, prefix):
    train = opened(model, folder, train=prefix, seq_length=8, shuffle=True, packing=True).train
    train.batch([0])
    (other := folder / "other").write_bytes(b"\xff" * 2 * sum(map(len, DOCUMENTS)))
    other.replace(f"{prefix}.bin")
    return set(train.batch([len(train)]).tokens[0].tolist())


def test_next_epoch_reads_the_same_file_when_its_name_is_reused(chat_model, tmp_path, prefix):
    read = on_one_rank(_tokens_after_replacing, chat_model, tmp_path, prefix)
    assert read <= {token for document in DOCUMENTS for token in document}


def test_bin_of_one_document_is_split_by_its_tokens(chat_model, data, tokenizer, tmp_path):
    (path := tmp_path / "book.txt").write_text(text := "".join(digit * 10 for digit in "0123")[:39])
    run = data_run(chat_model, tmp_path, train=str(path))
    command("prepare", run, arguments=["--output-prefix", tmp_path / "book"]).succeeded()
    made, ids = (
        data(train=tmp_path / "book", split="3,1", seq_length=10, shuffle=True, packing=True),
        tokenizer.encode(text),
    )
    assert sorted(tokens for tokens, _ in documents(made.train)) == [ids[:10], ids[10:20], ids[20:30]]
    assert [tokens for tokens, _ in documents(made.valid["valid"])] == [[*ids[30:], 0]]


def test_prepare_shows_masks_and_never_writes_a_bin_without_them(chat_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Q", "answer": answer} for answer in "AB"])
    result = command(
        "prepare", data_run(chat_model, tmp_path, train=str(rows)), arguments=["--show", 1, "--output-prefix", rows]
    )
    assert result.out.endswith("\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧\n\n")
    result.assert_refused("masks would be lost")
