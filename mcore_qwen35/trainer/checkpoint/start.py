"""Where a run starts: its own newest checkpoint, else `model.path`. All of it is checked before a model is built."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron.core.transformer import TransformerConfig

from mcore_qwen35.bridge.initial import InitialWeights, pretrained_weights, random_weights, with_tower
from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.drafters.protocol import StandaloneDrafter
from mcore_qwen35.trainer.config.resuming import OPTIMIZER_STATE_KEYS, changed_keys, unmeant_change
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.data.chat.tokenizer import with_chat_template
from mcore_qwen35.trainer.data.corpus import Corpus
from mcore_qwen35.trainer.data.stop_token import GENERATION_CONFIG, supervised_end_of_turn, with_stop_token
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.checkpoint.trunk import trunk_of
from mcore_qwen35.weights.drafters.files import stored_drafter
from mcore_qwen35.weights.drafters.finding import saved_drafter
from mcore_qwen35.weights.hf.boxes import Source
from mcore_qwen35.weights.hf.origin import adapter_fingerprints, ends_fingerprint, fingerprints, random_origin
from mcore_qwen35.weights.hf.tensor_files import list_tensors
from mcore_qwen35.weights.lora.table import Adapted, adapted_layers
from mcore_qwen35.weights.sources.checkpoints import AbsentTrunk, Checkpoint, Origin
from mcore_qwen35.weights.sources.image_processor import PROCESSOR_FILE, processor_config
from mcore_qwen35.weights.sources.models import SIDE_FILES, TOKENIZER_FILES


@dataclass(frozen=True)
class Start:
    """What a launch begins from."""

    weights: InitialWeights
    model_files: dict[str, bytes]  # the config, tokenizer and the like, which every checkpoint holds
    optimizer_steps: int = 0  # above 0, `weights` has the optimizer's state too
    resumed: Checkpoint | None = None  # the run's own newest checkpoint
    parent_id: str | None = None  # of the checkpoint that the run branched from
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # Only the first rank's is ever stored.
    trunk: AbsentTrunk | None = None  # in a run on stored hidden states

    @property
    def identity(self) -> object:
        """Each rank finds its start by itself, and they must all find the same."""
        resumed_id = self.resumed.manifest.id if self.resumed else None
        return resumed_id, self.parent_id, self.weights.origin.fingerprints


def find_start(run: Run, config: TransformerConfig, resumed: Checkpoint | None, corpora: Sequence[Corpus]) -> Start:
    """Returns the start from `resumed`, or if there is none, from what `model:` names."""
    if resumed:
        files = _model_files(resumed.model_config(), resumed.model_folder, run, corpora)
        weights = saved_weights(run, resumed, _same_origin(run, resumed))
        manifest = resumed.manifest
        if not manifest.has_optimizer and 0 < manifest.iteration < run.train_iters:
            note(f"warning: {resumed.folder} was saved with train.no_save_optim, so the optimizer starts anew.")
        steps = manifest.optimizer_steps if manifest.has_optimizer else 0
        return Start(weights, files, steps, resumed, manifest.parent_id, resumed.run_id, _same_trunk(run, resumed))
    steps = _branched_optimizer_steps(run) if run.config.model.load_optimizer else 0
    parent = run.source.checkpoint
    weights = initial_weights(run, config.init_method_std, config.embedding_init_method_std, note)
    files = _model_files(run.source.config, run.source.folder, run, corpora)
    trunk = trunk_of(parent, weights.origin) if run.config.data.hidden_states else None
    return Start(weights, files, steps, parent_id=parent.manifest.id if parent else None, trunk=trunk)


def _same_trunk(run: Run, resumed: Checkpoint) -> AbsentTrunk | None:
    """If the checkpoint that has the decoder layers has moved, `model.path` says where to."""
    trunk = resumed.manifest.trunk
    named = run.source.checkpoint
    if trunk and named and named.manifest.id == trunk.fingerprint:
        return trunk_of(named, named.manifest.origin)
    return trunk


def _model_files(
    config: dict[str, object], folder: Path | None, run: Run, corpora: Sequence[Corpus]
) -> dict[str, bytes]:
    """Returns, by name, the files that go with the weights: the config, the tokenizer's and the like."""
    places = dict.fromkeys(SIDE_FILES, folder)
    if run.config.model.tokenizer or run.source.adapter:
        places |= dict.fromkeys(TOKENIZER_FILES, run.tokenizer_folder())
    if run.source.adapter and (run.source.adapter / GENERATION_CONFIG).is_file():
        places[GENERATION_CONFIG] = run.source.adapter
    files = {}
    for name, place in places.items():
        if place and (place / name).is_file():
            files[name] = (place / name).read_bytes()
    if run.config.data.chat_template:
        files = with_chat_template(files, run.config.data.chat_template)
    end_of_turn = None if run.placement.frozen_trunk else supervised_end_of_turn(corpora, run.tokenizer_folder())
    if end_of_turn is not None:
        files = with_stop_token(files, config, end_of_turn)
    if run.vision and PROCESSOR_FILE not in files:
        files[PROCESSOR_FILE] = json.dumps(processor_config(run.vision, folder, run.tokenizer_folder())).encode()
    return files | {"config.json": json.dumps(config, indent=2).encode()}


