"""Measured costs: their file, and their use for a run that need not be the one measured."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError, field_serializer, field_validator

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.values import Positive, Real, Section, problem_of
from mcore_qwen35.planner.costs.estimates import Estimator, estimate
from mcore_qwen35.planner.costs.parts import Cost, Costs, Part, Rates, all_reduce_traffic, parts_of
from mcore_qwen35.planner.costs.workload import Workload
from mcore_qwen35.trainer.config.cluster_section import DEVICES, Device
from mcore_qwen35.trainer.config.sizes import Sizes
from mcore_qwen35.weights.sources.text_files import read_json_object

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
# Costs can be scaled to other values of these fields of `Workload`. If any other field differs, they are refused.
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
    """What `plan --save-costs` writes, and `train` leaves in costs.json."""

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
            is_in_range = all(0 <= value < 1e18 for value in cost)
            takes_no_time = part != "mtp_loss" and cost.forward < 1e-12  # `mtp_loss` runs in the backward pass
            if not is_in_range or takes_no_time:
                raise ValueError(f"{part} holds a figure that is negative or not finite, or takes no time")
        return parts

    @field_serializer("parts")
    def _by_name(self, parts: dict[Part, Cost]) -> dict[str, dict[str, float]]:
        return {part: cost._asdict() for part, cost in parts.items()}


def read_measurements(path: Path) -> Measurements:
    """Reads the file that `--costs` names."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"--costs: {path} is larger than the limit of 1 MiB, so `plan --profile` didn't write it.")
    values = read_json_object(path, "--costs")
    version = values.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"--costs: {path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade.")
    remedy = "Write it again with `plan --profile --save-costs`."
    try:
        measured = Measurements.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {problem_of(first)}"
        raise UserError(f"--costs: {path} is not a file of measured costs ({problem}). {remedy}") from None
    for part in parts_of(measured.work):
        if part not in measured.parts:
            raise UserError(f"--costs: {path} has no cost for {part}. {remedy}")
    return measured


def measured_costs(measured: Measurements, work: Workload, sizes: Sizes, device: Device | None) -> Costs:
    """Returns the costs of a workload from measurements, which may have been taken at other sizes.

    Args:
        device: Its estimates give what wasn't measured: other sizes, and the links among another number of ranks.
            Without one, other sizes are refused.
    """
    if work.backend == "auto":
        work = work.model_copy(update={"backend": measured.work.backend})
    differences = _differences(measured.work, work)
    for key in differences:
        if key not in _SCALABLE:
            raise UserError(f"{differences[key]} Measure them for this run.")

    parts = measured.parts
    source: Literal["measured", "scaled"] = "measured"
    if differences:
        if not device:
            first = next(iter(differences.values()))
            raise UserError(
                f"{first} Measure them for this run, or give cluster.device to scale them by its estimates."
            )
        parts = _scaled(measured, work.evenly_routed, device)
        source = "scaled"
    parts = _unevenly_routed(parts, work, device or DEVICES["h100"], measured.on_gpu)
    rates = _rates(measured, work, sizes, device)
    peak_tflops = device.tflops if device and measured.on_gpu else None
    return Costs(
        work, parts, rates, source, measured.device, measured.memory_bytes, measured.on_gpu, peak_tflops=peak_tflops
    )


def _differences(measured: Workload, wanted: Workload) -> dict[str, str]:
    """Returns a sentence for each field that differs, by its dotted name."""
    then = _flatten(measured.model_dump(mode="json"))
    now = _flatten(wanted.model_dump(mode="json"))
    return {
        key: f"The costs were measured with {key} {then.get(key)}, and this run has {now.get(key)}."
        for key in then | now
        if then.get(key) != now.get(key)
    }


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _rates(measured: Measurements, work: Workload, sizes: Sizes, device: Device | None) -> Rates:
    if device and measured.ranks != sizes.world:
        return estimate(work, sizes, device).rates._replace(update=measured.update)
    links = measured.links
    if not links:
        return Rates(0, 0, 0, 0, measured.update)
    return Rates(
        send=links.send,
        replicas=links.all_reduce * all_reduce_traffic(2),
        gradients=links.all_reduce * all_reduce_traffic(sizes.dp * sizes.cp),
        expert_gradients=links.all_reduce * all_reduce_traffic(sizes.expert_dp),
        update=measured.update,
    )


def _scaled(measured: Measurements, work: Workload, device: Device) -> dict[Part, Cost]:
    free_links = device.model_copy(update={"link_gb_per_second": 1e30, "network_gb_per_second": 1e30})
    as_measured = Estimator(measured.work.evenly_routed, device, measured.on_gpu)
    without_collectives = Estimator(work, free_links, measured.on_gpu)
    with_collectives = Estimator(work, device, measured.on_gpu)
    parts = {}
    for part in parts_of(work):
        estimates = (as_measured.part(part), without_collectives.part(part), with_collectives.part(part))
        parts[part] = Cost(*map(_scale_figure, measured.parts[part], *estimates))
    return parts


def _unevenly_routed(parts: dict[Part, Cost], work: Workload, device: Device, on_gpu: bool) -> dict[Part, Cost]:
    """Adds what the estimates give the busiest EP rank beyond an even load: a share of the time, and so many bytes."""
    parts = dict(parts)
    with_experts: list[Part] = ["mlp", "mtp"] if work.mtp_steps else ["mlp"]
    for part in with_experts if work.imbalance > 1 else ():
        cost = parts[part]
        even = Estimator(work.evenly_routed, device, on_gpu).part(part)
        uneven = Estimator(work, device, on_gpu).part(part)
        parts[part] = Cost(
            forward=cost.forward * uneven.forward / even.forward,
            backward=cost.backward * uneven.backward / even.backward if even.backward else cost.backward,
            kept=cost.kept + uneven.kept - even.kept,
            workspace=cost.workspace + uneven.workspace - even.workspace,
        )
    return parts


def _scale_figure(measured: float, estimate_of_measured: float, local_estimate: float, whole_estimate: float) -> float:
    """Work on the rank itself keeps its measured ratio to the estimate. Collectives are only estimated."""
    if not estimate_of_measured:
        return measured + whole_estimate
    collectives = whole_estimate - local_estimate
    return measured * local_estimate / estimate_of_measured + collectives
