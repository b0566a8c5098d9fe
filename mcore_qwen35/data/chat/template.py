"""Renders a conversation with its chat template, and finds the text that the assistant wrote."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mcore_qwen35.config.data_section import DataSection
from mcore_qwen35.data.chat.conversations import Conversation
from mcore_qwen35.data.images.files import ImageFile
from mcore_qwen35.data.images.rows import IMAGE_TOKEN, TAG, count_placeholders, with_image_parts
from mcore_qwen35.data.readers.notes import Notes
from mcore_qwen35.data.readers.streams import checked_text
from mcore_qwen35.errors import UserError

_REPLY = re.compile(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", re.DOTALL)
_EMPTY_THINK = re.compile(r"<think>\s*</think>\n*")
_TOOL_RESPONSE = re.compile(r"<tool_response>.*</tool_response>", re.DOTALL)  # Qwen's template takes it for no query


@dataclass(frozen=True)
class Rendered:
    where: str
    text: str
    spans: list[tuple[int, int]]  # the supervised characters
    files: tuple[ImageFile, ...]


class Renderer:
    def __init__(self, tokenizer: Any, template: str, data: DataSection, notes: Notes) -> None:
        self.tokenizer, self.template, self.data, self.notes = tokenizer, template, data, notes
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "messages", "conversations"} - {"tools", "documents"}

    def prompt(self, row: Conversation) -> str:
        """Returns the text after which the assistant's next reply begins."""
        self._check_variables(row)
        text = self._render(row.messages, row.variables | {"add_generation_prompt": True}, row.where)
        return checked_text(text, row.where, "a message")

    def samples(self, row: Conversation) -> Iterator[Rendered]:
        self._check_variables(row)
        if not (planned := self._plan(row)):
            self.notes.add("rows with nothing supervised dropped", row.where)
        elif _disarmed([row.messages, row.variables]) != [row.messages, row.variables]:
            self.notes.add("rows with a turn marker typed in them", row.where)
        if any(TAG in message["content"] for message in row.messages):
            self.notes.add(f"rows with {TAG} read as text", row.where)
        for end, supervised in planned:
            yield self._sample(row, row.messages[:end], supervised)

    def _check_variables(self, row: Conversation) -> None:
        if reserved := sorted(self._reserved & row.variables.keys()):
            raise UserError(f"{row.where}: `chat_template_kwargs` holds the template's variables, not {reserved[0]}.")

    def _plan(self, row: Conversation) -> list[tuple[int, list[int]]]:
        """Returns how many messages each sample holds, and which of them it trains on."""
        if self.data.supervised_turns == "all":
            return [(len(row.messages), row.supervised)] if row.supervised else []
        # A turn is all that the assistant says between two of the user's messages. A greeting joins the first.
        turns: dict[int, list[int]] = {}
        asked = 0
        for index, message in enumerate(row.messages):
            asked += message["role"] == "user" and not _TOOL_RESPONSE.fullmatch(message["content"].strip())
            if message["role"] == "assistant":
                turns.setdefault(max(asked, 1), []).append(index)
        chosen = list(turns.values())[-1 if self.data.supervised_turns == "last" else 0 :]
        planned = [(turn[-1] + 1, [index for index in turn if index in row.supervised]) for turn in chosen]
        return [(end, supervised) for end, supervised in planned if supervised]

    def _sample(self, row: Conversation, messages: list[dict[str, Any]], supervised: list[int]) -> Rendered:
        text = outline = checked_text(self._render(messages, row.variables, row.where), row.where, "a message")
        # Replies are looked for in a copy whose only markers are the template's own. It has the same length.
        if (disarmed := _disarmed([messages, row.variables])) != [messages, row.variables]:
            outline = self._render(disarmed[0], disarmed[1], row.where)
            if _disarmed(outline) != _disarmed(text):
                raise UserError(
                    f"{row.where}: the chat template acts on a turn marker that is typed in a message, "
                    "so the assistant's words can't be told apart. Remove the marker."
                )
        replies = list(_REPLY.finditer(outline))
        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if len(replies) != len(indices) or any("<|im_start|>" in reply[1] for reply in replies):
            raise UserError(
                f"{row.where}: the chat template must write each of the assistant's {len(indices)} messages between "
                "`<|im_start|>assistant\\n` and `<|im_end|>`, and nothing else so. Check data.chat_template."
            )
        spans, lost_reasoning = [], False
        for index, reply in zip(indices, replies, strict=True):
            if index in supervised:
                start, end = reply.span(1)
                lost_reasoning |= _reasoning(messages[index]) not in text[start:end]
                if not self.data.supervise_empty_think and (empty := _EMPTY_THINK.match(text, start, end)):
                    start = empty.end()
                spans.append((start, end))
        if lost_reasoning:
            self.notes.add("rows with reasoning that the template leaves out (see data.supervised_turns)", row.where)
        return Rendered(row.where, text, spans, row.files[: count_placeholders(messages)])

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any], where: str) -> str:
        if IMAGE_TOKEN in self.template:
            messages = [with_image_parts(message) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.template, tokenize=False, **variables
            )
        except Exception as error:  # a template's expressions can raise anything
            line = f" at its line {error.lineno}" if hasattr(error, "lineno") else ""
            name = self.data.chat_template or "of the tokenizer"
            raise UserError(f"{where}: the chat template {name} fails{line}: {error}") from None


def _reasoning(message: dict[str, Any]) -> str:
    before, closed, _ = message["content"].partition("</think>")
    return message.get("reasoning_content", before.rpartition("<think>")[2] if closed else "").strip()


def _disarmed(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("<|im_start|>", "<|im-start|>").replace("<|im_end|>", "<|im-end|>")
    if isinstance(value, dict):
        return {_disarmed(name): _disarmed(held) for name, held in value.items()}
    return type(value)(map(_disarmed, value)) if isinstance(value, list | tuple) else value
