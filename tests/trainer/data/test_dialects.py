"""Rows as other tools write them give the tokens of the clean row, or are refused by name."""

import csv
import json

import pytest

from harness.chat import documents
from harness.tiny import write_rows
from mcore_qwen35 import UserError
from tests.trainer.data.test_chat import call, say, short

U = say("user", "What is the weather?")
A = say("assistant", "It is fine.")
B = say("assistant", "Rain.")
THOUGHT = A | {"reasoning_content": "Look."}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "unit": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "scale": {"type": "number"},
    },
}
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
ROME = {"name": "weather", "arguments": {"city": "Rome"}}
CALLING = say("assistant", "So.", reasoning_content="Ask.", tool_calls=[call(**OSLO), call(**ROME)])
CALLED = {"messages": [say("system", "Be brief."), U, CALLING, say("tool", "rain"), say("tool", "sun"), A]}
CALLED["tools"] = TOOLS


def typed_call(written):
    return f"<tool_call>\n{json.dumps(written)}\n</tool_call>"


def typed_result(text):
    return f"<tool_response>\n{text}\n</tool_response>"


def calling(arguments):
    return {"messages": [U, say("assistant", "", tool_calls=[call("weather", arguments)])], "tools": TOOLS}


def with_messages(*replaced):
    """`CALLED`, with these messages in place of the calls and their results."""
    return CALLED | {"messages": [*CALLED["messages"][:2], *replaced, A]}


@pytest.fixture(params=["qwen3.5", "as qwen3.8"])
def any_template(request, shared_data, tmp_path):
    """Qwen3.8's template differs in that it never looks for a think block in the content, and keeps all reasoning."""
    path = shared_data / "templates" / "qwen3_5_think.jinja"
    if request.param == "qwen3.5":
        return path
    text = path.read_text()
    for old, new in (("if '</think>' in content", "if false"), ("if loop.index0 > ns.last_query_index", "if true")):
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "later.jinja").write_text(text)
    return tmp_path / "later.jinja"


@pytest.fixture
def think(shared_data):
    return shared_data / "templates" / "qwen3_5_think.jinja"


