"""A Hugging Face folder as a source of weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcore_qwen35.errors import SettingError, UserError
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.trainable import VISION_PREFIX
from mcore_qwen35.weights.hf.adapter import Adapter
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.quantised import PLAIN_DTYPES, Weight, open_weights, read_for
from mcore_qwen35.weights.hf.table import MTP_PREFIX, Naming, Shapes, hugging_face_shapes, weight_table
from mcore_qwen35.weights.hf.tensor_files import StoredTensor, list_tensors
from mcore_qwen35.weights.sources.adapters import MERGE_ADVICE

_MISPLACED_TOWER = "model.language_model.visual."  # where one release of transformers saved it
VISION_PREFIXES = ("model.visual.", "visual.", _MISPLACED_TOWER)
HEAD = "lm_head.weight"


def require_tensors(folder: Path, found: Mapping[str, Weight], expected: Shapes) -> None:
    """Raises unless `found` has exactly the expected names, in the expected shapes."""
    missing = [name for name in expected if name not in found]
    if missing:
        raise UserError(f"{folder} lacks the tensor {_first_few(missing)}.")
    unexpected = [name for name in found if name not in expected]
    if unexpected:
        raise UserError(f"{folder} has more than its config describes: the tensor {_first_few(unexpected)}.")
    for name, shape in expected.items():
        if found[name].shape != shape:
            raise UserError(
                f"The tensor {name} in {folder} is {list(found[name].shape)}, but its config makes it {list(shape)}."
            )


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def finite(values: Tensor, name: str, holder: object) -> Tensor:
    """Returns `values`, uncopied, or raises if one is NaN or infinite. `name` and `holder` are for the message."""
    if values.dtype in PLAIN_DTYPES and not all(extreme.isfinite() for extreme in values.aminmax()):
        raise UserError(f"The tensor {name} in {holder} holds a NaN or an infinity. Take a sound copy of the weights.")
    return values


class HuggingFaceWeights:
    """Reads a Hugging Face folder by Megatron's keys."""

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        model: Architecture,
        mtp: bool,
        adapter: Path | None = None,
        stored: dict[str, StoredTensor] | None = None,
    ) -> None:
        """Checks every name and shape against the architecture, from the files' headers.

        Args:
            folder: Where the safetensors files are.
            config: The model's config.json.
            model: Its architecture.
            mtp: Whether the MTP head will be read.
            adapter: The folder of a PEFT adapter to merge in.
            stored: The folder's tensors, if the caller has listed them already.
        """
        self.folder = folder
        self._holder = f"{folder}, with the adapter in {adapter}," if adapter else folder  # for messages
        self.stored = stored or list_tensors(folder)
        self.weights = open_weights(self.stored, config.get("quantization_config") or {})
        self.adapter = Adapter(adapter, self.weights) if adapter else None
        self.unadapted = self.adapter.base if self.adapter else self.weights
        if self.adapter:
            self.weights = self.adapter.merged()
        self.naming = Naming.of_tensors(self.weights)
        self.table = weight_table(model, self.naming, mtp)
        self._check(model, mtp)

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        for block in box.blocks():
            for part, name, hf_box in self.table[key].links(block):
                out[part.inside(box)] = finite(read_for(out.device, self.weights[name], hf_box), name, self._holder)

    def _check(self, model: Architecture, mtp: bool) -> None:
        if mtp and not any(name.startswith(MTP_PREFIX) for name in self.weights):
            raise SettingError("{folder} has no MTP head (no mtp.* tensors). {without_a_head}", folder=self.folder)
        if model.tie_word_embeddings and self.adapter and not self.adapter.keeps_the_tie():
            raise UserError(
                f"The adapter in {self.adapter.folder} makes the embedding differ from the output projection, and the "
                f"model ties the two. {MERGE_ADVICE}"
            )
        expected = hugging_face_shapes(self.table)
        stores_tied_head = model.tie_word_embeddings and HEAD in self.weights
        if stores_tied_head:
            expected[HEAD] = (model.vocab_size, model.hidden_size)
        unused = VISION_PREFIXES if mtp else (*VISION_PREFIXES, MTP_PREFIX)
        used = {name: weight for name, weight in self.weights.items() if not name.startswith(unused)}
        require_tensors(self.folder, used, expected)
        if stores_tied_head:
            self._check_tied(Box.whole(expected[HEAD]))

    def _check_tied(self, whole: Box) -> None:
        head = self.weights[HEAD]
        embedding = self.weights[f"{self.naming.prefix}embed_tokens.weight"]
        for block in whole.blocks():
            head_rows = finite(head.read(block), HEAD, self.folder)
            embedding_rows = embedding.read(block)
            if not torch.equal(head_rows.float(), embedding_rows.float()):
                raise UserError(
                    f"The config in {self.folder} ties the embeddings, but its {HEAD} differs from them. "
                    "Set tie_word_embeddings to false there, or remove that tensor."
                )


@dataclass(frozen=True)
class Renamed:
    """A source for tensors that need only another prefix, as the vision tower's and a standalone drafter's do."""

    weights: Mapping[str, Weight]  # by checkpoint key
    folder: Path

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        _, _, name = key.partition(".")
        for block in box.blocks():
            out[block.inside(box)] = finite(self.weights[key].read(block), name, self.folder)


def tower_prefix(names: Collection[str]) -> str:
    """Returns the prefix of the tower's tensors among Hugging Face's `names`."""
    for prefix in VISION_PREFIXES:
        if any(name.startswith(prefix) for name in names):
            return prefix
    return VISION_PREFIXES[0]


def exported_name(name: str) -> str:
    """Gives a misplaced tower's tensor its usual name. transformers would miss it, and serve a random tower."""
    return name.replace(_MISPLACED_TOWER, VISION_PREFIXES[0])


def stored_tower(folder: Path, weights: Mapping[str, Weight], shapes: Shapes) -> Renamed:
    """Returns the vision tower's tensors among a folder's, by checkpoint key."""
    prefix = tower_prefix(weights)
    found = {name: weight for name, weight in weights.items() if name.startswith(prefix)}
    require_tensors(folder, found, {prefix + name: shape for name, shape in shapes.items()})
    return Renamed({VISION_PREFIX + name: found[prefix + name] for name in shapes}, folder)
