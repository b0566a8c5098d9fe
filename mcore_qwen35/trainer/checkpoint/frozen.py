"""A run's frozen tensors. They are written once and then hard-linked, or with `save_frozen: false`, never written."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.checkpoint.start import Start
from mcore_qwen35.trainer.checkpoint.state import weight_pieces
from mcore_qwen35.trainer.groups import gathered
from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier
from mcore_qwen35.trainer.step.trainer import Trainer
from mcore_qwen35.weights.checkpoint.chunks import Index
from mcore_qwen35.weights.checkpoint.referred import CHECKSUMS, referable_tensors, referred_tensors
from mcore_qwen35.weights.checkpoint.writer import Piece, collect_index, write_pieces
from mcore_qwen35.weights.files import remove
from mcore_qwen35.weights.hf.checksums import share_of_checksums
from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.sources.checkpoints import FROZEN_PREFIX, open_checkpoint


def _files_of_entry(entry: dict[str, Any]) -> list[str]:
    return [chunk[2] for chunk in entry["chunks"]]


def _files_of(index: Index) -> set[str]:
    return {name for entry in index.values() for name in _files_of_entry(entry)}


class FrozenTensors:
    """Making it and `link` are collectives. Only the first rank needs the index."""

    def __init__(self, trainer: Trainer, start: Start, group: dist.ProcessGroup, barrier: ProgressBarrier) -> None:
        self._group = group
        own = {piece.key: _entry(piece) for piece in weight_pieces(trainer, frozen=True)}
        self._all: Index = {key: entry for of_rank in gathered(own, group) for key, entry in of_rank.items()}
        self.index: Index = {}  # of those that the next checkpoint need not write
        self.last: Path | None = start.resumed.folder if start.resumed else None  # the checkpoint to link from
        self.checksums: bytes | None = None  # of the source, where the checkpoints refer to it
        self._has_missing = False

        checkpoint = start.weights.checkpoint
        saved = checkpoint.index if start.resumed and checkpoint else {}
        if self._all and not trainer.run.config.train.save_frozen:
            self.index = self._all
            already_refers = all(key in saved and not saved[key]["chunks"] for key in self._all)
            if start.resumed and already_refers:
                self.checksums = (start.resumed.folder / CHECKSUMS).read_bytes()
            else:
                self.checksums = _refer_to_source(trainer, start, self._all, group, barrier)
        else:
            # A rank that had to recover a tensor has found a damaged file, so nothing is linked from that checkpoint.
            has_recovered = bool(checkpoint and checkpoint.has_recovered)
            if not any(gathered(has_recovered, group)):
                self.index = {key: saved[key] for key in self._all if key in saved and _can_be_linked(saved[key])}

    def link(self, trainer: Trainer, folder: Path) -> Iterator[Piece]:
        """Links what it can into a new checkpoint, and returns this rank's pieces of the rest."""
        if not self._all:
            return iter(())
        names = _files_of(self.index)
        if self._group.rank() == 0 and self.last and names:
            try:
                open_checkpoint(self.last, needs_frozen_files=True)
                folder.mkdir(parents=True, exist_ok=True)
                for name in names:
                    os.link(self.last / name, folder / name)
            except (OSError, UserError) as error:
                reason = getattr(error, "strerror", None) or str(error).rstrip(".")
                note(f"warning: the frozen tensors are written again, since they can't be hard-linked: {reason}.")
                remove(folder)
                self.index = {}
        message = [self._all.keys() - self.index.keys()]
        dist.broadcast_object_list(message, group=self._group, group_src=0)
        missing = message[0]
        self._has_missing = bool(missing)
        return (piece for piece in weight_pieces(trainer, frozen=True) if piece.key in missing)

    def write(self, pieces: list[Piece], folder: Path, iteration: int, rank: int) -> None:
        """Their files hold nothing else, and have names that no later checkpoint's own files take."""
        if self._has_missing:
            write_pieces(pieces, folder, rank, f"{FROZEN_PREFIX}_{iteration}")

    def collect(self, folder: Path, iteration: int, ranks: int) -> None:
        """The first rank calls it once all have written, to add what they wrote to the index."""
        if self._has_missing:
            self.index |= collect_index(folder, ranks, f"{FROZEN_PREFIX}_{iteration}")


def _can_be_linked(entry: dict[str, Any]) -> bool:
    """Returns whether a saved tensor is in files that hold only frozen tensors."""
    files = _files_of_entry(entry)
    return bool(files) and files[0].startswith(FROZEN_PREFIX)


def _entry(piece: Piece) -> dict[str, Any]:
    return {"shape": list(piece.global_shape), "dtype": str(piece.values.dtype).removeprefix("torch."), "chunks": []}


def _refer_to_source(
    trainer: Trainer, start: Start, frozen: Index, group: dist.ProcessGroup, barrier: ProgressBarrier
) -> bytes:
    """Returns the source's checksums. Whatever will be left out must first be found equal to what it gives."""
    origin = start.weights.origin
    refusal = "train.save_frozen: false refers to a Hugging Face model for frozen tensors"
    remedy = "Remove the key, or export these weights and name the export as model.path"
    has_head = any(key.startswith(MTP_PREFIX) for key in frozen)
    if not origin.folder or (has_head and trainer.run.config.model.init_mtp == "random"):
        raise UserError(f"{refusal}, and some of this run's began at random. {remedy}.")
    note(f"Taking checksums of {origin.folder}, which the checkpoints will refer to")
    with barrier.after(f"Taking checksums of {origin.folder}"):
        own_share = share_of_checksums(referable_tensors(origin), group.rank(), group.size())
    checksums = {name: crcs for share in gathered(own_share, group) for name, crcs in share.items()}
    with barrier.after(f"Comparing the frozen tensors with {origin.folder}"):
        source = referred_tensors(origin, json.loads(start.model_files["config.json"]), checksums, has_head)
        for key, _, box, values in weight_pieces(trainer, frozen=True):
            theirs = torch.empty_like(values)
            source.read_into(key, box, theirs)
            if not torch.equal(theirs, values):
                raise UserError(f"{refusal}, and this run's {key} is not {origin.folder}'s. {remedy}.")
    return json.dumps(checksums, sort_keys=True, separators=(",", ":")).encode()
