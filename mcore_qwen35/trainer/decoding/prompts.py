"""The prompts as tokens, all checked before a model is built."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, tee
from typing import Any

import numpy as np

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.decoding import Decoding, Note
from mcore_qwen35.trainer.data.chat.template import Renderer
from mcore_qwen35.trainer.data.chat.tokenizer import (
    NoTemplateError,
    chat_template,
    has_tokenizer,
    leading_part,
    load_tokenizer,
)
from mcore_qwen35.trainer.data.images.patches import Image, place_images
from mcore_qwen35.trainer.data.readers.locations import Location, locate
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.token_rows import IGNORE, Tokens, check_vocabulary
from mcore_qwen35.trainer.decoding.prompt_rows import PromptRow, read_prompt_rows

MAX_PROMPTS = 1_000_000


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    answer: str | None
    opens_reasoning: bool  # it ends inside a think block
    images: tuple[Image, ...] = ()


class Prompts:
    def __init__(self, job: Decoding, note: Note, scored: bool = False) -> None:
        if not job.section.prompts:
            raise UserError('generate.prompts is missing. Name a JSONL file of rows such as {"text": "..."}.')
        self._job, self._notes, self._folder = job, Notes(), job.run.tokenizer_folder()
        self.locations = [locate("generate.prompts", source) for source in job.section.prompts]
        self.tokenizer = load_tokenizer(self._folder) if has_tokenizer(self._folder) else None
        rows = (row for location in self.locations for row in self._rows(location))
        written, again = tee(islice(rows, min(job.section.limit or 2**31, MAX_PROMPTS + 1)))
        placed = place_images(map(self._tokens, again), job.run, IGNORE)
        self.rows = [self._prompt(row, tokens, scored) for tokens, row in zip(placed, written, strict=True)]
        self.vision = next((image.processor.vision for row in self.rows for image in row.images), None)
        if len(self.rows) > MAX_PROMPTS:
            raise UserError(f"generate.prompts holds more than the limit of {MAX_PROMPTS:,} rows. Set generate.limit.")
        own, end = job.section.stop_token_ids, getattr(self.tokenizer, "eos_token_id", None)
        check_vocabulary(np.array(own or []), job.run.architecture.vocab_size, "generate.stop_token_ids", "token id")
        self.stop_tokens: frozenset[Any] = frozenset({*job.model_stop_tokens, end} - {None} if own is None else own)
        for line in self._notes.lines():
            note(f"generate.prompts: {line}")

    @property
    def digest(self) -> str:
        held = (row.ids.tobytes() + "".join(image.digest for image in row.images).encode() for row in self.rows)
        return hashlib.sha256(b"|".join(hashlib.sha256(row).digest() for row in held)).hexdigest()

    def text_of(self, output: list[int]) -> str | None:
        shown = output[:-1] if output[-1] in self.stop_tokens else output
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False) if self.tokenizer else None

    def _rows(self, location: Location) -> Iterator[PromptRow]:
        row, run = None, self._job.run
        images, suffix = run.config.data.images is not False, self._job.section.prompt_suffix
        for row in read_prompt_rows(location, run.architecture.vocab_size, self._notes, images, suffix):
            yield row
        if row is None:
            raise UserError(f"{location} is empty.")

    def _tokens(self, row: PromptRow) -> Tokens:
        if isinstance(row.asked, Tokens):
            return row.asked
        where = row.asked.where
        text = self._text(row)
        if len(leading_part(self._needed_tokenizer, text, self._job.context)) < len(text):
            raise self._too_long(where, f"{len(text):,} characters")
        ids = np.array(self._needed_tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)
        check_vocabulary(ids, self._job.run.architecture.vocab_size, where, "token id")
        return Tokens(where, ids, ids, row.asked.files)

    def _too_long(self, where: str, size: str, remedy: str = "") -> UserError:
        return UserError(
            f"{where}: a prompt of {size} leaves no room for an output in the model's context of "
            f"{self._job.context:,} tokens. Shorten it{remedy}."
        )

    def _prompt(self, row: PromptRow, tokens: Tokens, scored: bool) -> Prompt:
        where, ids, context = tokens.where, tokens.ids, self._job.context
        if not len(ids):
            raise UserError(f"{where}: the prompt is empty.")
        if len(ids) >= context:
            raise self._too_long(where, f"{len(ids):,} tokens", ", or set data.image_max_pixels" * bool(tokens.images))
        if len(ids) + self._job.sampling.max_new_tokens > context:
            self._notes.add(f"rows that the context of {context:,} tokens may end before max_new_tokens does", where)
        if scored and row.unscorable:
            self._notes.add("rows not scored, since their answer is neither a number nor a choice", where)
        if scored and row.answer and not self.tokenizer:
            raise UserError(f"{where}: scoring an answer needs a tokenizer. Set model.tokenizer.")
        ending = self.tokenizer.decode(ids[-4:].tolist()) if self.tokenizer and row.answer else ""
        return Prompt(ids.astype(np.int32), row.answer, ending.rstrip().endswith("<think>"), tokens.images)

    def _text(self, row: PromptRow) -> str:
        section, chat = self._job.section, row.asked
        assert not isinstance(chat, Tokens)
        if section.apply_chat_template and isinstance(self._renderer, Renderer):
            return self._renderer.prompt(replace(chat, variables=section.chat_template_kwargs | chat.variables))
        if section.apply_chat_template and (row.text is None or section.chat_template_kwargs):
            raise UserError(f"{chat.where}: {self._renderer}")
        if row.text is None:
            raise UserError(
                f"{chat.where}: messages need the chat template, and generate.apply_chat_template is false."
            )
        if section.apply_chat_template:
            self._notes.add("rows taken as plain text, since the model has no chat template", chat.where)
        return row.text

    @cached_property
    def _needed_tokenizer(self) -> Any:
        return self.tokenizer or load_tokenizer(self._folder)

    @cached_property
    def _renderer(self) -> Renderer | NoTemplateError:
        data = self._job.run.config.data
        try:
            template = chat_template(data.chat_template, self._folder)
        except NoTemplateError as absent:
            return absent
        return Renderer(self._needed_tokenizer, template, data, self._notes)
