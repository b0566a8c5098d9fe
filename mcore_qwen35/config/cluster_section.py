"""The keys under `cluster:`."""

from typing import Annotated, Literal

from mcore_qwen35.config.values import Positive, Ranks, Section, key, one_of

Device = Literal["h100", "h200", "b200", "gb200"]


class ClusterSection(Section):
    world_size: Ranks | None = key(None, "Ranks in all. Default: torchrun's, else the fewest that `parallel` needs.")
    device: Annotated[Device, one_of(Device)] | None = key(
        None, "`h100`, `h200`, `b200` or `gb200`: the GPU whose memory `check` compares with."
    )
    distributed_timeout_minutes: Positive = key(30, "How long a rank waits for the others before the run fails.")
