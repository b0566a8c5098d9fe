"""Writes checkpoints, now or behind training, and deletes those that are no longer wanted."""

import threading
from pathlib import Path

import torch

from mcore_qwen35.console import note, say
from mcore_qwen35.errors import RunError, UserError
from mcore_qwen35.trainer.checkpoint.frozen import FrozenTensors
from mcore_qwen35.trainer.checkpoint.start import Start
from mcore_qwen35.trainer.checkpoint.state import pieces_on_host, pieces_to_save
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.runtime.barrier import ProgressBarrier
from mcore_qwen35.trainer.step.trainer import Trainer
from mcore_qwen35.weights.checkpoint.reader import INDEX, sha256_of
from mcore_qwen35.weights.checkpoint.referred import CHECKSUMS
from mcore_qwen35.weights.checkpoint.writer import Piece, collect_index, write_index, write_pieces
from mcore_qwen35.weights.files import lock, publish, remove
from mcore_qwen35.weights.sources.checkpoints import (
    CHECKPOINTS,
    MANIFEST,
    MODEL_FILES,
    PARTIAL,
    REFERRING_VERSION,
    TRUNKLESS_VERSION,
    Manifest,
    checkpoint_folders,
    checkpoint_name,
    newest_checkpoint,
    open_checkpoint,
    write_manifest,
)

# What ranks post: why one of them could not write, and then the first rank's message for all.
_CAUSE = "cause"
_FAILURE = "failure"


