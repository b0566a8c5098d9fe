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

_FACTOR = re.compile(r"(?P<module>.+?)(?:\.base_layer)*\.lora_(?P<embedding>embedding_)?(?P<letter>[AB])(?:\.weight)?")
_ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>[0-9]+)\.(?P<projection>gate|up|down)_proj\.weight")


def plain_name(name: str) -> str:
    """Strips every prefix, so that an adapter's names and its base's can be compared.

    An adapter may have been trained on the text model alone, or on the class that has the vision tower too.
    """
    name = usual_name(name.removeprefix("base_model.model."))
    return name.removeprefix("model.").removeprefix("language_model.")


@dataclass(frozen=True)
class Update:
    """The two factors of one module, as PEFT stores them."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    experts: int = 1
    is_transposed: bool = False  # as an embedding's are

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.b.shape[0]
        columns = self.a.shape[1]
        return (columns, rows) if self.is_transposed else (rows, columns)

    def factors(self) -> tuple[Tensor, Tensor]:
        """Returns A as [experts, rank, columns], and B as [experts, rows, rank]."""
        stored_a = self.a.read().float()
        stored_b = self.b.read().float()
        a = stored_b.T if self.is_transposed else stored_a
        b = stored_a.T if self.is_transposed else stored_b
        # PEFT flattens the experts into the rank's axis: they are outermost in A, and innermost in B.
        a_by_expert = a.unflatten(0, (self.experts, -1))
        b_by_expert = b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return a_by_expert, b_by_expert


@dataclass(frozen=True)
class _Merged:
    """A base weight plus scale * B @ A."""

    base: Weight
    adapter: "Adapter"
    update: Update
    # Where `base` is one projection of one expert, these say which part of the update is its own.
    expert: int = 0
    first_row: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, box: Box) -> Tensor:
        *experts, rows, columns = box.inside(Box.whole(self.shape))
        expert = experts[0] if experts else self.expert
        all_a, all_b = self.adapter.factors_of(self.update)
        a = all_a[expert][..., columns]
        own_b = all_b[expert][..., self.first_row :, :]
        b = own_b[..., rows, :]
        return self.base.read(box).float() + b @ a * self.update.scale


def adapter_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors in an adapter's folder, with the MTP head that our exports put there."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has an adapter's config and no {ADAPTER_WEIGHTS}. Pickles are never opened.")
    head = read_header(folder / ADAPTER_HEAD) if (folder / ADAPTER_HEAD).is_file() else {}
    return read_header(folder / ADAPTER_WEIGHTS) | head


class Adapter:
    """A PEFT adapter's tensors. Opening it checks that each has a place among the base model's weights."""

    def __init__(self, folder: Path, base: Mapping[str, Weight]) -> None:
        self.folder = folder
        self.stored = adapter_tensors(folder)
        self._config = read_adapter_config(folder)
        head = {name: tensor for name, tensor in self.stored.items() if name.startswith(MTP_PREFIX)}
        self.base = dict(base)
        if head:  # The adapter's MTP head replaces all of the base's.
            self.base = {name: weight for name, weight in base.items() if not name.startswith(MTP_PREFIX)}
            self.base |= head
        self._shapes = {plain_name(name): weight.shape for name, weight in self.base.items()}
        self._shapes.setdefault("lm_head.weight", self._shapes.get("embed_tokens.weight", ()))  # if they are tied
        self.replaced: dict[str, StoredTensor] = {}  # PEFT's `modules_to_save`, by plain name
        self.updates: dict[str, Update] = {}  # by plain name
        self._cached_update: Update | None = None
        self._cached_factors: tuple[Tensor, Tensor] | None = None
        for name, tensor in self.stored.items():
            if tensor.dtype not in PLAIN_DTYPES:
                raise self._misfit(name)
            factor = _FACTOR.fullmatch(name)
            if factor:
                self._add_update(factor)
            elif name not in head:
                plain = plain_name(name).replace(".base_layer", "")
                if self._shapes.get(plain) != tensor.shape:
                    raise self._misfit(name)
                self.replaced[plain] = tensor

    def _add_update(self, factor: re.Match[str]) -> None:
        """Pairs a factor with its other half, and finds the base's parameter that the two fit."""
        name = factor[0]
        start, end = factor.span("letter")
        a = self.stored.get(name[:start] + "A" + name[end:])
        b = self.stored.get(name[:start] + "B" + name[end:])
        if not a or not b or len(a.shape) != 2 or len(b.shape) != 2:
            raise self._misfit(name)
        total_rank = a.shape[0]  # over all experts
        if total_rank == 0 or b.shape[1] != total_rank:
            raise self._misfit(name)
        module = factor["module"].removeprefix("base_model.model.")
        for suffix, shape in self._parameters_of(plain_name(module)).items():
            *expert_axis, rows, columns = shape
            experts = expert_axis[0] if expert_axis else 1
            rank = max(1, total_rank // experts)
            scale = self._config.scale(module + suffix.removesuffix(".weight"), rank)
            update = Update(a, b, scale, experts, is_transposed=bool(factor["embedding"]))
            if update.shape == (rows, columns) and total_rank % experts == 0:
                self.updates[plain_name(module) + suffix] = update
                return
        raise self._misfit(name)

    def _parameters_of(self, module: str) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the parameters that a module's factors could belong to, by the suffix of their names.

        PEFT doesn't store which of the experts' two parameters it adapted, but their shapes always differ.
        """
        if not module.endswith(".experts"):
            shape = self._shapes.get(f"{module}.weight", ())
            return {".weight": shape} if len(shape) == 2 else {}
        down = self._shapes.get(f"{module}.down_proj")
        one_experts_down = self._shapes.get(f"{module}.0.down_proj.weight")
        if one_experts_down:
            router = self._shapes[f"{module.removesuffix('.experts')}.gate.weight"]
            down = (router[0], *one_experts_down)
        if not down:
            return {}
        gate_up = (down[0], 2 * down[2], down[1])  # [experts, 2 * width, hidden]
        return {".gate_up_proj": gate_up, ".down_proj": down}

    def _misfit(self, name: str) -> UserError:
        return UserError(
            f"The adapter in {self.folder} has the tensor {name}, {list(self.stored[name].shape)}, which fits none of "
            f"its base model's. Is the base the one that it was trained on? If so: {MERGE_ADVICE}"
        )

    def keeps_the_tie(self) -> bool:
        """PEFT adapts the embedding and the output projection apart, even where they were one tensor."""
        tied = {"embed_tokens.weight", "lm_head.weight"}
        saved = [self.replaced[name] for name in tied & self.replaced.keys()]
        if tied & self.updates.keys() or len(saved) == 1:
            return False
        if not saved:
            return True
        first, second = saved
        return all(first.read(box).equal(second.read(box)) for box in Box.whole(first.shape).blocks())

    def factors_of(self, update: Update) -> tuple[Tensor, Tensor]:
        """A tensor is read in many boxes, one after another, so the last factors are kept."""
        if self._cached_factors is None or self._cached_update != update:
            self._cached_factors = update.factors()
            self._cached_update = update
        return self._cached_factors

    def merged(self, left_out: Collection[str] = ()) -> dict[str, Weight]:
        """Returns the base's weights with the adapter in them, but for the updates in `left_out`."""
        updates = {name: update for name, update in self.updates.items() if name not in left_out}
        return {name: self._merge(plain_name(name), weight, updates) for name, weight in self.base.items()}

    def _merge(self, plain: str, base: Weight, updates: Mapping[str, Update]) -> Weight:
        weight = self.replaced.get(plain, base)
        if plain in updates:
            return _Merged(weight, self, updates[plain])
        # PEFT adapts the stacked experts, even where the base's files have tensors for each expert.
        expert = _ONE_EXPERT.fullmatch(plain)
        if not expert:
            return weight
        parameter = "down_proj" if expert["projection"] == "down" else "gate_up_proj"
        update = updates.get(f"{expert['experts']}.{parameter}")
        if not update:
            return weight
        first_row = weight.shape[0] if expert["projection"] == "up" else 0
        return _Merged(weight, self, update, int(expert["index"]), first_row)
