"""Finds a row's images, and marks the place of each in its messages."""

from typing import Any

from mcore_qwen35.data.images.files import ImageFile
from mcore_qwen35.data.readers.columns import is_blank, structured
from mcore_qwen35.errors import UserError

IMAGE_TOKEN = "<|image_pad|>"
PLACEHOLDER = f"<|vision_start|>{IMAGE_TOKEN}<|vision_end|>"
TAG = "<image>"  # as LLaVA, LLaMA-Factory and ms-swift write it
SOURCES = "image sources"  # a message's key, until `take_images` removes it
IMAGE_KEYS = ("bytes", "image", "image_url", "url", "path")


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return (
        part["type"] in ("image", "image_url", "input_image")
        if "type" in part
        else not {"image", "image_url"}.isdisjoint(part)
    )


def image_sources(content: Any) -> dict[str, list[Any]]:
    """Returns the images to add to the message that has this content."""
    parts = [part for part in content if is_image_part(part)] if isinstance(content, list) else []
    return {SOURCES: parts} if parts else {}


def _source(value: Any, where: str) -> str | bytes | None:
    """Returns None for a part that only marks the place."""
    if isinstance(value, dict):
        return next(filter(None, (_source(value.get(key), where) for key in IMAGE_KEYS)), None)
    if isinstance(value, str | bytes):
        return value if value.strip() else None
    if is_blank(value):
        return None
    raise UserError(f"{where}: an image must be given by its path; this is {repr(value)[:40]}.")


def column_images(value: Any, where: str) -> tuple[ImageFile, ...]:
    value = structured(value)
    sources = (_source(held, where) for held in (value if isinstance(value, list) else [value]))
    return tuple(ImageFile(where, source) for source in sources if source)


def take_images(messages: list[dict[str, Any]], parts: dict[str, Any], where: str) -> tuple[ImageFile, ...]:
    """Returns the images in the order of their placeholders. `<image>` is one only in a row that has the column."""
    for message in messages:
        if own := column_images(message.pop("images", None), where):  # as Ollama writes them
            text = message["content"]
            if (tags := text.count(TAG)) not in (0, len(own)):
                raise UserError(
                    f"{where}: a message has {counted(len(own), 'image')} but {counted(tags, 'placeholder')}."
                )
            message["content"] = text.replace(TAG, PLACEHOLDER) if TAG in text else PLACEHOLDER * len(own) + text
            message[SOURCES] = [file.source for file in own]
    given = [_source(part, where) for message in messages for part in message.pop(SOURCES, ())]
    listed = column_images(parts.get("images"), where)
    if "images" in parts and not given:
        for message in messages:
            message["content"] = message["content"].replace(TAG, PLACEHOLDER)
    elif not given:
        return ()
    if any(given) and (listed or not all(given)):
        raise UserError(f"{where}: give every image's path in its part of a message, or all of them in `images`.")
    images = tuple(ImageFile(where, source) for source in given if source) or listed
    places = count_placeholders(messages)
    if not places and "messages" not in parts:
        # A table of questions has no way to say where its image goes.
        asked = next((message for message in reversed(messages) if message["role"] == "user"), messages[0])
        asked["content"] = PLACEHOLDER * len(images) + asked["content"]
    elif places != len(images):
        raise UserError(
            f"{where}: the row has {counted(len(images), 'image')} but {counted(places, 'placeholder')}. "
            f"Mark each image's place with one {TAG} or image part."
        )
    return images


def count_placeholders(messages: list[dict[str, Any]]) -> int:
    return sum(message["content"].count(IMAGE_TOKEN) for message in messages)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the messages for a template that writes the placeholders itself, and may number them."""
    first, *rest = ({"type": "text", "text": text} for text in message["content"].split(PLACEHOLDER))
    parts = [first, *(part for text in rest for part in ({"type": "image"}, text))]
    return message | {"content": parts} if rest else message
