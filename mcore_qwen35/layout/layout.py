"""A valid pipeline layout: which layers each stage holds, and which rank runs it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.syntax import MAX_SYMBOLS, NAMES, Symbol, expand, from_lists, layout_error


@dataclass(frozen=True)
class Layout:
    """Stages in the order that a token passes them, each a string over `EtmL`.

    Stage i is chunk `i // pp_size` of pipeline rank `i % pp_size`. Make one with `parse` or `even`.
    """

    stages: tuple[str, ...]
    pp_size: int

    @classmethod
    def parse(
        cls,
        written: str | Sequence[Sequence[str]],
        pp_size: int | None = None,
        num_layers: int | None = None,
        mtp: bool | None = None,
    ) -> "Layout":
        """Reads Megatron's string or list form. An argument left out is taken from the layout."""
        text = written if isinstance(written, str) else from_lists(written)
        symbols = expand(text)
        letters = "".join(symbol.letter for symbol in symbols)
        stages = tuple(letters.split("|"))
        pp_size = pp_size or len(stages)
        num_layers = max(1, letters.count("t")) if num_layers is None else num_layers
        mtp = "m" in letters if mtp is None else mtp
        fault = _order_fault(symbols) or _count_fault(symbols, num_layers, mtp) or _rank_fault(symbols, pp_size)
        if fault:
            chunks = len(stages) // pp_size if pp_size > 1 and len(stages) % pp_size == 0 else 1
            offer = cls.even(num_layers, pp_size, mtp, chunks)
            raise UserError(f'{layout_error(text, *fault)}\nA layout that works: "{offer}"')
        return cls(stages, pp_size)

    @classmethod
    def even(cls, num_layers: int, pp_size: int, mtp: bool, vp_size: int = 1) -> "Layout":
        """Shares the decoder layers evenly. Later stages get the smaller shares, since the last also has the loss."""
        count = pp_size * vp_size
        if count + num_layers > MAX_SYMBOLS:
            raise UserError(f"{num_layers} layers on {count} stages pass the layout limit of {MAX_SYMBOLS} symbols.")
        share, extra = divmod(num_layers, count)
        letters = "|".join("t" * (share + (index < extra)) for index in range(count))
        return cls(tuple(f"E{letters}{'m' if mtp else ''}L".split("|")), pp_size)

    @property
    def vp_size(self) -> int:
        """Returns the stages on each rank. Above 1 the pipeline is interleaved."""
        return len(self.stages) // self.pp_size

    @cached_property
    def num_layers(self) -> int:
        return sum(stage.count("t") for stage in self.stages)

    @property
    def has_mtp(self) -> bool:
        """Returns whether it has an `m`, for the MTP head or a drafter in its place."""
        return any("m" in stage for stage in self.stages)

    def with_mtp(self) -> "Layout":
        """A layout with no `m` gets one on its last stage."""
        return self if self.has_mtp else Layout(tuple(stage.replace("L", "mL") for stage in self.stages), self.pp_size)

    def without_mtp(self) -> "Layout":
        return Layout(tuple(stage.replace("m", "") for stage in self.stages), self.pp_size)

    def as_lists(self) -> list[list[str]]:
        """Megatron's list form."""
        return [[NAMES[letter] for letter in stage] for stage in self.stages]

    def __str__(self) -> str:
        """Megatron's string form."""
        return re.sub(r"t{3,}", lambda run: f"t*{len(run.group())}", "|".join(self.stages))


_Fault = tuple[int | None, str]


def _order_fault(symbols: list[Symbol]) -> _Fault | None:
    layers = [symbol for symbol in symbols if symbol.letter != "|"]
    for letter in "EmL":
        found = [symbol for symbol in layers if symbol.letter == letter]
        if len(found) > 1:
            return found[1].column, f"{letter} ({NAMES[letter]}) appears {len(found)} times; it may appear once."
    if not symbols or symbols[0].letter != "E":
        return (symbols[0].column if symbols else None), "it must begin with E (embedding)."
    if symbols[-1].letter != "L":
        return symbols[-1].column, "it must end with L (loss)."
    for before, after in pairwise(layers):
        if before.letter == "m" and after.letter == "t":
            return after.column, "a decoder layer follows m (mtp), which reads the last decoder layer's output."
    return None


def _count_fault(symbols: list[Symbol], num_layers: int, mtp: bool) -> _Fault | None:
    layers = [symbol.column for symbol in symbols if symbol.letter == "t"]
    heads = [symbol.column for symbol in symbols if symbol.letter == "m"]
    if len(layers) != num_layers:
        column = layers[min(num_layers, len(layers) - 1)] if layers else None
        return column, f"it holds {len(layers)} decoder layers (t), but the model has {num_layers}."
    if heads and not mtp:
        return heads[0], "it holds m (mtp), but mtp.num_steps is 0."
    if mtp and not heads:
        return symbols[-1].column, "it has no m (mtp) before L. Add one, or set mtp.num_steps: 0."
    return None


def _rank_fault(symbols: list[Symbol], pp_size: int) -> _Fault | None:
    bars = [symbol.column for symbol in symbols if symbol.letter == "|"]
    count = len(bars) + 1
    if count % pp_size:
        return None, f"its {count} stages are not a multiple of pipeline_model_parallel_size {pp_size}."
    if pp_size == 1 and bars:
        return bars[0], f"it has {count} stages, but pipeline_model_parallel_size is 1."
    for index, symbol in enumerate(symbols):
        if symbol.letter == "m" and sum(later.letter == "|" for later in symbols[index:]) >= pp_size:
            return symbol.column, f"Megatron needs m (mtp) in a rank's last chunk: one of the last {pp_size} stages."
    return None
