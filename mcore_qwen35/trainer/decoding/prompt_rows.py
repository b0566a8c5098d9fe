"""Reads what each row of `generate.prompts` asks, and the answer that it expects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import Source
from mcore_qwen35.trainer.data.chat.conversations import Conversation, count_images, read_conversation
from mcore_qwen35.trainer.data.chat.masks import Passage
from mcore_qwen35.trainer.data.dialects import COLUMNS, IMAGES, fold
from mcore_qwen35.trainer.data.readers.columns import without_ignored
from mcore_qwen35.trainer.data.readers.locations import Location
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.readers.streams import Record, checked_text
from mcore_qwen35.trainer.data.rows import Text, beside, read_parts
from mcore_qwen35.trainer.data.token_rows import Tokens, read_documents
from mcore_qwen35.trainer.data.values import is_blank
from mcore_qwen35.trainer.decoding.answers import LETTERS, Choices, reference

# The usual columns for each part of a row. The first of these parts that a row has is its prompt.
_ASKING = {
    "input_ids": ("input_ids",),
    "messages": COLUMNS["messages"],
    "prompt": ("prompt", "question", "instruction", "query", "problem", "input"),
    "text": ("text",),
}
_OTHERS = {
    "input": COLUMNS["input"],
    "system": COLUMNS["system"],
    "tools": COLUMNS["tools"],
    "response": ("answer", "answerkey", "ground_truth", "target", "label", "solution"),
    **IMAGES,
    "choices": ("choices", "options"),
    **{letter: (letter.lower(),) for letter in LETTERS[:10]},  # a column for each choice
    **{name: (name,) for name in ("history", "chat_template_kwargs", "attention_mask", *COLUMNS["variable"])},
}
_OF_A_CHAT = {"system", "tools", "history", "chat_template_kwargs", *COLUMNS["variable"]}


@dataclass(frozen=True)
class PromptRow:
    asked: Tokens | Conversation
    text: str | None = None  # where the row is a text alone, which needs no chat template
    answer: str | None = None
    unscorable: bool = False  # it has an answer, which is neither a number nor a choice


def read_prompt_rows(
    location: Location, vocab_size: int, notes: Notes, images: bool, suffix: str
) -> Iterator[PromptRow]:
    """Yields the rows of one source of prompts.

    Args:
        location: The source.
        vocab_size: Bounds the tokens of a row of `input_ids`.
        notes: Counts the rows that have unread columns.
        images: Whether image columns are read.
        suffix: A line to add to each question.
    """
    source = location.source
    if location.kind == "indexed" or source.weight or source.format != "auto":
        raise UserError(f"{location}: prompts are rows with no `weight` or `format`. Name their parts under `columns`.")
    for number, part in enumerate(read_parts(location, partial(_asks, source), notes)):
        for where, row in _records(part):
            parts = _parts(without_ignored(row, source), source, where, notes)
            if not images:
                parts.pop("images", None)
            found = _prompt_row(parts, where, vocab_size, suffix)
            yield replace(found, asked=beside(found.asked, location, number))


def _records(items: Iterable[Record | Text]) -> Iterator[Record]:
    """Each line of a plain text file that isn't blank is a prompt."""
    line_number = 0
    unfinished_line = ""  # A block of text may end inside a line.
    for item in items:
        if not isinstance(item, Text):
            yield item
            continue
        lines = (unfinished_line + item.text).split("\n")
        unfinished_line = "" if item.ends_document else lines.pop()
        for line in lines:
            line_number += 1
            if line.strip():
                yield f"{item.where}, line {line_number}", {"text": line}


