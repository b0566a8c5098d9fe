"""Parallel and batch sizes, worked out and checked against the model."""

import math
from dataclasses import dataclass, replace

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout import Layout
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.architecture.parallel_sizes import check_parallel_sizes
from mcore_qwen35.trainer.config.schema import RunConfig


@dataclass(frozen=True)
class Sizes:
    world: int
    pp: int
    tp: int
    cp: int
    ep: int
    etp: int
    sequence_parallel: bool
    micro_batch: int
    global_batch: int
    rampup: tuple[int, int, int] | None = None  # the first global batch, its increment, and the samples to grow over

    @property
    def dp(self) -> int:
        return self.world // (self.pp * self.tp * self.cp)

    @property
    def expert_dp(self) -> int:
        return self.world // (self.pp * self.ep * self.etp)

    @property
    def microbatches(self) -> int:
        """Returns the forward passes of each data-parallel rank in a step."""
        return self.global_batch // (self.micro_batch * self.dp)

    def after(self, consumed: int) -> "Sizes":
        """Returns the sizes of the step that follows so many samples, as Megatron's ramp-up has them."""
        return replace(self, global_batch=self._stage(consumed)[0], rampup=None) if self.rampup else self

    def steps_until(self, consumed: int, total: float) -> float:
        """Returns the steps from `consumed` samples to `total`. The last may be a fraction of one."""
        steps = 0
        while True:
            size, end = self._stage(consumed)
            if end is None or total - consumed <= (whole := -((consumed - end) // size)) * size:
                return steps + (total - consumed) / size
            steps, consumed = steps + whole, consumed + whole * size

    def _stage(self, consumed: int) -> tuple[int, int | None]:
        """Returns the global batch after so many samples, and the number of samples at which it next grows."""
        start, increment, samples = self.rampup or (self.global_batch, 1, 0)
        increments = -((start - self.global_batch) // increment)
        if consumed >= samples or not increments:
            return self.global_batch, None
        done = consumed * increments // samples
        return start + done * increment, -(-(done + 1) * samples // increments)

    def __str__(self) -> str:
        sizes = {"PP": self.pp, "TP": self.tp, "CP": self.cp, "DP": self.dp, "EP": self.ep, "ETP": self.etp}
        shown = [f"{name}{size}" for name, size in sizes.items() if size > 1 or name == "PP"]
        return " ".join(shown + ["SP"] * self.sequence_parallel)


def resolve_world(config: RunConfig, pp: int, launched_ranks: int | None) -> int:
    """Returns the world size, once the parallel sizes are known to fit it."""
    parallel = config.parallel
    tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    ep, etp = parallel.expert_model_parallel_size, parallel.expert_tensor_parallel_size
    fewest = pp * math.lcm(tp * cp, ep * etp)
    wanted = config.cluster.world_size
    if wanted and launched_ranks and wanted != launched_ranks:
        raise UserError(f"cluster.world_size is {wanted}, but {launched_ranks} ranks were launched. Make them agree.")
    world = launched_ranks or wanted or fewest
    needs = f"PP {pp} * TP {tp} * CP {cp}" + (f", and of PP {pp} * EP {ep} * expert TP {etp}" if ep * etp > 1 else "")
    _require_multiple("The world size", world, fewest, needs)
    return world


def resolve_sizes(config: RunConfig, model: Architecture, layout: Layout, launched_ranks: int | None) -> Sizes:
    parallel, train = config.parallel, config.train
    pp, tp, cp = layout.pp_size, parallel.tensor_model_parallel_size, parallel.context_parallel_size
    ep, etp = parallel.expert_model_parallel_size, parallel.expert_tensor_parallel_size
    # On one TP rank there is nothing to split, so the same YAML serves any TP.
    sequence_parallel = tp > 1 and parallel.sequence_parallel is not False
    check_parallel_sizes(model, tp, sequence_parallel, cp, ep, etp)
    world = resolve_world(config, pp, launched_ranks)
    pieces = cp * (tp if sequence_parallel else 1)
    why = (
        f"CP {cp} * TP {tp}, over which the sequence is split"
        if sequence_parallel
        else "parallel.context_parallel_size"
    )
    _require_multiple("data.seq_length", config.data.seq_length, pieces, why)

    dp = world // (pp * tp * cp)
    unit = train.micro_batch_size * dp
    global_batch = train.global_batch_size
    first_name, first = "train.global_batch_size", global_batch
    batches = {first_name: first}
    if train.rampup_batch_size:
        first_name, first = "train.rampup_batch_size's start", train.rampup_batch_size[0]
        batches |= {first_name: first, "train.rampup_batch_size's increment": train.rampup_batch_size[1]}
    for name, size in batches.items():
        _require_multiple(name, size, unit, f"micro_batch_size {train.micro_batch_size} * DP {dp}")
    if first > global_batch:
        raise UserError(f"{first_name} ({first}) is above train.global_batch_size ({global_batch}), where it ends.")
    if layout.vp_size > 1 and first // unit < pp:
        raise UserError(
            f"An interleaved layout needs at least PP ({pp}) micro-batches a step, and {first_name} "
            f"{first} gives {first // unit}. Make it at least {unit * pp}."
        )
    return Sizes(
        world, pp, tp, cp, ep, etp, sequence_parallel, train.micro_batch_size, global_batch, train.rampup_batch_size
    )


def _require_multiple(name: str, value: int, unit: int, why: str) -> None:
    if value % unit:
        below = value - value % unit
        nearest = " or ".join(str(size) for size in (below, below + unit) if size)
        raise UserError(f"{name} is {value}, not a multiple of {unit} ({why}). Nearest valid: {nearest}.")
