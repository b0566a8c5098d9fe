"""What is asked of a rehearsal, and what comes back. It needs no torch."""

from dataclasses import dataclass

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.schedule import choose_group_size
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.virtual_gpu.transfers import Event
from mcore_qwen35.trainer.config.run import Run

MODELLED = "settings that were left out, as `plan` models them"
KINDS = ("weights", "gradients", "optimizer", "activations", "temporary")


@dataclass(frozen=True)
class Request:
    run: Run
    pipeline_ranks: tuple[int, ...]
    rows: Rows
    imbalance: float = 1.0

    def __post_init__(self) -> None:
        run, experts = self.run, self.run.architecture.experts
        if absent := [rank for rank in self.pipeline_ranks if not 0 <= rank < run.sizes.pp]:
            raise UserError(f"--pipeline-ranks: there is no rank {absent[0]}; they are 0 to {run.sizes.pp - 1}.")
        most = min(run.sizes.ep, experts.num_experts / experts.num_experts_per_tok) if experts else 1
        if most == 1 and self.imbalance != 1:
            raise UserError("--imbalance loads one of the ranks that share out the experts, and this job has none.")
        if not 1 <= self.imbalance <= most:
            raise UserError(
                f"--imbalance is {self.imbalance:g}. It must be at least 1 and at most {most:g}, "
                "at which the busiest expert rank has all that it can get."
            )

    @property
    def steps(self) -> list[int]:
        """Returns the micro-batches of each step that is run.

        The first step makes the optimizer's state. The last reaches the peak, and if it is shorter than the config's,
        the one before it tells what each further micro-batch adds.
        """
        run, wanted = self.run, self.run.sizes.microbatches
        if run.placement.layout.vp_size == 1:
            first, middle, period = 1, run.sizes.pp + (run.sizes.pp == 1), 1
        else:
            period = run.config.megatron.get("microbatch_group_size_per_vp_stage") or choose_group_size(
                wanted, run.sizes.pp
            )
            first, middle = period, 2 * period + wanted % period
        return [first, middle, middle + period] if 2 * middle + period < wanted else [min(first, wanted), wanted]


@dataclass(frozen=True)
class Holder:
    kind: str
    line: str  # that allocated it
    bytes: int


@dataclass(frozen=True)
class RankRecord:
    """One process of a pipeline rank. Counts are for one step of the config's global batch."""

    pipeline_rank: int
    backend: str
    holders: list[Holder]  # of the memory at the peak, the largest first
    peak_in: str
    counts: dict[str, dict[str, int]]  # the fields of `Counts`
    save_chunks: int
    save_bytes: int
    events: list[Event]
    planned_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        return sum(holder.bytes for holder in self.holders)

    @property
    def peak_by_kind(self) -> dict[str, int]:
        return {kind: sum(holder.bytes for holder in self.holders if holder.kind == kind) for kind in KINDS}

    @property
    def modelled_bytes(self) -> int:
        return sum(holder.bytes for holder in self.holders if holder.line == MODELLED)

    def total(self, count: str) -> int:
        return sum(self.counts[count].values())
