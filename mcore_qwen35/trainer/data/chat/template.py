"""Renders a conversation with its chat template, and finds the text that the assistant wrote."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.data.chat.conversations import Conversation, count_images
from mcore_qwen35.trainer.data.chat.messages import Message
from mcore_qwen35.trainer.data.chat.replies import as_served
from mcore_qwen35.trainer.data.chat.spans import Span, supervised_spans
from mcore_qwen35.trainer.data.chat.tools import conformed, without_arrows_changes
from mcore_qwen35.trainer.data.chat.typed import typed_results
from mcore_qwen35.trainer.data.dialects import meaning_of
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.images.rows import IMAGE_TOKEN, PLACEHOLDER, TAG, with_image_parts
from mcore_qwen35.trainer.data.readers.notes import UNREAD, Notes
from mcore_qwen35.trainer.data.readers.streams import checked_text

_REPLY = re.compile(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", re.DOTALL)
_TAGS_THAT_TEMPLATES_MOVE = re.compile(f"</?think>|{re.escape(PLACEHOLDER)}")


@dataclass(frozen=True)
class Rendered:
    where: str
    text: str
    spans: list[Span]  # the supervised characters
    files: tuple[ImageFile, ...]
    lacks_reasoning: bool = False  # The template left out that of a supervised reply.


class Renderer:
    def __init__(self, tokenizer: Any, template: str, data: DataSection, notes: Notes) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.data = data
        self.notes = notes
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "messages", "conversations"} - {"documents"}
        self._message_fields = _fields_read(template, "messages")
        self._call_fields = _fields_read(template, "tool_calls")

    def prompt(self, row: Conversation) -> str:
        """Returns the text after which the assistant's next reply begins."""
        row = self._as_served(row)
        messages = [message.for_template() for message in row.messages]
        return self._render(messages, row.variables | {"add_generation_prompt": True}, row.where)

    def samples(self, row: Conversation) -> Iterator[Rendered]:
        """Yields one sample, or one for each turn. A row with nothing supervised gives none."""
        row = self._as_served(row)
        self._note_oddities(row)
        supervised = [index for index, message in enumerate(row.messages) if row.weight and message.is_supervised]
        mode = self.data.supervised_turns
        turns = _turns(row.messages)
        if supervised and mode in ("auto", "all"):
            whole = self._sample(row, len(row.messages), supervised)
            if mode == "all" or not whole.lacks_reasoning:
                yield self._noted(whole)
                return
            self.notes.add("rows split into a sample for each turn, to learn each turn's reasoning", row.where)
        chosen = turns[-1:] if mode == "last" else turns
        chosen = [turn for turn in chosen if set(turn) & set(supervised)]
        if not chosen:
            self.notes.add("rows with nothing supervised dropped", row.where)
        for turn in chosen:
            yield self._noted(self._sample(row, turn[-1] + 1, [index for index in turn if index in supervised]))

    def _as_served(self, row: Conversation) -> Conversation:
        reserved = sorted(self._reserved & row.variables.keys() - {"tools"})
        if reserved:
            raise UserError(f"{row.where}: `chat_template_kwargs` holds the template's variables, not {reserved[0]}.")
        messages = as_served(row.messages, self.template)
        tools = row.tools
        drops_nulls = self.data.drop_null_arguments
        if drops_nulls is not False:
            tools = [without_arrows_changes(tool) for tool in tools]
            for index, message in enumerate(messages):
                if message.calls:
                    calls = [conformed(call, tools, keeps_allowed_nulls=drops_nulls is None) for call in message.calls]
                    messages[index] = replace(message, calls=calls)
        variables = row.variables | {"tools": tools} if tools else row.variables
        return replace(row, messages=messages, tools=tools, variables=variables)

    def _note_oddities(self, row: Conversation) -> None:
        unread: list[str] = []
        for message in row.messages:
            unread += message.unread
            unread += [name for name in message.extra if name not in self._message_fields]
            unread += [name for call in message.calls for name in call.extra if name not in self._call_fields]
        for name in dict.fromkeys(unread):
            if "id" not in (meaning_of("message", name), meaning_of("call", name)):
                self.notes.add(UNREAD.format(f"`{name[:40]}`"), row.where)
        if any(TAG in message.content.text for message in row.messages):
            self.notes.add(f"rows with {TAG} read as text", row.where)
        if _has_marker([[message.for_template() for message in row.messages], row.variables]):
            self.notes.add("rows with a turn marker typed in them", row.where)

    def _noted(self, sample: Rendered) -> Rendered:
        if sample.lacks_reasoning:
            self.notes.add("rows with reasoning that the template leaves out (see data.supervised_turns)", sample.where)
        return sample

    def _sample(self, row: Conversation, length: int, supervised: list[int]) -> Rendered:
        """Renders the first `length` messages, and supervises those at the given indices."""
        messages = row.messages[:length]
        text, replies = self._text_and_replies(row, messages)
        for tool in row.tools:
            function = tool.get("function")
            if isinstance(function, dict) and not _is_written([function.get("name", "")], text):
                raise self._left_out(row.where, "the row's `tools`")
        spans = []
        lacks_reasoning = False
        for index, (start, end) in replies.items():
            reply = messages[index]
            written = text[start:end]
            if not all(_is_written([call.name, *call.arguments], written) for call in reply.calls):
                raise self._left_out(reply.where, "a tool call, or some of its arguments")
            if index not in supervised:
                continue
            if any(piece.strip() not in written for piece in _TAGS_THAT_TEMPLATES_MOVE.split(reply.content.text)):
                raise self._left_out(reply.where, "some of the reply's text")
            lacks_reasoning |= reply.reasoning.text.strip() not in written
            for first, last, weight in supervised_spans(reply, written, self.data.supervise_empty_think):
                spans.append((start + first, start + last, weight * row.weight))
        return Rendered(row.where, text, spans, row.files[: count_images(messages)], lacks_reasoning)

    def _text_and_replies(self, row: Conversation, messages: list[Message]) -> tuple[str, dict[int, tuple[int, int]]]:
        """Returns the rendered text, and where in it each of the assistant's messages lies, by its index."""
        plain = [message.for_template() for message in messages]
        text = self._render(plain, row.variables, row.where)
        outline = text
        # Replies are looked for in a copy whose only markers are the template's own. It has the same length.
        if _has_marker([plain, row.variables]):
            outline = self._render(_disarmed(plain), _disarmed(row.variables), row.where)
            if _disarmed(outline) != _disarmed(text):
                raise UserError(
                    f"{row.where}: the chat template acts on a turn marker that is typed in a message, "
                    "so the assistant's words can't be told apart. Remove the marker."
                )
        replies = list(_REPLY.finditer(outline))
        indices = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if len(replies) != len(indices) or any("<|im_start|>" in reply[1] for reply in replies):
            raise UserError(
                f"{row.where}: the chat template must write each of the assistant's {len(indices)} messages between "
                "`<|im_start|>assistant\\n` and `<|im_end|>`, and nothing else so. Check data.chat_template."
            )
        return text, {index: reply.span(1) for index, reply in zip(indices, replies, strict=True)}

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any], where: str) -> str:
        if IMAGE_TOKEN in self.template:
            messages = [with_image_parts(message) for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=self.template, tokenize=False, **variables
            )
        except Exception as error:  # a template's expressions can raise anything
            line = f" at its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise UserError(f"{where}: the chat template {self._name} fails{line}: {error}") from None
        return checked_text(text, where, "a message")

    @property
    def _name(self) -> str:
        return str(self.data.chat_template or "of the tokenizer")

    def _left_out(self, where: str, what: str) -> UserError:
        return UserError(
            f"{where}: the chat template {self._name} leaves out {what}. Set data.chat_template to one that writes it."
        )


