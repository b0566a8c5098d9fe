"""A critic's value head in a model's folder. It has a file of its own, so the rest stays a language model."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from mcore_qwen35.layout.placement import VALUE_HEAD
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.folder import Renamed, require_tensors
from mcore_qwen35.weights.hf.tensor_files import read_header

VALUE_HEAD_FILE = "value_head.safetensors"
SCORE = "score.weight"  # its name in transformers' classifiers


def stored_value_head(folder: Path | None, hidden_size: int) -> Source | None:
    """Returns the value head that an export left in `folder`, if there is one."""
    if folder is None or not (folder / VALUE_HEAD_FILE).is_file():
        return None
    tensors = read_header(folder / VALUE_HEAD_FILE)
    require_tensors(folder / VALUE_HEAD_FILE, tensors, {SCORE: (1, hidden_size)})
    return Renamed({VALUE_HEAD: tensors[SCORE]}, folder)


def write_value_head(weights: Source, hidden_size: int, dtype: torch.dtype, folder: Path) -> None:
    values = torch.empty(1, hidden_size, dtype=dtype)
    weights.read_into(VALUE_HEAD, Box.whole(values.shape), values)
    save_file({SCORE: values}, folder / VALUE_HEAD_FILE, {"format": "pt"})
