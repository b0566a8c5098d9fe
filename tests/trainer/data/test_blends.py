from collections import Counter

import pytest

from harness.chat import documents
from harness.tiny import write_rows
from mcore_qwen35 import UserError


@pytest.fixture
def files(tmp_path):
    """A row's first token tells its source, and its second its place there."""
    sizes = {"short": (50, 4), "middle": (7, 9), "long": (20, 16)}
    return [
        write_rows(tmp_path / f"{name}.jsonl", [{"input_ids": [source] + [row] * (length - 1)} for row in range(rows)])
        for source, (name, (rows, length)) in enumerate(sizes.items())
    ]


def weighted(files, weights):
    return [{"path": path, "weight": weight} for path, weight in zip(files, weights, strict=True)]


@pytest.mark.parametrize("packing", [False, True])
def test_weights_are_shares_of_tokens_however_full_the_sequences(data, files, packing):
    train = data(train=weighted(files, (5, 3, 2)), seq_length=16, packing=packing, shuffle=True).train
    tokens = Counter()
    for ids, _ in documents(train, range(5000, 7000)):
        tokens[ids[0]] += len(ids)
    assert [tokens[source] / tokens.total() for source in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.002)
    # An epoch has the tokens of all the sources, to within a sequence of each.
    assert sum(len(ids) for ids, _ in documents(train)) == pytest.approx(200 + 63 + 320, abs=3 * 16)


def test_without_weights_an_epoch_holds_every_row_once(data, files):
    train = data(train=files, seq_length=16, shuffle=True).train
    every = sorted([source, row] for source, rows in enumerate((50, 7, 20)) for row in range(rows))
    for epoch in (0, 3):
        assert sorted(ids[:2] for ids, _ in documents(train, range(epoch * 77, (epoch + 1) * 77))) == every
    assert len(train) == 77 and train.batch([76, 77], repeat=False).lengths[1] == []


def test_a_positions_sample_does_not_depend_on_what_was_read_before(data, files):
    first, second = (data(train=weighted(files, (1, 5, 1)), seq_length=16, shuffle=True).train for _ in range(2))
    assert documents(first, range(300))[::-7] == documents(second, range(299, -1, -7))


def test_digest_follows_the_samples_and_not_the_files_names(data, files):
    digest = data(train=weighted(files, (1, 2, 3))).digest
    others = [{"train": weighted(files, (1, 2, 4))}, {"train": weighted(files[::-1], (3, 2, 1))}, {"train": files}]
    others += [{"train": weighted(files, (1, 2, 3)), "split": split} for split in ("8,2", "7,3")]
    assert len({digest, *(data(**keys).digest for keys in others)}) == 6
    moved = [path.rename(path.with_name(f"moved-{path.name}")) for path in files]
    assert data(train=weighted(moved, (0.1, 0.2, 0.3))).digest == digest


def test_validation_is_by_source_from_files_or_from_a_split(data, files):
    assert list(data(train=files[0], valid=[files[1], {"path": files[2], "name": "b"}]).valid) == ["middle", "b"]
    made = data(train=files[::2], split="80,10,10")
    rows = {name: [ids[1] for ids, _ in documents(held)] for name, held in made.valid.items()}
    assert rows == {"short": [40, 41, 42, 43, 44], "long": [16, 17]}
    trained = sorted(ids[:2] for ids, _ in documents(made.train))
    assert trained == [[0, row] for row in range(40)] + [[2, row] for row in range(16)]


def test_one_text_is_split_by_its_tokens(data, tokenizer, tmp_path):
    (path := tmp_path / "book.txt").write_text(text := "0123456789" * 9 + "012345678")
    made, ids = data(train=path, split="3,1", seq_length=16, packing=True), [*tokenizer.encode(text), 0]
    assert [piece for piece, _ in documents(made.valid["valid"])] == [ids[75:91], ids[91:]]
    assert [token for piece, _ in documents(made.train) for token in piece] == ids[:75]


def test_keys_that_conflict_are_refused(data, files):
    for keys, message in [
        ({"train": weighted(files, (1, None, 1))}, "every source a `weight`, or none"),
        ({"train": files, "valid": weighted(files, (1, 1, 1))}, "takes no `weight`"),
        ({"train": files, "valid": files, "split": "9,1"}, "Keep one"),
        ({"train": files, "split": "99,1"}, "leaves nothing supervised for validation"),
        ({"train": files, "split": "90%"}, "data.split is '90%'"),
        ({"train": [{"path": path, "name": "a"} for path in files]}, "two sources have the name a"),
    ]:
        with pytest.raises(UserError, match=message):
            data(**keys)
