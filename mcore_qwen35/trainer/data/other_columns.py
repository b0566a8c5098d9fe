"""Columns that a row's format has no place for. One that changes what should be learnt is honoured or refused."""

import re
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.chat.conversations import Conversation
from mcore_qwen35.trainer.data.chat.masks import looks_like_a_mask, weight_of
from mcore_qwen35.trainer.data.dialects import (
    ANSWER_PLACES,
    BAD_VERDICTS,
    COLUMNS,
    GROUNDING_PLACEHOLDERS,
    SETTING_KEYS,
    SETTING_VALUES,
    UNPLACED,
    fold,
    meaning_of,
)
from mcore_qwen35.trainer.data.images.rows import TAG
from mcore_qwen35.trainer.data.token_rows import IGNORE
from mcore_qwen35.trainer.data.values import as_bool, brief, is_blank, is_empty, structured, texts_in

_TOKENIZERS_MASKS = ("attention_mask", "special_tokens_mask")  # They say nothing about the loss.
_NUMBER = re.compile(r"\s*-?[0-9.]+\s*")
_KINDS = {name: kind for kind, names in UNPLACED.items() for name in names}
_REMEDIES = {
    "question": "Move it into the user's message",
    "turns": "Join it with the row's other messages",
    "reasoning": "Move it into the reply, as `reasoning_content`",
    "better answer": "To learn it, name it under the source's `columns`: as `response`, with the turns before it as "
    "`prompt`, or as `messages` if it is a whole conversation",
    "calls": "Move it into the assistant's message",
    "media": "Only text and images are trained on. Drop the row",
    "answer": "To learn it, name it under the source's `columns` as `response`, with the messages as `prompt`",
    "image": "To use it, name it under the source's `columns` as `images`",
}
# A row of a prompt and a response has a place for a text of these kinds, under this name.
_PARTS = {"question": "input", "reasoning": "reasoning"}


def _or_ignore(name: str) -> str:
    return f"If it doesn't matter, give the source `ignore_columns: [{name[:40]}]`."


def row_weight(columns: dict[str, Any], where: str, has_verdict: bool = True) -> float:
    """Returns the factor on all of a row's losses. A switch or a weight means here what it means on a message.

    Args:
        columns: Those that the row's format has no place for.
        where: The row's place in its file.
        has_verdict: Whether a `label` judges the row's answer. Beside plain text it is a class.
    """
    weight = 1.0
    for name, value in columns.items():
        if is_blank(value):
            continue
        if meaning_of("message", name) == "flag":
            try:
                weight *= weight_of({name: value}, where)
            except UserError as error:
                raise UserError(f"{error} {_or_ignore(name)}") from None
        elif has_verdict and fold(name) in COLUMNS["verdict"]:
            weight *= _verdict(name, value, where)
        elif fold(name) not in _TOKENIZERS_MASKS and looks_like_a_mask(name) and _could_be_a_mask(name, value):
            raise UserError(
                f"{where}: `{name[:40]}` looks like a mask or a weight, and isn't one that is read here. "
                f"Call it `loss_mask` or `loss_scale`. {_or_ignore(name)}"
            )
    return weight


def _could_be_a_mask(name: str, value: Any) -> bool:
    """A switch that is on changes nothing, and neither do words."""
    value = structured(value)
    if as_bool(value) is not None:
        return as_bool(value) is False or "mask" in fold(name)
    if isinstance(value, list) and all(isinstance(held, str) for held in value):
        return any(meaning_of("role", held) for held in value)
    return not isinstance(value, str) or bool(_NUMBER.fullmatch(value))


def _verdict(name: str, value: Any, where: str) -> bool:
    is_good = as_bool(value)
    if is_good is None and str(value).strip().lower() in BAD_VERDICTS:
        raise UserError(
            f"{where}: `{name}` is {brief(value)}, which may mark a bad answer or name a class. "
            f"Write false for an answer that must not be learnt. {_or_ignore(name)}"
        )
    return is_good is not False


def without_class_labels(columns: dict[str, Any], row: Conversation) -> dict[str, Any]:
    """Leaves out a `label` that repeats the answer, and so is no verdict on it."""
    answer = row.messages[-1].content.text.strip().lower().rstrip(".") if row.messages else ""
    kept = {}
    for name, value in columns.items():
        is_label = fold(name) == "label"
        if is_label and as_bool(value) is False and answer in ("no", "false"):
            raise UserError(
                f"{row.where}: `{name}` is false, which may repeat the answer or mark it as bad. "
                f"Call the column `train` if it marks answers. {_or_ignore(name)}"
            )
        if not (is_label and str(value).strip().lower() == answer):
            kept[name] = value
    return kept


