"""The gated delta rule in chunks: matrix products inside a chunk, and one state handed from chunk to chunk.

With S the state that enters a chunk, and `within`, `from_start` and `to_end` the decays of `_Decays`:

    A  = strictly_lower(beta * (K K') * within)
    U  = (I + A)^-1 (beta * (V - from_start * K S))      what each token writes
    O  = from_start * Q S + ((Q K') * within) U
    S' = from_start[-1] * S + (to_end * K)' U
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.norm import rms_norm, row_dot, upcast

CHUNK = 64
L2_EPS = 1e-6
# A decay below exp(-60) can't change an fp32 sum, and exp is slow where it underflows.
_LOG_FLOOR = -60.0


def _normalised(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Normalises to unit length, and then scales the queries as attention does."""
    key_dim = q.shape[-1]
    unit, eps = upcast(q.new_ones(key_dim)), L2_EPS / key_dim
    return rms_norm(upcast(q), unit / key_dim, eps), rms_norm(upcast(k), unit * key_dim**-0.5, eps)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    documents: Documents | None = None,
    state: Tensor | None = None,
) -> Tensor:
    """Time and memory are linear in the sequence length.

    q, k: [seq, batch, key heads, key dim], L2-normalised here. v: [seq, batch, value heads, value dim].
    g (log decay), beta: [seq, batch, value heads]. The state starts from zero in each document; or, in decoding, from
    `state`, [batch, value heads, key dim, value dim], which is then moved past the last token.
    """
    seq, batch, heads, _ = v.shape
    size = min(CHUNK, seq)
    q, k = _normalised(q, k)

    def chunked(x: Tensor) -> Tensor:
        """Turns [seq, batch, heads, dim] into [chunks, batch * key heads, heads of a key head, size, dim]."""
        x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, -seq % size)) if seq % size else x
        return (
            upcast(x).reshape(-1, size, batch * q.shape[2], x.shape[2] // q.shape[2], x.shape[3]).permute(0, 2, 3, 1, 4)
        )

    positions = None
    if documents and len(documents.lengths) > 1:
        positions = F.pad(documents.positions, (0, -seq % size)).view(-1, 1, 1, size, 1)
    inputs = (chunked(x).contiguous() for x in (q, k, v, g[..., None], beta[..., None]))
    output = _DeltaRule.apply(*inputs, positions, state)
    return output.permute(0, 3, 1, 2, 4).reshape(-1, batch, heads, v.shape[-1])[:seq].to(v.dtype)


class _Decays(NamedTuple):
    """Each is zero across the start of a document."""

    within: Tensor  # [..., size, size]: from token j to token i, for j <= i
    from_start: Tensor  # [..., size, 1]: from the state that enters the chunk to token i
    to_end: Tensor  # [..., size, 1]: from token j to the state that leaves it

    @classmethod
    def of(cls, g: Tensor, positions: Tensor | None) -> "_Decays":
        total = g.cumsum(-2)
        index = torch.arange(g.shape[-2], device=g.device)[:, None]
        distance = index - index.mT
        visible = distance >= 0 if positions is None else (distance >= 0) & (distance <= positions)
        within = (total - total.mT).clamp_(_LOG_FLOOR, 0).exp_().mul_(visible.to(g.dtype))
        from_start = total.clamp(min=_LOG_FLOOR).exp_()
        if positions is not None:
            from_start.mul_(positions > index)
        return cls(within, from_start, within[..., -1:, :].mT)


def _heads(x: Tensor) -> Tensor:
    """Makes one batch dimension for each chunk's bmm."""
    return x.flatten(1, 2)


def _sum_heads(x: Tensor) -> Tensor:
    return x.sum(2, keepdim=True)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        positions: Tensor | None,
        state: Tensor | None,
    ) -> Tensor:
        within, from_start, to_end = _Decays.of(g, positions)
        identity = torch.eye(q.shape[-2], dtype=q.dtype, device=q.device)
        mixing = ((k @ k.mT) * within).mul_(beta)  # the solver reads only what is below the diagonal
        inverse = torch.linalg.solve_triangular(mixing, identity, upper=False, unitriangular=True)
        written, states = torch.empty_like(v), v.new_empty(*v.shape[:3], k.shape[-1], v.shape[-1])
        states[0] = 0 if state is None else state.view_as(states[0])
        parts = (k * (beta * from_start), k * to_end, v * beta, inverse, from_start[..., -1:, :], written, states)
        reading, writing, values, inverses, kept, u, s = (_heads(x).unbind() for x in parts)
        leaving = s[1:] if state is None else (*s[1:], state.flatten(0, 1))
        for n in range(len(v)):
            torch.bmm(inverses[n], values[n].baddbmm_(reading[n], s[n], alpha=-1), out=u[n])
            if n < len(leaving):
                torch.mul(s[n], kept[n], out=leaving[n]).baddbmm_(writing[n].mT, u[n])
        ctx.save_for_backward(q, k, v, g, beta, positions, inverse, written, states)
        return (((q @ k.mT) * within) @ written).addcmul_(q @ states, from_start)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, positions, inverse, written, states = ctx.saved_tensors
        within, from_start, to_end = _Decays.of(g, positions)
        d_out, qk, kk, kept_all = d_out.contiguous(), q @ k.mT, k @ k.mT, from_start[..., -1:, :]

        # Back through the chunks. d_states[n] ends as the gradient of the state that *leaves* chunk n.
        d_residual, d_states = torch.empty_like(v), torch.empty_like(states)
        d_states[-1] = 0
        torch.matmul((q[1:] * from_start[1:]).mT, d_out[1:], out=d_states[:-1])
        parts = (k * (beta * from_start), k * to_end, (qk * within).mT @ d_out, inverse, kept_all, d_residual, d_states)
        reading, writing, d_u, inverses, kept, d_r, d_s = (_heads(x).unbind() for x in parts)
        for n in reversed(range(len(v))):
            torch.bmm(inverses[n].mT, d_u[n].baddbmm_(writing[n], d_s[n]), out=d_r[n])
            if n:
                d_s[n - 1].addcmul_(d_s[n], kept[n]).baddbmm_(reading[n].mT, d_r[n], alpha=-1)
        del parts, reading, writing, d_u

        # Through the products inside a chunk.
        d_qk = (d_out @ written.mT).mul_(within)
        d_kk = (d_residual @ written.mT).mul_(within).tril_(-1)
        by_pair = d_kk * kk
        d_beta = row_dot(d_residual, v) - by_pair.sum(-1, keepdim=True)
        by_pair.mul_(-beta).addcmul_(d_qk, qk).diagonal(dim1=-2, dim2=-1).zero_()
        d_total = by_pair.sum(-1, keepdim=True) - by_pair.sum(-2, keepdim=True).mT
        d_qk, d_kk = _sum_heads(d_qk), _sum_heads(d_kk.mul_(-beta))
        d_q, d_k = d_qk @ k, d_qk.mT @ q + (d_kk + d_kk.mT) @ k

        # Through the states, which q and k read and k writes.
        q_read = (d_out @ states.mT).mul_(from_start)
        k_read = (d_residual @ states.mT).mul_(from_start)
        k_write = (written @ d_states.mT).mul_(to_end)
        by_read, by_write = row_dot(k_read, k), row_dot(k_write, k)
        d_beta -= by_read
        d_total += row_dot(q_read, q) - beta * by_read - by_write
        d_total[..., -1:, :] += by_write.sum(-2, keepdim=True) + kept_all * row_dot(states, d_states).sum(
            -2, keepdim=True
        )
        d_q += _sum_heads(q_read)
        d_k += _sum_heads(k_write.addcmul_(k_read, beta, value=-1))
        return d_q, d_k, d_residual.mul_(beta), d_total.flip(-2).cumsum(-2).flip(-2), d_beta, None, None
