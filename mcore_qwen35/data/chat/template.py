"""Renders a conversation with its chat template, and finds the text that the assistant wrote."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mcore_qwen35.config.data_section import DataSection
from mcore_qwen35.data.chat import masks
from mcore_qwen35.data.chat.conversations import Conversation
from mcore_qwen35.data.images.files import ImageFile
from mcore_qwen35.data.images.rows import IMAGE_TOKEN, TAG, count_placeholders, with_image_parts
from mcore_qwen35.data.readers.notes import UNREAD, Notes
from mcore_qwen35.data.readers.streams import checked_text
from mcore_qwen35.errors import UserError

_REPLY = re.compile(r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", re.DOTALL)
_EMPTY_THINK = re.compile(r"<think>\s*</think>\n*")
_THINK_TAG = re.compile("</?think>")
_TOOL_RESPONSE = re.compile(r"<tool_response>.*</tool_response>", re.DOTALL)  # Qwen's template takes it for no query


@dataclass(frozen=True)
class Rendered:
    where: str
    text: str
    spans: list[tuple[int, int, float]]  # the supervised characters, and their weight
    files: tuple[ImageFile, ...]


class Renderer:
    def __init__(self, tokenizer: Any, template: str, data: DataSection, notes: Notes) -> None:
        self.tokenizer, self.template, self.data, self.notes = tokenizer, template, data, notes
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "messages", "conversations"} - {"tools", "documents"}
        self._read_by_template = {
            (holder, name)
            for holder, listed in (("message", "messages"), ("call", "tool_calls"))
            for variable in re.findall(rf"for (\w+) in [\w.]*{listed}", template)
            for name in re.findall(rf"""\b{variable}(?:\.get\(['"]|\.|\[['"])(\w+)""", template)
        }

    def prompt(self, row: Conversation) -> str:
        """Returns the text after which the assistant's next reply begins."""
        self._check_variables(row)
        text = self._render(row.messages, row.variables | {"add_generation_prompt": True}, row.where)
        return checked_text(text, row.where, "a message")

    def samples(self, row: Conversation) -> Iterator[Rendered]:
        self._check_variables(row)
        self._name_unread(row)
        if (without := [_without_null_arguments(message) for message in row.messages]) != row.messages:
            fate = "dropped" if self.data.drop_null_arguments else "kept (see data.drop_null_arguments)"
            self.notes.add(f"rows with null arguments in a tool call, {fate}", row.where)
            row = replace(row, messages=without) if self.data.drop_null_arguments else row
        if not (planned := self._plan(row)):
            self.notes.add("rows with nothing supervised dropped", row.where)
        elif _has_marker([row.messages, row.variables]):
            self.notes.add("rows with a turn marker typed in them", row.where)
        if any(TAG in message["content"] for message in row.messages):
            self.notes.add(f"rows with {TAG} read as text", row.where)
        for end, supervised in planned:
            yield self._sample(row, row.messages[:end], supervised)

    def _name_unread(self, row: Conversation) -> None:
        for name in dict.fromkeys(
            name[:40] for holder, name in row.unread if (holder, name) not in self._read_by_template
        ):
            self.notes.add(UNREAD.format(name if " " in name else f"`{name}`"), row.where)

    def _check_variables(self, row: Conversation) -> None:
        if reserved := sorted(self._reserved & row.variables.keys()):
            raise UserError(f"{row.where}: `chat_template_kwargs` holds the template's variables, not {reserved[0]}.")

    def _plan(self, row: Conversation) -> list[tuple[int, list[int]]]:
        """Returns how many messages each sample holds, and which of them it trains on."""
        if self.data.supervised_turns == "all":
            return [(len(row.messages), list(row.supervised))] if row.supervised else []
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
        if _has_marker([messages, row.variables]):
            outline = self._render(_disarmed(messages), _disarmed(row.variables), row.where)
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
        spans, shadow = [], self._shadow(row, messages, text)
        lost_reasoning = lost_text = lost_call = False
        for index, reply in zip(indices, replies, strict=True):
            (start, end), message = reply.span(1), messages[index]
            written, reasoning = text[start:end], _reasoning(message)
            pieces = set(map(str.strip, _THINK_TAG.split(message["content"]))) - {reasoning}
            lost_text |= any(piece not in written for piece in pieces)
            lost_call |= not all(_is_written(call["function"], written) for call in message.get("tool_calls", ()))
            if index in supervised:
                lost_reasoning |= reasoning not in written
                if not self.data.supervise_empty_think and (empty := _EMPTY_THINK.match(text, start, end)):
                    start = empty.end()
                learnt = masks.learnt_spans(shadow, start, end) if index in row.shadows else [(start, end)]
                spans += [(*span, row.supervised[index]) for span in learnt]
        if lost_text:
            self.notes.add("rows with text of a reply that the template leaves out, as before a think block", row.where)
        if lost_call:
            self.notes.add("rows with a tool call that the template leaves out, or some of its arguments", row.where)
        if lost_reasoning:
            self.notes.add("rows with reasoning that the template leaves out (see data.supervised_turns)", row.where)
        return Rendered(row.where, text, spans, row.files[: count_placeholders(messages)])

    def _shadow(self, row: Conversation, messages: list[dict[str, Any]], text: str) -> str:
        """Returns the sample with `masks.SKIPPED` for each character that a reply marks as context."""
        if not row.shadows:
            return text
        marked = [
            message | {"content": row.shadows.get(index, message["content"])}
            if message["role"] == "assistant"
            else message
            for index, message in enumerate(messages)
        ]
        shadow = self._render(marked, row.variables, row.where)
        if masks.SKIPPED in text or len(shadow) != len(text):
            raise UserError(
                f"{row.where}: the marked parts of a reply can't be found in what the chat template writes. "
                "Mark the whole message, with `loss`."
            )
        return shadow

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


def _is_written(function: dict[str, Any], reply: str) -> bool:
    """Templates spell values in their own ways, so only names are looked for. One that writes JSON escapes them."""
    names = map(str, [function["name"], *function["arguments"]])
    return all(
        name in reply or json.dumps(name) in reply or json.dumps(name, ensure_ascii=False) in reply for name in names
    )


def _without_null_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every call the arguments of all others, as nulls."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: pruned(held) for name, held in value.items() if held is not None}
        return [pruned(held) for held in value] if isinstance(value, list) else value

    calls = [
        call | {"function": call["function"] | {"arguments": pruned(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _has_marker(value: Any) -> bool:
    written = repr(value)
    return "<|im_start|>" in written or "<|im_end|>" in written


def _disarmed(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("<|im_start|>", "<|im-start|>").replace("<|im_end|>", "<|im-end|>")
    if isinstance(value, dict):
        return {_disarmed(name): _disarmed(held) for name, held in value.items()}
    return type(value)(map(_disarmed, value)) if isinstance(value, list | tuple) else value