def _columns(source: Source, names: Iterable[str]) -> dict[str, str]:
    """Returns the column of each part that is there. No column serves two parts."""
    named = source.columns.model_dump(exclude_none=True)
    unused = {fold(name): name for name in names}
    found = {}
    for part, column in named.items():
        if fold(column) in unused:
            found[part] = unused.pop(fold(column))
    # If the source names its prompt's column, no other column is taken for a prompt.
    names_the_prompt = any(part in named for part in _ASKING)
    usual_columns = _OTHERS if names_the_prompt else _ASKING | _OTHERS
    for part, usual in usual_columns.items():
        column = next((column for column in usual if column in unused), None)
        if column and part not in named:
            found[part] = unused.pop(column)
    return found


def _asks(source: Source, names: Iterable[str]) -> bool:
    """Returns whether one of these columns holds a prompt."""
    return bool(_columns(source, names).keys() & _ASKING.keys())


def _parts(row: dict[str, Any], source: Source, where: str, notes: Notes) -> dict[str, Any]:
    """Returns the row's values by what they mean. Blank ones are left out."""
    columns = _columns(source, row)
    named = source.columns.model_dump(exclude_none=True)
    missing = [column for part, column in named.items() if part not in columns]
    if missing or not columns.keys() & _ASKING.keys():
        needs = f"`{missing[0]}`, which `columns` names" if missing else "`messages`, `text`, `question` or `input_ids`"
        raise UserError(f"{where}: a prompt needs {needs}; this has {', '.join(list(row)[:10])[:200] or 'no keys'}.")
    parts = {part: row[column] for part, column in columns.items() if not is_blank(row[column])}
    if not parts.keys() & _ASKING.keys():
        raise UserError(f"{where}: the prompt is empty.")
    unread = [name[:40] for name in row if name not in columns.values()]
    if unread:
        notes.add(f"rows whose {', '.join(unread[:10])} is not read", where)
    if {"A", "B"} <= parts.keys() and "choices" not in parts:
        parts["choices"] = {letter: parts[letter] for letter in LETTERS if letter in parts}
    return parts


def _prompt_row(parts: dict[str, Any], where: str, vocab_size: int, suffix: str) -> PromptRow:
    choices = Choices.of(parts.get("choices", []), where)
    given_answer = parts.pop("response", None)
    answer = None
    if given_answer is not None:
        answer = choices.letter_of(given_answer, where) if choices.texts else reference(given_answer)
    unscorable = given_answer is not None and answer is None
    if "input_ids" in parts:
        if suffix:
            raise UserError(f"{where}: input_ids are taken as they are, so generate.prompt_suffix can't be added.")
        return PromptRow(_token_prompt(parts, where, vocab_size), None, answer, unscorable)

    written = parts.get("prompt", parts.get("text"))
    chat = read_conversation(parts | {"prompt": written, "response": ""}, where)
    messages = list(chat.messages)
    # A row of training data ends with the reply that is now asked for. In GSM8K's form, that holds the answer.
    while messages and messages[-1].is_assistants:
        reply = messages.pop().content.text
        if given_answer is None and not answer and "####" in reply:
            answer = reference(reply)
    if not any(message.content.text.strip() for message in messages if message.role != "system"):
        raise UserError(f"{where}: the prompt is empty.")

    added = str(choices) if choices.texts else ""
    if suffix:
        added += f"\n{suffix}"
    messages[-1] = replace(messages[-1], content=messages[-1].content + Passage.of(added, 0))
    is_text = "messages" not in parts and not isinstance(written, list) and len(messages) == 1
    text = None
    if is_text and not parts.keys() & _OF_A_CHAT:
        text = checked_text(messages[0].content.text, where, "the prompt")
    chat = replace(chat, messages=messages, files=chat.files[: count_images(messages)])
    return PromptRow(chat, text, answer, unscorable)


def _token_prompt(parts: dict[str, Any], where: str, vocab_size: int) -> Tokens:
    token_parts = {name: parts[name] for name in ("input_ids", "attention_mask", *IMAGES) if name in parts}
    documents = read_documents(token_parts, where, vocab_size)
    if len(documents) != 1:
        raise UserError(f"{where}: the row's `attention_mask` packs several documents. Give each prompt a row.")
    return documents[0]