@pytest.fixture
def clean(tokenizer):
    def tokens(row, template):
        return tokenizer.apply_chat_template(
            row["messages"], tools=row.get("tools"), chat_template=template.read_text(), return_dict=False
        )

    return tokens


ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "weather", "description": "Look it up.", "input_schema": PARAMETERS}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "messages": [
        U,
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": "Ask.", "signature": "abc"},
                {"type": "text", "text": "So.", "citations": None},
                {"type": "tool_use", "id": "1", "name": "weather", "input": OSLO["arguments"]},
                {"type": "tool_use", "id": "2", "name": "weather", "input": ROME["arguments"]},
            ],
        ),
        say(
            "user",
            [
                {"type": "tool_result", "tool_use_id": "1", "content": "rain"},
                {"type": "tool_result", "tool_use_id": "2", "content": [{"type": "text", "text": "sun"}]},
            ],
        ),
        A,
    ],
}
LLAMA_FACTORY_PARTS = [
    {"type": "reasoning", "value": "Ask."},
    {"type": "text", "value": "So."},
    {"type": "tool_call", "value": json.dumps(OSLO)},
    {"type": "tool_call", "value": json.dumps(ROME)},
]
RESULTS = CALLED["messages"][3:5]
TYPED = say("assistant", f"<think>\nAsk.\n</think>\n\nSo.\n{typed_call(OSLO)}\n{typed_call(ROME)}")
SPOKEN = say("assistant", "So.", reasoning_content="Ask.")
SAME_AS_CLEAN = {
    "functions": ({"messages": CALLED["messages"], "functions": [FUNCTION]}, CALLED),
    "functions beside no tools": (CALLED | {"tools": [], "functions": json.dumps([FUNCTION])}, CALLED),
    "tools in the system message": (
        {"messages": [CALLED["messages"][0] | {"functions": json.dumps(TOOLS)}, *CALLED["messages"][1:]]},
        CALLED,
    ),
    "parameters as a string": (CALLED | {"tools": [FUNCTION | {"parameters": json.dumps(PARAMETERS)}]}, CALLED),
    "anthropic": (ANTHROPIC, CALLED),
    "parts with values": (
        with_messages(
            say("assistant", LLAMA_FACTORY_PARTS, loss_weight=1.0),
            *(say("tool", [{"type": "text", "value": text}], loss_weight=0.0) for text in ("rain", "sun")),
        ),
        CALLED,
    ),
    "responses api": (
        with_messages(
            SPOKEN,
            *(
                {"type": "function_call", "call_id": "1", "name": "weather", "arguments": json.dumps(held["arguments"])}
                for held in (OSLO, ROME)
            ),
            *({"type": "function_call_output", "call_id": "1", "output": text} for text in ("rain", "sun")),
        ),
        CALLED,
    ),
    "calls in a second message": (
        with_messages(SPOKEN, say("assistant", None, tool_calls=CALLING["tool_calls"]), *RESULTS),
        CALLED,
    ),
    "typed, results of a tool": (
        with_messages(TYPED, *(say("tool", typed_result(text)) for text in ("rain", "sun"))),
        CALLED,
    ),
    "typed, results in one message": (
        with_messages(TYPED, say("tool", typed_result("rain") + "\n" + typed_result("sun"))),
        CALLED,
    ),
    "typed, results of the user": (
        with_messages(TYPED, say("user", "<tool_response>rain</tool_response><tool_response>sun</tool_response>")),
        CALLED,
    ),
    "typed and in a field": (with_messages(CALLING | TYPED, *RESULTS), CALLED),
    "think block": ({"messages": [U, say("assistant", "<think>Look.</think>It is fine.")]}, {"messages": [U, THOUGHT]}),
    "closing tag only": (
        {"messages": [U, say("assistant", "Look.\n</think>\n\nIt is fine.")]},
        {"messages": [U, THOUGHT]},
    ),
    "empty think block": (
        {"messages": [U, say("assistant", "<think>\n\n</think>\n\nIt is fine.")]},
        {"messages": [U, A]},
    ),
    "reasoning twice": (
        {"messages": [U, THOUGHT | {"content": "<think>\nLook.\n</think>\n\nIt is fine."}]},
        {"messages": [U, THOUGHT]},
    ),
    "reasoning in a message of its own": (
        {"messages": [U, say("assistant", "<think>Look.</think>"), A]},
        {"messages": [U, THOUGHT]},
    ),
    "pairs": (
        {"system": "S", "conversation": [{"human": U["content"], "assistant": held["content"]} for held in (A, B)]},
        {"messages": [say("system", "S"), U, A, U, B]},
    ),
    "xtuner's pairs": (
        {"conversation": [{"system": "S", "input": U["content"], "output": A["content"]}]},
        {"messages": [say("system", "S"), U, A]},
    ),
    "history of messages": (
        {"history": [U, A], "query": U["content"], "response": "Rain."},
        {"messages": [U, A, U, B]},
    ),
    "refusal": ({"messages": [U, say("assistant", None, refusal="It is fine.")]}, {"messages": [U, A]}),
    "columns that repeat the row": (
        {"messages": [U, A], "prompt": U["content"], "chosen": [U, A], "rejected": [U, B], "solution": "Fine"},
        {"messages": [U, A]},
    ),
    "a good answer": ({"messages": [U, A], "label": True, "rejected_response": "Rain."}, {"messages": [U, A]}),
    "results out of order": (
        with_messages(
            CALLING | {"tool_calls": [call(**OSLO) | {"id": "a"}, call(**ROME) | {"id": "b"}]},
            say("tool", "sun", tool_call_id="b"),
            say("tool", "rain", tool_call_id="a"),
        ),
        CALLED,
    ),
    "camel case": (
        with_messages(say("assistant", "So.", reasoningContent="Ask.", toolCalls=CALLING["tool_calls"]), *RESULTS),
        CALLED,
    ),
    "a message in a cell": ({"prompt": json.dumps([U]), "response": json.dumps(A)}, {"messages": [U, A]}),
    "a label that is the answer": (
        {"instruction": U["content"], "output": "bad", "label": "bad"},
        {"messages": [U, say("assistant", "bad")]},
    ),
    "a request's settings": (
        {"messages": [U, A], "reasoning": "high", "options": {"temperature": 0.7}, "is_train": True},
        {"messages": [U, A]},
    ),
    "a class": ({"messages": [U, A], "label": "weather", "training_set": "first"}, {"messages": [U, A]}),
    "padded nulls": (calling({"city": "Oslo", "days": None}), calling({"city": "Oslo"})),
    "a null that the schema allows": (calling({"unit": None, "days": None}), calling({"unit": None})),
    "a widened integer": (calling({"days": 3.0, "scale": 2.0}), calling({"days": 3, "scale": 2.0})),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_a_dialect_gives_the_tokens_and_labels_of_the_clean_row(chat, clean, any_template, name):
    written, expected = SAME_AS_CLEAN[name]
    (ours,) = documents(chat(written, chat_template=any_template).train)
    assert ours[0] == clean(expected, any_template)
    assert [ours] == documents(chat(expected, chat_template=any_template).train)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_arrows_padding_and_widening_are_undone(data, clean, think, tmp_path, suffix):
    import pyarrow
    from pyarrow import parquet

    other = {"name": "other", "description": "", "parameters": {"type": "object", "properties": {"days": {}}}}
    other["parameters"]["properties"] = {"days": {"type": "number"}, "size": {"type": "integer", "minimum": 1}}
    second = say("assistant", "", tool_calls=[call("other", {"days": 1.5})])
    rows = [
        calling({"city": "Oslo", "days": 3}),
        {"messages": [U, second], "tools": [{"type": "function", "function": other}]},
    ]
    table = pyarrow.Table.from_pylist(rows)
    assert table.to_pylist()[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"city": None, "days": 1.5}
    path = tmp_path / f"rows.{suffix}"
    if suffix == "parquet":
        parquet.write_table(table, path)
    else:
        write_rows(path, table.to_pylist())
    found = [tokens for tokens, _ in documents(data(train=path, chat_template=think).train)]
    assert found == [clean(row, think) for row in rows]


def test_a_null_that_is_required_or_lies_in_a_free_form_object_is_kept(chat, clean, think):
    schema = {"type": "object", "properties": {"data": {"type": "object"}, "any": {}, "v": {"type": "string"}}}
    row = calling({"data": {"deleted_at": None}, "any": None, "v": None})
    row["tools"] = [{"type": "function", "function": {"name": "weather", "parameters": schema | {"required": ["v"]}}}]
    assert documents(chat(row, chat_template=think).train)[0][0] == clean(row, think)


def test_arguments_can_be_kept_as_they_are_written(chat, clean, think):
    row = calling({"city": None, "days": 3.0})
    assert documents(chat(row, chat_template=think, drop_null_arguments=False).train)[0][0] == clean(row, think)


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"train": False}, {"loss_mask": 0}, {"Loss": "FALSE"}, {"label": False}, {"kto_tag": False}],
    ids=str,
)
@pytest.mark.parametrize(
    "row",
    [{"messages": [U, B]}, {"prompt": "Q", "completion": "A"}, {"input_ids": [5, 6, 7]}],
    ids=lambda row: min(row),
)
def test_a_row_that_is_marked_as_not_to_be_learnt_is_not(chat, row, mark):
    def supervised(*rows):
        return sum(label != -100 for _, labels in documents(chat(*rows).train) for label in labels)

    assert supervised(row, row | mark) == supervised(row) > 0


