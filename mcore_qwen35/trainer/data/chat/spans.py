"""Finds the loss weight of each stretch of a rendered reply."""

import re

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.chat.masks import Passage
from mcore_qwen35.trainer.data.chat.messages import Message

END_OF_TURN = "<|im_end|>"
Span = tuple[int, int, float]  # its first character, the one after its last, and its weight
_EMPTY_THINK = re.compile(r"<think>\s*</think>\n*")
_CALL_START = re.compile(r"\s*<tool_call>")


def supervised_spans(reply: Message, written: str, supervise_empty_think: bool) -> list[Span]:
    """`written` is what the template wrote for the reply, through the token that ends its turn."""
    weights = reply.weights
    stretches = [(len(written), weights.pop())] if len(weights) == 1 else _stretches(reply, written)
    empty_think = None if supervise_empty_think else _EMPTY_THINK.match(written)
    start = empty_think.end() if empty_think else 0
    spans: list[Span] = []
    for end, weight in stretches:
        if end <= start:
            continue
        if spans and spans[-1][1:] == (start, weight):
            spans[-1] = (spans[-1][0], end, weight)
        elif weight:
            spans.append((start, end, weight))
        start = end
    return spans


def _stretches(reply: Message, written: str) -> list[tuple[int, float]]:
    """Returns the end and the weight of each stretch, in order. What the template adds goes with the text after it."""
    reasoning = reply.reasoning.stripped()
    content = reply.content.stripped()
    stretches: list[tuple[int, float]] = []
    position = 0
    block = re.match(rf"<think>\s*({re.escape(reasoning.text)})\s*</think>\s*", written)
    if block and reasoning.pieces:
        position = block.end()
        stretches += [*_pieces_from(block.start(1), reasoning), (position, reasoning.weights[-1])]
    elif block and not written.startswith(content.text or END_OF_TURN):
        position = block.end()
        first_weights = content.weights or [call.weight for call in reply.calls[:1]]
        stretches.append((position, min(first_weights, default=reply.weight)))
    position = written.find(content.text, position)
    if position < 0:
        raise _not_found(reply)
    stretches += _pieces_from(position, content)
    position += len(content.text)
    last = len(written) - len(END_OF_TURN)
    call_weights = [call.weight for call in reply.calls]
    if len(set(call_weights)) > 1:
        starts = [found.start() for found in _CALL_START.finditer(written, position)]
        if len(starts) != len(call_weights):
            raise _not_found(reply)
        stretches += zip([*starts[1:], last], call_weights, strict=True)
    elif call_weights:
        stretches.append((last, call_weights[0]))
    return [*stretches, (len(written), reply.weight)]


def _pieces_from(position: int, passage: Passage) -> list[tuple[int, float]]:
    stretches = []
    for text, weight in passage.pieces:
        position += len(text)
        stretches.append((position, weight))
    return stretches


def _not_found(reply: Message) -> UserError:
    return UserError(
        f"{reply.where}: the marked parts of the reply can't be found in what the chat template writes. "
        "Mark the whole message, with `loss`."
    )
