"""Measured costs: their file, and their use for a run that need not be the one measured."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError, field_serializer, field_validator

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.values import Positive, Real, Section, problem_of
from mcore_qwen35.planner.costs.estimates import Estimator, estimate
from mcore_qwen35.planner.costs.parts import Cost, Costs, Part, Rates, all_reduce_traffic, parts_of
from mcore_qwen35.planner.costs.workload import Rows, Workload
from mcore_qwen35.trainer.config.cluster_section import Device
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.weights.sources.text_files import read_json_object

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
# Costs can be scaled across these. Across any other difference they say nothing.
_SCALABLE = (
    "seq_length",
    "micro_batch",
    "tp",
    "cp",
    "ep",
    "etp",
    "sequence_parallel",
    "fp32_gradients",
    "rows.supervised",
    "rows.document_length",
    "model.experts.num_experts",
)


class Links(Section):
    """Seconds for each byte, between two pipeline ranks."""

    send: Real
    all_reduce: Real


class Measurements(Section):
    format_version: int = FORMAT_VERSION
    device: str
    on_gpu: bool
    memory_bytes: Positive  # for each rank
    ranks: Positive  # that measured at once
    work: Workload
    parts: dict[Part, Cost]
    update: Real  # seconds for each parameter
    links: Links | None

    @field_validator("parts")
    @classmethod
    def _in_range(cls, parts: dict[Part, Cost]) -> dict[Part, Cost]:
        for part, cost in parts.items():
            if not all(0 <= value < 1e18 for value in cost) or (part != "mtp_loss" and cost.forward < 1e-12):
                raise ValueError(f"{part} holds a figure that is negative or not finite, or takes no time")
        return parts

    @field_serializer("parts")
    def _by_name(self, parts: dict[Part, Cost]) -> dict[str, dict[str, float]]:
        return {part: cost._asdict() for part, cost in parts.items()}


def read_measurements(path: Path) -> Measurements:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"--costs: {path} is larger than the limit of 1 MiB, so `plan --profile` didn't write it.")
    values, again = read_json_object(path, "--costs"), "Write it again with `plan --profile --save-costs`."
    if isinstance(version := values.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"--costs: {path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade.")
    try:
        measured = Measurements.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {problem_of(first)}"
        raise UserError(f"--costs: {path} is not a file of measured costs ({problem}). {again}") from None
    if absent := [part for part in parts_of(measured.work) if part not in measured.parts]:
        raise UserError(f"--costs: {path} has no cost for {absent[0]}. {again}")
    return measured


def measured_costs(measured: Measurements, run: Run, rows: Rows, device: Device | None) -> Costs:
    """`device` gives what wasn't measured: other sizes, and the links of another number of ranks."""
    work = Workload.of(run, rows)
    work = work.model_copy(update={"backend": measured.work.backend}) if work.backend == "auto" else work
    then, now = (_flat(each.model_dump(mode="json")) for each in (measured.work, work))
    differences = [key for key in then | now if then.get(key) != now.get(key)]
    for key in sorted(differences, key=lambda key: key in _SCALABLE):
        if key not in _SCALABLE or not device:
            scaling = ", or give cluster.device to scale them by its estimates" * (key in _SCALABLE)
            raise UserError(
                f"The costs were measured with {key} {then.get(key)}, and this run has {now.get(key)}. "
                f"Measure them for this run{scaling}."
            )
    parts = _scaled(measured, work, device) if differences and device else measured.parts
    rates, sizes = Rates(0, 0, 0, 0, measured.update), run.sizes
    if device and not has_own_links(measured, run):
        rates = estimate(work, sizes, device).rates._replace(update=measured.update)
    elif links := measured.links:
        reduced = (links.all_reduce * all_reduce_traffic(ranks) for ranks in (2, sizes.dp * sizes.cp, sizes.expert_dp))
        rates = Rates(links.send, *reduced, measured.update)  # type: ignore[call-arg]
    source = "scaled" if differences else "measured"
    return Costs(work, parts, rates, source, measured.device, measured.memory_bytes, measured.on_gpu)  # type: ignore[arg-type]


def has_own_links(measured: Measurements, run: Run) -> bool:
    return measured.ranks == run.sizes.world


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _scaled(measured: Measurements, work: Workload, device: Device) -> dict[Part, Cost]:
    """Work on the rank itself keeps its measured ratio to the estimate. Exchanges with other ranks are estimated."""
    free_links = device.model_copy(update={"link_gb_per_second": 1e30, "network_gb_per_second": 1e30})
    estimators = [
        Estimator(*pair, measured.on_gpu) for pair in ((measured.work, device), (work, free_links), (work, device))
    ]
    return {
        part: Cost(
            *(
                found * alone / then + (now - alone) if then else found + now
                for found, then, alone, now in zip(
                    measured.parts[part], *(each.part(part) for each in estimators), strict=True
                )
            )
        )
        for part in parts_of(work)
    }
