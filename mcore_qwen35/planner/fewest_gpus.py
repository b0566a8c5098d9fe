"""How few GPUs will do, and what more of them would gain and cost."""

from collections.abc import Callable, Iterator, Sequence

from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.choices import WORLD, Changes
from mcore_qwen35.planner.ranking import JobSearch
from mcore_qwen35.planner.remedies import CostsOf, PlannedJob
from mcore_qwen35.planner.throughput import throughput_of
from mcore_qwen35.trainer.config.run import Run

MOST_GPUS = 4096
_NODE = 8
_DOUBLINGS = 3  # beyond the fewest GPUs, unless the config says how many there are


def _counts(most: int) -> Iterator[int]:
    """Yields 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on, and last `most`."""
    count = 1
    while count < most:
        yield count
        between = count * 3 // 2
        if between < most and between % _NODE == 0:
            yield between
        count *= 2
    yield most


def jobs_by_gpus(
    run: Run, costs_of: CostsOf, given_on: Callable[[int], Changes], sizes: Sequence[str], most: int | None
) -> list[PlannedJob]:
    """Returns the fastest job on the fewest GPUs that fit one, and then on each larger power of two.

    Args:
        given_on: Returns the changes that every job on so many GPUs has.
        sizes: The names of the parallel sizes to search.
        most: The GPUs that there are, if the config says.
    """
    jobs: list[PlannedJob] = []
    for gpus in _counts(most or MOST_GPUS):
        is_power_of_two = gpus.bit_count() == 1
        if jobs and not is_power_of_two and gpus != most:
            continue
        if not most and len(jobs) > _DOUBLINGS:
            break
        try:
            search = JobSearch(run, costs_of, given_on(gpus), sizes, vp=None)
        except UserError:  # No parallel sizes divide so many GPUs and the batch.
            continue
        jobs += [job._replace(changes={WORLD: gpus} | job.changes) for job in search.fastest(1)]
    if not jobs:
        raise UserError(
            f"No job fits on up to {most or MOST_GPUS} GPUs. Without --fewest-gpus, `plan` says what would help."
        )
    return jobs


def winners(jobs: Sequence[PlannedJob]) -> dict[str, PlannedJob]:
    """Returns the job on the fewest GPUs, the one with the fewest GPU-hours for a token, and the fastest."""

    def gpu_hours(job: PlannedJob) -> float:
        return throughput_of(job.planner, job.best).gpu_hours_per_billion_tokens

    def tokens_per_second(job: PlannedJob) -> float:
        return throughput_of(job.planner, job.best).tokens_per_second

    return {"fewest": jobs[0], "cheapest": min(jobs, key=gpu_hours), "fastest": max(jobs, key=tokens_per_second)}
