"""A rehearsal as JSON, and as lines and tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mcore_qwen35.planner.rehearsal.record import KINDS, MODELLED, RankRecord
from mcore_qwen35.planner.remedies import in_units
from mcore_qwen35.planner.report import Table

_COUNTS = ("flops", "bytes_moved", "launches", "host_waits")
_LISTED = 10


def with_records(
    report: dict[str, Any], microbatches: int, records: Sequence[RankRecord], limit: float
) -> dict[str, Any]:
    """Returns `check`'s report, with the counts of each rank that was rehearsed. `limit` is a GPU's, in bytes."""
    ranks = list(report["ranks"])
    for record in records:
        ranks[record.pipeline_rank] |= {
            "peak_bytes": record.peak_bytes,
            "peak_in": record.peak_in,
            "peak_by_kind": record.peak_by_kind,
            "peak_holders": [asdict(holder) for holder in record.holders[:_LISTED]],
            "modelled_bytes": record.modelled_bytes,
            "planned_bytes": record.planned_bytes,
            **{name: record.total(name) for name in _COUNTS},
            "bytes_sent": record.counts["bytes_sent"],
            "by_line": {name: dict(Counter(record.counts[name]).most_common(_LISTED)) for name in _COUNTS},
            "save_chunks": record.save_chunks,
            "save_bytes": record.save_bytes,
        }
    return report | {"ranks": ranks, "microbatches": microbatches, "memory_limit_bytes": int(limit)}


def _bytes(size: float) -> str:
    sign = "-" if size < 0 else ""
    return sign + in_units(abs(size))


def as_text(microbatches: int, records: Sequence[RankRecord]) -> Iterator[str | Table]:
    """Yields the lines and tables that `check --rehearse` prints."""
    yield "\nCounted on the virtual GPU, which is no GPU. Peak memory of one process of each pipeline rank:"
    yield _memory_table(records)
    if any(record.modelled_bytes for record in records):
        yield f"These include the {MODELLED}."

    yield f"\nOne step of {microbatches} micro-batches, and a save:"
    yield _work_table(records)

    groups = sorted({group for record in records for group in record.counts["bytes_sent"]})
    if groups:
        yield "\nSent in that step, by process group:"
        yield _traffic_table(records, groups)

    fullest = max(records, key=lambda record: record.peak_bytes)
    yield f"\nThe largest holders at the peak of rank {fullest.pipeline_rank}, the fullest:"
    rows = [(_bytes(holder.bytes), holder.kind, holder.line) for holder in fullest.holders[:_LISTED]]
    yield Table(("Size", "Kind", "Allocated at"), rows)
    if len(records) > 1:
        yield "\nAmong these ranks every send has its receive, of the same shape, in an order that can't deadlock."


def _memory_table(records: Sequence[RankRecord]) -> Table:
    rows = []
    for record in records:
        sizes = (record.peak_bytes, *record.peak_by_kind.values(), record.planned_bytes)
        rows.append((record.pipeline_rank, *map(_bytes, sizes), record.peak_in))
    return Table(("PP rank", "Peak", *map(str.capitalize, KINDS), "Plan's", "Reached in"), rows)


def _work_table(records: Sequence[RankRecord]) -> Table:
    rows = [
        (
            record.pipeline_rank,
            f"{record.total('flops') / 1e12:,.1f}",
            _bytes(record.total("bytes_moved")),
            f"{record.total('launches'):,}",
            f"{record.total('host_waits'):,}",
            f"{_bytes(record.save_bytes)} in {record.save_chunks:,} chunks",
        )
        for record in records
    ]
    return Table(("PP rank", "TFLOP", "Moved", "Launches", "Host waits", "Holds for a save"), rows)


def _traffic_table(records: Sequence[RankRecord], groups: list[str]) -> Table:
    titles = [group.lower().removesuffix("_group").replace("_", " ") for group in groups]
    rows = []
    for record in records:
        sent = [_bytes(record.counts["bytes_sent"].get(group, 0)) for group in groups]
        rows.append((record.pipeline_rank, *sent))
    return Table(("PP rank", *titles), rows)
