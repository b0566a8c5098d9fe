"""`output.dir`, which one run at a time may write. Nothing here needs torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.drafters.dflash.drafter import DFlashDrafter
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.runtime.failures.record import FailureContext, archive_last_failure
from mcore_qwen35.trainer.runtime.status import mark_running, replace_running
from mcore_qwen35.weights.export.folder import Provenance, is_of_same_run, provenance_of, set_aside
from mcore_qwen35.weights.files import remove, sole_writer, write_whole
from mcore_qwen35.weights.sources.adapters import ADAPTER_CONFIG
from mcore_qwen35.weights.sources.checkpoints import CHECKPOINTS, PARTIAL, Checkpoint, checkpoint_folders

EXPORT = "hf"
ADAPTER = "adapter"
_HEADING = "# Resolved by mcore-qwen35, and written again at each start.\n"


@contextmanager
def claimed(folder: Path, context: FailureContext) -> Iterator[None]:
    """Holds the folder's lock. From here on, a failure is recorded in the folder."""
    _refuse_a_models_folder(folder)
    with sole_writer(folder / ".lock", "output.dir"):
        replace_running(folder)  # No other launch lives, since this one has the lock.
        archive_last_failure(folder)
        context.folder = folder
        yield


def _refuse_a_models_folder(folder: Path) -> None:
    """Its path would then name both the model and the run, and whoever loaded it would get the untrained weights."""
    has_config = (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()
    if has_config and any(folder.glob("*.safetensors")) and not checkpoint_folders(folder):
        raise UserError(f"output.dir: {folder} is a model's own folder. Give the run another.")


def clear_leftovers(folder: Path) -> None:
    """Removes what a killed run left of its checkpoints."""
    for left in (folder / CHECKPOINTS).glob("iter_*.*"):
        if left.suffix == PARTIAL:
            note(f"warning: {left} is a half-written checkpoint. It is passed over and removed.")
        if left.suffix in (PARTIAL, ".deleting"):
            remove(left)


def begin(run: Run, iteration: int) -> None:
    """Records the config and the status. Call it once nothing can refuse the start."""
    record = run.output_dir / "config.yaml"
    if record.exists() and not record.read_bytes().startswith(_HEADING.encode()):
        record = record.with_name("config.resolved.yaml")
        note(f"{run.output_dir / 'config.yaml'} is not one that a run wrote, so the resolved config goes to {record}.")
    write_whole(record, _HEADING + yaml.safe_dump(run.resolved(), sort_keys=False, allow_unicode=True))
    mark_running(run.output_dir)
    if iteration == 0 and run.train_iters:  # An export that is here holds nothing of this run's training.
        for export, _ in _exports(run):
            set_aside(export)


def set_aside_stale_exports(run: Run, final: Checkpoint) -> None:
    """Leaves under the usual names only exports of a finished run's last checkpoint."""
    wanted = Provenance.of(final)
    for export, found in _exports(run):
        if found.iteration != wanted.iteration or not is_of_same_run(export, found, wanted):
            set_aside(export)


def _exports(run: Run) -> Iterator[tuple[Path, Provenance]]:
    """Yields the exports under the usual names, except any that the run itself reads."""
    read = [run.source.folder, run.source.adapter]
    if run.standalone and run.standalone.settings.path:
        read.append(Path(run.standalone.settings.path).expanduser())
    sources = [source.resolve() for source in read if source]
    for name in (EXPORT, ADAPTER, DFlashDrafter.name):
        export = run.output_dir / name
        found = provenance_of(export)
        if found and export.resolve() not in sources:
            yield export, found
