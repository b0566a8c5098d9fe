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


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """Upcasts [seq, batch, heads, dim], and turns it into [batch, key heads, heads of a key head, seq, dim]."""
    return upcast(x).unflatten(2, (key_heads, -1)).permute(1, 2, 3, 0, 4)


def look_ahead(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Writes]:
    """Returns the output of `delta_rule` for these arguments, and the writes that `commit` can add to the state."""
    seq, _, key_heads, key_dim = q.shape
    dtype = v.dtype
    # Stacked along the sequence, the queries and the keys share one norm and each GEMM.
    q_and_k = _by_key_head(torch.cat([q, k]), key_heads)
    v = _by_key_head(v, key_heads)
    g = _by_key_head(g[..., None], key_heads)
    beta = _by_key_head(beta[..., None], key_heads)
    q_and_k = q_and_k * row_dot(q_and_k, q_and_k).add_(L2_EPS).rsqrt_()
    k = q_and_k[..., seq:, :]

    log_decay = g.cumsum(-2)
    from_start = log_decay.exp()
    q_read, k_read = (q_and_k @ state.unflatten(1, (key_heads, -1))).chunk(2, dim=-2)
    written = torch.addcmul(v, k_read, from_start, value=-1).mul_(beta)
    qk, kk = (q_and_k @ k.mT).chunk(2, dim=-2)
    if seq == 1:
        output = qk * written
    else:
        within = (log_decay - log_decay.mT).clamp_(max=0).exp_().tril_()
        mixing = (kk * within).mul_(beta)
        written = torch.linalg.solve_triangular(mixing, written, upper=False, unitriangular=True)
        del mixing
        output = (qk * within) @ written
    output.addcmul_(q_read, from_start).mul_(key_dim**-0.5)
    output = output.flatten(1, 2).permute(2, 0, 1, 3).to(dtype)
    return output, Writes(k, written, log_decay)


def commit(state: Tensor, writes: Writes, kept: Tensor) -> None:
    """Updates the state in place with the first few of the writes.

    Args:
        state: The state that `look_ahead` was given.
        writes: What `look_ahead` returned.
        kept: [batch], the number of tokens that each row keeps: at least one.
    """
    keys, values, log_decay = writes
    seq = log_decay.shape[-2]
    if seq == 1:
        final_log_decay = log_decay
        write_keys = keys.expand(*values.shape[:-1], -1)
    else:
        last_kept = (kept - 1).view(-1, 1, 1, 1, 1)
        final_log_decay = log_decay.gather(-2, last_kept.expand(*log_decay.shape[:3], 1, 1))
        is_kept = torch.arange(seq, device=kept.device)[:, None] <= last_kept
        to_end = (final_log_decay - log_decay).clamp_(max=0).exp_().mul_(is_kept)
        write_keys = keys * to_end
    state.mul_(final_log_decay.exp().flatten(1, 2))
    state.flatten(0, 1).baddbmm_(write_keys.flatten(0, 2).mT, values.flatten(0, 2))
