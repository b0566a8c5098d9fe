"""`prepare` on several cores, and the template that goes with what it prepared."""

import shutil

import pytest

from harness.chat import CHATML, data_run
from harness.commands import command, into
from harness.tiny import write_rows
from tests.trainer.data.test_chat import HELLO, say


def conversations(count):
    return [
        {
            "messages": [
                HELLO[0] | {f"field{at % 50}": 1},
                say("assistant", f"It is {at}. " * (at % 40), weight=at % 3 / 2),
            ]
        }
        for at in range(count)
    ]


def prepare(model, folder, path, workers):
    shutil.rmtree(folder / "out", ignore_errors=True)
    return command(
        "prepare",
        data_run(model, folder, train=str(path), seq_length=128, too_long="truncate"),
        arguments=["--workers", workers],
    )


@pytest.mark.parametrize("kind", ["conversations", "text"])
def test_any_number_of_workers_writes_the_same_bytes(chat_model, tmp_path, kind):
    if kind == "text":
        (path := tmp_path / "a.txt").write_text("".join(f"It is {at}.\n" for at in range(90_000)))
    else:
        path = write_rows(tmp_path / "a.jsonl", conversations(2500))
    results = []
    for workers in (1, 3):
        summary = prepare(chat_model, tmp_path, path, workers).succeeded().out
        results.append((summary, {file.name: file.read_bytes() for file in tmp_path.glob("out/cache/*/*")}))
    assert results[0] == results[1] and results[0][1]["tokens.bin"]


def test_a_worker_names_a_bad_row_and_nothing_is_cached(chat_model, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [*conversations(1500), {"messages": [say("nobody", "Hi")]}])
    prepare(chat_model, tmp_path, path, 2).assert_refused("line 1501: message 1 has the role 'nobody'")
    assert not list(tmp_path.glob("out/cache/*/*"))


def test_exports_are_served_with_the_template_that_was_trained_on(chat_model, model_folder, tmp_path):
    from transformers import AutoTokenizer

    (template := tmp_path / "own.jinja").write_text("Ünique " + CHATML)
    path = write_rows(tmp_path / "a.jsonl", [{"messages": HELLO}])
    run = data_run(
        model_folder(vocab_size=400),
        tmp_path,
        train=str(path),
        seq_length=48,
        too_long="truncate",
        chat_template=str(template),
    )
    own = {
        "model": {"tokenizer": str(chat_model)},
        "train": {"train_iters": 1, "global_batch_size": 1, "trainable": "lora"},
    }
    command("train", run, own, into(tmp_path / "out", export=True)).succeeded()
    for name in ("hf", "adapter"):
        served = AutoTokenizer.from_pretrained(tmp_path / "out" / name)
        assert served.apply_chat_template(HELLO, tokenize=False).startswith("Ünique <|im_start|>user")