def refuse_unread_targets(columns: dict[str, Any], parts: dict[str, Any], where: str) -> None:
    """Refuses a token row that would be supervised whole, though another column says which tokens to supervise."""
    if parts.keys() & {"labels", *COLUMNS["token mask"]}:
        return
    for name, value in columns.items():
        held = structured(value)
        if (isinstance(held, list) and IGNORE in held) or (fold(name) in ANSWER_PLACES and not is_blank(value)):
            raise UserError(
                f"{where}: `{name[:40]}` seems to say which tokens are supervised, and isn't read here. "
                f"Give `labels`, unshifted and with {IGNORE} for context. {_or_ignore(name)}"
            )


def refuse_unread_answer(columns: dict[str, Any], text: str, where: str) -> None:
    for name, value in columns.items():
        is_answer = fold(name) in COLUMNS["response"] and isinstance(value, str)
        if is_answer and _squeezed(value) not in _squeezed(text):
            raise UserError(
                f"{where}: the row has `{name}`, which would be left out of what is learnt. "
                f"To learn it, give the source `columns: {{prompt: text, response: {name}}}`. {_or_ignore(name)}"
            )


def refuse_marked_media(columns: dict[str, Any], text: str, where: str) -> None:
    """A transcript or a caption is whole without its recording, unless it marks a place for that."""
    for name, value in columns.items():
        kind = "image" if fold(name) in COLUMNS["images"] else fold(name).removesuffix("s")
        if kind not in ("image", "video", "audio") or is_empty(value):
            continue
        if f"<{kind}>" in text or f"<|{kind}_pad|>" in text:
            remedy = "Write it as `messages`" if kind == "image" else "Drop the row"
            raise UserError(
                f"{where}: the row marks a place for its `{name[:40]}`, and text rows take no {kind}. "
                f"{remedy}, or to read the text alone set data.images: false."
            )


def refuse_unplaced(columns: dict[str, Any], row: Conversation, is_exchange: bool) -> None:
    """Refuses a row whose conversation lacks a part that stands in another column.

    Args:
        columns: Those that the row's format has no place for.
        row: What was read from the other columns.
        is_exchange: Whether those were a prompt and a response, and not a list of messages.
    """
    for name, value in columns.items():
        if is_empty(value):
            continue
        if fold(name) == "objects":
            _refuse_grounding(row)
        kind = _KINDS.get(fold(name))
        if fold(name) in COLUMNS["response"] and row.messages and not row.messages[-1].is_assistants:
            kind = "answer"
        if fold(name).startswith(("image", "img")) and any(TAG in message.content.text for message in row.messages):
            kind = "image"
        if kind and not _is_accounted_for(kind, name, structured(value), row):
            remedy = _REMEDIES[kind]
            if is_exchange and kind in _PARTS and isinstance(value, str):
                remedy = f"To use it, give the source `columns: {{{_PARTS[kind]}: {name}}}`"
            raise UserError(
                f"{row.where}: the row has `{name}`, which would be left out of what is learnt. "
                f"{remedy}. {_or_ignore(name)}"
            )


def _refuse_grounding(row: Conversation) -> None:
    for placeholder in GROUNDING_PLACEHOLDERS:
        if any(placeholder in message.content.text for message in row.messages):
            raise UserError(
                f"{row.where}: the row has {placeholder} and a column `objects`, which isn't filled in. Write the "
                "names and boxes into the text, in the form that the model should answer in."
            )


def _is_accounted_for(kind: str, name: str, value: Any, row: Conversation) -> bool:
    """Datasets often repeat the question or the answer in a column of its own."""
    if isinstance(value, dict) and value.keys() <= set(SETTING_KEYS):
        return True
    if kind == "reasoning" and str(value).strip().lower() in SETTING_VALUES:
        return True
    # An answer may quote its question, and the model must still be asked it.
    messages = [message for message in row.messages if kind != "question" or not message.is_assistants]
    said = [_squeezed(message.reasoning.text + message.content.text) for message in messages]
    said += [_squeezed(text) for message in messages for call in message.calls for text in texts_in(vars(call))]
    texts = [_squeezed(text) for text in texts_in(_contents(value))]
    if all(any(text in spoken for spoken in said) for text in texts):
        return True
    # It may also be the same question, formatted for another model.
    questions = [message.content.text for message in row.messages if message.role == "user"]
    if fold(name) != "prompt" or not questions:
        return False
    return all(_squeezed(line) in "".join(texts) for line in questions[-1].splitlines())


def _contents(value: Any) -> Any:
    """Leaves out the roles, types and ids of a list of messages, parts or calls."""
    if isinstance(value, list):
        return [_contents(held) for held in value]
    if not isinstance(value, dict):
        return value
    keys = [key for key in value if key != "type" and meaning_of("message", key) not in ("role", "flag", "id")]
    return [_contents(value[key]) for key in keys]


def _squeezed(text: str) -> str:
    return "".join(text.split())
