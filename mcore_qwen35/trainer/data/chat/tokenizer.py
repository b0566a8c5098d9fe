"""The model's tokenizer and chat template."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.sources.models import TOKENIZER_FILES
from mcore_qwen35.weights.sources.text_files import read_json_object, read_text

# Qwen's tokenizers name the chat marker <|im_end|> as their end of sequence; documents end with this.
_END_OF_TEXT = "<|endoftext|>"
_MAX_TEMPLATE_BYTES = 2**20
_HOLD_A_TEMPLATE = ("tokenizer_config.json", "chat_template.json")
_TOKENISED_WHOLE = 2**18  # characters
_TOKENS_NEAR_A_CUT = 1024  # These may differ from the whole text's tokens.


class NoTemplateError(UserError):
    """The model has no chat template."""


def tokenizer_digest(folder: Path | None) -> str:
    """Hashes the tokenizer's files. Caches are named for it."""
    digest = hashlib.sha256()
    for name in TOKENIZER_FILES:
        if folder and (folder / name).is_file():
            digest.update(name.encode() + (folder / name).read_bytes())
    return digest.hexdigest()


def has_tokenizer(folder: Path | None) -> bool:
    """Returns whether the folder holds a vocabulary."""
    return folder is not None and any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json"))


def load_tokenizer(folder: Path | None) -> Any:
    """Returns transformers' tokenizer, or raises a `UserError` that says how to name one."""
    if folder is None or not has_tokenizer(folder):
        where = f"{folder} has no tokenizer.json" if folder else "a preset has none"
        raise UserError(f"Text needs a tokenizer, and {where}. Set model.tokenizer to a folder or Hub id.")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        # Where no file names its class, transformers would rebuild tokenizer.json as the model type's usual tokenizer.
        if (folder / "tokenizer.json").is_file() and not (folder / "tokenizer_config.json").is_file():
            return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the Rust library raises bare Exceptions
        first_line = str(error).strip().partition("\n")[0]
        raise UserError(f"The tokenizer in {folder} does not load: {first_line}") from None


def end_of_document(tokenizer: Any) -> list[int]:
    token = tokenizer.get_vocab().get(_END_OF_TEXT, tokenizer.eos_token_id)
    return [] if token is None else [token]


def chat_template(own: Path | None, folder: Path | None) -> str:
    """Returns the template in the user's file `own`, or else the tokenizer's, wherever transformers has put it."""
    if own:
        return read_text(own, "data.chat_template", _MAX_TEMPLATE_BYTES)
    if folder and (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja", "The chat template", _MAX_TEMPLATE_BYTES)
    for name in _HOLD_A_TEMPLATE:
        if folder and (folder / name).is_file():
            template = read_json_object(folder / name, "The tokenizer").get("chat_template")
            if isinstance(template, str):
                return template
    raise NoTemplateError(
        f"Conversations need a chat template, and {folder or 'a preset'} has none. "
        "Set model.tokenizer to a chat model's, or data.chat_template to a Jinja file."
    )


def with_chat_template(files: dict[str, bytes], own: Path) -> dict[str, bytes]:
    """Returns a model's side files with the user's template in each place where a server may look for one."""
    template = chat_template(own, None)
    replaced = {}
    for name in _HOLD_A_TEMPLATE:
        values = json.loads(files[name]) if name in files else {}
        if "chat_template" in values:
            replaced[name] = json.dumps(values | {"chat_template": template}, indent=2).encode()
    return files | replaced | {"chat_template.jinja": template.encode()}


def leading_part(tokenizer: Any, text: str, tokens: int) -> str:
    """Returns the text. If it is very long, returns only a beginning that has well over `tokens` tokens.

    Tokenising takes hundreds of bytes for each character, so what is going to be dropped is never given to it.
    """
    length = max(_TOKENISED_WHOLE, 2 * tokens)
    while length < len(text):
        found = len(tokenizer.backend_tokenizer.encode(text[:length], add_special_tokens=False))
        if found > tokens + _TOKENS_NEAR_A_CUT:
            return text[:length]
        growth = 1.1 * tokens / max(1, found)
        length = int(length * min(4, max(1.25, growth)))
    return text
