"""Reads the hidden states that vLLM writes for speculators: a safetensors file for each document.

A file has `token_ids`, and `hidden_states` as [tokens, layers, hidden]. vLLM's layer id i is the residual stream after
i layers, so the last is taken before the final norm. The files name neither those ids nor the model, and have no
checksums.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import HIDDEN, layer_output
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.cache import cached, digest_of
from mcore_qwen35.trainer.hidden_states.documents import KeyIndex, key_of
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.quantised import PLAIN_DTYPES
from mcore_qwen35.weights.hf.tensor_files import StoredTensor, read_header

_KEY = "data.hidden_state_layers"


def speculators_files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*.safetensors") if path.name.startswith("hs_"))


def _layer_ids(given: list[int] | None, model: Architecture) -> list[int]:
    """Returns the ids in the files' order. vLLM collects the states as it runs, whatever order it was given."""
    last = model.num_layers
    if not given:
        raise UserError(
            f"The files that vLLM writes don't say which layers they hold. Set {_KEY} to the ids that it was given, "
            f"with the last layer's. speculators' default for this model is [2, {last // 2}, {last - 3}, {last}]."
        )
    if max(given) != last:
        raise UserError(
            f"{_KEY} is {given}, and its largest id must be {last}, the model's last layer. speculators adds that "
            "one unless it is given --no-include-last-layer."
        )
    return sorted(set(given))


class SpeculatorsStates:
    """A folder of `hs_N.safetensors`.

    Args:
        folder: Holds the files.
        run: Gives the model's sizes, the layer ids, the sequence length, and where the index is cached.
        final_norm: The weight of the model's final norm, which multiplies by 1 + weight.
    """

    def __init__(self, folder: Path, run: Run, final_norm: Tensor) -> None:
        self.folder = folder
        self._model = run.architecture
        self._gain = 1 + final_norm.float()
        self._seq_length = run.config.data.seq_length
        self._files = speculators_files(folder)
        ids = _layer_ids(run.config.data.hidden_state_layers, run.architecture)
        self._num_ids = len(ids)
        # Id 0 is the embedding's output, which nothing here reads.
        self._slots = {layer_output(layer_id - 1): slot for slot, layer_id in enumerate(ids) if layer_id}
        self._slots[HIDDEN] = len(ids) - 1
        self.names = list(self._slots)
        self._open(self._files[0])  # The cached index doesn't depend on the layers or the model.
        self.index = KeyIndex.of(self._keys(run.cache_root))

    def _keys(self, cache_root: Path) -> np.ndarray:
        """Returns each file's key. A row past `data.seq_length` is truncated, and its first states are still right."""
        stamps = []
        for name in self._files:
            status = (self.folder / name).stat()
            stamps.append((name, status.st_size, status.st_mtime_ns))

        def build(cache: Path) -> None:
            keys = [key_of(self._open(name)[0].read().numpy()[: self._seq_length]) for name in self._files]
            np.array(keys, np.int64).tofile(cache / "keys.bin")

        identity = ("speculators", str(self.folder.resolve()), digest_of(stamps), self._seq_length)
        cache = cached(cache_root, identity, build, [self.folder / self._files[0]])
        return np.fromfile(cache / "keys.bin", np.int64)

    def _open(self, name: str) -> tuple[StoredTensor, StoredTensor]:
        """Returns a file's tokens and states."""
        path = self.folder / name
        tensors = read_header(path)
        tokens = tensors.get("token_ids")
        states = tensors.get("hidden_states")
        if not tokens or len(tokens.shape) != 1 or not states:
            raise UserError(f"{path} lacks token_ids or hidden_states, so vLLM didn't write it for speculators.")
        if states.dtype not in PLAIN_DTYPES or len(tensors) > 2:
            raise UserError(
                f"{path} holds quantised states, or more than token_ids and hidden_states. Neither is read."
            )
        expected = (tokens.shape[0], self._num_ids, self._model.hidden_size)
        if states.shape != expected:
            raise UserError(
                f"hidden_states in {path} is {list(states.shape)}, and its tokens, {_KEY} and the model's hidden size "
                f"make it {list(expected)}."
            )
        return tokens, states

    def read(self, tokens: np.ndarray, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns a document's [tokens, hidden] states by name."""
        (number,) = self.index.find(np.array([key_of(tokens)])).tolist()
        stored_tokens, stored = self._open(self._files[number])
        if not np.array_equal(stored_tokens.read().numpy()[: len(tokens)], tokens):
            raise UserError(f"{stored.path} has changed since the run began. Start the run again.")
        by_slot = stored.read(Box.whole(stored.shape).along(0, 0, len(tokens)))
        if not all(extreme.isfinite() for extreme in by_slot.aminmax()):
            raise UserError(f"{stored.path} holds a NaN or an infinity. Have vLLM write it again.")
        states = {name: by_slot[:, self._slots[name]] for name in names}
        states[HIDDEN] = F.rms_norm(states[HIDDEN].float(), self._gain.shape, self._gain, self._model.rms_norm_eps)
        return states
