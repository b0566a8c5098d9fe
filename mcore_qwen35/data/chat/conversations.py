"""Turns each way of writing a conversation into the OpenAI messages that a chat template takes."""

from dataclasses import dataclass
from typing import Any

from mcore_qwen35.data.images.files import ImageFile
from mcore_qwen35.data.images.rows import PLACEHOLDER, image_sources, is_image_part, take_images
from mcore_qwen35.data.readers.columns import fold, is_blank, structured
from mcore_qwen35.errors import UserError

_ROLES = {
    alias: role
    for role, aliases in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant gpt model bot ai chatgpt",
        "tool": "tool observation function tool_response function_response ipython",
        "call": "function_call tool_call",
    }.items()
    for alias in aliases.split()
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_LOSS_KEYS = ("loss", "weight", "train", "loss_mask", "loss_weight", "trainable")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[dict[str, Any]]
    supervised: list[int]  # the assistant's messages that the row lets us learn
    variables: dict[str, Any]  # for the template, `tools` among them
    files: tuple[ImageFile, ...] = ()  # an image for each placeholder in the messages


_Message = tuple[dict[str, Any], bool]  # and whether it may be learnt


def read_conversation(parts: dict[str, Any], where: str) -> Conversation:
    listed = _messages(parts["messages"], where) if "messages" in parts else _exchange(parts, where)
    if "system" in parts:
        system = {"role": "system", "content": _content(parts["system"], f"{where}: the system prompt")[0]}
        if not listed or listed[0][0]["role"] != "system":
            listed.insert(0, (system, False))
        elif listed[0][0]["content"].strip() != system["content"].strip():
            raise UserError(f"{where}: the row has a system column and another system message. Keep one.")
    variables = structured(parts.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise UserError(f"{where}: `chat_template_kwargs` must be an object; it is {repr(variables)[:40]}.")
    if tools := _objects(parts.get("tools", []), f"{where}: `tools`"):
        variables = variables | {"tools": tools}
    files = take_images([message for message, _ in listed], parts, where)
    supervised = [index for index, (message, learnt) in enumerate(listed) if learnt and _is_a_reply(message)]
    return Conversation(where, [message for message, _ in listed], supervised, variables, files)


def _is_a_reply(message: dict[str, Any]) -> bool:
    """An empty one is a gap in the data, and would teach the model to say nothing."""
    said = message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
    return message["role"] == "assistant" and bool(said)


def _exchange(parts: dict[str, Any], where: str) -> list[_Message]:
    """Reads a prompt and a response, each as text or a list of messages. Only the response's are trained on."""
    prompt = _from_cell(parts["prompt"], first_roles=("system", "user", "assistant"))
    response, listed = _from_cell(parts["response"], first_roles=("assistant", "call")), []
    history = structured(parts.get("history", []))
    if not (isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history)):
        raise UserError(f"{where}: `history` must be a list of [prompt, response] pairs.")
    for pair in history:
        listed += _messages([{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}], where)
    if _is_messages(prompt):
        listed += [(message, False) for message, _ in _messages(prompt, where)]
    else:
        texts = [_content(value, f"{where}: the prompt")[0] for value in (prompt, parts.get("input"))]
        listed.append(({"role": "user", "content": "\n".join(filter(None, texts)), **image_sources(prompt)}, False))
    replies = _messages(response, where) if _is_messages(response) else [_reply(parts, listed[-1][0], where)]
    if listed[-1][0]["role"] == replies[0][0]["role"] == "assistant":
        raise UserError(f"{where}: the prompt ends with the assistant's words. Move them into the response.")
    return listed + replies


def _reply(parts: dict[str, Any], asked: dict[str, Any], where: str) -> _Message:
    text, reasoning = _content(parts["response"], f"{where}: the response")
    if "reasoning" in parts:
        reasoning = _content(parts["reasoning"], f"{where}: the reasoning")[0]
    reply = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
    # A table's stray cell, such as a note below it, has only one of the two.
    return reply, bool(text.strip() and asked["content"].strip())


def _from_cell(value: Any, first_roles: tuple[str, ...]) -> Any:
    """Reads messages that were saved as a string. Any other JSON is the text of a prompt or a response."""
    held = structured(value)
    if isinstance(held, list) and held and all(isinstance(message, dict) for message in held):
        roles = [_ROLES.get(fold(str(message.get("role", message.get("from"))))) for message in held]
        if all(roles) and roles[0] in first_roles and held[0].keys() & {"content", "value", "tool_calls"}:
            return held
    return value


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(held, dict) and {"role", "from"} & set(held) for held in value)