def test_a_text_row_can_be_switched_off_but_not_weighed(chat, marked):
    assert marked(chat({"text": "Hello", "label": 0}, {"text": "there", "train": False}).train) == [
        "«Hello<|endoftext|>»"
    ]
    with pytest.raises(UserError, match="the weight 0.5"):
        chat({"text": "Hello", "weight": 0.5})


def test_a_rows_weight_multiplies_its_replies(chat):
    batch = chat({"messages": [U, A | {"weight": 0.5}, U, B], "weight": 4}).train.batch([0])
    assert set(batch.weights[batch.labels != -100].tolist()) == {2, 4}


OSLO_TEXT = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
ROME_TEXT = OSLO_TEXT.replace("Oslo", "Rome")
EMPTY = "<think>\n\n</think>\n\n"


def call_message(written, **flags):
    return say("tool_call", json.dumps(written), **flags)


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([say("assistant", "It is", loss=False), say("assistant", " fine.")], f"{EMPTY}It is« fine.]»"),
        ([say("assistant", "It is"), say("assistant", " fine.", weight=0)], f"{EMPTY}«It is» fine.]"),
        ([say("assistant", "<think>\nLook.\n</think>\n", loss=False), A], "<think>\nLook.\n</think>\n\n«It is fine.]»"),
        (
            [say("assistant", "<think>\nLook.", train=False), say("assistant", " Hello</think>Rain.")],
            "<think>\nLook.« Hello\n</think>\n\nRain.]»",
        ),
        (
            [call_message(OSLO, loss=False), call_message(ROME), say("tool", "x"), A],
            f"{EMPTY}{OSLO_TEXT}\n{ROME_TEXT}]\n[user\n{typed_result('x')}]\n[assistant\n«{EMPTY}It is fine.]»",
        ),
        (
            [say("assistant", "It", loss=False), say("assistant", " is", label=False), say("assistant", " fine.")],
            f"{EMPTY}It is« fine.]»",
        ),
        ([call_message(OSLO, loss=False), call_message(ROME, loss=True)], f"{EMPTY}{OSLO_TEXT}«\n{ROME_TEXT}]»"),
        ([say("assistant", "So", loss=False), call_message(OSLO)], f"{EMPTY}So«\n\n{OSLO_TEXT}]»"),
        ([say("assistant", "So", tool_calls=[OSLO | {"loss": False}])], f"«{EMPTY}So»\n\n{OSLO_TEXT}«]»"),
    ],
    ids=[
        "first",
        "second",
        "reasoning",
        "prefill",
        "parallel calls",
        "three",
        "one call",
        "text before",
        "listed call",
    ],
)
def test_each_part_of_a_split_reply_has_its_own_mark(chat, marked, any_template, replies, expected):
    (text,) = marked(chat({"messages": [U, *replies]}, chat_template=any_template).train)
    assert short(text) == f"[user\nWhat is the weather?]\n[assistant\n{expected}\n"


