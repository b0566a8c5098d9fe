"""Conversations as slime, ms-swift, Axolotl and LangChain write them. Nothing in them is passed over in silence."""

import json
import random

import pytest

from harness.chat import documents
from harness.tiny import write_rows
from mcore_qwen35 import UserError
from tests.trainer.data.test_chat import HELLO, TOOLS, call, say, short

WELL = "I'm doing very well, thank you!"


def part(text, **more):
    return {"type": "text", "text": text, **more}


def spans(*listed):
    return [{"begin_offset": begin, "end_offset": end, "train": train} for begin, end, train in listed]


@pytest.mark.parametrize(
    "flag", [{"step_loss_mask": 0}, {"train_detail": []}, {"loss_scale": 0}, {"training": False}], ids=str
)
def test_a_masked_reply_is_context(chat, marked, flag):
    (text,) = marked(chat({"messages": [HELLO[0], HELLO[1] | flag, *HELLO]}).train)
    assert short(text) == "[user\nHi]\n[assistant\nHello]\n[user\nHi]\n[assistant\n«Hello]»\n"


@pytest.mark.parametrize(
    "reply",
    [
        say("assistant", WELL, train_detail=spans((0, 8, False), (9, 18, True), (19, 30, False))),
        say("assistant", WELL, training_detail=json.dumps(spans((9, 18, True)))),
        say("assistant", [part("I'm doing", train=False), part(" very well"), part(", thank you!", weight=0)]),
    ],
    ids=["spans", "unlisted text", "parts"],
)
def test_only_the_marked_text_of_a_reply_and_its_end_are_learnt(chat, marked, reply):
    (text,) = marked(chat({"messages": [HELLO[0], reply]}).train)
    assert short(text) == "[user\nHi]\n[assistant\nI'm doing« very well», thank you!«]»\n"


def test_marks_follow_the_text_through_a_template_that_trims_it_and_moves_its_think_block(chat, marked, template):
    reply = say("assistant", [part(" <think>Hm.</think>", train=False), part("Hm. ")])
    (text,) = marked(chat({"messages": [HELLO[0], reply]}, chat_template=template).train)
    assert short(text) == "[user\nHi]\n[assistant\n<think>\nHm.\n</think>\n\n«Hm.]»\n"


ADD = {"name": "add", "arguments": {"a": 1}}
CALLING = say("assistant", "So.", reasoning_content="Add.", tool_calls=[call("add", {"a": 1})])


