"""Puts a row's columns together as one conversation."""

import re
from dataclasses import dataclass, replace
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.chat.masks import Passage
from mcore_qwen35.trainer.data.chat.messages import Message, read_content, read_messages
from mcore_qwen35.trainer.data.chat.tools import Schema, read_tools
from mcore_qwen35.trainer.data.dialects import COLUMNS, IMAGE_SIZE_VARIABLES, Fields, meaning_of
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.images.rows import IMAGE_TOKEN, PLACEHOLDER, TAG, column_images, counted
from mcore_qwen35.trainer.data.values import as_bool, brief, structured

_PYTHON_MESSAGES = re.compile(r"\s*\[\{'(role|from|content|value)': ")  # as pandas writes a list into a CSV cell


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    tools: list[Schema]
    variables: dict[str, Any]  # for the template
    files: tuple[ImageFile, ...] = ()  # an image for each placeholder in the messages
    weight: float = 1.0  # the row's, which multiplies each message's


def read_conversation(parts: dict[str, Any], where: str) -> Conversation:
    """`parts` are the row's columns, by their meaning."""
    messages = read_messages(parts["messages"], where) if "messages" in parts else _exchange(parts, where)
    if "system" in parts:
        messages = _with_system(messages, parts["system"], where)
    variables = _variables(parts, where)
    offered = [read_tools(held, where) for held in (parts.get("tools"), variables.pop("tools", None)) if held]
    offered = [tools for tools in offered + [message.tools for message in messages] if tools]
    if any(tools != offered[0] for tools in offered):
        raise UserError(f"{where}: the row offers different `tools` in two places. Keep one list.")
    files = _place_images(messages, parts, where)
    for name in IMAGE_SIZE_VARIABLES:
        if files and name in variables:
            raise UserError(f"{where}: a row can't have its own `{name}`. Remove it, and set data.image_max_pixels.")
    return Conversation(where, messages, offered[0] if offered else [], variables, files)


def count_images(messages: list[Message]) -> int:
    return sum(message.content.text.count(IMAGE_TOKEN) for message in messages)


def _with_system(messages: list[Message], written: Any, where: str) -> list[Message]:
    system = read_content("system", _parts_in_cell(written), f"{where}: the system prompt")
    if not messages or messages[0].role != "system":
        return system + messages
    if messages[0].content.text.strip() != system[0].content.text.strip():
        raise UserError(f"{where}: the row has a system column and another system message. Keep one.")
    return messages


def _parts_in_cell(value: Any) -> Any:
    """Reads a list of text parts that was saved as a string. Any other JSON is text."""
    held = structured(value)
    is_list = isinstance(held, list) and held
    return held if is_list and all(isinstance(part, dict) and part.get("type") == "text" for part in held) else value


def _variables(parts: dict[str, Any], where: str) -> dict[str, Any]:
    written = structured(parts.get("chat_template_kwargs", {}))
    if not isinstance(written, dict):
        raise UserError(f"{where}: `chat_template_kwargs` must be an object; it is {brief(written)}.")
    variables = {name: value for name, value in written.items() if value is not None}
    for name in COLUMNS["variable"]:
        if name not in parts:
            continue
        word = as_bool(parts[name])
        value = parts[name] if word is None else word
        if variables.setdefault(name, value) != value:
            raise UserError(f"{where}: the column `{name}` differs from that in `chat_template_kwargs`. Keep one.")
    return variables


def _exchange(parts: dict[str, Any], where: str) -> list[Message]:
    """Reads a prompt and a response, each as text or as messages. The prompt's replies are context."""
    prompt = _messages_in_cell(parts["prompt"], ("system", "user", "assistant"), where)
    if prompt:
        asked = [message.as_context() for message in prompt]
    else:
        asked = read_content("user", parts["prompt"], f"{where}: the prompt")
    if "input" in parts:
        _append_input(asked, parts["input"], where)
    replies = _messages_in_cell(parts["response"], ("assistant", "call"), where)
    if not replies:
        replies = read_content("assistant", parts["response"], f"{where}: the response")
        # A table's stray cell, such as a note below it, has only one of the two.
        if not (asked[-1].content.text.strip() and (replies[0].content.text.strip() or replies[0].calls)):
            replies = [reply.as_context() for reply in replies]
    if not replies[0].is_assistants:
        raise UserError(
            f"{where}: the response begins with the {replies[0].role}'s message. "
            "If it is the whole conversation, name it under the source's `columns` as `messages`."
        )
    if asked[-1].role == replies[0].role == "assistant":
        raise UserError(f"{where}: the prompt ends with the assistant's words. Move them into the response.")
    if "reasoning" in parts:
        replies[0] = _with_reasoning(replies[0], parts["reasoning"], where)
    return _history(parts.get("history", []), where) + asked + replies


