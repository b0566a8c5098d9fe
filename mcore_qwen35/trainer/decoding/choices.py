"""The choices of a multiple-choice row, and which of them its answer names."""

from dataclasses import dataclass
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.readers.values import structured
from mcore_qwen35.trainer.decoding.answers import LETTERS


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]  # the row's own, if it has any. The model is always shown letters.

    @classmethod
    def of(cls, value: Any, where: str) -> "Choices":
        """Reads a list, ARC's `{text: [...], label: [...]}`, or an object by label."""
        texts, labels = structured(value), []
        if isinstance(texts, dict):
            texts, labels = (
                (texts["text"], texts.get("label", [])) if "text" in texts else ([*texts.values()], [*texts])
            )
        is_flat = isinstance(texts, list) and not any(isinstance(text, list | dict) for text in texts)
        if not (is_flat and len(texts) <= len(LETTERS) and isinstance(labels, list) and len(labels) in (0, len(texts))):
            raise UserError(f"{where}: the choices must be a list of up to {len(LETTERS)} texts: {repr(value)[:40]}.")
        return cls([str(text).strip() for text in texts], [str(label).strip().upper() for label in labels])

    def __str__(self) -> str:
        listed = "".join(f"\n{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))
        return f"{listed}\nAnswer with the letter."

    def letter_of(self, answer: Any, where: str) -> str:
        """Finds the answer by label or letter, else by text or by index from 0."""
        text, count = str(answer).strip(), len(self.texts)
        for names in (self.labels, list(LETTERS[:count])):
            if (name := text.upper().strip("().")) in names:
                return LETTERS[names.index(name)]
        indices = {index for index in range(count) if text.removesuffix(".0") == str(index)}
        # Only a format with types can tell the index 1 from the text "1".
        if type(answer) is not int and text in self.texts:
            indices.add(self.texts.index(text))
        if len(indices) != 1:
            problem = (
                "is the index of one choice and the text of another" if indices else f"is none of the {count} choices"
            )
            raise UserError(f"{where}: the answer {repr(answer)[:40]} {problem}. Give its letter.")
        return LETTERS[indices.pop()]
