"""A damaged cache, a huge row, and text that would command a terminal."""

import os
import shutil

import numpy as np
import pytest

from harness import tiny
from harness.chat import CHATML, write_tokenizer
from harness.commands import command, into, read_failure, read_metrics
from harness.ranks import on_one_rank
from harness.scenarios import make_run, merged, parallel
from mcore_qwen35.trainer.data.datasets import open_corpora


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    """A finished run, whose cache is several blocks long, and its losses. A row is 8 KiB of tokens."""
    folder = tmp_path_factory.mktemp("whole")
    rows = [{"input_ids": [(row + at) % 90 for at in range(2048)]} for row in range(6)]
    data = {"train": str(tiny.write_rows(folder / "rows.jsonl", rows)), "valid": None, "seq_length": 2048}
    run = merged(base(moe=False, layers=(tiny.ATTENTION,)), {"data": data}, parallel("Et|mL"))
    run = merged(run, {"train": {"global_batch_size": 1, "train_iters": 5, "save_interval": 1}})
    command("train", run, into(folder / "out")).succeeded()
    return run, folder / "out", [row["lm_loss"] for row in read_metrics(folder / "out")]


def copy_of_cache(whole, folder):
    return next(path for path in shutil.copytree(whole[1] / "cache", folder / "cache").iterdir() if path.is_dir())


@pytest.mark.parametrize("name", ["tokens.bin", "labels.bin"])
def test_a_flipped_bit_is_caught_as_its_block_is_read_and_the_next_start_goes_on(whole, tmp_path, name):
    np.memmap(copy_of_cache(whole, tmp_path) / name, np.int32)[4 * 2048 + 5] ^= 1
    command("train", whole[0], into(tmp_path)).assert_refused(name, "fails its checksum", status=1)
    assert [read_failure(tmp_path)[name] for name in ("kind", "iteration")] == ["damaged_cache", 5]
    assert "so it is built again" in command("train", whole[0], into(tmp_path)).succeeded().err
    assert [row["lm_loss"] for row in read_metrics(tmp_path)] == whole[2]


@pytest.mark.parametrize("has_checksums", [True, False], ids=["today's", "an earlier release's"])
@pytest.mark.parametrize(("name", "size"), [("tokens.bin", 1001), ("info.json", 0), ("bounds.bin", 16)])
def test_a_file_that_is_cut_short_is_rebuilt_with_a_warning(whole, tmp_path, name, size, has_checksums):
    cache = copy_of_cache(whole, tmp_path)
    for path in () if has_checksums else [*cache.glob("*.crc"), cache / "sizes.json"]:
        path.unlink()
    os.truncate(cache / name, size)
    result = command("train", whole[0], {"train": {"train_iters": 1}}, into(tmp_path)).succeeded()
    assert result.err.count(f"warning: the data cache {cache} is damaged") == 1
    assert read_metrics(tmp_path)[0]["lm_loss"] == whole[2][0]


SENTENCE = "The quick brown fox jumps over the lazy dog.\n"


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    model = tiny.write_model(tmp_path_factory.mktemp("reader"), vocab_size=300, moe=False, max_position_embeddings=4096)
    return {"model": {"path": str(write_tokenizer(model, [SENTENCE], 300, CHATML))}}


def with_rows(folder, rows, **data):
    folder.mkdir(exist_ok=True)
    path = str(tiny.write_rows(folder / "rows.jsonl", rows))
    return merged({"data": {"train": path, "seq_length": 64, **data}, "generate": {"prompts": path}}, into(folder))


def chat(question, reply):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


def read_and_measure(document):
    """Returns the tokens and labels, and the most characters that the tokenizer was given for one row."""
    from mcore_qwen35.trainer.data.encoding import Encoder

    tokenise, sizes = Encoder._tokenise, []
    Encoder._tokenise = lambda self, rows: sizes.extend(len(row.text) for row in rows) or tokenise(self, rows)
    (corpus,) = open_corpora(make_run(document))[0].values()
    return corpus.tokens.tolist(), corpus.labels.tolist(), max(sizes)


def test_of_a_10_mb_message_only_the_beginning_is_tokenised(reader, tmp_path):
    def read(repeats):
        rows = with_rows(tmp_path / str(repeats), [chat("a", SENTENCE * repeats)], too_long="truncate")
        return on_one_rank(read_and_measure, merged(reader, rows))

    (*huge, largest), (*small, _) = read(10**7 // len(SENTENCE)), read(20)
    assert huge == small and largest <= 2**18


def test_a_long_text_is_kept_whole_and_tokenised_in_blocks(reader, tmp_path):
    from transformers import AutoTokenizer

    text = SENTENCE * (2**20 // len(SENTENCE) + 1)
    tokens, _, largest = on_one_rank(read_and_measure, merged(reader, with_rows(tmp_path, [{"text": text}])))
    assert tokens[:-1] == AutoTokenizer.from_pretrained(reader["model"]["path"])(text)["input_ids"] and largest < 2**19


def test_a_huge_message_that_may_not_be_cut_is_refused(reader, tmp_path):
    rows = with_rows(tmp_path, [chat(SENTENCE * 200_000, "b")], too_long="error")
    command("train", reader, parallel(pp=2), rows).assert_refused("line 1", "characters are more than data.seq_length")
    command("generate", reader, rows).assert_refused("line 1", "leaves no room")


ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r"


@pytest.mark.parametrize(
    ("name", "row", "arguments"),
    [
        ("prepare", chat("a", ESCAPES), ["--show", 1]),
        ("prepare", chat("a", "b") | {ESCAPES: 1}, []),
        ("train", {ESCAPES: 1}, []),
    ],
    ids=["a sample", "a note", "an error"],
)
def test_escape_codes_are_shown_as_text(reader, tmp_path, name, row, arguments):
    result = command(name, reader, with_rows(tmp_path, [row]), arguments=arguments)
    assert r"\x1b[2J" in result.out + result.err and not set(result.out + result.err) & set("\x1b\x07\x9b")
