"""Gives each of a run's sequences its stored hidden states. Threads read them while the step runs."""

import copy
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.placement import layer_output
from mcore_qwen35.trainer.checkpoint.start import Start
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.chat.tokenizer import tokenizer_digest
from mcore_qwen35.trainer.data.datasets import Datasets, Sequences
from mcore_qwen35.trainer.data.samples import Batch
from mcore_qwen35.trainer.hidden_states.documents import Documents, template_of
from mcore_qwen35.trainer.hidden_states.sizes import stored_names, stored_shape
from mcore_qwen35.trainer.hidden_states.speculators import SpeculatorsStates, speculators_files
from mcore_qwen35.trainer.hidden_states.store import MANIFEST, Store
from mcore_qwen35.weights.hf.boxes import Box

_FINAL_NORM = "decoder.final_layernorm.weight"
_READERS = 2


def with_stored_states(data: Datasets, run: Run, start: Start, device: torch.device) -> Datasets:
    """Returns the data with `data.hidden_states` joined to it, once that is known to cover every document."""
    folder = run.config.data.hidden_states
    assert folder
    if not data.train:  # A run of no iterations reads none.
        return data
    states: Store | SpeculatorsStates
    if (folder / MANIFEST).exists():
        states = _open_store(folder, run, start)
        summary = [f"Hidden states {folder}: {states.manifest.tokens:,} tokens of {states.manifest.model}"]
        if states.manifest.dtype != run.config.model.dtype:
            summary.append(
                f"warning: the states were captured in {states.manifest.dtype}, and model.dtype is "
                f"{run.config.model.dtype}. It holds only for the drafter, so an online run would differ by rounding."
            )
    elif folder.is_dir() and speculators_files(folder):
        states = _open_speculators(folder, run, start)
        summary = [
            f"warning: vLLM's files in {folder} have no checksums and don't name their model. If they are another "
            "model's, lm_loss will be far above this one's."
        ]
    else:
        problem = f"holds no {MANIFEST} and no hs_*.safetensors" if folder.is_dir() else "is no folder"
        raise UserError(f"data.hidden_states: {folder} {problem}. `mcore-qwen35 capture --to {folder}` makes a store.")
    _require_documents(states, Documents.of(data, run.config.data), run)

    reader = _Reader(states, run, device)
    valid = {}
    for name, sample in data.valid.items():
        whole: Any = _WithStates(sample.whole, reader)
        valid[name] = copy.copy(sample)
        valid[name].whole = whole
    return replace(data, train=_WithStates(data.train, reader), valid=valid, summary=[*data.summary, *summary])


def _open_store(folder: Path, run: Run, start: Start) -> Store:
    assert start.trunk
    if run.config.data.hidden_state_layers is not None:
        raise UserError(f"data.hidden_state_layers is for vLLM's files, and {folder} names its own layers. Remove it.")
    store = Store(folder)
    manifest = store.manifest
    other_model = manifest.other_model(start.trunk.fingerprint, run.architecture)
    if other_model:
        raise UserError(
            f"data.hidden_states: {folder} holds the states of {manifest.model}, {other_model}. "
            "Name that model in model.path, or capture this one."
        )
    lacking = [name for name in stored_names(run) if name not in store.names]
    if lacking:
        raise UserError(
            f"data.hidden_states: {folder} holds {', '.join(store.names)}, and the drafter also reads "
            f"{', '.join(lacking)}. Capture with this run's train.trainable and drafter."
        )
    missing = store.missing_shards()
    if missing:
        raise UserError(
            f"data.hidden_states: {folder} lacks {len(missing):,} of its {store.num_shards:,} shards. "
            "The same `capture` command writes them."
        )
    store.check_headers()
    return store


def _open_speculators(folder: Path, run: Run, start: Start) -> SpeculatorsStates:
    final_norm = torch.empty(run.architecture.hidden_size)
    start.weights.read_into(_FINAL_NORM, Box.whole((len(final_norm),)), final_norm)
    states = SpeculatorsStates(folder, run, final_norm)
    lacking = [layer for layer in run.placement.target_layers if layer_output(layer) not in states.names]
    if lacking:
        raise UserError(
            f"The drafter reads the output of layer {lacking[0]}, which is vLLM's id {lacking[0] + 1}, and "
            f"data.hidden_state_layers is {run.config.data.hidden_state_layers}. Change the drafter's target_layer_ids."
        )
    return states


def _require_documents(states: Store | SpeculatorsStates, documents: Documents, run: Run) -> None:
    (absent,) = (states.index.find(documents.keys) < 0).nonzero()
    if not len(absent):
        return
    advice = "data.train and data.valid must hold the rows that vLLM was given, as speculators prepared them."
    if isinstance(states, Store):
        manifest = states.manifest
        has_changed = {
            "tokenizer": manifest.tokenizer != tokenizer_digest(run.tokenizer_folder()),
            "chat template": manifest.chat_template != template_of(run),
            f"data.seq_length ({manifest.seq_length})": manifest.seq_length != run.config.data.seq_length,
            f"data.packing ({str(manifest.packing).lower()})": manifest.packing != run.config.data.packing,
        }
        changes = " and ".join(name for name, changed in has_changed.items() if changed)
        cause = f"The capture had another {changes}. " if changes else ""
        advice = f"{cause}Capture this data to a new folder."
    raise UserError(
        f"data.hidden_states: {states.folder} has no states for {len(absent):,} of the {len(documents):,} documents, "
        f"such as {documents.name(absent[0])}. {advice}"
    )


class _Reader:
    """Reads micro-batches' states in the order that they are asked for, which is the order of their passes."""

    def __init__(self, states: Store | SpeculatorsStates, run: Run, device: torch.device) -> None:
        self._states = states
        self._names = stored_names(run)
        self._run = run
        self._dtype = getattr(torch, run.config.model.dtype)
        self._packed = run.config.data.packing
        self._device = device
        self._threads = ThreadPoolExecutor(_READERS, "states")

    def start(self, batch: Batch, share: int) -> Callable[[], Mapping[str, Tensor]]:
        return self._threads.submit(self._read, batch, share).result

    def _read(self, batch: Batch, share: int) -> dict[str, Tensor]:
        """Returns one of the sequence's equal runs as [seq, batch, hidden], with zeros for padding."""
        rows, seq = batch.tokens.shape
        shape = stored_shape(self._run, rows)
        length = shape[0]
        first = share * length
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)  # Pinned memory would make a context on the first GPU.
        states = {name: torch.zeros(shape, dtype=self._dtype, pin_memory=on_gpu) for name in self._names}
        for row, lengths in enumerate(batch.lengths):
            column = 0 if self._packed else row
            # Places count from the beginning of this share.
            start = (row * seq if self._packed else 0) - first
            for tokens in np.split(batch.tokens[row], np.cumsum(lengths, dtype=int))[:-1]:
                begin = max(start, 0)
                end = min(start + len(tokens), length)
                if begin < end:
                    for name, document in self._states.read(tokens, self._names).items():
                        states[name][begin:end, column] = document[begin - start : end - start]
                start += len(tokens)
        return states


class _WithStates:
    """`Sequences` whose batches can read their states."""

    def __init__(self, sequences: Sequences, reader: _Reader) -> None:
        self._sequences = sequences
        self._reader = reader

    def __len__(self) -> int:
        return len(self._sequences)

    def batch(self, positions: Iterable[int], repeat: bool = True) -> Batch:
        batch = self._sequences.batch(positions, repeat)
        return replace(batch, read_states=partial(self._reader.start, batch))

    def rows_at(self, position: int) -> list[tuple[str, int]]:
        return self._sequences.rows_at(position)
