"""How a row names an image, and how a message marks its place."""

from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.dialects import SPELLINGS
from mcore_qwen35.trainer.data.images.files import ImageFile
from mcore_qwen35.trainer.data.values import brief, is_blank, structured

IMAGE_TOKEN = "<|image_pad|>"
PLACEHOLDER = f"<|vision_start|>{IMAGE_TOKEN}<|vision_end|>"
TAG = "<image>"  # as LLaVA, LLaMA-Factory and ms-swift write it


def image_source(value: Any, where: str) -> str | bytes | None:
    """Returns a path, a data: URL or the file itself. Returns None for a part that only marks the place."""
    if isinstance(value, dict):
        if value.get("type") == "base64":  # Anthropic's
            return f"data:{value.get('media_type')};base64,{value.get('data')}"
        sources = (image_source(value.get(key), where) for key in SPELLINGS["part"]["image"])
        return next(filter(None, sources), None)
    if isinstance(value, str | bytes):
        return value if value.strip() else None
    if is_blank(value):
        return None
    raise UserError(f"{where}: an image must be given by its path; this is {brief(value)}.")


def listed_sources(value: Any, where: str) -> list[str | bytes]:
    """Returns the images of a column or field that holds one or a list."""
    value = structured(value)
    entries = value if isinstance(value, list) else [value]
    sources = [image_source(entry, where) for entry in entries]
    return [source for source in sources if source]


def column_images(value: Any, where: str) -> tuple[ImageFile, ...]:
    return tuple(ImageFile(where, source) for source in listed_sources(value, where))


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Turns the message's placeholders into image parts, for a template that writes them itself and may number them."""
    first, *rest = message["content"].split(PLACEHOLDER)
    if not rest:
        return message
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return message | {"content": parts}
