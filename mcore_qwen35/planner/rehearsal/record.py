"""What is asked of a rehearsal, and what comes back. It needs no torch."""

from dataclasses import dataclass

from mcore_qwen35.errors import UserError
from mcore_qwen35.layout.schedule import choose_group_size
from mcore_qwen35.planner.costs.workload import Rows, most_imbalance
from mcore_qwen35.planner.virtual_gpu.transfers import Event
from mcore_qwen35.trainer.config.run import Run

MODELLED = "settings that were left out, as `plan` models them"
KINDS = ("weights", "gradients", "optimizer", "activations", "temporary")


@dataclass(frozen=True)
class Request:
    """A job to rehearse.

    Args:
        run: The job.
        pipeline_ranks: Which of its pipeline ranks to run. One process stands for each.
        rows: What the made-up sequences hold.
        imbalance: The tokens of the busiest expert rank, as a multiple of the mean.
    """

    run: Run
    pipeline_ranks: tuple[int, ...]
    rows: Rows
    imbalance: float = 1.0

    def __post_init__(self) -> None:
        sizes = self.run.sizes
        for rank in self.pipeline_ranks:
            if not 0 <= rank < sizes.pp:
                raise UserError(f"--pipeline-ranks: there is no rank {rank}; they are 0 to {sizes.pp - 1}.")
        most = most_imbalance(self.run)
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
        pp = self.run.sizes.pp
        wanted = self.run.sizes.microbatches
        if self.run.placement.layout.vp_size == 1:
            period = 1
            first = 1
            middle = max(pp, 2)
        else:
            # The interleaved schedule repeats with each group of micro-batches.
            given_group_size = self.run.config.megatron.get("microbatch_group_size_per_vp_stage")
            period = given_group_size or choose_group_size(wanted, pp)
            first = period
            middle = 2 * period + wanted % period
        last = middle + period
        if middle + last < wanted:
            return [first, middle, last]
        return [min(first, wanted), wanted]


@dataclass(frozen=True)
class Holder:
    """The memory of one kind that one source line allocated, and that is still held at the peak."""

    kind: str  # one of `KINDS`
    line: str
    bytes: int


@dataclass(frozen=True)
class RankRecord:
    """One process of a pipeline rank. Counts are for one step of the config's global batch."""

    pipeline_rank: int
    backend: str
    holders: list[Holder]  # of the memory at the peak, the largest first
    peak_in: str  # the phase of the run, such as "a step"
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