@pytest.mark.parametrize(
    ("replies", "tools", "keys"),
    [
        ([CALLING | {"tool_calls": [{"name": "add", "args": {"a": 1}}]}], TOOLS, {}),
        ([say("assistant", "So."), say("tool_call", json.dumps(ADD), reasoning_content="Add.")], TOOLS, {}),
        ([say("assistant", "So."), say("function_call", f"<think>Add.</think>\n{json.dumps(ADD)}")], TOOLS, {}),
        ([CALLING | {"role": "tool_call"}], TOOLS, {}),
        ([CALLING | {"tool_calls": [{"function": {"name": "add"}, "arguments": {"a": 1}}]}], TOOLS, {}),
        ([CALLING | {"tool_calls": [{"name": "add", "arguments": {}, "Args": {"a": 1}}]}], TOOLS, {}),
        (
            [say("gpt", "So."), say("function_call", f"<think>Add.</think><tool_call>{json.dumps(ADD)}</tool_call>")],
            TOOLS,
            {},
        ),
        ([CALLING], [TOOLS[0]["function"]], {}),
        ([CALLING], [{"type": "function", **TOOLS[0]["function"]}], {}),
        ([CALLING | {"tool_calls": [call("add", {"a": 1, "b": None})]}], TOOLS, {"drop_null_arguments": True}),
    ],
)
def test_a_call_gives_the_tokens_of_openais_form(chat, tokenizer, template, replies, tools, keys):
    train = chat({"messages": [HELLO[0], *replies], "tools": tools}, chat_template=template, **keys).train
    options = {"tools": TOOLS, "chat_template": template.read_text(), "return_dict": False}
    assert documents(train)[0][0] == tokenizer.apply_chat_template([HELLO[0], CALLING], **options)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([HELLO[0], HELLO[1] | {"score": 3}], "`score` in a message, which is not read"),
        ([say("user", [part("Hi", language="en")]), HELLO[1]], "`language`"),
        ([HELLO[0], CALLING | {"tool_calls": [ADD | {"status": "done"}]}], "`status`"),
        ([HELLO[0], HELLO[1] | {"name": "x"}], "`name`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_used_is_counted(chat, template, messages, words):
    assert f"1 rows with {words}" in chat({"messages": messages}, chat_template=template).summary[0]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (HELLO[1] | {"lossMask": 0}, "`lossMask` looks like a mask"),
        (say("assistant", [part("a", token_weights=[1])]), "`token_weights` looks like a mask"),
        (CALLING | {"tool_calls": [ADD | {"mask": 0}]}, "`mask` looks like a mask"),
        (HELLO[1] | {"loss_scale": -0.5}, "`loss_scale` must be a number from 0"),
        (HELLO[1] | {"train_detail": [{"begin_offset": 0, "end_offset": 2, "mask": 0}]}, "`mask` looks like a mask"),
        (HELLO[1] | {"weight": 0.5, "loss_scale": 0.25}, "two different weights"),
        (HELLO[1] | {"weight": "nan"}, "`weight` must be a number from 0"),
        (say("assistant", [part("a", train=True)], loss=False), "Remove one mark"),
        (HELLO[1] | {"train_detail": spans((2, 9, True))}, "within the content's 5 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_that_cannot_be_honoured_is_refused(chat, reply, words):
    with pytest.raises(UserError, match=f"line 1: message 2.*{words}"):
        chat({"messages": [HELLO[0], reply]})


def test_in_generated_conversations_each_word_is_learnt_or_context_as_it_is_marked(chat, marked, template):
    generator, rows, expected = random.Random(0), [], []
    for _ in range(40):
        words, messages, learnt = iter(range(100, 1000)), [], {}

        def word(is_learnt, words=words, learnt=learnt):
            learnt[text := f"{next(words)};"] = is_learnt
            return text

        for is_last in [False] * generator.randrange(3) + [True]:
            kept = is_last or generator.random() < 0.6
            marks = [generator.random() < 0.6 for _ in range(3)]
            flag = {generator.choice(["loss", "training", "step_loss_mask", "loss_scale"]): int(kept)}
            added = {"name": "f", generator.choice(["args", "arguments", "parameters"]): {"a": word(kept)}}
            reply = say("assistant", [part(word(kept and mark), train=kept and mark) for mark in marks], **flag)
            messages += [say("user", word(False)), reply, say("tool_call", json.dumps(added), **flag)]
        rows.append({"messages": messages})
        expected.append(learnt)
    for text, learnt in zip(marked(chat(*rows, chat_template=template).train), expected, strict=True):
        assert {
            word: text[: text.index(word)].count("«") > text[: text.index(word)].count("»") for word in learnt
        } == learnt


@pytest.mark.parametrize("rows", [["first doc", "second doc", "Text", "fourth doc"], ["Text", "second doc"]])
def test_a_cell_that_reads_like_a_header_stays_a_cell(data, marked, tmp_path, rows):
    (path := tmp_path / "a.csv").write_text("id,body\n" + "".join(f"{at},{row}\n" for at, row in enumerate(rows, 1)))
    texts = marked(data(train={"path": path, "columns": {"text": "body"}}).train)
    assert [text[1:].partition("<|")[0] for text in texts] == rows
    with pytest.raises(UserError, match="this has id, body"):
        data(train=path)


def test_a_replys_weight_lies_on_its_own_tokens_through_truncation_and_a_blend(data, tokenizer, tmp_path):
    messages = [HELLO[0], HELLO[1] | {"loss_scale": 0.25}, HELLO[0], say("assistant", WELL, weight=0.5)]
    files = [write_rows(tmp_path / f"{at}.jsonl", [{"messages": row}]) for at, row in enumerate((messages, HELLO))]
    length = len(tokenizer.apply_chat_template(messages, return_dict=False)) - 2
    batch = data(train=files, seq_length=length).train.batch(range(2))
    learnt = {weight: (batch.weights == weight) & (batch.labels != -100) for weight in (0.25, 0.5, 1)}
    texts = {weight: tokenizer.decode(batch.tokens[at]) for weight, at in learnt.items()}
    assert texts == {0.25: "Hello<|im_end|>", 0.5: WELL, 1: "Hello<|im_end|>"}


def test_a_masked_word_is_not_learnt_for_the_space_before_it(chat, marked):
    reply = say("assistant", [part("What is the "), part("weather", train=False), part("?")])
    assert "«What is the» weather«?" in marked(chat({"messages": [HELLO[0], reply]}).train)[0]


def test_in_generated_conversations_no_word_disappears_without_a_count_or_a_refusal(chat, marked, template):
    """A word is put in a random field of a random message, part or call."""
    generator = random.Random(0)
    names = ["content", "value", "text", "reasoning_content", "thinking", "name", "arguments", "args", "input", "note"]
    for _ in range(60):
        asked, said, called = say("user", [part("Hi")]), say("assistant", [part("So.")]), {"name": "f"}
        reply = said | {"tool_calls": [{"function": called}]}
        messages = [asked, reply, *HELLO * generator.randrange(2)]
        holder = generator.choice(
            [asked, reply, asked["content"][0], said["content"][0], reply["tool_calls"][0], called]
        )
        name = generator.choice(names)
        holder[name] = {"7319": 1} if name in ("arguments", "args", "input") else "7319"
        try:
            data = chat({"messages": messages}, chat_template=template, supervised_turns="all")
        except UserError as refusal:
            assert f"`{name}`" in str(refusal) or "only the assistant" in str(refusal), messages
        else:
            assert "7319" in marked(data.train)[0] or "1 rows with" in data.summary[0], messages


@pytest.mark.parametrize("text", ["body\nfirst\nsecond\nText\nmore\n", "id,body,note\n1,a,\n2,b,\nx,Text,\n4,d,\n"])
def test_rows_are_never_taken_for_a_title(data, tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match="this has .*body.*line 4 is the header"):
        data(train=path)


def test_a_title_as_wide_as_its_table_ends_at_a_blank_line(data, marked, tmp_path):
    (path := tmp_path / "a.csv").write_text("Exported,today\nAuthor,us\n\nid,text\n1,Hello\n")
    assert marked(data(train=path).train) == ["«Hello<|endoftext|>»"]


def test_a_token_rows_weight_may_be_one_cell_and_an_unknown_mask_is_refused(data, chat, tmp_path):
    (path := tmp_path / "a.csv").write_text('input_ids,weight\n"[5, 6, 7]",0.5\n')
    assert data(train=path).train.batch([0]).weights[0, :3].tolist() == [0.5] * 3
    with pytest.raises(UserError, match="`response_mask` looks like a mask"):
        chat({"input_ids": [5, 6], "response_mask": [0, 1]})
