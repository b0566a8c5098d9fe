"""The delta rule for a few tokens that may yet be taken back. `delta_rule.py` gives the notation.

The state is read once and left as it is. What the tokens write is kept aside, and any first few of those writes can
then be added in one pass, so a rejected draft costs no copy of the state and no second run.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mcore_qwen35.kernels.delta_rule import L2_EPS
from mcore_qwen35.kernels.norm import row_dot, upcast


class Writes(NamedTuple):
    """Each is [batch, key heads, heads of a key head or 1, seq, dim]."""

    keys: Tensor
    values: Tensor
    log_decay: Tensor  # from the state to each token


def look_ahead(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Writes]:
    """Takes the arguments of `delta_rule`, with a state of [batch, value heads, key dim, value dim]."""
    seq, key_heads, dtype = len(q), q.shape[2], v.dtype
    both, v, g, beta = (
        upcast(x).unflatten(2, (key_heads, -1)).permute(1, 2, 3, 0, 4)
        for x in (torch.cat([q, k]), v, g[..., None], beta[..., None])
    )
    both = both * row_dot(both, both).add_(L2_EPS).rsqrt_()
    k, total = both[..., seq:, :], g.cumsum(-2)
    from_start = total.exp()
    q_read, k_read = (both @ state.unflatten(1, (key_heads, -1))).chunk(2, dim=-2)
    written = torch.addcmul(v, k_read, from_start, value=-1).mul_(beta)
    qk, kk = (both @ k.mT).chunk(2, dim=-2)
    if seq == 1:
        output = qk * written
    else:
        within = (total - total.mT).clamp_(max=0).exp_().tril_()
        written = torch.linalg.solve_triangular((kk * within).mul_(beta), written, upper=False, unitriangular=True)
        output = (qk * within) @ written
    output.addcmul_(q_read, from_start).mul_(k.shape[-1] ** -0.5)
    return output.flatten(1, 2).permute(2, 0, 1, 3).to(dtype), Writes(k, written, total)


def commit(state: Tensor, writes: Writes, kept: Tensor) -> None:
    """Moves each row's state past its first `kept` [batch] tokens, at least one."""
    keys, values, total = writes
    if total.shape[-2] == 1:
        end, writing = total, keys.expand(*values.shape[:-1], -1)
    else:
        last = (kept - 1).view(-1, 1, 1, 1, 1)
        end = total.gather(-2, last.expand(*total.shape[:3], 1, 1))
        is_kept = torch.arange(total.shape[-2], device=kept.device)[:, None] <= last
        writing = keys * (end - total).clamp_(max=0).exp_().mul_(is_kept)
    state.mul_(end.exp().flatten(1, 2)).flatten(0, 1).baddbmm_(writing.flatten(0, 2).mT, values.flatten(0, 2))
