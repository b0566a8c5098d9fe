"""How tokens are drawn: by `generate:`, else by the model's generation_config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.kernels.distribution import Distribution
from mcore_qwen35.model.architecture.language_model import text_config
from mcore_qwen35.model.architecture.values import problem_of
from mcore_qwen35.trainer.config.generate_section import GenerateSection
from mcore_qwen35.weights.sources.models import ModelSource
from mcore_qwen35.weights.sources.text_files import read_json_object

MAX_NEW_TOKENS = 32_768  # by default. A reply that reasons needs thousands.
MAX_NEW_TOKENS_WITH_NO_STOP = 256  # Nothing else would end such a row.
_DISTRIBUTION_KEYS = {"temperature", "top_k", "top_p", "min_p"}
_SAMPLING_KEYS = _DISTRIBUTION_KEYS | {"max_new_tokens", "presence_penalty", "repetition_penalty"}
# Settings of transformers and vLLM that change the output and aren't carried out, with the values that do nothing.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("typical_p", "num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("frequency_penalty", "no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h")),
}


@dataclass(frozen=True)
class Sampling(Distribution):
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = MAX_NEW_TOKENS

    def __str__(self) -> str:
        parts = [super().__str__()]
        if self.presence_penalty:
            parts.append(f"presence_penalty {self.presence_penalty:g}")
        if self.repetition_penalty != 1:
            parts.append(f"repetition_penalty {self.repetition_penalty:g}")
        return ", ".join([*parts, f"up to {self.max_new_tokens:,} new tokens"])


def decoding_sampling(section: GenerateSection, source: ModelSource, can_stop: bool) -> Sampling:
    """Returns how `generate` and `eval` draw tokens. As in transformers, a model samples only if it sets `do_sample`.

    Args:
        section: Its keys override the model's.
        source: The model, whose generation_config.json gives the defaults.
        can_stop: Whether any token ends a row. If none does, the default length is short.
    """
    published = _published(source) if section.use_generation_config else {}
    for name, neutral in _NOT_APPLIED.items():
        if published.get(name) not in (None, [], {}, neutral):
            raise UserError(
                f"{_file_of(source)} sets {name}, which decoding here can't apply. "
                "To sample by the `generate:` keys alone, set generate.use_generation_config: false."
            )
    values = {"max_new_tokens": MAX_NEW_TOKENS if can_stop else MAX_NEW_TOKENS_WITH_NO_STOP}
    values |= _checked(published, _SAMPLING_KEYS, source)
    if not published.get("do_sample"):
        values["temperature"] = 0
    values |= section.model_dump(include=_SAMPLING_KEYS, exclude_none=True)
    return Sampling(**values)


def served_sampling(section: GenerateSection, source: ModelSource) -> Distribution:
    """Returns the sampling that training's logged acceptance rates assume.

    As in vLLM, a model samples unless it sets `do_sample: false`.
    """
    published = _published(source) if section.use_generation_config else {}
    values = _checked(published, _DISTRIBUTION_KEYS, source)
    if published.get("do_sample") is False:
        values["temperature"] = 0
    values |= section.model_dump(include=_DISTRIBUTION_KEYS, exclude_none=True)
    return Distribution(**values)


def model_stop_tokens(source: ModelSource) -> tuple[int, ...]:
    """Returns `eos_token_id` from generation_config.json, or else from config.json."""
    for config in (_published(source), text_config(source.config), source.config):
        if config.get("eos_token_id") is not None:
            checked = _checked({"stop_token_ids": config["eos_token_id"]}, {"stop_token_ids"}, source)
            return tuple(checked["stop_token_ids"])
    return ()


def _file_of(source: ModelSource) -> Path | None:
    file = source.folder / "generation_config.json" if source.folder else None
    return file if file and file.is_file() else None


def _published(source: ModelSource) -> dict[str, Any]:
    file = _file_of(source)
    return read_json_object(file, "The model") if file else {}


def _checked(published: dict[str, Any], keys: set[str], source: ModelSource) -> dict[str, Any]:
    """Returns the model's values for these keys, validated as if they were under `generate:`."""
    given = {key: published[key] for key in sorted(keys) if published.get(key) is not None}
    try:
        return GenerateSection.model_validate(given).model_dump(include=set(given))
    except ValidationError as error:
        first = error.errors()[0]
        name = "eos_token_id" if first["loc"][0] == "stop_token_ids" else first["loc"][0]
        where = _file_of(source) or "The config"
        raise UserError(f"{where}: {name} is {first['input']!r}: {problem_of(first)}.") from None
