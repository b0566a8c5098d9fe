"""Makes a model that learns to end its turns stop there when it is served."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mcore_qwen35.model.architecture.language_model import text_config
from mcore_qwen35.trainer.data.chat.spans import END_OF_TURN
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.weights.sources.text_files import read_json_object

GENERATION_CONFIG = "generation_config.json"
_LOOKED_AT = 2**22  # tokens, at the start of each source


def supervised_end_of_turn(corpora: Iterable[Corpus], tokenizer_folder: Path | None) -> int | None:
    """Returns the id of `<|im_end|>`, if the data trains on it. Text and token rows may hold chat too."""
    token = _end_of_turn_id(tokenizer_folder) if tokenizer_folder else None
    if token is None:
        return None
    is_supervised = any((corpus.labels[:_LOOKED_AT] == token).any() for corpus in corpora)
    return token if is_supervised else None


def _end_of_turn_id(folder: Path) -> int | None:
    """It reads the files, since loading a tokenizer takes seconds and a run with a cache needs none."""
    ids = {}
    if (folder / "tokenizer.json").is_file():
        added = read_json_object(folder / "tokenizer.json", "The tokenizer").get("added_tokens") or []
        ids = {token["content"]: token["id"] for token in added}
    elif (folder / "tokenizer_config.json").is_file():
        added = read_json_object(folder / "tokenizer_config.json", "The tokenizer").get("added_tokens_decoder") or {}
        ids = {token["content"]: int(number) for number, token in added.items()}
    return ids.get(END_OF_TURN)


def with_stop_token(files: dict[str, bytes], config: dict[str, Any], token: int) -> dict[str, bytes]:
    """Returns a model's side files, with the token among the generation config's `eos_token_id`."""
    if GENERATION_CONFIG in files:
        generation = json.loads(files[GENERATION_CONFIG])
    else:
        in_config = {key: text_config(config).get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        generation = {key: value for key, value in in_config.items() if value is not None}
    written = generation.get("eos_token_id", text_config(config).get("eos_token_id"))
    stops = [written] if isinstance(written, int) else written or []
    if token in stops:
        return files
    generation["eos_token_id"] = [token, *stops]
    # With this key, transformers may take the file for a stale copy of config.json's settings.
    generation.pop("_from_model_config", None)
    return files | {GENERATION_CONFIG: json.dumps(generation, indent=2).encode()}
