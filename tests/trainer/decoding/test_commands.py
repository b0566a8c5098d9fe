"""`generate` and `eval`, as a user runs them."""

import json
import shutil
import signal
import time
from functools import partial

import pytest

from harness.chat import CHATML, write_tokenizer
from harness.commands import command, into, read_metrics, started_command
from harness.decoding import make_job
from harness.reference import Reference
from harness.scenarios import merged, parallel
from harness.tiny import random_tensors, text_config, write_checkpoint, write_model, write_rows
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.decoding.prompts import Prompts
from tests.weights.test_quantised import quantised_release

TEMPLATE = CHATML + "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
IDS = [[1, 2, 3], [4], [5, 6, 7, 8, 9]]


def asking(folder, rows, **keys):
    prompts = write_rows(folder / "prompts.jsonl", rows)
    return merged({"generate": {"prompts": str(prompts), "max_new_tokens": 6, **keys}}, into(folder / "out"))


def of_ids(folder, **keys):
    return asking(folder, [{"input_ids": ids} for ids in IDS], **keys)


def generations(folder):
    return [json.loads(line) for line in (folder / "generations.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("chat"), vocab_size=300, moe=False, max_position_embeddings=200)
    write_tokenizer(folder, ["What is 1 and 2?"], 300, TEMPLATE)
    return {"model": {"path": str(folder), "dtype": "float32"}}


def test_generate_reads_the_runs_checkpoint_and_its_rows_train_the_head(base, tmp_path):
    run = merged(base(), {"train": {"trainable": "lora", "train_iters": 2}}, of_ids(tmp_path), parallel("Ettttm|L"))
    command("train", run, into(tmp_path / "out", export=True)).succeeded()
    result = command("generate", run, {"cluster": {"world_size": 4}}, ranks=4, arguments=["--json"]).succeeded()
    rows, reference = generations(tmp_path / "out"), Reference(tmp_path / "out" / "hf")
    assert [row["output_ids"] for row in rows] == [reference.greedy(ids, 6, None) for ids in IDS]
    counts = json.loads((tmp_path / "out" / "acceptance.json").read_text())
    assert counts["acceptance_length"] == 1 + sum(counts["accepted_per_position"]) / counts["num_drafts"]
    assert counts.items() <= json.loads(result.out).items()

    data = {"data": {"train": str(tmp_path / "out" / "generations.jsonl"), "valid": None}}
    tuning = {"train": {"trainable": "mtp", "train_iters": 1, "global_batch_size": 3}}
    command("train", base(), data, tuning, into(tmp_path / "head")).succeeded()
    assert read_metrics(tmp_path / "head")[0]["supervised_tokens"] == 3 * 6


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_a_quantised_release_decodes(tmp_path, kind):
    quantised_release(tmp_path / "source", kind)
    model = {"model": {"path": str(tmp_path / "source")}}
    command("train", model, {"train": {"train_iters": 0}}, into(tmp_path / "plain", export=True)).succeeded()
    command("generate", model, of_ids(tmp_path)).succeeded()
    plain = {"model": str(tmp_path / "plain" / "hf"), "output_dir": str(tmp_path / "again")}
    command("generate", model, of_ids(tmp_path, **plain)).succeeded()
    assert generations(tmp_path / "out") == generations(tmp_path / "again")


def _replying(replies):
    """In place of the tokenizer's text, which a random model's tokens would never make a number."""

    from mcore_qwen35.trainer.decoding import results

    original = results.as_row

    def as_row(generation, prompts, *others):
        prompts.text_of = lambda output: replies[generation.request.repeat][generation.request.index]
        return original(generation, prompts, *others)

    results.as_row = as_row


def test_eval_scores_repeats_and_its_thresholds_set_the_exit_status(chat_model, tmp_path):
    rows = [
        {"question": "What is 1 and 2?", "answer": "1 + 2 = 3\n#### 3"},
        {"question": "Which?", "choices": ["this", "that"], "answer": 1},
        {"question": "Say something."},
    ]
    run = merged(chat_model, asking(tmp_path, rows, temperature=1), {"eval": {"repeats": 2, "min_accuracy": 0.75}})
    replies = partial(_replying, [["It is 3.", "B", "hi"], ["It is 4.", "(B)", "hi"]])
    assert "Accuracy 75.00% +- 35.36%" in command("eval", run, prepare=replies).succeeded().out
    summary, written = json.loads((tmp_path / "out" / "eval.json").read_text()), generations(tmp_path / "out")
    assert (summary["accuracies"], summary["scored"]) == ([1, 0.5], 2) and summary["plain_tokens_per_second"] > 0
    assert [row.get("correct") for row in written] == [True, True, None, False, True, None]
    assert written[0]["output_ids"] != written[3]["output_ids"]

    stricter = {"eval": {"min_accuracy": 0.8, "min_acceptance_length": 3.9}, "generate": {"output_dir": str(tmp_path)}}
    result = command("eval", run, stricter, prepare=replies)
    result.assert_refused("accuracy is 0.75", "eval.min_acceptance_length is 3.9", status=1)
    assert generations(tmp_path) == generations(tmp_path / "out") == written


def test_finished_rows_are_on_disk_when_the_run_is_killed(base, tmp_path):
    run = merged(base(), asking(tmp_path, [{"input_ids": [1, 2]}] * 5000, batch_size=1))
    path = tmp_path / "out" / "generations.jsonl"
    with started_command("generate", run) as ((process,), result):
        while process.is_alive() and not (path.exists() and path.stat().st_size):
            time.sleep(0.02)
        process.kill()
        assert result().status == -signal.SIGKILL
    assert 0 < len(generations(path.parent)) < 5000 and len(generations(path.parent)[0]["output_ids"]) == 6


def test_a_model_with_no_head_is_named_and_decodes_without_drafts(tmp_path):
    config = text_config()
    trunk = {name: tensor for name, tensor in random_tensors(config).items() if not name.startswith("mtp.")}
    run = merged({"model": {"path": str(write_checkpoint(tmp_path / "model", config, trunk))}}, of_ids(tmp_path))
    command("generate", run).assert_refused("has no MTP head", "generate.drafter: none")
    command("generate", run, {"generate": {"drafter": "none"}}).succeeded()


def test_a_row_ends_with_the_context(chat_model, tmp_path):
    result = command("generate", chat_model, asking(tmp_path, [{"input_ids": [9] * 198}], stop_token_ids=[]))
    (row,) = generations(tmp_path / "out")
    assert (len(row["output_ids"]), row["finish_reason"]) == (2, "length") and "context of 200" in result.err


def rendered(*documents):
    prompts = Prompts(make_job(*documents), lambda line: None)
    return [prompts.tokenizer.decode(row.ids.tolist()) for row in prompts.rows]


def test_every_shape_of_prompt_goes_through_the_chat_template(chat_model, tmp_path):
    asked = {"role": "user", "content": "Hi"}
    rows = [
        {"text": "Hi"},
        {"Question": "Hi", "answer": 4},
        {"instruction": "Hi", "output": "Ho"},
        {"messages": [asked]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
        {"prompt": [asked]},
    ]
    run = merged(chat_model, asking(tmp_path, rows, chat_template_kwargs={"opening": "So"}))
    wanted = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nSo"
    assert rendered(run) == [wanted] * len(rows)
    assert rendered(run, {"generate": {"apply_chat_template": False, "limit": 3}}) == ["Hi"] * 3
    for name, text in (("a.txt", "Hi\r\n\r\nHi"), ("a.csv", "id;prompt\n1;Hi\n2;Hi\n")):
        (tmp_path / name).write_text(text)
        assert rendered(run, {"generate": {"prompts": str(tmp_path / name)}}) == [wanted] * 2


@pytest.mark.parametrize(
    ("row", "keys", "words"),
    [
        ({"text": " "}, {}, "line 2: the prompt is empty"),
        ({"input_ids": []}, {}, "line 2: the prompt is empty"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, {}, "line 2: the prompt is empty"),
        ({"input_ids": [1] * 200}, {}, "line 2: a prompt of 200 tokens leaves no room"),
        ({"text": "a" * 10**6}, {}, "characters leaves no room"),
        ({"input_ids": [300]}, {}, "outside the model's vocabulary"),
        ({"title": "Hi"}, {}, "this has title"),
        ({"text": "Hi", "choices": ["a", "b"], "answer": "C"}, {}, "none of the 2 choices"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, {"apply_chat_template": False}, "need the chat template"),
        ({"text": "Hi"}, {"stop_token_ids": [300]}, "generate.stop_token_ids"),
    ],
)
def test_a_bad_prompt_is_named(chat_model, tmp_path, row, keys, words):
    with pytest.raises(UserError, match=words):
        rendered(chat_model, asking(tmp_path, [{"text": "Hi"}, row], **keys))


def test_without_a_chat_template_text_is_plain_and_messages_are_refused(chat_model, tmp_path):
    folder = shutil.copytree(chat_model["model"]["path"], tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    model = {"model": {"path": str(folder)}}
    assert rendered(model, asking(tmp_path, [{"text": "Hi"}])) == ["Hi"]
    with pytest.raises(UserError, match="line 1: Conversations need a chat template"):
        rendered(model, asking(tmp_path, [{"messages": [{"role": "user", "content": "Hi"}]}]))


def test_defaults_come_from_generation_config(chat_model, tmp_path):
    folder = shutil.copytree(chat_model["model"]["path"], tmp_path / "model")
    published = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [5, 6], "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(published))
    job = make_job({"model": {"path": str(folder)}}, of_ids(tmp_path, top_k=5))
    assert (job.sampling.temperature, job.sampling.top_k, job.sampling.top_p) == (0.6, 5, 1)
    assert Prompts(job, print).stop_tokens == {5, 6, 2} and job.sampling.repetition_penalty == 1.1
    assert make_job(chat_model).sampling.temperature == 0


def test_results_never_replace_the_prompts_or_the_training_data(chat_model, tmp_path):
    path = write_rows(tmp_path / "generations.jsonl", [{"text": "Hi"}])
    command("generate", chat_model, {"generate": {"prompts": str(path)}}, into(tmp_path)).assert_refused("replace")
    training = {"data": {"train": str(tmp_path / "gen*.jsonl")}}
    command("generate", chat_model, of_ids(tmp_path), training, into(tmp_path)).assert_refused("nothing says how")
    command("eval", chat_model, of_ids(tmp_path), training, into(tmp_path)).succeeded()
    training = {"data": {"train": str(tmp_path / "eval-gen*.jsonl")}}
    command("eval", chat_model, of_ids(tmp_path), training, into(tmp_path)).assert_refused("which is data.train")
    assert generations(tmp_path) == [{"text": "Hi"}]


def test_choices_in_columns_and_the_suffix_join_the_question(chat_model, tmp_path):
    row, notes = {"question": "Which?", "A": 1, "B": "two", "answer": "B", "passage": "Once"}, []
    run = merged(chat_model, asking(tmp_path, [row], apply_chat_template=False, prompt_suffix="Be brief."))
    assert rendered(run) == ["Which?\nA. 1\nB. two\nAnswer with the letter.\nBe brief."]
    assert Prompts(make_job(run), notes.append).rows[0].answer == "B" and "passage is not read" in notes[0]


def test_one_variable_of_the_template_can_be_overridden(tmp_path):
    (tmp_path / "run.yaml").write_text("model: {path: a}\ngenerate: {chat_template_kwargs: {kept: 1}}")
    config = load_config(tmp_path / "run.yaml", ["generate.chat_template_kwargs.enable_thinking=false"])
    assert config.generate.chat_template_kwargs == {"kept": 1, "enable_thinking": False}


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("generate", {"generate": {"drafter": "mtp"}, "mtp": {"num_steps": 0}}, "mtp.num_steps: 0 leaves out"),
        ("eval", {"eval": {"min_accuracy": 0.5}}, "none has one"),
        ("eval", {"eval": {"min_acceptance_length": 2}, "generate": {"drafter": "none"}}, "needs drafts"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(chat_model, tmp_path, name, keys, words):
    command(name, chat_model, of_ids(tmp_path), keys).assert_refused(words)