def test_each_part_of_a_split_reply_has_its_own_weight(chat, tokenizer, clean, any_template):
    replies = [say("assistant", "<think>\nLook.\n</think>\n", loss_scale=1.0), A | {"loss_scale": 2.0}]
    train = chat({"messages": [U, *replies]}, chat_template=any_template).train
    assert documents(train)[0][0] == clean({"messages": [U, THOUGHT]}, any_template)
    batch = train.batch([0])
    texts = [tokenizer.decode(batch.tokens[(batch.weights == weight) & (batch.labels != -100)]) for weight in (1, 2)]
    assert texts == ["<think>\nLook.\n</think>\n\n", "It is fine.<|im_end|>"]


def test_every_turn_is_learnt_with_its_reasoning(chat, marked, clean, any_template):
    messages = [U, THOUGHT, U, B | {"reasoning_content": "Hello."}]
    train = chat({"messages": messages}, chat_template=any_template).train
    lengths = [4] if any_template.name == "later.jinja" else [2, 4]
    assert [tokens for tokens, _ in documents(train)] == [
        clean({"messages": messages[:length]}, any_template) for length in lengths
    ]
    learnt = [part.partition("»")[0] for text in marked(train) for part in short(text).split("«")[1:]]
    assert learnt == ["<think>\nLook.\n</think>\n\nIt is fine.]", "<think>\nHello.\n</think>\n\nRain.]"]


def test_a_split_keeps_a_conversations_turns_together(chat, marked, think):
    rows = [{"messages": [say("user", name), THOUGHT, U, THOUGHT, U, THOUGHT]} for name in ("first", "second")]
    made = chat(*rows, chat_template=think, split="2,1")
    assert ["first" in text for text in marked(made.train)] == [True] * 3
    assert ["second" in text for text in marked(made.valid["valid"])] == [True] * 3


