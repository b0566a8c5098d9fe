"""Notices weights that were loaded after the optimizer took its fp32 copies. Its next step would undo the load."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mcore_qwen35.errors import UserError


def mark_stale(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """Puts a NaN in each master copy, which reloading it overwrites. Returns the marked elements."""
    masters = [getattr(parameter, "main_param", None) for parameter in parameters]
    marks = [master.detach().view(-1)[:1] for master in masters if master is not None]
    for mark in marks:
        mark.fill_(torch.nan)
    return marks


def require_reloaded(marks: list[Tensor]) -> None:
    """Raises before a training pass if any NaN from `mark_stale` is still there. Otherwise it empties `marks`."""
    if not torch.is_grad_enabled():
        return
    if torch.cat(marks).isnan().any():
        raise UserError(
            "load_weights was called after the optimizer was made, whose next step would put the old weights back. "
            "Call optimizer.reload_model_params() after load_weights."
        )
    marks.clear()
