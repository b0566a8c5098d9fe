"""Sets a rehearsal beside the planner's estimate, and says whether the job fits."""

from dataclasses import replace

from mcore_qwen35.errors import UserError
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.rehearsal.launch import rehearse
from mcore_qwen35.planner.rehearsal.record import MODELLED, Holder, RankRecord, Request
from mcore_qwen35.planner.remedies import CostsOf, in_units, limit_in_words, mends
from mcore_qwen35.trainer.config.run import Run


def rehearse_as(job: Run, request: Request, costs_of: CostsOf) -> list[RankRecord]:
    """`request.run` may lack settings of `job` that this machine can't run. The planner says what those save."""
    like_built = job.varied({"model.backend": request.run.config.model.backend})
    whole, built = (Planner(run, costs_of(run)).as_written.ranks for run in (like_built, request.run))
    records = []
    for record in rehearse(request):
        wanted, ran = whole[record.pipeline_rank], built[record.pipeline_rank]
        changes = {kind: getattr(wanted, kind) - getattr(ran, kind) for kind in ("optimizer", "activations")}
        holders = [Holder(kind, MODELLED, size) for kind, size in changes.items() if size]
        holders = sorted(record.holders + holders, key=lambda holder: -abs(holder.bytes))
        records.append(replace(record, holders=holders, planned_bytes=wanted.memory_bytes))
    return records


def require_fit(job: Run, records: list[RankRecord], costs_of: CostsOf) -> str:
    """Returns the verdict on ranks that fit."""
    planner, fullest = Planner(job, costs_of(job)), max(records, key=lambda record: record.peak_bytes)
    if fullest.peak_bytes <= planner.limit:
        rehearsed = {record.pipeline_rank for record in records}
        doubtful = [
            str(rank)
            for rank, planned in enumerate(planner.as_written.ranks)
            if rank not in rehearsed and planned.memory_bytes > planner.limit
        ]
        return (
            f"{'The job fits' if len(rehearsed) == job.sizes.pp else 'The ranks that were rehearsed fit'}. With the "
            f"{fullest.backend} backend, pipeline rank {fullest.pipeline_rank} peaks at "
            f"{in_units(fullest.peak_bytes)}, under {limit_in_words(planner)}."
            + f"\nwarning: by the planner's estimate, these others don't: {', '.join(doubtful)}."
            * bool(doubtful)
        )
    others = [str(each.pipeline_rank) for each in records if each.peak_bytes > planner.limit and each is not fullest]
    # A mend must leave room for what the planner doesn't see, such as uneven routing.
    unseen = max(0, *(record.peak_bytes - record.planned_bytes for record in records))
    raise UserError(
        f"The job doesn't fit. Pipeline rank {fullest.pipeline_rank} peaks at {in_units(fullest.peak_bytes)} in "
        f"{fullest.peak_in}, which is {in_units(fullest.peak_bytes - planner.limit)} above {limit_in_words(planner)}."
        + f" Also too full: {', '.join(others)}." * bool(others)
        + f"\n{mends(planner, planner.as_written, costs_of, margin=unseen)}"
    )
