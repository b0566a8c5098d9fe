"""A PEFT LoRA adapter over a Hugging Face folder's weights."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.hf.boxes import Box
from mcore_qwen35.weights.hf.quantised import PLAIN_DTYPES, Weight
from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.hf.tensor_files import StoredTensor, read_header, usual_name
from mcore_qwen35.weights.sources.adapters import ADAPTER_HEAD, ADAPTER_WEIGHTS, MERGE_ADVICE, read_adapter_config

_FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.lora_(embedding_)?([AB])(?:\.weight)?")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.([0-9]+)\.(gate|up|down)_proj\.weight")


def plain_name(name: str) -> str:
    """An adapter may have been trained on the text model alone, or on the class that has the vision tower too."""
    return usual_name(name.removeprefix("base_model.model.")).removeprefix("model.").removeprefix("language_model.")


@dataclass(frozen=True)
class Update:
    """The two factors of one module, as PEFT stores them."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    experts: int = 1
    is_transposed: bool = False  # as an embedding's are

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.b.shape[0], self.a.shape[1]
        return (columns, rows) if self.is_transposed else (rows, columns)

    def factors(self) -> tuple[Tensor, Tensor]:
        """Returns A as [experts, rank, columns], and B as [experts, rows, rank]."""
        a, b = self.a.read().float(), self.b.read().float()
        a, b = (b.T, a.T) if self.is_transposed else (a, b)
        return a.unflatten(0, (self.experts, -1)), b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)


@dataclass(frozen=True)
class _Merged:
    base: Weight
    adapter: "Adapter"
    update: Update
    expert: int = 0  # these two place a tensor that holds one projection of one expert
    first_row: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, box: Box) -> Tensor:
        *experts, rows, columns = box.inside(Box.whole(self.shape))
        a, b = (factor[experts[0] if experts else self.expert] for factor in self.adapter.factors_of(self.update))
        return (
            self.base.read(box).float()
            + b[..., self.first_row :, :][..., rows, :] @ a[..., columns] * self.update.scale
        )


def adapter_tensors(folder: Path) -> dict[str, StoredTensor]:
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has an adapter's config and no {ADAPTER_WEIGHTS}. Pickles are never opened.")
    head = read_header(folder / ADAPTER_HEAD) if (folder / ADAPTER_HEAD).is_file() else {}
    return read_header(folder / ADAPTER_WEIGHTS) | head


class Adapter:
    """Opening it checks that each of its tensors has a place among the base's weights."""

    def __init__(self, folder: Path, base: Mapping[str, Weight]) -> None:
        self.folder, self.stored, self._config = folder, adapter_tensors(folder), read_adapter_config(folder)
        head = {name: tensor for name, tensor in self.stored.items() if name.startswith(MTP_PREFIX)}
        self.base = {name: weight for name, weight in base.items() if not (head and name.startswith(MTP_PREFIX))} | head
        self._shapes = {plain_name(name): weight.shape for name, weight in self.base.items()}
        self._shapes.setdefault("lm_head.weight", self._shapes.get("embed_tokens.weight", ()))  # if they are tied
        self.replaced: dict[str, StoredTensor] = {}  # PEFT's `modules_to_save`, by plain name
        self.updates: dict[str, Update] = {}  # by plain name
        self._last: tuple[Update, tuple[Tensor, Tensor]] | None = None
        for name, tensor in self.stored.items():
            if tensor.dtype not in PLAIN_DTYPES:
                raise self._misfit(name)
            if match := _FACTOR.fullmatch(name):
                self._add_update(match)
            elif name not in head:
                plain = plain_name(name).replace(".base_layer", "")
                if self._shapes.get(plain) != tensor.shape:
                    raise self._misfit(name)
                self.replaced[plain] = tensor

    def _add_update(self, match: re.Match[str]) -> None:
        start, end = match.span(3)
        a, b = (self.stored.get(match[0][:start] + letter + match[0][end:]) for letter in "AB")
        if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
            raise self._misfit(match[0])
        module = match[1].removeprefix("base_model.model.")
        for suffix, (*experts, rows, columns) in self._parameters_of(plain_name(module)).items():
            count = experts[0] if experts else 1
            scale = self._config.scale(module + suffix.removesuffix(".weight"), max(1, a.shape[0] // count))
            update = Update(a, b, scale, count, is_transposed=bool(match[2]))
            if update.shape == (rows, columns) and a.shape[0] % count == 0:
                self.updates[plain_name(module) + suffix] = update
                return
        raise self._misfit(match[0])

    def _parameters_of(self, module: str) -> dict[str, tuple[int, ...]]:
        """PEFT doesn't store which of the experts' two parameters it adapted, but their shapes always differ."""
        if not module.endswith(".experts"):
            shape = self._shapes.get(f"{module}.weight", ())
            return {".weight": shape} if len(shape) == 2 else {}
        down = self._shapes.get(f"{module}.down_proj")
        if one := self._shapes.get(f"{module}.0.down_proj.weight"):
            down = (self._shapes[f"{module.removesuffix('.experts')}.gate.weight"][0], *one)
        return {".gate_up_proj": (down[0], 2 * down[2], down[1]), ".down_proj": down} if down else {}

    def _misfit(self, name: str) -> UserError:
        return UserError(
            f"The adapter in {self.folder} has the tensor {name}, {list(self.stored[name].shape)}, which fits none of "
            f"its base model's. Is the base the one that it was trained on? If so: {MERGE_ADVICE}"
        )

    def keeps_the_tie(self) -> bool:
        """PEFT adapts the embedding and the output projection apart, even where they were one tensor."""
        both = {"embed_tokens.weight", "lm_head.weight"}
        saved = [self.replaced[name] for name in both & self.replaced.keys()]
        if both & self.updates.keys() or len(saved) == 1:
            return False
        return not saved or all(
            saved[0].read(box).equal(saved[1].read(box)) for box in Box.whole(saved[0].shape).blocks()
        )

    def factors_of(self, update: Update) -> tuple[Tensor, Tensor]:
        """A tensor is read in many boxes, one after another, so the last factors are kept."""
        if not self._last or self._last[0] != update:
            self._last = update, update.factors()
        return self._last[1]

    def merged(self, left_out: Collection[str] = ()) -> dict[str, Weight]:
        """Returns the base's weights with the adapter in them, but for the updates in `left_out`."""
        updates = {name: update for name, update in self.updates.items() if name not in left_out}
        weights: dict[str, Weight] = {}
        for name, weight in self.base.items():
            weight = self.replaced.get(plain := plain_name(name), weight)
            if update := updates.get(plain):
                weight = _Merged(weight, self, update)
            elif (one := _ONE_EXPERT.fullmatch(plain)) and (
                update := updates.get(f"{one[1]}.{'down' if one[3] == 'down' else 'gate_up'}_proj")
            ):
                weight = _Merged(weight, self, update, int(one[2]), weight.shape[0] * (one[3] == "up"))
            weights[name] = weight
        return weights