def _messages(value: Any, where: str) -> list[_Message]:
    listed: list[_Message] = []
    for number, written in enumerate(_objects(value, f"{where}: the conversation"), start=1):
        message, learnt = _message(written, f"{where}: message {number}")
        if message["role"] != "call":
            listed.append((message, learnt))
        elif listed and listed[-1][0]["role"] == "assistant":
            # A call that is written as a message of its own belongs to the reply before it.
            if listed[-1][1] != learnt:
                raise UserError(f"{where}: message {number} is a part of the reply before it, but has another `loss`.")
            listed[-1][0]["tool_calls"] = listed[-1][0].get("tool_calls", []) + message["tool_calls"]
        else:
            listed.append((message | {"role": "assistant"}, learnt))
    return listed


def _message(written: dict[str, Any], where: str) -> _Message:
    fields = {fold(str(name)): value for name, value in written.items() if value is not None and value == value}
    name, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if (role := _ROLES.get(fold(str(name)))) is None:
        raise UserError(f"{where} has the role {repr(name)[:40]}. The roles are system, user, assistant and tool.")
    learnt = all([_flag(fields.pop(flag, True), f"{where}: `{flag}`") for flag in _LOSS_KEYS])  # noqa: C419
    learnt &= not _flag(fields.pop("masked", False), f"{where}: `masked`")
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None) or []
    if role == "call":
        calls, content = calls or content, ""
    text, thought = _content(content, where)
    if calls := [_call(call, where) for call in _objects(calls, f"{where}: its tool calls")]:
        fields["tool_calls"] = calls
    reasons = [_content(fields.pop(name), f"{where}: `{name}`")[0] for name in _REASONING if name in fields]
    if reasoning := next(filter(str.strip, [*reasons, thought]), ""):
        fields["reasoning_content"] = reasoning
    if content is None and not (calls or any(reasons)):
        raise UserError(f"{where} has no `content`.")
    return {"role": role, "content": text, **fields, **image_sources(content)}, learnt


def _flag(value: Any, what: str) -> bool:
    if (flag := _FLAGS.get(fold(str(value)))) is None:
        raise UserError(f"{what} must be true or false, or 1 or 0; it is {repr(value)[:40]}.")
    return flag


def _content(value: Any, what: str) -> tuple[str, str]:
    """Returns the text, with a placeholder for each image, and any reasoning among its parts."""
    if isinstance(value, str):
        return value, ""
    if is_blank(value):
        return "", ""
    if type(value) in (int, float):
        return str(value), ""
    if not isinstance(value, list):
        raise UserError(f"{what} must be text or a list of text parts; it is {repr(value)[:40]}.")
    if sum(not isinstance(part, dict) for part in value) > 1:
        raise UserError(f"{what} is a list of several texts, {repr(value)[:40]}. Give one; a row is one example.")
    text, reasoning = "", ""
    for part in value:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        if kind in _REASONING and isinstance(thought := part.get(kind, part.get("text")), str):
            reasoning += thought
        elif kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            text += part["text"]
        elif is_image_part(part):
            text += PLACEHOLDER
        else:
            raise UserError(f"{what} has a part that is not text or an image, {repr(part)[:60]}. Remove it.")
    return text, reasoning


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """OpenAI's API writes the arguments as a JSON string, and templates want the object."""
    function = structured(call.get("function", call))
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{where} has a tool call with no `name`.")
    arguments = structured(function.get("arguments", function.get("parameters")))
    if not (isinstance(arguments, dict) or is_blank(arguments)):
        raise UserError(f"{where}: the arguments of {function['name']} are no JSON object: {repr(arguments)[:40]}.")
    function = function | {"arguments": {} if is_blank(arguments) else arguments}
    return call | {"function": function} if "function" in call else {"type": "function", "function": function}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = structured(value)
    listed = [structured(held) for held in value] if isinstance(value, list) else [value]
    if not all(isinstance(held, dict) for held in listed):
        raise UserError(f"{what} must be a list of objects; it is {repr(value)[:40]}.")
    return listed
