"""Turns each way of writing a conversation into the OpenAI messages that a chat template takes."""

import re
from dataclasses import dataclass, field
from typing import Any

from mcore_qwen35.data.chat import masks
from mcore_qwen35.data.images.files import ImageFile
from mcore_qwen35.data.images.rows import IMAGE_KEYS, PLACEHOLDER, image_sources, is_image_part, take_images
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
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_OPENING_THINK = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_TAGGED_CALL = re.compile("<tool_call>(.*?)</tool_call>", re.DOTALL)
# Two keys of a message, until `read_conversation` removes them.
_UNREAD, _SHADOW = "unread fields", "shadow of the content"


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[dict[str, Any]]
    supervised: dict[int, float]  # the assistant's messages that the row lets us learn, with their weights
    variables: dict[str, Any]  # for the template, `tools` among them
    files: tuple[ImageFile, ...] = ()  # an image for each placeholder in the messages
    shadows: dict[int, str] = field(default_factory=dict)  # `masks.shadow_of` the messages that are learnt in part
    # What only a template could read: each is `message`, `call` or `part`, and the name of its field.
    unread: tuple[tuple[str, str], ...] = ()


_Message = tuple[dict[str, Any], float]  # and the weight of its losses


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
        variables = variables | {"tools": [_tool(tool) for tool in tools]}
    unread = dict.fromkeys(name for message, _ in listed for name in message.pop(_UNREAD, ()))
    shadows = {index: message.pop(_SHADOW) for index, (message, _) in enumerate(listed) if _SHADOW in message}
    files = take_images([message for message, _ in listed], parts, where)
    supervised = {index: weight for index, (message, weight) in enumerate(listed) if weight and _is_a_reply(message)}
    return Conversation(where, [message for message, _ in listed], supervised, variables, files, shadows, tuple(unread))


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A server hands its template each function's schema wrapped."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}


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
    reply = {"role": "assistant", "content": text, **_of_parts(parts["response"], None, f"{where}: the response")}
    reply |= {"reasoning_content": reasoning} if reasoning else {}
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
        message, weight = _message(written, f"{where}: message {number}")
        if message["role"] != "call":
            listed.append((message, weight))
        elif listed and listed[-1][0]["role"] == "assistant":
            # A call that is written as a message of its own belongs to the reply before it.
            if listed[-1][1] != weight:
                raise UserError(
                    f"{where}: message {number} is a part of the reply before it, but has another `loss` or weight."
                )
            _join_call(listed[-1][0], message, f"{where}: message {number}")
        else:
            listed.append((message | {"role": "assistant"}, weight))
    return listed


def _join_call(reply: dict[str, Any], call: dict[str, Any], where: str) -> None:
    thought, said = call.get("reasoning_content"), call["content"].strip()
    if (thought or said) and (_SHADOW in reply or _SHADOW in call):
        raise UserError(f"{where} adds text to a reply that is learnt only in part. Write the two as one message.")
    if thought:
        if "reasoning_content" not in reply and (opening := _OPENING_THINK.fullmatch(reply["content"])):
            reply["reasoning_content"], reply["content"] = opening[1].strip(), opening[2]
        reply["reasoning_content"] = "\n\n".join(filter(None, (reply.get("reasoning_content"), thought)))
    if said:
        reply["content"] = "\n\n".join(filter(None, (reply["content"].strip(), said)))
    for name in ("tool_calls", _UNREAD):
        reply[name] = reply.get(name, []) + call.get(name, [])


