"""The weights that a model starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from mcore_qwen35.errors import SettingError, UserError
from mcore_qwen35.layout.placement import VALUE_HEAD
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.trainable import VISION_PREFIX, A, B
from mcore_qwen35.model.architecture.vision import Vision
from mcore_qwen35.model.drafters.protocol import Drafter, StandaloneDrafter
from mcore_qwen35.model.vision.tower import tower_shapes
from mcore_qwen35.weights.checkpoint.reader import CheckpointTensors
from mcore_qwen35.weights.hf.boxes import Box, Source
from mcore_qwen35.weights.hf.folder import HuggingFaceWeights, stored_tower
from mcore_qwen35.weights.hf.origin import origin_tensors, origin_weights, part_of, pretrained_origin
from mcore_qwen35.weights.hf.table import MTP_PREFIX, Naming, weight_table
from mcore_qwen35.weights.lora.continued import ContinuedAdapters
from mcore_qwen35.weights.lora.table import Adapted, Merged
from mcore_qwen35.weights.random_init import RandomWeights
from mcore_qwen35.weights.sources.checkpoints import Origin
from mcore_qwen35.weights.sources.models import ModelSource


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
        self._source_of(key).read_into(key, box, out)

    def _source_of(self, key: str) -> Source:
        prefix = key.partition(".")[0] + "."
        if prefix in self.others:
            return self.others[prefix]
        if key.endswith((A, B)):
            return self.adapters
        return self.head if key.startswith(MTP_PREFIX) else self.trunk

    def close(self) -> None:
        if self.checkpoint:
            self.checkpoint.close()


def pretrained_weights(
    source: ModelSource,
    model: Architecture,
    mtp: bool,
    vision: Vision | None,
    random: Source,
    random_head: bool,
    adapted: Mapping[str, Adapted],
    lora_scale: float,
) -> InitialWeights:
    """Opens a Hugging Face folder or one of our checkpoints. New adapters, and a `random_head`, come from `random`.

    A PEFT adapter goes on in the `adapted` layers, and elsewhere is merged.
    """
    loads_head = mtp and not random_head
    checkpoint = source.checkpoint
    if not checkpoint:
        found = HuggingFaceWeights(source.weights_folder(), source.config, model, loads_head, source.adapter)
        origin = pretrained_origin(found, model).model_copy(update={"name": source.base_name or source.name})
        adapters = random
        is_plain = True
        adapter = found.adapter
        if adapter:
            continued = ContinuedAdapters(adapter, adapted, lora_scale, random)
            adapters = continued
            found.weights = adapter.merged(left_out=continued.names)
            origin.continued = sorted(continued.names)
            # transformers never loads a base without the adapter that lies in its folder.
            is_plain = bool(source.base_name) and not adapter.replaced and continued.names == adapter.updates.keys()
        tower = {}
        if vision:
            tower[VISION_PREFIX] = stored_tower(found.folder, found.weights, tower_shapes(vision.config))
        return InitialWeights(found, found if loads_head else random, adapters, origin, is_plain, others=tower)
    origin = checkpoint.manifest.origin
    if loads_head and not checkpoint.has_mtp:
        raise SettingError("The checkpoint {folder} has no MTP head. {without_a_head}", folder=checkpoint.folder)
    if checkpoint.has_mtp and not mtp:
        # The first source's head is not the one that the checkpoint trained, so it must not be carried over.
        origin = origin.model_copy(update={"others": [name for name in origin.others if part_of(name) != "mtp"]})
    tensors = CheckpointTensors(checkpoint.folder)
    merged = Merged.of(tensors, checkpoint, model)
    head = merged if loads_head else random
    weights = InitialWeights(merged, head, random, origin, checkpoint.trunk_unchanged_from_source, tensors)
    return with_tower(weights, source, vision)


def with_tower(weights: InitialWeights, source: ModelSource, vision: Vision | None) -> InitialWeights:
    """A checkpoint of a run on text holds no vision tower, so that comes from the run's first source."""
    if not vision or not weights.checkpoint or weights.checkpoint.shapes_under(VISION_PREFIX):
        return weights
    origin = weights.origin
    if not (origin.folder and "vision" in origin.fingerprints):
        raise UserError(
            f"Images need a vision tower, and neither {weights.checkpoint.folder} nor the weights that it began from "
            "have one. Start from a model that has, or set data.images: false."
        )
    stored = origin_tensors(origin, {"vision"}, "A run with images", "Put that model back.")
    found = origin_weights(origin, stored, {"vision"}, source.config)
    return replace(weights, others={VISION_PREFIX: stored_tower(origin.folder, found, tower_shapes(vision.config))})


def random_weights(
    source: ModelSource,
    model: Architecture,
    adapted: Mapping[str, Adapted],
    vision: Vision | None,
    drafter: Drafter | None,
    seed: int,
    std: float,
    embedding_std: float,
) -> RandomWeights:
    """Returns new weights for every part of the model, which are the same under any layout."""
    table = weight_table(model, Naming.of_config(source.config, model.num_layers), mtp=True)
    shapes = {key: entry.shape for key, entry in table.items()}
    shapes[VALUE_HEAD] = (1, model.hidden_size)
    for layer in adapted.values():
        shapes |= layer.shapes
    if vision:
        shapes |= {VISION_PREFIX + name: shape for name, shape in tower_shapes(vision.config).items()}
    if isinstance(drafter, StandaloneDrafter):
        shapes |= {f"{drafter.name}.{name}": shape for name, shape in drafter.shapes.items()}
    return RandomWeights(shapes, seed, std, embedding_std, model.num_layers)
