"""A valid pipeline layout: which layers each stage holds, and which rank runs it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from mcore_qwen35.errors import SettingError, UserError
from mcore_qwen35.layout.syntax import MAX_SYMBOLS, NAMES, Symbol, excerpt, expand, from_lists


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
        """Reads and checks a layout. An argument that is left out is taken from the layout itself.

        Args:
            written: Megatron's string form, such as `Et*4|t*4|mL`, or its list form.
            pp_size: The number of pipeline ranks.
            num_layers: The model's number of decoder layers.
            mtp: Whether the layout must hold an `m`, or must not.
        """
        text = written if isinstance(written, str) else from_lists(written)
        symbols = expand(text)
        letters = "".join(symbol.letter for symbol in symbols)
        stages = tuple(letters.split("|"))
        pp_size = pp_size or len(stages)
        if num_layers is None:
            num_layers = max(1, letters.count("t"))
        if mtp is None:
            mtp = "m" in letters

        fault = _order_fault(symbols) or _count_fault(symbols, num_layers, mtp) or _rank_fault(symbols, pp_size)
        if fault is None:
            return cls(stages, pp_size)
        stages_fit_the_ranks = pp_size > 1 and len(stages) % pp_size == 0
        vp_size = len(stages) // pp_size if stages_fit_the_ranks else 1
        raise SettingError(
            "pipeline_model_parallel_layout: " + fault.problem + '\n{excerpt}\nA layout that works: "{suggestion}"',
            excerpt=excerpt(text, fault.column),
            suggestion=str(cls.even(num_layers, pp_size, mtp, vp_size)),
        )

    @classmethod
    def even(cls, num_layers: int, pp_size: int, mtp: bool, vp_size: int = 1) -> "Layout":
        """Shares the decoder layers evenly. Later stages get the smaller shares, since the last also has the loss."""
        num_stages = pp_size * vp_size
        if num_stages + num_layers > MAX_SYMBOLS:
            raise UserError(
                f"{num_layers} layers on {num_stages} stages pass the layout limit of {MAX_SYMBOLS} symbols."
            )
        share, remainder = divmod(num_layers, num_stages)
        sizes = [share + 1 if index < remainder else share for index in range(num_stages)]
        decoder = "|".join("t" * size for size in sizes)
        ending = "mL" if mtp else "L"
        letters = f"E{decoder}{ending}"
        return cls(tuple(letters.split("|")), pp_size)

    @classmethod
    def without_trunk(cls, loss_has_own_stage: bool) -> "Layout":
        """Returns `m|L` or `mL`: the layout of a job whose drafter reads stored hidden states."""
        stages = ("m", "L") if loss_has_own_stage else ("mL",)
        return cls(stages, len(stages))

    @property
    def has_trunk(self) -> bool:
        """Returns whether it holds the embedding and the decoder layers."""
        return self.stages[0].startswith("E")

    def with_trunk(self, num_layers: int) -> "Layout":
        """Returns the layout of the whole model. If this one has no trunk, all of that joins its first stage."""
        if self.has_trunk:
            return self
        first, *others = self.stages
        return Layout(("E" + "t" * num_layers + first, *others), self.pp_size)

    @property
    def vp_size(self) -> int:
        """Returns the number of stages on each rank. Above 1 the pipeline is interleaved."""
        return len(self.stages) // self.pp_size

    @cached_property
    def num_layers(self) -> int:
        return sum(stage.count("t") for stage in self.stages)

    @property
    def has_mtp(self) -> bool:
        """Returns whether it has an `m`, for the MTP head or a drafter in its place."""
        return any("m" in stage for stage in self.stages)

    def with_mtp(self) -> "Layout":
        """Returns the layout with an `m`. If it has none, one is added to the last stage."""
        if self.has_mtp:
            return self
        return Layout(tuple(stage.replace("L", "mL") for stage in self.stages), self.pp_size)

    def without_mtp(self) -> "Layout":
        """Returns the same stages without `m`."""
        return Layout(tuple(stage.replace("m", "") for stage in self.stages), self.pp_size)

    def as_lists(self) -> list[list[str]]:
        """Returns Megatron's list form."""
        return [[NAMES[letter] for letter in stage] for stage in self.stages]

    def __str__(self) -> str:
        """Returns Megatron's string form."""
        return re.sub(r"t{3,}", lambda run: f"t*{len(run.group())}", "|".join(self.stages))


class _Fault(NamedTuple):
    """What is wrong with a layout, and where."""

    column: int | None
    problem: str  # part of a `SettingError`'s template, so it never holds the user's text


def _columns_of(letter: str, symbols: list[Symbol]) -> list[int]:
    return [symbol.column for symbol in symbols if symbol.letter == letter]


def _order_fault(symbols: list[Symbol]) -> _Fault | None:
    for letter in "EmL":
        columns = _columns_of(letter, symbols)
        if len(columns) > 1:
            return _Fault(columns[1], f"{letter} ({NAMES[letter]}) appears {len(columns)} times; it may appear once.")
    if not symbols or symbols[0].letter != "E":
        column = symbols[0].column if symbols else None
        return _Fault(column, "it must begin with E (embedding).")
    if symbols[-1].letter != "L":
        return _Fault(symbols[-1].column, "it must end with L (loss).")
    layers = [symbol for symbol in symbols if symbol.letter != "|"]
    for before, after in pairwise(layers):
        if before.letter == "m" and after.letter == "t":
            return _Fault(after.column, "a decoder layer follows m (mtp), which reads the last decoder layer's output.")
    return None


def _count_fault(symbols: list[Symbol], num_layers: int, mtp: bool) -> _Fault | None:
    layers = _columns_of("t", symbols)
    heads = _columns_of("m", symbols)
    if len(layers) != num_layers:
        # The caret goes under the first layer too many, or else under the last layer.
        column = layers[min(num_layers, len(layers) - 1)] if layers else None
        return _Fault(column, f"it holds {len(layers)} decoder layers (t), but the model has {num_layers}.")
    if heads and not mtp:
        return _Fault(heads[0], "it holds m (mtp), but {mtp_steps} is 0.")
    if mtp and not heads:
        return _Fault(symbols[-1].column, "it has no m (mtp) before L. Add one, or {leave_out_mtp}.")
    return None


def _rank_fault(symbols: list[Symbol], pp_size: int) -> _Fault | None:
    boundaries = _columns_of("|", symbols)
    num_stages = len(boundaries) + 1
    if num_stages % pp_size:
        return _Fault(None, f"its {num_stages} stages are not a multiple of pipeline_model_parallel_size {pp_size}.")
    if pp_size == 1 and boundaries:
        return _Fault(boundaries[0], f"it has {num_stages} stages, but pipeline_model_parallel_size is 1.")
    for index, symbol in enumerate(symbols):
        if symbol.letter != "m":
            continue
        later_stages = len(_columns_of("|", symbols[index:]))
        if later_stages >= pp_size:
            problem = f"Megatron needs m (mtp) in a rank's last chunk: one of the last {pp_size} stages."
            return _Fault(symbol.column, problem)
    return None
