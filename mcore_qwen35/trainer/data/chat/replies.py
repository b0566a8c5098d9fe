"""Brings a conversation into the form that a server would hand to one chat template."""

from dataclasses import replace

from mcore_qwen35.trainer.data.chat.masks import Passage
from mcore_qwen35.trainer.data.chat.messages import Message
from mcore_qwen35.trainer.data.chat.typed import split_calls, split_reasoning, typed_results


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
    if "reasoning_content" in template:
        return served
    return [_with_reasoning_inline(message) for message in served]


def _with_continuations_joined(messages: list[Message]) -> list[Message]:
    """ms-swift splits a reply into several messages, to give each part of it another weight."""
    joined: list[Message] = []
    was_split = False
    for message in messages:
        last = joined[-1] if joined else None
        follows_text = last is not None and last.role == message.role == "assistant" and not last.calls
        if last and follows_text and (was_split or last.weight != message.weight or _is_only_reasoning(last)):
            content = last.content + message.content
            reasoning = last.reasoning + message.reasoning
            joined[-1] = replace(message, content=content, reasoning=reasoning)
            was_split = True
        else:
            joined.append(message)
            was_split = False
    return joined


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
