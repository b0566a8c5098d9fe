"""Where a run starts: its own newest checkpoint, else `model.path`. All of it is checked before a model is built."""

import json
from dataclasses import dataclass
from pathlib import Path

from mcore_qwen35.config.checkpoint_folder import Checkpoint, Origin, find_checkpoint
from mcore_qwen35.config.model_source import SIDE_FILES, TOKENIZER_FILES
from mcore_qwen35.config.resuming import OPTIMIZER_STATE_KEYS, changed_keys, refusal
from mcore_qwen35.config.run import Run
from mcore_qwen35.config.vision import PROCESSOR_FILE, processor_config
from mcore_qwen35.errors import UserError
from mcore_qwen35.runtime.console import note
from mcore_qwen35.training.settings import Settings
from mcore_qwen35.weights.initial import InitialWeights, initial_weights, saved_weights, with_tower
from mcore_qwen35.weights.origin import fingerprints
from mcore_qwen35.weights.tensor_files import list_tensors


@dataclass(frozen=True)
class Start:
    weights: InitialWeights
    model_files: dict[str, bytes]  # the config, tokenizer and the like, which every checkpoint holds
    optimizer_steps: int = 0  # above 0, `weights` has the optimizer's state too
    resumed: Checkpoint | None = None
    parent_id: str | None = None

    @property
    def identity(self) -> object:
        """Each rank finds its start by itself, and they must all find the same."""
        return self.resumed and self.resumed.manifest.id, self.parent_id, self.weights.origin.fingerprints


def find_start(run: Run, settings: Settings, resumed: Checkpoint | None) -> Start:
    if resumed:
        files = _model_files(resumed.model_config(), resumed.model_folder, run)
        weights = with_tower(run, saved_weights(resumed, _same_origin(run, resumed)))
        return Start(weights, files, resumed.manifest.optimizer_steps, resumed, resumed.manifest.parent_id)
    steps = _branched_optimizer_steps(run) if run.config.model.load_optimizer else 0
    config, parent = settings.transformer, run.source.checkpoint
    if parent:
        find_checkpoint(Path(run.source.name).expanduser(), "model.path", note)  # for its warnings
    weights = initial_weights(run, config.init_method_std, config.embedding_init_method_std, note)
    files = _model_files(run.source.config, run.source.folder, run)
    return Start(weights, files, steps, parent_id=parent.manifest.id if parent else None)


def _model_files(config: dict[str, object], folder: Path | None, run: Run) -> dict[str, bytes]:
    places = dict.fromkeys(SIDE_FILES, folder)
    if run.config.model.tokenizer:
        places |= dict.fromkeys(TOKENIZER_FILES, run.tokenizer_folder())
    files = {name: (place / name).read_bytes() for name, place in places.items() if place and (place / name).is_file()}
    if run.vision and PROCESSOR_FILE not in files:
        files[PROCESSOR_FILE] = json.dumps(processor_config(run.vision, folder, run.tokenizer_folder())).encode()
    return files | {"config.json": json.dumps(config, indent=2).encode()}


def _same_origin(run: Run, resumed: Checkpoint) -> Origin:
    """A new `model.path` must be the model that the run began from. The weights come from the checkpoint either way."""
    origin, source = resumed.manifest.origin, run.source
    if run.config.model.init == "random" or source.checkpoint:
        return origin
    moved, folder = "model.path" in changed_keys(run, resumed), source.weights_folder()
    try:
        if fingerprints(list_tensors(folder)) == origin.fingerprints:
            return origin.model_copy(update={"folder": folder.resolve()})
    except UserError:
        if moved:
            raise
    if moved:
        raise refusal(resumed, f"model.path ({source.name}) holds other weights than the run began from")
    note(f"warning: {source.name} no longer holds the weights that the run began from. Resuming doesn't need them.")
    return origin


def _branched_optimizer_steps(run: Run) -> int:
    checkpoint = run.source.checkpoint
    assert checkpoint
    changes = changed_keys(run, checkpoint)
    for key in changes.keys() & set(OPTIMIZER_STATE_KEYS):
        raise UserError(f"model.load_optimizer needs {key} as the checkpoint has it ({changes[key][0]}). Change one.")
    if run.config.model.init_mtp == "random" and run.placement.has_mtp:
        raise UserError(
            "model.load_optimizer and model.init_mtp: random exclude each other: the state is the old head's."
        )
    return checkpoint.manifest.optimizer_steps
