"""Processes that write the same cache or file at once, on file systems whose locks don't keep them apart."""

import errno
import fcntl
import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from harness.chat import data_run, opened
from harness.commands import command
from harness.ranks import on_ranks, started_ranks, wait_for
from harness.tiny import write_rows
from mcore_qwen35 import UserError
from mcore_qwen35.trainer.data.cache import cached
from mcore_qwen35.weights.files import write_whole


def _rank():
    return int(os.environ["RANK"])


def _await(path):
    deadline = time.monotonic() + 20
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never came"
        time.sleep(0.01)


def _node_local_locks(*_):
    """Each rank stands for a node, so it gets every lock."""


def _no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


def _write_tokens(folder):
    (folder / "tokens").write_text("abcd")


def _race(signals, flock):
    """Rank 1 opens its file when rank 0 is half done, and goes on only after rank 0 has read the cache."""
    fcntl.flock = flock

    def build(folder):
        with (folder / "tokens").open("wb", buffering=0) as file:
            if _rank() == 0:
                file.write(b"ab")
                (signals / "half").touch()
                _await(signals / "opened")
                file.write(b"cd")
            else:
                (signals / "opened").touch()
                _await(signals / "read")
                file.write(b"ABCD")
        (folder / "info").touch()

    if _rank():
        _await(signals / "half")
    tokens = (cached(signals / "cache", "corpus", build, []) / "tokens").read_bytes()
    (signals / "read").touch()
    return tokens


@pytest.mark.parametrize("flock", [_node_local_locks, _no_locks])
def test_two_writers_both_read_the_whole_cache_of_the_first_to_finish(tmp_path, flock):
    assert on_ranks(2, _race, tmp_path, flock) == [b"abcd", b"abcd"]
    assert len([path for path in (tmp_path / "cache").iterdir() if path.is_dir()]) == 1


def _die_while_writing(root, identity):
    def build(folder):
        (folder / "left").touch()
        signal.raise_signal(signal.SIGKILL)

    cached(root, identity, build, [])


def _age(root):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 2 * 86400,) * 2)


def test_killed_writers_folder_goes_once_its_cache_is_built_or_a_day_has_passed(tmp_path):
    for identity in ("built later", "never built"):
        with started_ranks(1, _die_while_writing, tmp_path, identity) as ranks:
            assert wait_for(ranks) == -signal.SIGKILL
    (mine := tmp_path / "notes.partial").touch()
    assert {path.stem for path in cached(tmp_path, "built later", _write_tokens, []).iterdir()} == {"tokens", "sizes"}
    assert len(list(tmp_path.glob("*/left"))) == 1
    _age(tmp_path)
    assert (cached(tmp_path, "built later", None, []) / "tokens").read_text() == "abcd"
    assert not list(tmp_path.glob("*/left")) and mine.exists()


def _stall_and_be_cleared(signals):
    def stall(folder):
        _write_tokens(folder)
        _age(signals / "cache")
        (signals / "stalled").touch()
        _await(signals / "cleared")

    if _rank():
        _await(signals / "stalled")
        cached(signals / "cache", "another", _write_tokens, [])
        (signals / "cleared").touch()
        return
    with pytest.raises(UserError, match="Can't write the data cache"):
        cached(signals / "cache", "corpus", stall, [])


def test_live_writer_that_is_taken_for_dead_publishes_nothing(tmp_path):
    on_ranks(2, _stall_and_be_cleared, tmp_path)
    assert len([path for path in (tmp_path / "cache").iterdir() if path.is_dir()]) == 1


def test_cache_of_an_earlier_release_is_used_as_it_is(tmp_path):
    (folder := tmp_path / "bb93215a29db6fa22abf").mkdir()
    assert cached(tmp_path, "corpus", None, []) == folder


def _rename_when_both_have_written(signals):
    replace = Path.replace

    def later(source, target):
        (signals / f"written-{_rank()}").touch()
        _await(signals / f"written-{1 - _rank()}")
        return replace(source, target)

    Path.replace = later


def _write_status(folder):
    _rename_when_both_have_written(folder)
    write_whole(folder / "status", ["resumable", "done"][_rank()])


def test_two_writers_of_a_file_leave_the_text_of_one(tmp_path):
    on_ranks(2, _write_status, tmp_path)
    assert [path.read_text() for path in tmp_path.glob("status*")] in (["resumable"], ["done"])


def test_two_prepares_write_one_whole_bin_and_idx(chat_model, tokenizer, tmp_path):
    run = data_run(chat_model, tmp_path, train=str(write_rows(tmp_path / "a.jsonl", [{"text": "Hello there."}])))
    together = partial(_rename_when_both_have_written, tmp_path)
    command("prepare", run, arguments=["--output-prefix", tmp_path / "corpus"], ranks=2, prepare=together).succeeded()
    assert sorted(path.name for path in tmp_path.glob("corpus*")) == ["corpus.bin", "corpus.idx"]
    tokens = opened(chat_model, tmp_path, train=tmp_path / "corpus").train.corpus.tokens
    assert np.array_equal(tokens, [*tokenizer.encode("Hello there."), 0])
