"""Sets a rehearsal beside the planner's estimate, and says whether the job fits."""

from dataclasses import replace

from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.rehearsal.launch import rehearse
from mcore_qwen35.planner.rehearsal.record import MODELLED, Holder, RankRecord, Request
from mcore_qwen35.planner.remedies import CostsOf, in_units, limit_in_words, mends
from mcore_qwen35.trainer.config.run import Run


def rehearse_as(job: Run, request: Request, costs_of: CostsOf) -> list[RankRecord]:
    """Rehearses `request`, and corrects its memory to that of `job`.

    Args:
        job: The job as the user wrote it.
        request: Its `run` may lack settings of `job` that this machine can't run. The planner says what those save.
        costs_of: Returns the planner's costs for a run.
    """
    job_on_our_backend = job.varied({"model.backend": request.run.config.model.backend})
    planned_for_job = Planner(job_on_our_backend, costs_of(job_on_our_backend)).as_written.ranks
    planned_for_rehearsal = Planner(request.run, costs_of(request.run)).as_written.ranks
    records = []
    for record in rehearse(request):
        wanted = planned_for_job[record.pipeline_rank]
        ran = planned_for_rehearsal[record.pipeline_rank]
        holders = list(record.holders)
        for kind in ("optimizer", "activations"):
            change = getattr(wanted, kind) - getattr(ran, kind)
            if change:
                holders.append(Holder(kind, MODELLED, change))
        holders.sort(key=lambda holder: -abs(holder.bytes))
        records.append(replace(record, holders=holders, planned_bytes=wanted.memory_bytes))
    return records


def require_fit(job: Run, records: list[RankRecord], costs_of: CostsOf) -> str:
    """Returns the verdict if every rehearsed rank fits its GPU. If not, raises a `UserError` that suggests mends."""
    planner = Planner(job, costs_of(job))
    fullest = max(records, key=lambda record: record.peak_bytes)
    if fullest.peak_bytes > planner.limit:
        raise UserError(_why_it_does_not_fit(planner, records, fullest, costs_of))
    rehearsed = {record.pipeline_rank for record in records}
    subject = "The job fits" if len(rehearsed) == job.sizes.pp else "The ranks that were rehearsed fit"
    verdict = (
        f"{subject}. With the {fullest.backend} backend, pipeline rank {fullest.pipeline_rank} peaks at "
        f"{in_units(fullest.peak_bytes)}, under {limit_in_words(planner)}."
    )
    doubtful = [
        str(rank)
        for rank, planned in enumerate(planner.as_written.ranks)
        if rank not in rehearsed and planned.memory_bytes > planner.limit
    ]
    if doubtful:
        verdict += f"\nwarning: by the planner's estimate, these others don't: {', '.join(doubtful)}."
    return verdict


def _why_it_does_not_fit(planner: Planner, records: list[RankRecord], fullest: RankRecord, costs_of: CostsOf) -> str:
    message = (
        f"The job doesn't fit. Pipeline rank {fullest.pipeline_rank} peaks at {in_units(fullest.peak_bytes)} in "
        f"{fullest.peak_in}, which is {in_units(fullest.peak_bytes - planner.limit)} above {limit_in_words(planner)}."
    )
    others = [str(each.pipeline_rank) for each in records if each.peak_bytes > planner.limit and each is not fullest]
    if others:
        message += f" Also too full: {', '.join(others)}."
    # A mend must leave room for what the planner doesn't see.
    unseen = max(0, *(record.peak_bytes - record.planned_bytes for record in records))
    return f"{message}\n{mends(planner, planner.as_written, costs_of, margin=unseen)}"
