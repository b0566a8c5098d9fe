"""The part of a run that decides how rows become tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.config.run import Run


@dataclass(frozen=True)
class DataSettings:
    data: DataSection
    architecture: Architecture
    model_config: dict[str, Any]  # the model's config.json
    model_folder: Path | None  # a preset has none
    tokenizer_folder: Path | None
    cache_root: Path

    @classmethod
    def of(cls, run: Run) -> "DataSettings":
        """Returns the run's settings. It downloads the tokenizer if `model.tokenizer` is a Hub id."""
        return cls(
            data=run.config.data,
            architecture=run.architecture,
            model_config=run.source.config,
            model_folder=run.source.folder,
            tokenizer_folder=run.tokenizer_folder(),
            cache_root=run.cache_root,
        )

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size
