"""Reads reasoning, calls and tool results that are typed into a message's text, between tags."""

import json
import re

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.chat.masks import Passage
from mcore_qwen35.trainer.data.chat.tools import Call, read_calls

_OPENING_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# Some templates write the opening tag as a part of the prompt, so the reply has only the closing one.
_BLOCK_WITHOUT_OPENING = re.compile(r"((?:(?!<think>).)*?)</think>\s*", re.DOTALL)
# Qwen3's syntax. Qwen3.5's has `<function=` after the tag, and is left as it is typed.
_JSON_CALL_START = re.compile(r"<tool_call>\s*(?=[{\[])")
_UNREADABLE_CALL = re.compile(r"""<tool_call>[^<{]*\{[^<]*["']name\\?["'][^<]*</tool_call>""")  # as in a code fence
_CALL_END = re.compile(r"\s*</tool_call>\s*")
_RESULT = re.compile(r"\s*<tool_response>(.*?)</tool_response>\s*(?=<tool_response>|\Z)", re.DOTALL)


def split_reasoning(content: Passage, reasoning: Passage, where: str) -> tuple[Passage, Passage]:
    """Returns a reply's reasoning, and its content without the think block.

    Args:
        content: The reply's text, which may open with a think block.
        reasoning: What a field of the reply holds. A block may repeat it.
        where: The message's place in its file.
    """
    text = content.text
    if "think>" not in text:
        return reasoning, content
    block = _OPENING_BLOCK.match(text) or _BLOCK_WITHOUT_OPENING.match(text)
    given = reasoning.text.strip()
    if given and block and block.re is _BLOCK_WITHOUT_OPENING and block[1].strip() != given:
        block = None  # The answer only speaks of the tag.
    if not block and any(content.weights):
        _refuse_misplaced_block(text, bool(given), where)
    end = 0
    while block:
        typed = content.between(*block.span(1)).stripped()
        if typed.text and reasoning.text.strip() not in ("", typed.text):
            raise UserError(f"{where} has two different reasonings, in a field or in think blocks. Keep one.")
        # A blank reasoning tells the template not to look for a block in what is left.
        reasoning = typed if typed.text else reasoning + Passage.of(" ", min(content.weights))
        end = block.end()
        block = _OPENING_BLOCK.match(text, end)
    return reasoning, content.between(end)


def _refuse_misplaced_block(text: str, has_reasoning: bool, where: str) -> None:
    if text.lstrip().startswith("<think>"):
        raise UserError(f"{where} opens a think block and never closes it, as if it was cut short. Drop the row.")
    if "</think>" in text and not has_reasoning:
        raise UserError(
            f"{where} has text before its think block, which a chat template leaves out. Put the block first. "
            "If the tags are only a part of the answer, begin the reply with <think></think>."
        )


def split_calls(content: Passage, where: str) -> tuple[Passage, list[Call]]:
    """Returns a reply's text up to its first `<tool_call>` of JSON, and the calls from there on."""
    text = content.text
    first = _JSON_CALL_START.search(text)
    if not first and _UNREADABLE_CALL.search(text):
        raise UserError(f"{where} has a <tool_call> that is not valid JSON. Remove what stands before its `{{`.")
    if not first:
        return content, []
    calls = []
    position = first.start()
    while position < len(text):
        start = _JSON_CALL_START.match(text, position)
        if not start:
            raise UserError(f"{where} has text after a <tool_call>, and a chat template writes calls last. Move it up.")
        try:
            written, json_end = json.JSONDecoder(strict=False).raw_decode(text, start.end())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where} has a <tool_call> that is not valid JSON ({error}).") from None
        end = _CALL_END.match(text, json_end)
        weights = set(content.between(start.end(), json_end).weights)
        if not end or len(weights) > 1:
            raise UserError(f"{where}: a <tool_call> must hold one whole call, with one weight, and be closed.")
        calls += read_calls(written, weights.pop(), where)
        position = end.end()
    return content.between(0, first.start()), calls


def typed_results(text: str) -> list[str]:
    """Returns what each `<tool_response>` holds, if the text is nothing but those."""
    results = []
    position = 0
    while position < len(text):
        result = _RESULT.match(text, position)
        if not result:
            return []
        results.append(result[1].strip())
        position = result.end()
    return results
