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
    efficiency: Annotated[Figure, Field(le=1)] = 0.65  # the share of `tflops` that matrix products reach
    memory_gb_per_second: Figure = 3350
    link_gb_per_second: Figure = 450  # NVLink
    linked_ranks: Ranks = 8
    network_gb_per_second: Figure = 50  # for each rank


_BLACKWELL: dict[str, Any] = {"memory_gb_per_second": 8000, "link_gb_per_second": 900}
# NVIDIA's figures. Memory is as the driver reports it, rounded down.
DEVICES = {
    device.name: device
    for device in (
        Device(name="h100", memory_gib=79, tflops=989),
        Device(name="h200", memory_gib=140, tflops=989, memory_gb_per_second=4800),
        Device(name="b200", memory_gib=178, tflops=2250, **_BLACKWELL),
        Device(name="gb200", memory_gib=184, tflops=2500, linked_ranks=72, **_BLACKWELL),
    )
}


def _figures(value: Any) -> Device:
    """A known name brings its figures, which those beside it replace."""
    given = {key: held for key, held in value.items() if held is not None} if isinstance(value, dict) else None
    name = str(value if given is None else given.get("name", "custom"))
    known = DEVICES.get(name.strip().lower())
    if given is None and not known:
        raise ValueError(f"it must be one of {', '.join(DEVICES)}, or figures such as {{memory_gib: 80, tflops: 312}}")
    try:
        return Device.model_validate(
            (known.model_dump() if known else {}) | (given or {}) | {"name": known.name if known else name}
        )
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["type"] not in ("extra_forbidden", "invalid_key"))
        figure = str(first["loc"][0])
        if figure not in Device.model_fields:
            raise ValueError(f"{figure} is none of {', '.join(Device.model_fields)}") from None
        problem = problem_of(first).removeprefix("it ")
        raise ValueError(f"{figure} {'is missing' if first['type'] == 'missing' else problem}") from None


class ClusterSection(Section):
    world_size: Ranks | None = key(None, "Ranks in all. Default: torchrun's, else the fewest that `parallel` needs.")
    device: Annotated[Device, BeforeValidator(_figures)] | None = key(
        None, "`h100`, `h200`, `b200`, `gb200` or [your own figures](planning.md#devices), for `plan` and `check`."
    )
    memory_limit_gib: Figure | None = key(
        None, "What a rank's tensors may take in a planned layout. Default: 90% of the device's memory."
    )
    distributed_timeout_minutes: Annotated[Real, Field(gt=0, le=2**31)] = key(
        30, "How long a rank waits for the others before the run fails."
    )
    heartbeat_timeout_seconds: Annotated[Real, Field(ge=1)] = key(
        60, "How long a rank may be stopped, or a node silent, before [the run fails and names it](failures.md)."
    )

    @field_serializer("device")
    def _as_written(self, device: Device | None) -> Any:
        return device and (device.name if device == DEVICES.get(device.name) else device.model_dump())