def _same_origin(run: Run, resumed: Checkpoint) -> Origin:
    """`model.path` may be gone, but must not be another model. The weights come from the checkpoint either way."""
    origin = resumed.manifest.origin
    source = run.source
    if run.config.model.init == "random" or source.checkpoint:
        return origin
    has_moved = "model.path" in changed_keys(run, resumed)
    folder = source.weights_folder()
    adapter = source.adapter.resolve() if source.adapter else None
    try:
        stored = list_tensors(folder)
        has_same_ends = origin.ends_fingerprint in (None, ends_fingerprint(stored))
        has_same_weights = has_same_ends and fingerprints(stored) == origin.fingerprints
        found_adapter = adapter_fingerprints(adapter)
    except UserError:
        if has_moved:
            raise
        return origin
    if has_same_weights and found_adapter == origin.adapter_fingerprints:
        return origin.model_copy(update={"folder": folder.resolve(), "adapter": adapter})
    if "model.path" in run.config.train.change_at_resume:
        return origin
    raise unmeant_change(
        resumed, f"model.path ({source.name}) holds other weights than the run began from", ["model.path"]
    )


def _branched_optimizer_steps(run: Run) -> int:
    checkpoint = run.source.checkpoint
    assert checkpoint
    if not checkpoint.manifest.has_optimizer:
        raise UserError(
            f"model.load_optimizer: {checkpoint.folder} was saved with train.no_save_optim. Remove that key."
        )
    changes = changed_keys(run, checkpoint)
    for key in OPTIMIZER_STATE_KEYS:
        if key in changes:
            saved_value = changes[key][0]
            raise UserError(f"model.load_optimizer needs {key} as the checkpoint has it ({saved_value}). Change one.")
    if run.config.model.init_mtp == "random" and run.placement.has_mtp:
        raise UserError(
            "model.load_optimizer and model.init_mtp: random exclude each other: the state is the old head's."
        )
    return checkpoint.manifest.optimizer_steps


def saved_weights(run: Run, checkpoint: Checkpoint, origin: Origin) -> InitialWeights:
    """Returns the weights just as the checkpoint holds them, with its optimizer's state."""
    tensors = CheckpointTensors(checkpoint.folder, origin)
    _ = tensors.referred  # A source that is gone is refused before the model is built.
    weights = InitialWeights(tensors, tensors, tensors, origin, checkpoint.manifest.trunk_is_the_origins, tensors)
    return with_tower(weights, run.source, run.vision)


def initial_weights(run: Run, std: float, embedding_std: float, note: Callable[[str], None] = print) -> InitialWeights:
    """Returns the weights that a new run begins from.

    Args:
        std: The standard deviation of the weights that begin at random.
        embedding_std: Likewise, for the embedding.
        note: Is given each line that the user should see.
    """
    model = run.architecture
    config = run.config
    adapted = adapted_layers(run.source.config, model, run.placement.has_mtp, config.train.trainable, config.lora)
    random = random_weights(run.source, model, adapted, run.vision, run.drafter, config.train.seed, std, embedding_std)
    weights = _model_weights(run, random, adapted, note)
    if not run.standalone:
        return weights
    drafter = _drafter_weights(run, run.standalone, random, note)
    if drafter:
        return replace(weights, others={**weights.others, f"{run.standalone.name}.": drafter})
    return weights


def _drafter_weights(
    run: Run, drafter: StandaloneDrafter, random: Source, note: Callable[[str], None]
) -> Source | None:
    """Returns None where the drafter is the one in the checkpoint that the run branches from."""
    parent = run.source.checkpoint if run.config.model.init == "pretrained" else None
    if drafter.settings.path and not run.config.model.load_optimizer:
        return stored_drafter(drafter)
    saved = saved_drafter(parent, run.architecture) if parent else None
    if not parent or not saved:
        return random
    if saved.shapes != drafter.shapes or saved.target_layers != drafter.target_layers:
        raise UserError(
            f"The drafter in {parent.folder} has other sizes or target layers than `{drafter.name}:` gives. Copy that "
            f"run's `{drafter.name}:` section, or for a new drafter name the model itself as model.path."
        )
    note(f"The {drafter.title} drafter starts from that checkpoint's too.")
    return None


def _model_weights(
    run: Run, random: Source, adapted: Mapping[str, Adapted], note: Callable[[str], None]
) -> InitialWeights:
    source = run.source
    section = run.config.model
    if section.init == "random":
        origin = random_origin(source.config, run.architecture, section.dtype, bool(run.vision))
        return InitialWeights(random, random, random, origin, False)
    checkpoint = source.checkpoint
    if checkpoint:
        note(f"Starting from the weights of {checkpoint.folder}")
        if section.load_optimizer:
            return saved_weights(run, checkpoint, checkpoint.manifest.origin)
        if checkpoint.has_mtp and not run.drafter:
            note("warning: with mtp.num_steps: 0 the checkpoint's MTP head is left behind, and exports will have none.")
    has_mtp = run.placement.has_mtp
    head_is_random = section.init_mtp == "random"
    weights = pretrained_weights(
        source, run.architecture, has_mtp, run.vision, random, head_is_random, adapted, run.config.lora.scale
    )
    if source.adapter:
        fate = "goes on training. Any part that `lora:` has no room for is merged" if adapted else "is merged"
        note(f"The PEFT adapter in {source.adapter} {fate} into the weights.")
    if not checkpoint and weights.origin.quantised:
        note(f"{source.name} is quantised; it is dequantised to {section.dtype} as it loads.")
    elif not checkpoint and section.dtype == "bfloat16" and weights.origin.dtype != "bfloat16":
        stored = weights.origin.dtype
        note(f"{source.name} is {stored} and is rounded to bfloat16. model.dtype: float32 keeps it exact.")
    return weights
