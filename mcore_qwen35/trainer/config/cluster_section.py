"""The keys under `cluster:`, and the figures of the devices that it can name."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, field_serializer

from mcore_qwen35.model.architecture.values import Ranks, Real, Section, key, problem_of

Figure = Annotated[Real, Field(ge=1e-6, le=1e9)]


class Device(Section):
    """Bandwidths are one way. Those that are left out are an H100's."""

    name: Annotated[str, Field(max_length=200)] = "custom"
    memory_gib: Figure
    tflops: Figure  # dense, in bf16
    efficiency: Annotated[Figure, Field(le=1)] = 0.65  # the share of `tflops` that GEMMs reach
    memory_gb_per_second: Figure = 3350
    link_gb_per_second: Figure = 450  # NVLink
    linked_ranks: Ranks = 8
    network_gb_per_second: Figure = 50  # for each rank
    launch_microseconds: Figure = 24  # the host's time for one kernel that Python launches


_BLACKWELL: dict[str, Any] = {"memory_gb_per_second": 8000, "link_gb_per_second": 900}
# NVIDIA's figures, but for the launches, which are fitted. Memory is as the driver reports it, rounded down.
DEVICES = {
    device.name: device
    for device in (
        Device(name="h100", memory_gib=79, tflops=989),
        Device(name="h200", memory_gib=140, tflops=989, memory_gb_per_second=4800),
        Device(name="b200", memory_gib=178, tflops=2250, **_BLACKWELL),
        Device(name="gb200", memory_gib=184, tflops=2500, linked_ranks=72, launch_microseconds=88, **_BLACKWELL),
    )
}


def _figures(value: Any) -> Device:
    """Reads a device's name, or a mapping of figures. Figures beside a known name replace that device's own."""
    if isinstance(value, dict):
        given = {key: figure for key, figure in value.items() if figure is not None}
        name = str(given.get("name", "custom"))
    else:
        given = {}
        name = str(value)
    known = DEVICES.get(name.strip().lower())
    if known:
        figures = known.model_dump() | given | {"name": known.name}
    elif isinstance(value, dict):
        figures = given | {"name": name}
    else:
        raise ValueError(f"it must be one of {', '.join(DEVICES)}, or figures such as {{memory_gib: 80, tflops: 312}}")
    try:
        return Device.model_validate(figures)
    except ValidationError as error:
        raise ValueError(_first_problem(error)) from None


def _first_problem(error: ValidationError) -> str:
    """An unknown key comes first, since it is often the misspelling of one that is missing."""
    unknown = [found for found in error.errors() if found["type"] in ("extra_forbidden", "invalid_key")]
    first = (unknown or error.errors())[0]
    figure = str(first["loc"][0])
    if figure not in Device.model_fields:
        return f"{figure} is none of {', '.join(Device.model_fields)}"
    if first["type"] == "missing":
        return f"{figure} is missing"
    return f"{figure} {problem_of(first).removeprefix('it ')}"


class ClusterSection(Section):
    world_size: Ranks | None = key(None, "Total ranks. Default: torchrun's, else the fewest that `parallel` needs.")
    device: Annotated[Device, BeforeValidator(_figures)] | None = key(
        None, "`h100`, `h200`, `b200`, `gb200` or [your own figures](planning.md#devices), for `plan` and `check`."
    )
    memory_limit_gib: Figure | None = key(
        None, "The memory that a rank's tensors may take in a planned layout. Default: 90% of the device's memory."
    )
    expert_imbalance: Annotated[Real, Field(ge=1)] = key(
        1.5, "The busiest EP rank's load over the mean, for [`plan` and rehearsals](planning.md#uneven-routing)."
    )
    distributed_timeout_minutes: Annotated[Real, Field(gt=0, le=2**31)] = key(
        30, "How long a rank waits for the others before the run fails."
    )
    heartbeat_timeout_seconds: Annotated[Real, Field(ge=1)] = key(
        60, "How long a rank may be stopped, or a node silent, before [the run fails and names it](failures.md)."
    )

    @field_serializer("device")
    def _as_written(self, device: Device | None) -> Any:
        if device is None:
            return None
        is_known = device == DEVICES.get(device.name)
        return device.name if is_known else device.model_dump()
