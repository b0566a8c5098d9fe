"""The weights that a new run starts from."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mcore_qwen35.config.checkpoint_folder import Checkpoint, Origin
from mcore_qwen35.config.run import Run
from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.adapter_table import A, B, Merged, adapted_layers
from mcore_qwen35.weights.boxes import Box, Source
from mcore_qwen35.weights.checkpoint_files import CheckpointTensors
from mcore_qwen35.weights.hugging_face import NO_HEAD_ADVICE, HuggingFaceWeights
from mcore_qwen35.weights.origin import pretrained_origin, random_origin
from mcore_qwen35.weights.random_init import RandomWeights
from mcore_qwen35.weights.table import MTP_PREFIX, Naming, weight_table


@dataclass(frozen=True)
class InitialWeights:
    trunk: Source
    head: Source
    adapters: Source
    origin: Origin
    trunk_is_the_origins: bool
    checkpoint: CheckpointTensors | None = None  # that they are read from

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        source = self.adapters if key.endswith((A, B)) else self.head if key.startswith(MTP_PREFIX) else self.trunk
        source.read_into(key, box, out)

    def close(self) -> None:
        if self.checkpoint:
            self.checkpoint.close()


def saved_weights(checkpoint: Checkpoint, origin: Origin) -> InitialWeights:
    """Just as the checkpoint holds them, with its optimizer's state."""
    tensors = CheckpointTensors(checkpoint.folder)
    return InitialWeights(tensors, tensors, tensors, origin, checkpoint.manifest.trunk_is_the_origins, tensors)


def initial_weights(run: Run, std: float, embedding_std: float, note: Callable[[str], None] = print) -> InitialWeights:
    model, section, mtp = run.architecture, run.config.model, run.placement.has_mtp
    shapes = {
        key: entry.shape
        for key, entry in weight_table(model, Naming.of_config(run.source.config, model.num_layers), mtp).items()
    }
    for layer in adapted_layers(run.source.config, model, mtp, run.config.train.trainable, run.config.lora).values():
        shapes |= layer.shapes
    random = RandomWeights(shapes, run.config.train.seed, std, embedding_std, model.num_layers)
    if section.init == "random":
        return InitialWeights(random, random, random, random_origin(run.source.config, model, section.dtype), False)
    loads_head = mtp and section.init_mtp == "pretrained"
    if run.source.checkpoint:
        return _branch(run, run.source.checkpoint, random, loads_head, note)

    pretrained = HuggingFaceWeights(run.source.weights_folder(), run.source.config, model, loads_head)
    origin = pretrained_origin(pretrained, model).model_copy(update={"name": run.source.name})
    if origin.quantised:
        note(f"{run.source.name} is quantised; it is dequantised to {section.dtype} as it loads.")
    elif section.dtype == "bfloat16" != origin.dtype:
        note(f"{run.source.name} is {origin.dtype} and is rounded to bfloat16. model.dtype: float32 keeps it exact.")
    return InitialWeights(pretrained, pretrained if loads_head else random, random, origin, True)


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
        note("warning: with mtp.num_steps: 0 the checkpoint's MTP head is left behind, and exports will have none.")
        origin = origin.model_copy(
            update={"others": [name for name in origin.others if not name.startswith(MTP_PREFIX)]}
        )
    tensors = CheckpointTensors(checkpoint.folder)
    merged = Merged(tensors, checkpoint, run.architecture)
    return InitialWeights(
        merged, merged if loads_head else random, random, origin, checkpoint.trunk_is_untouched, tensors
    )