def _append_input(asked: list[Message], written: Any, where: str) -> None:
    """As in Alpaca, it follows the instruction on a new line."""
    question = asked[-1]
    if question.role != "user":
        raise UserError(f"{where}: the row has an input, and its prompt doesn't end with the user's message.")
    addition = read_content("user", written, f"{where}: the input")[-1]
    if question.content.pieces and addition.content.pieces:
        question.content += Passage.of("\n", 0)
    question.content += addition.content
    question.images += addition.images


def _with_reasoning(reply: Message, written: Any, where: str) -> Message:
    text = read_content("assistant", written, f"{where}: the reasoning")[0].content.text
    if reply.reasoning.text.strip() not in ("", text.strip()):
        raise UserError(f"{where}: the row has a column of reasoning, and other reasoning in its response. Keep one.")
    return replace(reply, reasoning=Passage.of(text, reply.weight))


def _history(written: Any, where: str) -> list[Message]:
    turns = structured(written)
    if not (isinstance(turns, list) and all(isinstance(turn, dict) or _is_pair(turn) for turn in turns)):
        raise UserError(f"{where}: `history` must be a list of [prompt, response] pairs, or of messages.")
    spelt_out = [{"user": turn[0], "assistant": turn[1]} if _is_pair(turn) else turn for turn in turns]
    return read_messages(spelt_out, where)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _messages_in_cell(value: Any, first_roles: tuple[str, ...], where: str) -> list[Message]:
    """Returns no message where the cell is text. JSON in a string is text, unless it is plainly a list of messages."""
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        raise UserError(f"{where}: a cell holds messages as Python prints them. Write it as JSON, with json.dumps.")
    held = structured(value)
    listed = [held] if isinstance(held, dict) else held
    if not (isinstance(listed, list) and listed and all(isinstance(entry, dict) for entry in listed)):
        return []
    entries = [Fields("message", entry, where) for entry in listed]
    if isinstance(value, str):
        roles = [meaning_of("role", entry.one("role")) for entry in entries]
        says_something = entries[0].all("content") or entries[0].all("calls")
        is_messages = all(roles) and roles[0] in first_roles and bool(says_something)
    else:
        is_messages = any(entry.all("role") for entry in entries)
    return read_messages(listed, where) if is_messages else []


def _place_images(messages: list[Message], parts: dict[str, Any], where: str) -> tuple[ImageFile, ...]:
    """Returns the images in the order of their placeholders. `<image>` is one only in a row that has the column."""
    in_messages = [source for message in messages for source in message.images]
    if not in_messages and "images" not in parts:
        return ()
    in_column = column_images(parts.get("images"), where)
    if not in_messages:
        for message in messages:
            message.content = message.content.replaced(TAG, PLACEHOLDER)
    if any(in_messages) and (in_column or not all(in_messages)):
        raise UserError(f"{where}: give every image's path in its part of a message, or all of them in `images`.")
    images = tuple(ImageFile(where, source) for source in in_messages if source) or in_column
    places = count_images(messages)
    if not places and "messages" not in parts:
        # A table of questions has no way to say where its image goes.
        question = next((message for message in reversed(messages) if message.role == "user"), messages[0])
        question.content = Passage.of(PLACEHOLDER * len(images), 0) + question.content
    elif places != len(images):
        raise UserError(
            f"{where}: the row has {counted(len(images), 'image')} but {counted(places, 'placeholder')}. "
            f"Mark each image's place with one {TAG} or image part."
        )
    return images
