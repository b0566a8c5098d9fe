"""Brings a conversation into the form that a server would hand to one chat template."""

from dataclasses import replace
from functools import reduce
from typing import Any

from mcore_qwen35.trainer.data.chat.masks import Passage
from mcore_qwen35.trainer.data.chat.messages import Message
from mcore_qwen35.trainer.data.chat.typed import split_calls, split_reasoning, typed_results
from mcore_qwen35.trainer.data.dialects import SPELLINGS


def as_served(messages: list[Message], template: str) -> list[Message]:
    """Returns one message for each reply, with its reasoning and its calls where the template reads them."""
    served: list[Message] = []
    for message in _with_continuations_joined(messages):
        if not message.is_assistants:
            served += _unwrapped(message) if "<tool_response>" in template else [message]
            continue
        reply = _taken_apart(message, template)
        if served and served[-1].role == "assistant" and _adds_calls(reply):
            served[-1] = _with_calls_joined(served[-1], reply)
        else:
            served.append(replace(reply, role="assistant") if reply.role == "call" else reply)
    served = _with_results_in_order(served)
    if "reasoning_content" in template:
        return served
    return [_with_reasoning_inline(message) for message in served]


def _with_continuations_joined(messages: list[Message]) -> list[Message]:
    """ms-swift splits a reply into several messages, to give each part of it another weight."""
    runs: list[list[Message]] = []  # Each is one message, or several of the assistant's with no call between them.
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last.role == message.role == "assistant" and not last.calls:
            runs[-1].append(message)
        else:
            runs.append([message])
    joined = []
    for run in runs:
        is_one_reply = len({message.weight for message in run}) > 1 or _is_only_reasoning(run[0])
        joined += [reduce(_continued, run)] if is_one_reply else run
    return joined


def _continued(first: Message, second: Message) -> Message:
    return replace(second, content=first.content + second.content, reasoning=first.reasoning + second.reasoning)


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """A template shows no ids, so a result belongs to the call at its place."""
    ordered = list(messages)
    for index, message in enumerate(messages):
        if len(message.calls) < 2:
            continue
        places = slice(index + 1, index + 1 + len(message.calls))
        results = {_id_of(result.extra): result for result in messages[places] if result.role == "tool"}
        asked = [_id_of(call.extra) for call in message.calls]
        if sorted(asked) == sorted(results):
            ordered[places] = [results[name] for name in asked]
    return ordered


def _id_of(fields: dict[str, Any]) -> str:
    """Where an item has both, its `call_id` pairs it, and its `id` is its own."""
    names = [name for name in SPELLINGS["message"]["id"] if fields.get(name) is not None]
    return str(fields[names[-1]]) if names else ""


def _is_only_reasoning(message: Message) -> bool:
    text = message.content.text.strip()
    return text.endswith("</think>") if text else bool(message.reasoning.pieces)


def _taken_apart(message: Message, template: str) -> Message:
    """What the template has no field for stays in the text."""
    content = message.content
    reasoning = message.reasoning
    calls = message.calls
    if "<" not in content.text:
        return message
    if "reasoning_content" in template or reasoning.pieces:
        reasoning, content = split_reasoning(content, reasoning, message.where)
    if "tool_calls" in template:
        content, typed = split_calls(content, message.where)
        given = [(call.name, call.arguments) for call in calls]
        calls = [call for call in typed if (call.name, call.arguments) not in given] + calls
    return replace(message, content=content, reasoning=reasoning, calls=calls)


def _adds_calls(message: Message) -> bool:
    """A call that is written as a message of its own belongs to the reply before it."""
    has_words = message.content.text.strip() or message.reasoning.text.strip()
    return message.role == "call" or bool(message.calls and not has_words)


def _with_calls_joined(reply: Message, later: Message) -> Message:
    # As in ms-swift, the mark on the first of several parallel calls holds for those that have none.
    if reply.calls and not later.has_flag:
        calls = [replace(call, weight=call.weight * reply.weight) for call in later.calls]
        later = replace(later, weight=reply.weight, calls=calls)
    return replace(
        reply,
        weight=later.weight,
        content=_paragraphs(reply.content, later.content),
        reasoning=_paragraphs(reply.reasoning, later.reasoning),
        calls=reply.calls + later.calls,
    )


def _paragraphs(first: Passage, second: Passage) -> Passage:
    if not second.text.strip():
        return first
    if not first.text.strip():
        return second
    return first.stripped() + Passage.of("\n\n", second.weights[0]) + second.stripped()


def _unwrapped(message: Message) -> list[Message]:
    """The template wraps a tool's result itself."""
    results = typed_results(message.content.text) if message.role in ("user", "tool") else []
    return [replace(message, role="tool", content=Passage.of(result, 0)) for result in results] or [message]


def _with_reasoning_inline(message: Message) -> Message:
    reasoning = message.reasoning.stripped()
    if not reasoning.pieces:
        return message
    opening = Passage.of("<think>\n", reasoning.weights[0])
    closing = Passage.of("\n</think>\n\n", reasoning.weights[-1])
    return replace(message, content=opening + reasoning + closing + message.content, reasoning=Passage())
