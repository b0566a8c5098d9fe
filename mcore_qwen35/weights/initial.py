"""The weights that a new run starts from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from mcore_qwen35.config.checkpoint_folder import Checkpoint, Origin
from mcore_qwen35.config.dflash import read_drafter
from mcore_qwen35.config.run import Run
from mcore_qwen35.config.trainable import DFLASH_PREFIX, VISION_PREFIX
from mcore_qwen35.errors import UserError
from mcore_qwen35.model.vision import tower_shapes
from mcore_qwen35.weights.adapter_table import A, B, Merged, adapted_layers
from mcore_qwen35.weights.boxes import Box, Source
from mcore_qwen35.weights.checkpoint_files import CheckpointTensors
from mcore_qwen35.weights.hugging_face import NO_HEAD_ADVICE, HuggingFaceWeights
from mcore_qwen35.weights.origin import origin_tensors, pretrained_origin, random_origin
from mcore_qwen35.weights.quantised import open_weights
from mcore_qwen35.weights.random_init import RandomWeights
from mcore_qwen35.weights.table import MTP_PREFIX, Naming, weight_table
from mcore_qwen35.weights.whole_tensors import stored_drafter, stored_tower


@dataclass(frozen=True)
class InitialWeights:
    trunk: Source
    head: Source
    adapters: Source
    origin: Origin
    trunk_is_the_origins: bool
    checkpoint: CheckpointTensors | None = None  # that they are read from
    others: Mapping[str, Source] = field(default_factory=dict)  # by prefix: parts that don't come with the trunk

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        source = self.adapters if key.endswith((A, B)) else self.head if key.startswith(MTP_PREFIX) else self.trunk
        self.others.get(key.partition(".")[0] + ".", source).read_into(key, box, out)

    def close(self) -> None:
        if self.checkpoint:
            self.checkpoint.close()


def saved_weights(checkpoint: Checkpoint, origin: Origin) -> InitialWeights:
    """Just as the checkpoint holds them, with its optimizer's state."""
    tensors = CheckpointTensors(checkpoint.folder)
    return InitialWeights(tensors, tensors, tensors, origin, checkpoint.manifest.trunk_is_the_origins, tensors)


def with_tower(run: Run, weights: InitialWeights) -> InitialWeights:
    """A checkpoint of a run on text holds no vision tower, so that comes from the run's first source."""
    if not run.vision or not weights.checkpoint or weights.checkpoint.shapes_under(VISION_PREFIX):
        return weights
    origin = weights.origin
    if not (origin.folder and "vision" in origin.fingerprints):
        raise UserError(
            f"Images need a vision tower, and neither {weights.checkpoint.folder} nor the weights that it began from "
            "have one. Start from a model that has, or set data.images: false."
        )
    stored = origin_tensors(origin, {"vision"}, "A run with images", "Put that model back.")
    found = open_weights(stored, run.source.config.get("quantization_config") or {})
    return replace(weights, others={VISION_PREFIX: stored_tower(origin.folder, found, tower_shapes(run.vision.config))})


def initial_weights(run: Run, std: float, embedding_std: float, note: Callable[[str], None] = print) -> InitialWeights:
    model, mtp = run.architecture, run.placement.has_mtp
    shapes = {
        key: entry.shape
        for key, entry in weight_table(model, Naming.of_config(run.source.config, model.num_layers), mtp).items()
    }
    for layer in adapted_layers(run.source.config, model, mtp, run.config.train.trainable, run.config.lora).values():
        shapes |= layer.shapes
    if run.vision:
        shapes |= {VISION_PREFIX + name: shape for name, shape in tower_shapes(run.vision.config).items()}
    if run.dflash:
        shapes |= {DFLASH_PREFIX + name: shape for name, shape in run.dflash.shapes.items()}
    random = RandomWeights(shapes, run.config.train.seed, std, embedding_std, model.num_layers)
    weights = with_tower(run, _model_weights(run, random, note))
    if drafter := _drafter_weights(run, random, note):
        return replace(weights, others={**weights.others, DFLASH_PREFIX: drafter})
    return weights


def _drafter_weights(run: Run, random: Source, note: Callable[[str], None]) -> Source | None:
    """None where there is no drafter, or it is the one in the checkpoint that the run branches from."""
    parent = run.source.checkpoint if run.config.model.init == "pretrained" else None
    if not run.dflash:
        return None
    if run.config.dflash.path and not run.config.model.load_optimizer:
        return stored_drafter(run.config.dflash.path, "dflash.path", run.dflash)
    if not (parent and parent.manifest.dflash):
        return random
    saved = read_drafter(parent.manifest.dflash, run.architecture, f"{parent.folder}: ")
    if (saved.shapes, saved.target_layer_ids) != (run.dflash.shapes, run.dflash.target_layer_ids):
        raise UserError(
            f"The drafter in {parent.folder} has other sizes or target layers than `dflash:` gives. Copy that run's "
            "`dflash:` section, or for a new drafter name the model itself as model.path."
        )
    note("The DFlash drafter starts from that checkpoint's too.")
    return None


def _model_weights(run: Run, random: Source, note: Callable[[str], None]) -> InitialWeights:
    model, section, mtp = run.architecture, run.config.model, run.placement.has_mtp
    if section.init == "random":
        origin = random_origin(run.source.config, model, section.dtype, bool(run.vision))
        return InitialWeights(random, random, random, origin, False)
    loads_head = mtp and section.init_mtp == "pretrained"
    if run.source.checkpoint:
        return _branch(run, run.source.checkpoint, random, loads_head, note)

    pretrained = HuggingFaceWeights(run.source.weights_folder(), run.source.config, model, loads_head)
    origin = pretrained_origin(pretrained, model).model_copy(update={"name": run.source.name})
    if origin.quantised:
        note(f"{run.source.name} is quantised; it is dequantised to {section.dtype} as it loads.")
    elif section.dtype == "bfloat16" != origin.dtype:
        note(f"{run.source.name} is {origin.dtype} and is rounded to bfloat16. model.dtype: float32 keeps it exact.")
    others = {}
    if run.vision:
        others[VISION_PREFIX] = stored_tower(pretrained.folder, pretrained.weights, tower_shapes(run.vision.config))
    return InitialWeights(pretrained, pretrained if loads_head else random, random, origin, True, others=others)


def _branch(
    run: Run, checkpoint: Checkpoint, random: Source, loads_head: bool, note: Callable[[str], None]
) -> InitialWeights:
    note(f"Starting from the weights of {checkpoint.folder}")
    origin = checkpoint.manifest.origin
    if run.config.model.load_optimizer:
        return saved_weights(checkpoint, origin)
    if loads_head and not checkpoint.has_mtp:
        raise UserError(f"The checkpoint {checkpoint.folder} has no MTP head. {NO_HEAD_ADVICE}")
    if checkpoint.has_mtp and not run.placement.has_mtp:
        # The first source's head is not the one that the checkpoint trained, so it must not be carried over.
        if not run.dflash:
            note("warning: with mtp.num_steps: 0 the checkpoint's MTP head is left behind, and exports will have none.")
        origin = origin.model_copy(
            update={"others": [name for name in origin.others if not name.startswith(MTP_PREFIX)]}
        )
    tensors = CheckpointTensors(checkpoint.folder)
    merged = Merged(tensors, checkpoint, run.architecture)
    return InitialWeights(
        merged, merged if loads_head else random, random, origin, checkpoint.trunk_is_untouched, tensors
    )
