"""The engine's settings: verl's own for Megatron, and two more."""

from dataclasses import dataclass

from verl.workers.config import McoreEngineConfig

from mcore_qwen35.errors import UserError
from mcore_qwen35.integrations.verl import STRATEGY
from mcore_qwen35.integrations.verl import engine as _registers_the_engine  # noqa: F401


@dataclass
class EngineSettings(McoreEngineConfig):
    """
    Args:
        pipeline_model_parallel_layout: Megatron's string form. A model without the MTP head passes over its `m`.
        mtp_trains_policy: Lets the head's loss reach the policy. By default it trains only the head.
    """

    strategy: str = STRATEGY
    pipeline_model_parallel_layout: str | None = None
    mtp_trains_policy: bool = False

    def __post_init__(self) -> None:
        """verl's own checks would refuse any other strategy than its own, and fp32."""
        if self.dtype not in ("bfloat16", "float32"):
            raise UserError(f"The engine's dtype is {self.dtype}; it must be bfloat16 or float32.")
        if self.tensor_model_parallel_size == 1:
            self.sequence_parallel = False
