import json

import numpy as np
import pytest

from harness.scenarios import make_run
from harness.tiny import ragged_rows, text_config, write_checkpoint
from mcore_qwen35 import UserError
from mcore_qwen35.trainer.data import rows as rows_module
from mcore_qwen35.trainer.data.datasets import open_datasets

TEXTS = ["The first document.\nIt has two lines.", "Zwölf Boxkämpfer \u2028 jagen 猫", "x " * 40]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose tokenizer has a token for each byte, and <|endoftext|> as 0."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = write_checkpoint(tmp_path_factory.mktemp("model"), text_config(vocab_size=257), {})
    letters = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, tokenizer


@pytest.fixture
def samples(model, tmp_path):
    def samples(content, name="data.jsonl", seed=1, path=model[0], **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = {"train": str(tmp_path / name), "seq_length": 24, "shuffle": False, **options}
        document = {
            "model": {"path": str(path)},
            "data": data,
            "train": {"seed": seed},
            "output": {"dir": str(tmp_path)},
        }
        return open_datasets(make_run(document)).train

    return samples


def documents(samples, positions=None):
    batch = samples.batch(positions or range(len(samples)))
    return [
        piece.tolist()
        for row, lengths in zip(batch.tokens, batch.lengths, strict=True)
        for piece in np.split(row, np.cumsum(lengths))[:-1]
    ]


@pytest.mark.parametrize("packing", [False, True])
def test_text_is_tokenised_whole_with_an_end_after_each_document(samples, model, packing):
    expected = [[*model[1].encode(text).ids, 0] for text in TEXTS]
    pieces = documents(made := samples([{"text": text} for text in TEXTS], packing=packing))
    assert [token for piece in pieces for token in piece] == [token for ids in expected for token in ids]
    assert all(0 not in piece[:-1] for piece in pieces)
    assert len(made) == (-(-sum(map(len, expected)) // 24) if packing else sum(-(-len(ids) // 24) for ids in expected))


def test_text_file_is_one_document_even_when_read_in_blocks(samples, model, monkeypatch):
    monkeypatch.setattr(rows_module, "_TEXT_BLOCK_CHARACTERS", 16)
    text = "\n\n".join(TEXTS) + "y" * 50
    assert samples(text, "data.txt").corpus.tokens.tolist() == [*model[1].encode(text).ids, 0]


CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "\n" + CLEAN.replace("\n", "\n  \n").rstrip(),
        [{"id": 1, "text": text} for text in (*TEXTS, "")],
    ],
    ids=["bom-crlf", "utf-16", "blank-lines", "extra-column-and-empty-row"],
)
def test_file_saved_another_way_gives_the_same_tokens(samples, saved):
    assert samples(saved, "other.jsonl").corpus.digest == samples(CLEAN).corpus.digest


def test_unpacked_rows_come_in_file_order_padded_and_repeat(samples):
    made = samples(
        [{"input_ids": [1, 2, 3], "labels": [-100, 2, 9]}, {"input_ids": [4.0, 5, 0], "attention_mask": [1, 1, 0]}],
        packing=False,
    )
    batch = made.batch(range(3))
    assert batch.tokens[:, :4].tolist() == [[1, 2, 3, 0], [4, 5, 0, 0], [1, 2, 3, 0]]
    assert batch.labels[:, :4].tolist() == [[-100, 2, 9, -100], [4, 5, -100, -100], [-100, 2, 9, -100]]
    assert made.batch(range(3), repeat=False).lengths == [[3], [2], []]


@pytest.mark.parametrize("packing", [False, True])
def test_each_epoch_holds_every_row_once_in_a_new_seeded_order(samples, packing):
    rows = ragged_rows(200)
    made = samples(rows, shuffle=True, packing=packing)
    first, second = (documents(made, range(epoch * len(made), (epoch + 1) * len(made))) for epoch in (0, 1))
    assert first != second and sorted(first) == sorted(second) == sorted(row["input_ids"] for row in rows)
    assert (
        documents(samples(None, shuffle=True, packing=packing))
        == first
        != documents(samples(None, seed=2, shuffle=True, packing=packing))
    )


def test_rows_that_are_too_long_are_counted(samples):
    rows = [{"input_ids": [1, 2]}, {"input_ids": list(range(30))}]
    truncated, dropped = samples(rows, too_long="truncate"), samples(None, too_long="drop")
    assert (documents(truncated)[1], documents(dropped)) == (list(range(24)), [[1, 2]])
    assert (
        "1 rows past 24 tokens truncated" in truncated.corpus.describe()
        and "1 rows past 24 tokens dropped" in dropped.corpus.describe()
    )
    with pytest.raises(UserError, match="line 2: 30 tokens"):
        samples(None, too_long="error")


def test_cache_is_used_again_until_the_file_changes(samples, tmp_path):
    first = samples([{"input_ids": [1, 2]}]).corpus.tokens.filename
    assert samples(None).corpus.tokens.filename == first
    assert samples([{"input_ids": [1, 3]}]).corpus.tokens.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "data.train: .*data.jsonl does not exist"),
        ("\n", "is empty"),
        (
            '{"input_ids": [1, 2]}\n\n{"input_ids": [1, 257]}',
            "line 3: the token id 257 is outside the model's vocabulary, 0 to 256",
        ),
        ([{"input_ids": [1, 2], "labels": [1, -1]}], "line 1: the label -1"),
        ([{"input_ids": [1, 2], "labels": [1]}], "2 input_ids but 1 labels"),
        ([{"input_ids": [1, 2.5]}], "list of whole numbers"),
        ([{"input_ids": [1, 10**30]}], "list of whole numbers"),
        ([{"input_ids": "1 2"}], "list of whole numbers"),
        ([{"input_ids": [1, 2], "labels": [1, -100]}], "no supervised token"),
        ([{"txt": "a"}], "needs `text` or `input_ids`; this has txt"),
        ([{"text": "a"}, {"input_ids": [1]}], "line 2: a row needs `text`, like the rows before it"),
        ([{"text": None}], "must be a string"),
        ('{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
        ('{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "Save it as UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_data_is_named_with_its_line_and_leaves_no_cache(samples, tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        samples(content)
    assert not list(tmp_path.glob("cache/*/*"))


def test_text_needs_a_tokenizer_that_fits_the_model(samples, model, tmp_path):
    with pytest.raises(UserError, match="Set model.tokenizer"):
        samples(CLEAN, path="qwen3.5-0.8b")
    small = write_checkpoint(tmp_path / "small", text_config(vocab_size=96), {})
    model[1].save(str(small / "tokenizer.json"))
    with pytest.raises(UserError, match="line 1: the token id .* outside"):
        samples(CLEAN, path=small)
