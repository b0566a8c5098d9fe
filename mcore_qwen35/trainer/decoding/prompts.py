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
from mcore_qwen35.trainer.data.image_tokens import place_images
from mcore_qwen35.trainer.data.images.patches import Image
from mcore_qwen35.trainer.data.readers.locations import Location, locate
from mcore_qwen35.trainer.data.readers.notes import Notes
from mcore_qwen35.trainer.data.settings import DataSettings
from mcore_qwen35.trainer.data.token_rows import Tokens, check_vocabulary
from mcore_qwen35.trainer.decoding.prompt_rows import PromptRow, read_prompt_rows

MAX_PROMPTS = 1_000_000


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    answer: str | None
    opens_reasoning: bool  # it ends inside a think block
    images: tuple[Image, ...] = ()


class Prompts:
    """The rows of `generate.prompts`, with the tokenizer and the tokens that end a reply."""

    def __init__(self, job: Decoding, note: Note, scored: bool = False) -> None:
        """Reads and tokenises all the prompts.

        Args:
            job: Gives the sources and the settings.
            note: Is given a line for each kind of row that the user should know of.
            scored: Whether the command is `eval`.
        """
        section = job.section
        if not section.prompts:
            raise UserError('generate.prompts is missing. Name a JSONL file of rows such as {"text": "..."}.')
        self._section = section
        self._settings = DataSettings.of(job.run)
        self._context = job.context
        self._max_new_tokens = job.sampling.max_new_tokens
        self._notes = Notes()
        self.locations = [locate("generate.prompts", source) for source in section.prompts]
        folder = self._settings.tokenizer_folder
        self.tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
        self.rows = self._read(scored)
        self.vision = next((image.processor.vision for row in self.rows for image in row.images), None)
        self.stop_tokens = self._find_stop_tokens(job.model_stop_tokens)
        for line in self._notes.lines():
            note(f"generate.prompts: {line}")

    @property
    def digest(self) -> str:
        """Returns a hash of the prompts' tokens and images, for the ranks to compare."""
        row_digests = []
        for row in self.rows:
            images = "".join(image.digest for image in row.images)
            row_digests.append(hashlib.sha256(row.ids.tobytes() + images.encode()).digest())
        return hashlib.sha256(b"|".join(row_digests)).hexdigest()

    def text_of(self, output: list[int]) -> str | None:
        """Returns a reply's text without its stop token, or None if there is no tokenizer."""
        shown = output[:-1] if output[-1] in self.stop_tokens else output
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False) if self.tokenizer else None

    def _read(self, scored: bool) -> list[Prompt]:
        all_rows = (row for location in self.locations for row in self._rows(location))
        limit = min(self._section.limit or MAX_PROMPTS + 1, MAX_PROMPTS + 1)
        # `place_images` reads ahead, so it gets its own copy of the iterator.
        rows, rows_to_tokenise = tee(islice(all_rows, limit))
        placed = place_images(map(self._tokens, rows_to_tokenise), self._settings)
        prompts = [self._prompt(row, tokens, scored) for tokens, row in zip(placed, rows, strict=True)]
        if len(prompts) > MAX_PROMPTS:
            raise UserError(f"generate.prompts holds more than the limit of {MAX_PROMPTS:,} rows. Set generate.limit.")
        return prompts

    def _find_stop_tokens(self, model_stop_tokens: tuple[int, ...]) -> frozenset[int]:
        given = self._section.stop_token_ids
        if given is not None:
            check_vocabulary(np.array(given), self._settings.vocab_size, "generate.stop_token_ids", "token id")
            return frozenset(given)
        end_of_sequence = getattr(self.tokenizer, "eos_token_id", None)
        if end_of_sequence is None:
            return frozenset(model_stop_tokens)
        return frozenset({*model_stop_tokens, end_of_sequence})

    def _rows(self, location: Location) -> Iterator[PromptRow]:
        reads_images = self._settings.data.images is not False
        suffix = self._section.prompt_suffix
        is_empty = True
        for row in read_prompt_rows(location, self._settings.vocab_size, self._notes, reads_images, suffix):
            is_empty = False
            yield row
        if is_empty:
            raise UserError(f"{location} is empty.")

    def _tokens(self, row: PromptRow) -> Tokens:
        if isinstance(row.asked, Tokens):
            return row.asked
        where = row.asked.where
        text = self._text(row)
        tokenizer = self._needed_tokenizer
        if len(leading_part(tokenizer, text, self._context)) < len(text):
            raise self._too_long(where, f"{len(text):,} characters")
        encoding = tokenizer(text, add_special_tokens=False, verbose=False)
        ids = np.array(encoding["input_ids"], np.int64)
        check_vocabulary(ids, self._settings.vocab_size, where, "token id")
        return Tokens(where, ids, ids, row.asked.files)

    def _too_long(self, where: str, size: str, remedy: str = "") -> UserError:
        return UserError(
            f"{where}: a prompt of {size} leaves no room for an output in the model's context of "
            f"{self._context:,} tokens. Shorten it{remedy}."
        )

    def _prompt(self, row: PromptRow, tokens: Tokens, scored: bool) -> Prompt:
        where = tokens.where
        ids = tokens.ids
        context = self._context
        if not len(ids):
            raise UserError(f"{where}: the prompt is empty.")
        if len(ids) >= context:
            remedy = ", or set data.image_max_pixels" if tokens.images else ""
            raise self._too_long(where, f"{len(ids):,} tokens", remedy)
        if len(ids) + self._max_new_tokens > context:
            self._notes.add(f"rows that the context of {context:,} tokens may end before max_new_tokens does", where)
        if scored and row.unscorable:
            self._notes.add("rows not scored, since their answer is neither a number nor a choice", where)
        if scored and row.answer and not self.tokenizer:
            raise UserError(f"{where}: scoring an answer needs a tokenizer. Set model.tokenizer.")
        ending = self.tokenizer.decode(ids[-4:].tolist()) if self.tokenizer and row.answer else ""
        opens_reasoning = ending.rstrip().endswith("<think>")
        return Prompt(ids.astype(np.int32), row.answer, opens_reasoning, tokens.images)

    def _text(self, row: PromptRow) -> str:
        """Returns the text to tokenise: the row in the chat template, or else its plain text."""
        section = self._section
        chat = row.asked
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
        """Returns the tokenizer. Where there is none, `load_tokenizer` raises the error that says so."""
        return self.tokenizer or load_tokenizer(self._settings.tokenizer_folder)

    @cached_property
    def _renderer(self) -> Renderer | NoTemplateError:
        """Returns the error where there is no template, since only some rows need one."""
        data = self._settings.data
        try:
            template = chat_template(data.chat_template, self._settings.tokenizer_folder)
        except NoTemplateError as absent:
            return absent
        return Renderer(self._needed_tokenizer, template, data, self._notes)