def test_a_template_with_no_field_for_reasoning_or_calls_gets_them_in_the_text(chat, marked):
    typed = f"<think>Ask.</think>{typed_call(OSLO)}"
    texts = marked(chat({"messages": [U, THOUGHT]}, {"messages": [U, say("assistant", typed)]}).train)
    assert [short(text).partition("«")[2] for text in texts] == [
        "<think>\nLook.\n</think>\n\nIt is fine.]»\n",
        f"{typed}]»\n",
    ]
    with pytest.raises(UserError, match="leaves out a tool call"):
        chat({"messages": CALLED["messages"]})
    with pytest.raises(UserError, match="leaves out the row's `tools`"):
        chat({"messages": [say("user", "Hi"), A], "tools": TOOLS})


def test_a_column_is_a_variable_of_the_template(data, marked, tmp_path):
    from harness.chat import CHATML

    (own := tmp_path / "own.jinja").write_text("{{ enable_thinking is false }}" + CHATML)
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([["messages", "enable_thinking"], [json.dumps([U, A]), "FALSE"]])
    assert marked(data(train=tmp_path / "rows.csv", chat_template=own).train)[0].startswith("True<")


REFUSED = {
    "`chosen`": {"conversations": [U, A, U], "chosen": A | {"content": "Sun."}, "rejected": B},
    "`context`": {"question": "Who?", "context": "Ann came.", "answer": "Ann"},
    "`input`": {"prompt": "Who?", "input": "Ann came.", "response": "Ann"},
    "`reasoning`": {"instruction": "Who?", "reasoning": "Hm.", "output": "Ann"},
    "`choices`": {"question": "Who?", "choices": ["Ann", "Bo"], "answer": "A"},
    "`question`": {"prompt": "Answer briefly.", "question": "Who?", "answer": "Ann"},
    "`documents`": {"messages": [U, A], "documents": [{"title": "Oslo", "text": "Sunny."}]},
    "`history`": {"messages": [U, A], "history": [["Hi", "Hello"]]},
    "`response`": {"messages": [U, A, U], "response": "Sun."},
    "`story`": {"prompt": "Go on.", "story": "Once", "response": "Once upon a time"},
    "`thinking`": {"prompt": "Who?", "thinking": {"step": "Hm."}, "response": "Ann"},
    "`completion`": {"text": "Who?", "completion": "Ann"},
    "`image_url`": {"messages": [say("user", "<image>"), A], "image_url": "a.png"},
    "`label` is false": {"question": "Is it green?", "answer": "No", "label": False},
    "`shift_labels`": {"input_ids": [5, 6, 7], "shift_labels": [-100, 7, -100]},
    "`prompt_length`": {"input_ids": [5, 6, 7], "prompt_length": 2},
    "has `reasoning_details`": {"messages": [U, A | {"reasoning_details": [{"text": "Hm."}]}]},
    "an object that is no part": {"messages": [U, CALLING, say("tool", [{"title": "T", "content": "rain"}]), A]},
    "Remove what stands before": {
        "messages": [U, say("assistant", f"<tool_call>```json\n{json.dumps(OSLO)}\n```</tool_call>")]
    },
    "`videos`": {"messages": [U, A], "videos": ["a.mp4"]},
    "`label` is 0": {"messages": [U, B], "label": 0},
    "`train_on_turns` looks like a mask": {"messages": [U, A], "train_on_turns": [1]},
    "`loss_mask` must be": {"messages": [U, A], "loss_mask": [0, 1]},
    "`input` and `context`": {"instruction": "Who?", "input": "a", "context": "b", "output": "Ann"},
    "`tools` and `functions`": {"messages": [U, A], "tools": TOOLS, "functions": [{"name": "other"}]},
    "<bbox> and a column `objects`": {"messages": [U, say("assistant", "<bbox>")], "objects": {"bbox": [[1, 2]]}},
    "as Python prints them": {"prompt": str([U]), "completion": "A"},
    "the response begins with the user's": {"prompt": [U], "completion": [U, A]},
    "two different reasonings": {"messages": [U, THOUGHT | {"content": "<think>Other.</think>A"}]},
    "`reasoning_content` and `thinking`": {"messages": [U, THOUGHT | {"thinking": "Other."}]},
    "`content` and `value`": {"messages": [U, A | {"value": "Other."}]},
    "never closes it": {"messages": [U, say("assistant", "<think>Hm, and")]},
    "text before its think block": {"messages": [U, say("assistant", "First. <think>Hm.</think> Then.")]},
    "text after a <tool_call>": {"messages": [U, say("assistant", typed_call(OSLO) + " Done.")]},
    "<tool_call> that is not valid JSON": {"messages": [U, say("assistant", "<tool_call>{'a': 1}</tool_call>")]},
    "`argz` and no `arguments`": {"messages": [U, say("assistant", "", tool_calls=[{"name": "f", "argz": {"a": 1}}])]},
    "marked to be learnt": {"messages": [U | {"train": True}, A]},
    "only the assistant has reasoning": {"messages": [U | {"reasoning": "Hm."}, A]},
    "has `context`": {"messages": [U | {"context": "Oslo."}, A]},
    "`position_ids` must rise by 1": {"input_ids": [5, 6, 7], "position_ids": [0, 1, 9]},
    "`seq_lengths` is": {"input_ids": [5, 6, 7], "seq_lengths": [2, 2]},
    "disagree": {"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2], "position_ids": [0, 1, 2, 0]},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(chat, think, words):
    with pytest.raises(UserError) as refusal:
        chat(REFUSED[words], chat_template=think)
    assert words in str(refusal.value) and "chat.jsonl, line 1" in str(refusal.value)


@pytest.mark.parametrize(
    ("words", "source", "expected"),
    [
        (
            "`chosen`",
            {"columns": {"prompt": "conversations", "response": "chosen"}},
            [U, A, U, say("assistant", "Sun.")],
        ),
        ("`context`", {"columns": {"input": "context"}}, [say("user", "Who?\nAnn came."), say("assistant", "Ann")]),
        ("`context`", {"ignore_columns": "Context"}, [say("user", "Who?"), say("assistant", "Ann")]),
        (
            "`reasoning`",
            {"columns": {"reasoning": "reasoning"}},
            [say("user", "Who?"), say("assistant", "Ann", reasoning_content="Hm.")],
        ),
    ],
)
def test_the_remedy_that_a_refusal_gives_works(data, clean, think, tmp_path, words, source, expected):
    path = write_rows(tmp_path / "rows.jsonl", [REFUSED[words]])
    train = data(train={"path": path, **source}, chat_template=think).train
    assert documents(train)[0][0] == clean({"messages": expected}, think)


def test_naming_the_messages_does_not_pass_over_a_chosen_answer(data, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [REFUSED["`chosen`"]])
    with pytest.raises(UserError, match="`chosen`"):
        data(train={"path": path, "columns": {"messages": "conversations"}})


@pytest.mark.parametrize(
    "packing",
    [
        {"seq_lengths": [3, 2]},
        {"position_ids": [0, 1, 2, 0, 1]},
        {"cu_seqlens": [0, 3, 5]},
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"document_ids": [4, 4, 4, 9, 9]},
        {"input_ids": [0, 5, 6, 7, 8, 9], "attention_mask": [0, 1, 1, 1, 1, 1], "seq_lengths": [3, 2]},
        {"input_ids": [5, 6, 7, 8, 9, 0, 0], "position_ids": [0, 1, 2, 0, 1, 0, 0]},
    ],
    ids=str,
)
def test_a_packed_token_row_is_several_documents(chat, packing):
    train = chat({"input_ids": [5, 6, 7, 8, 9]} | packing).train
    assert [tokens for tokens, _ in documents(train)] == [[5, 6, 7], [8, 9]]


def test_cutting_much_is_refused_with_a_length_that_would_do(chat):
    rows = [{"input_ids": [5] * length} for length in [50] * 40 + [190, 300]]
    with pytest.raises(UserError, match=r"would cut 14.8% .* A length of 192 would do, and 320"):
        chat(*rows, seq_length=64)  # 362 of 2,448 targets
    assert "1 rows past 192 tokens truncated" in chat(*rows, seq_length=192).summary[0]
    assert "2 rows past 64 tokens truncated" in chat(*rows, seq_length=64, too_long="truncate").summary[0]
