"""Lets verl's checkpoint manager export our model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.export.folder import RECORD
from mcore_qwen35.weights.sources.models import TOKENIZER_FILES


class HuggingFaceExport:
    """The two calls that the manager makes of its `bridge`, for the `hf_model` of a checkpoint."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def save_weights(self, models: Sequence[Any], weights_path: str) -> None:
        """The manager has put a config and the run's tokenizer in the folder already. Only the tokenizer stays."""
        folder = Path(weights_path)
        export = folder.with_name(f"{folder.name}.unfinished")
        self._bridge.save_weights(models, export, overwrite=True)
        if self._bridge.trainable.has_adapters:
            self._bridge.save_adapter(models, folder.with_name("adapter"), overwrite=True)
        if dist.get_rank() == 0:
            has_tokenizer = (folder / "tokenizer_config.json").exists()
            for path in export.iterdir():
                if path.name == RECORD or (has_tokenizer and path.name in TOKENIZER_FILES):
                    path.unlink()
                else:
                    path.replace(folder / path.name)
            export.rmdir()
        dist.barrier()

    def load_weights(self, models: Sequence[Any], weights_path: str) -> None:
        raise UserError(
            f"This engine resumes from a checkpoint's `model`, not its `hf_model`. Add model to load_contents, or "
            f"start a new run with {weights_path} as the model's path."
        )
