"""The weights that `fp8_param` keeps in 8 bits."""

from typing import Any

from megatron.core.fp8_utils import is_float8tensor
from torch import Tensor

is_quantised = is_float8tensor


def set_quantised(parameter: Any, values: Tensor) -> None:
    """Rounds `values` into the parameter, and leaves them where Megatron's optimizer looks for its master weights.

    Transformer Engine has left the weight's first contents there, which here are uninitialised memory.
    """
    parameter.detach().copy_(values)
    if hasattr(parameter, "get_high_precision_init_val"):
        parameter._high_precision_init_val = values.cpu()