def _message(written: dict[str, Any], where: str) -> _Message:
    given = {str(name): value for name, value in written.items() if value is not None and value == value}
    fields = {fold(name): value for name, value in given.items()}
    name = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content" if "content" in fields else "value", None)
    if (role := _ROLES.get(fold(str(name)))) is None:
        raise UserError(f"{where} has the role {repr(name)[:40]}. The roles are system, user, assistant and tool.")
    flags = {flag: fields.pop(flag) for flag in masks.FLAGS if flag in fields}
    weight = masks.weight_of(flags, where)
    listed = [structured(fields.pop(name)) for name in masks.DETAILS if name in fields]
    details = next(filter(None, listed), None)
    if [] in listed and not (details or flags):  # As in Axolotl, no span means nothing to learn.
        weight = 0
    calls: Any = [
        call
        for name in ("tool_calls", "function_call")
        if (held := fields.pop(name, None))
        for call in _objects(held, f"{where}: its tool calls")
    ]
    if len(calls) > 1 and calls[-1] == calls[0].get("function"):  # Some clients write a call both ways.
        calls.pop()
    reasons = [_content(fields.pop(name), f"{where}: `{name}`")[0] for name in _REASONING if name in fields]
    if role == "call" and not calls:
        calls, content = content, ""
        if isinstance(calls, str) and (opening := _OPENING_THINK.fullmatch(calls)):
            reasons, calls = [*reasons, opening[1].strip()], opening[2]
        if (
            isinstance(calls, str)
            and calls.rstrip().endswith("</tool_call>")
            and not _TAGGED_CALL.sub("", calls).strip()
        ):
            calls = _TAGGED_CALL.findall(calls)
    text, thought = _content(content, where)
    extras = _of_parts(content, details, where)
    unread = extras.setdefault(_UNREAD, [])
    unread += [("message", name) for name in given if fold(name) in fields.keys() - {"images"}]
    if calls := [_call(call, unread, where) for call in _objects(calls, f"{where}: its tool calls")]:
        fields["tool_calls"] = calls
    masks.refuse_unknown_masks((name for _, name in unread), where)
    if reasoning := list(dict.fromkeys(filter(str.strip, [*reasons, thought]))):
        fields["reasoning_content"] = reasoning[0]
    if content is None and not (calls or any(reasons)):
        raise UserError(f"{where} has no `content`.")
    is_reply, marks_a_part = role in ("assistant", "call"), _marks_a_part(content)
    passed_over = {
        "a second, different reasoning": len(set(map(str.strip, reasoning))) > 1,
        f"a mark to learn a {role} message": not is_reply and ((weight and (flags or details)) or marks_a_part),
        "a mark to learn a part of a masked reply": is_reply and not weight and marks_a_part,
        f"reasoning or a call of the {role}": not is_reply and (reasoning or calls),
    }
    unread += [("part", what) for what, holds in passed_over.items() if holds]
    return {"role": role, "content": text, **fields, **image_sources(content), **extras}, weight


def _marks_a_part(content: Any) -> bool:
    parts = (part for part in content if isinstance(part, dict)) if isinstance(content, list) else ()
    return any(part.get(flag) and flag != "masked" for part in parts for flag in masks.FLAGS)


def _of_parts(content: Any, details: Any, where: str) -> dict[str, Any]:
    """Returns a message's `_UNREAD` for the parts of its content, and its `_SHADOW` if some of that is context only."""
    unread, learnt = list[tuple[str, str]](), list[bool]()
    for part in content if isinstance(content, list) else ():
        fields = {fold(str(name)): value for name, value in part.items()} if isinstance(part, dict) else {}
        text, thought = _content([part], where)
        if not (kept := masks.is_learnt(fields, where)) and thought:
            raise UserError(f"{where}: a part that is reasoning can't be masked alone. Write it as a think block.")
        learnt += [kept] * len(text)
        known = ("type", *masks.FLAGS, *(IMAGE_KEYS if is_image_part(part) else ()))
        unread += [
            ("part", name)
            for name, value in fields.items()
            if name not in known
            and value is not None
            and not (name in ("text", *_REASONING) and value in ("", text, thought))
        ]
    masks.refuse_unknown_masks((name for _, name in unread), where)
    if not details and all(learnt):
        return {_UNREAD: unread}
    text = _content(content, where)[0]
    if details:
        by_details = masks.marked_by_details(details, len(text), where)
        learnt = [one and other for one, other in zip(by_details, learnt or by_details, strict=True)]
    return {_UNREAD: unread, _SHADOW: masks.shadow_of(text, learnt)}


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


def _call(call: dict[str, Any], unread: list[tuple[str, str]], where: str) -> dict[str, Any]:
    """OpenAI's API writes the arguments as a JSON string, and templates want the object."""
    function = structured(call.get("function", call))
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{where} has a tool call with no `name`.")
    fields = call | {name: value for name, value in function.items() if name not in call or not is_blank(value)}
    given = [name for usual in _ARGUMENTS for name in fields if fold(str(name)) == usual and not is_blank(fields[name])]
    key = next((name for name in given if structured(fields[name]) != {}), "arguments")
    arguments = structured(fields.get(key))
    if not (isinstance(arguments, dict) or is_blank(arguments)):
        raise UserError(f"{where}: the arguments of {function['name']} are no JSON object: {repr(arguments)[:40]}.")
    read = (key, "type", "function", "name")
    unread += [
        ("call", str(name))
        for name, value in fields.items()
        if name not in read and not is_blank(value) and value != {}
    ]
    function = function | {"arguments": {} if is_blank(arguments) else arguments}
    return call | {"function": function} if "function" in call else {"type": "function", "function": function}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = structured(value)
    listed = [structured(held) for held in value] if isinstance(value, list) else [value]
    if not all(isinstance(held, dict) for held in listed):
        raise UserError(f"{what} must be a list of objects; it is {repr(value)[:40]}.")
    return listed