class Saver:
    """Each rank writes its pieces to a `.partial` folder, which the first rank then completes and renames."""

    def __init__(
        self, run: Run, start: Start, data_digest: str | None, frozen: FrozenTensors, barrier: ProgressBarrier
    ) -> None:
        self.run = run
        self.start = start
        self.data_digest = data_digest
        self.frozen = frozen
        self.saved_iteration = start.resumed.manifest.iteration if start.resumed else None
        self._barrier = barrier
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def save(self, trainer: Trainer) -> None:
        """All ranks call it. With `async_save` it returns once the state is copied."""
        self.wait()
        if trainer.iteration == self.saved_iteration:
            return
        self.saved_iteration = trainer.iteration
        is_async = self.run.config.train.async_save
        # Gathering the weights and reading Adam's state allocate, and so may NCCL, outside torch's cache.
        torch.cuda.empty_cache()
        pieces = pieces_on_host(pieces_to_save(trainer), copy=is_async)
        unlinked = self.frozen.link(trainer, self._folder(trainer.iteration).with_suffix(PARTIAL))
        frozen = pieces_on_host(unlinked, copy=False)
        manifest = self._manifest(trainer)
        if is_async:
            self._thread = threading.Thread(target=self._write_behind, args=(pieces, frozen, manifest), daemon=True)
            self._thread.start()
        else:
            self._write(pieces, frozen, manifest)

    def _manifest(self, trainer: Trainer) -> Manifest:
        trunk_has_trained = self.run.config.train.trainable.changes_trunk_weights and trainer.iteration > 0
        drafter = self.run.standalone
        drafter_fields = {drafter.name: drafter.config} if drafter else {}
        format_version = REFERRING_VERSION if self.frozen.checksums else 1
        return Manifest(
            format_version=TRUNKLESS_VERSION if self.start.trunk else format_version,
            trunk=self.start.trunk,
            recent=trainer.spikes.recent,
            run_id=self.start.run_id,
            defaults=self.run.defaults,
            parent_id=self.start.parent_id,
            iteration=trainer.iteration,
            consumed_samples=trainer.consumed_samples,
            optimizer_steps=trainer.optimizer_steps,
            data_digest=self.data_digest,
            config=self.run.resolved(),
            chosen=list(self.run.chosen),
            origin=self.start.weights.origin,
            has_optimizer=not self.run.config.train.no_save_optim,
            has_vision=bool(self.run.vision),
            trunk_is_the_origins=self.start.weights.trunk_is_the_origins and not trunk_has_trained,
            **drafter_fields,
        )

    def _folder(self, iteration: int) -> Path:
        return self.run.output_dir / CHECKPOINTS / checkpoint_name(iteration)

    def wait(self) -> None:
        """Returns once any save in the background has ended, or raises its error."""
        if self._thread:
            self._thread.join()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def _write_behind(self, pieces: list[Piece], frozen: list[Piece], manifest: Manifest) -> None:
        """`dcp.async_save` would cover only the tensors, and the manifest and the rename must follow them."""
        try:
            self._write(pieces, frozen, manifest)
        except BaseException as error:
            self._failure = error

    def _write(self, pieces: list[Piece], frozen: list[Piece], manifest: Manifest) -> None:
        """Only the last rename makes a checkpoint of it, and nothing is deleted before that."""
        final = self._folder(manifest.iteration)
        partial = final.with_suffix(PARTIAL)
        barrier = self._barrier
        with barrier.after(f"Saving {final}"):
            try:
                self.frozen.write(frozen, partial, manifest.iteration, barrier.rank)
                write_pieces(pieces, partial, barrier.rank)
            except Exception as error:
                barrier.post(_CAUSE, _reason_for(error))
        with barrier.after(f"Finishing {final}"):
            if barrier.rank == 0:
                self._finish_or_give_up(partial, final, manifest)
        failure = barrier.posted(_FAILURE)
        if failure:
            raise RunError(failure).as_kind("disk")

    def _finish_or_give_up(self, partial: Path, final: Path, manifest: Manifest) -> None:
        reason = self._barrier.posted(_CAUSE)
        if not reason:
            try:
                self._finish(partial, final, manifest)
                return
            except Exception as error:
                reason = _reason_for(error)
        remove(partial)
        last = newest_checkpoint(self.run.output_dir)
        kept = f"{last.folder} is whole, and the run resumes from it" if last else "The run has no earlier one"
        self._barrier.post(_FAILURE, f"Can't write the checkpoint {final}: {reason}. {kept}.")

    def _finish(self, partial: Path, final: Path, manifest: Manifest) -> None:
        self.frozen.collect(partial, manifest.iteration, self._barrier.ranks)
        write_index(partial, self.frozen.index | collect_index(partial, self._barrier.ranks))
        if self.frozen.checksums:
            (partial / CHECKSUMS).write_bytes(self.frozen.checksums)
        (partial / MODEL_FILES).mkdir()
        for name, content in self.start.model_files.items():
            (partial / MODEL_FILES / name).write_bytes(content)
        manifest.files = {
            str(path.relative_to(partial)): path.stat().st_size for path in partial.rglob("*") if path.is_file()
        }
        small = [name for name in manifest.files if name in (INDEX, CHECKSUMS) or name.startswith(MODEL_FILES)]
        manifest.sha256 = {name: sha256_of(partial / name) for name in small}
        write_manifest(partial, manifest)
        if final.exists():  # It was passed over as damaged, and may still be of use to someone.
            names = (final.with_suffix(f".damaged{number or ''}") for number in range(1000))
            final.rename(next(name for name in names if not name.exists()))
        publish(partial, final)
        self.frozen.last = final
        say(f"Saved {final}")
        self._delete_old(manifest.iteration)

    def _delete_old(self, newest: int) -> None:
        train = self.run.config.train
        kept = 0
        for iteration, folder in reversed(checkpoint_folders(self.run.output_dir).items()):
            if iteration > newest or not _is_whole(folder):
                continue
            kept += 1
            is_retained = train.save_retain_interval and iteration % train.save_retain_interval == 0
            if kept <= train.keep_checkpoints or is_retained:
                continue
            try:
                with (folder / MANIFEST).open("r+b") as guard:
                    # One that is being exported or branched from goes at a later save.
                    if lock(guard):
                        remove(folder.rename(folder.with_suffix(".deleting")))
            except OSError as error:
                note(f"warning: {folder} stays, since it can't be deleted: {error.strerror}.")


def _reason_for(error: Exception) -> str:
    # torch.save hides a failed write behind an error about its archive.
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__


def _is_whole(folder: Path) -> bool:
    try:
        open_checkpoint(folder)
    except UserError:
        return False
    return True
