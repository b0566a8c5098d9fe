"""The one type that every dialect's message is read into."""

from dataclasses import dataclass, field, replace
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.chat.masks import Passage, marked_by_spans, refuse_unknown_masks, weight_of
from mcore_qwen35.trainer.data.chat.tools import Call, Schema, read_calls, read_tools
from mcore_qwen35.trainer.data.chat.typed import split_calls, split_reasoning
from mcore_qwen35.trainer.data.dialects import SPELLINGS, UNPLACED, Fields, fold, meaning_of
from mcore_qwen35.trainer.data.images.rows import PLACEHOLDER, TAG, counted, image_source, listed_sources
from mcore_qwen35.trainer.data.values import as_bool, as_objects, brief, is_blank, is_empty, structured

_NEEDS_A_PLACE = {name for names in UNPLACED.values() for name in names}


@dataclass
class Message:
    where: str
    role: str  # system, user, assistant or tool; or call, until it has joined the reply before it
    weight: float = 0.0  # of the token that ends it. Its text and its calls have their own.
    has_flag: bool = False  # The row gave it a switch or a weight.
    content: Passage = field(default_factory=Passage)  # with a placeholder for each image
    reasoning: Passage = field(default_factory=Passage)
    calls: list[Call] = field(default_factory=list)
    images: list[str | bytes | None] = field(default_factory=list)  # None marks a place for one of the row's images
    tools: list[Schema] = field(default_factory=list)  # Some datasets offer them in the system message.
    extra: dict[str, Any] = field(default_factory=dict)  # other fields, which a template may read
    unread: list[str] = field(default_factory=list)  # the unknown fields of its parts

    @property
    def is_assistants(self) -> bool:
        return self.role in ("assistant", "call")

    @property
    def weights(self) -> set[float]:
        return {self.weight, *self.content.weights, *self.reasoning.weights, *(call.weight for call in self.calls)}

    @property
    def is_supervised(self) -> bool:
        """An empty reply is a gap in the data, and would teach the model to say nothing."""
        says_something = self.content.text.strip() or self.reasoning.text.strip() or self.calls
        return bool(self.is_assistants and says_something and max(self.weights))

    def as_context(self) -> "Message":
        content = self.content.scaled(0)
        reasoning = self.reasoning.scaled(0)
        calls = [replace(call, weight=0) for call in self.calls]
        return replace(self, weight=0, has_flag=True, content=content, reasoning=reasoning, calls=calls)

    def for_template(self) -> dict[str, Any]:
        message = {**self.extra, "role": self.role, "content": self.content.text}
        if self.reasoning.pieces:
            message["reasoning_content"] = self.reasoning.text
        if self.calls:
            message["tool_calls"] = [call.for_template() for call in self.calls]
        return message


def read_messages(value: Any, where: str) -> list[Message]:
    """Reads a list of messages. An entry may give several, as a pair or a message of tool results does."""
    messages = []
    for number, written in enumerate(as_objects(value, f"{where}: the conversation"), start=1):
        place = f"{where}: message {number}"
        fields = Fields("message", written, place)
        if fields.all("role"):
            messages += _read_message(fields)
        else:
            for spelt_out in _with_roles(written, place):
                messages += _read_message(Fields("message", spelt_out, place))
    return messages


def read_content(role: str, content: Any, where: str) -> list[Message]:
    """Reads a column that holds only the content of a message."""
    return _read_message(Fields("message", {"role": role, "content": "" if is_blank(content) else content}, where))