def _fields_read(template: str, listed: str) -> set[str]:
    """Returns the fields that the template reads from the items of a list, such as `messages`."""
    return {
        name
        for variable in re.findall(rf"for (\w+) in [\w.]*{listed}", template)
        for name in re.findall(rf"""\b{variable}(?:\.get\(['"]|\.|\[['"])(\w+)""", template)
    }


def _turns(messages: list[Message]) -> list[list[int]]:
    """A turn is all that the assistant says between two of the user's messages. A greeting joins the first."""
    turns: dict[int, list[int]] = {}
    questions = 0
    for index, message in enumerate(messages):
        if message.role == "user" and not typed_results(message.content.text):
            questions += 1
        elif message.role == "assistant":
            turns.setdefault(max(questions, 1), []).append(index)
    return list(turns.values())


def _is_written(names: list[Any], text: str) -> bool:
    """Templates spell values in their own ways, so only names are looked for. One that writes JSON escapes them."""
    return all(
        name in text or json.dumps(name) in text or json.dumps(name, ensure_ascii=False) in text
        for name in map(str, names)
    )


def _has_marker(value: Any) -> bool:
    written = repr(value)
    return "<|im_start|>" in written or "<|im_end|>" in written


def _disarmed(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("<|im_start|>", "<|im-start|>").replace("<|im_end|>", "<|im-end|>")
    if isinstance(value, dict):
        return {_disarmed(name): _disarmed(held) for name, held in value.items()}
    if isinstance(value, list):
        return [_disarmed(held) for held in value]
    return value