def _with_roles(written: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """Returns the messages of an entry that has no role: a pair, or an item of OpenAI's Responses API."""
    kind = meaning_of("part type", written.get("type"))
    if kind in ("call", "result"):
        return [{"role": "tool_call" if kind == "call" else "user", "content": [written]}]
    pair = Fields("pair", written, where)
    roles = [role for role in SPELLINGS["pair"] if pair.all(role)]
    if not roles:
        raise UserError(f"{where} has no `role`; it has {', '.join(map(str, written))[:200] or 'no keys'}.")
    messages = [{"role": role, "content": pair.one(role)} for role in roles]
    messages[-1] |= pair.unknown  # A flag on a pair is about its reply.
    return [message for message in messages if message["role"] != "system" or not is_blank(message["content"])]


def _read_message(fields: Fields) -> list[Message]:
    where = fields.where
    role = meaning_of("role", fields.one("role"))
    if role is None:
        raise UserError(
            f"{where} has the role {brief(fields.one('role'))}. The roles are system, user, assistant and tool."
        )
    flags = fields.all("flag")
    if as_bool(fields.one("verdict")) is False:
        flags = flags | {"loss": False}
    spans = fields.one("spans")
    message = Message(where, role, has_flag=bool(flags), extra=_extra_fields(fields))
    if message.is_assistants or flags:
        message.weight = weight_of(flags, where)
    if spans is not None and is_empty(spans) and not flags:  # As in Axolotl, no span means nothing to learn.
        message.weight = 0
    content = fields.one("content")
    if content is None and not (fields.all("calls") or fields.all("reasoning")):
        raise UserError(f"{where} has no `content`.")
    results = _add_content(message, content)
    if not is_empty(spans):
        unmarked = message.content if message.is_assistants else Passage.of(message.content.text, 1)
        message.content = marked_by_spans(unmarked, spans, where)
    _add_reasoning_field(message, fields.one("reasoning"))
    _add_call_fields(message, fields)
    if not is_empty(fields.one("images")):
        _add_image_field(message, fields.one("images"))
    if not is_empty(fields.one("tools")):
        message.tools = read_tools(fields.one("tools"), where)
    if role == "call" and not message.calls:
        _read_content_as_calls(message)
    _require_assistants_role(message)
    if results and message.is_assistants:
        raise UserError(f"{where} is the assistant's, and holds a tool's result. Give that a message of its own.")
    holds_only_results = results and not message.content.text.strip()
    return results if holds_only_results else [*results, message]


def _extra_fields(fields: Fields) -> dict[str, Any]:
    extra = {fold(name): value for name, value in (fields.all("id") | fields.unknown).items()}
    refuse_unknown_masks(fields.unknown, fields.where)
    for name, value in fields.unknown.items():
        repeats_reasoning = fold(name) in UNPLACED["reasoning"] and not is_empty(fields.one("reasoning"))
        if fold(name) in _NEEDS_A_PLACE and not (is_empty(value) or repeats_reasoning):
            raise UserError(
                f"{fields.where} has `{name}`, which a message has no place for. Move it into the content, or drop it."
            )
    return extra


def _require_assistants_role(message: Message) -> None:
    if message.is_assistants:
        return
    if message.reasoning.text.strip() or message.calls:
        raise UserError(f"{message.where} is the {message.role}'s, and only the assistant has reasoning or tool calls.")
    if max(message.weights):
        raise UserError(
            f"{message.where} is the {message.role}'s, and is marked to be learnt (by `loss`, `train`, `weight` or the "
            "like). Only the assistant's words are learnt: remove the mark, or write the row as input_ids and labels."
        )


def _add_content(message: Message, content: Any) -> list[Message]:
    """Returns the tool results among its parts, which are messages of their own."""
    if content is None:
        return []
    if isinstance(content, str) or type(content) in (int, float):
        message.content += Passage.of(str(content), message.weight)
        return []
    if message.role == "call" and not _has_parts(content):
        message.calls += read_calls(content, message.weight, message.where)
        return []
    if isinstance(content, dict) and _has_parts(content):
        content = [content]
    if not isinstance(content, list):
        raise UserError(f"{message.where} must be text or a list of text parts; it is {brief(content)}.")
    if sum(not isinstance(part, dict) for part in content) > 1:
        raise UserError(
            f"{message.where} is a list of several texts, {brief(content)}. Give one; a row is one example."
        )
    results = []
    for part in content:
        results += _add_part(message, part if isinstance(part, dict) else {"text": part})
    return results


def _has_parts(content: Any) -> bool:
    listed = content if isinstance(content, list) else [content]
    return any(isinstance(part, dict) and meaning_of("part type", part.get("type")) for part in listed)


def _add_part(message: Message, part: dict[str, Any]) -> list[Message]:
    where = message.where
    fields = Fields("part", part, where)
    usual_type = "image" if fields.all("image") else "text"
    kind = meaning_of("part type", fields.one("type") or usual_type)
    value = fields.one("value")
    weight = _part_weight(message, fields)
    if kind == "call":
        # LlamaFactory holds the call under `value`. Anthropic's block is the call, and has its own flags.
        is_wrapped = value is not None
        message.calls += read_calls(value if is_wrapped else part, weight if is_wrapped else message.weight, where)
        return []
    refuse_unknown_masks(fields.unknown, where)
    unread = [name for name, held in fields.unknown.items() if not is_empty(held)]
    if unread and kind == "text" and not fields.all("type"):
        raise UserError(f"{where} holds an object that is no part, {repr(part)[:60]}. Write it as a JSON string.")
    message.unread += unread
    if kind == "result":
        results = read_content("tool", value, where)
        results[0].extra["tool_call_id"] = part.get("tool_use_id", part.get("call_id"))
        return results
    reasoning = fields.one("reasoning")
    if kind == "reasoning" and reasoning is None:
        reasoning = value
    if isinstance(reasoning, str):
        message.reasoning += Passage.of(reasoning, weight)
    if kind == "image":
        message.images.append(image_source(fields.all("image") or value, where))
        message.content += Passage.of(PLACEHOLDER, weight)
    elif kind == "text" and isinstance(value, str):
        if message.calls and value.strip():
            raise UserError(f"{where} has text after a tool call, and a chat template writes calls last. Move it up.")
        message.content += Passage.of(value, weight)
    elif not (kind == "reasoning" and isinstance(reasoning, str)):
        raise UserError(f"{where} has a part that is not text or an image, {repr(part)[:60]}. Remove it.")
    return []


def _part_weight(message: Message, fields: Fields) -> float:
    flags = fields.all("flag")
    if not flags:
        return message.weight
    own = weight_of(flags, message.where)
    if not message.is_assistants:
        return own
    if own and not message.weight:
        raise UserError(f"{message.where} is marked as context, and one of its parts to be learnt. Remove one mark.")
    return own * message.weight


def _add_reasoning_field(message: Message, value: Any) -> None:
    if is_empty(value):
        return
    holder = Message(f"{message.where}: its reasoning", message.role, message.weight)
    _add_content(holder, value)
    reasoning = holder.reasoning + holder.content
    if message.reasoning.text.strip() not in ("", reasoning.text.strip()):
        raise UserError(f"{message.where} has reasoning in a field, and other reasoning in a part. Keep one.")
    message.reasoning = reasoning


def _add_call_fields(message: Message, fields: Fields) -> None:
    for value in fields.all("calls").values():
        if is_empty(value):
            continue
        # Some clients write a call in two ways.
        earlier = [(call.name, call.arguments) for call in message.calls]
        calls = read_calls(value, message.weight, message.where)
        message.calls += [call for call in calls if (call.name, call.arguments) not in earlier]


def _add_image_field(message: Message, value: Any) -> None:
    """Ollama lists a message's images beside its text."""
    sources = listed_sources(value, message.where)
    tags = message.content.text.count(TAG)
    if tags not in (0, len(sources)):
        raise UserError(f"{message.where} has {counted(len(sources), 'image')} but {counted(tags, 'placeholder')}.")
    if tags:
        message.content = message.content.replaced(TAG, PLACEHOLDER)
    else:
        message.content = Passage.of(PLACEHOLDER * len(sources), message.weight) + message.content
    message.images += sources


def _read_content_as_calls(message: Message) -> None:
    """A message in the role of a call holds JSON, perhaps in tags, and perhaps after a think block."""
    content = message.content
    if content.text.lstrip().startswith("<think>"):
        message.reasoning, content = split_reasoning(content, message.reasoning, message.where)
    if isinstance(structured(content.text), dict | list) or "<tool_call>" not in content.text:
        message.calls = read_calls(content.text, message.weight, message.where)
        message.content = Passage()
    else:
        message.content, message.calls = split_calls(content, message.where)
