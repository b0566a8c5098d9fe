"""The gated delta rule in chunks: GEMMs inside a chunk, and one state handed from chunk to chunk.

With S the state that enters a chunk, and `within`, `from_start` and `to_end` the decays of `_Decays`, and ' a
transpose:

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
    # An RMS norm gives a vector the length sqrt(key_dim), which the weights divide out.
    ones = upcast(q.new_ones(key_dim))
    eps = L2_EPS / key_dim
    q = rms_norm(upcast(q), ones / key_dim, eps)
    k = rms_norm(upcast(k), ones * key_dim**-0.5, eps)
    return q, k


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    documents: Documents | None = None,
    state: Tensor | None = None,
) -> Tensor:
    """Returns the rule's [seq, batch, value heads, value dim] output. Time and memory are linear in `seq`.

    Args:
        q: [seq, batch, key heads, key dim]. It is L2-normalised here.
        k: The same shape as `q`, and also normalised here.
        v: [seq, batch, value heads, value dim].
        g: [seq, batch, value heads], the log of each token's decay.
        beta: [seq, batch, value heads], the strength of each token's write.
        documents: The documents of a packed sequence. The state starts from zero in each.
        state: In decoding, the [batch, value heads, key dim, value dim] state to start from. It is updated in place to
            the state after the last token.
    """
    seq, batch, value_heads, value_dim = v.shape
    key_heads = q.shape[2]
    size = min(CHUNK, seq)
    padding = -seq % size
    q, k = _normalised(q, k)

    def chunked(x: Tensor) -> Tensor:
        """Turns [seq, batch, heads, dim] into [chunks, batch * key heads, heads of a key head, size, dim]."""
        _, _, heads, dim = x.shape
        if padding:
            x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, padding))
        x = upcast(x).reshape(-1, size, batch * key_heads, heads // key_heads, dim)
        return x.permute(0, 2, 3, 1, 4).contiguous()

    positions = None
    if documents and len(documents.lengths) > 1:
        positions = F.pad(documents.positions, (0, padding)).view(-1, 1, 1, size, 1)
    g = g[..., None]
    beta = beta[..., None]
    output = _DeltaRule.apply(chunked(q), chunked(k), chunked(v), chunked(g), chunked(beta), positions, state)
    unchunked = output.permute(0, 3, 1, 2, 4).reshape(-1, batch, value_heads, value_dim)
    return unchunked[:seq].to(v.dtype)


class _Decays(NamedTuple):
    """Each is zero across the start of a document."""

    within: Tensor  # [..., size, size]: from token j to token i, for j <= i
    from_start: Tensor  # [..., size, 1]: from the state that enters the chunk to token i
    to_end: Tensor  # [..., size, 1]: from token j to the state that leaves it

    @classmethod
    def of(cls, g: Tensor, positions: Tensor | None) -> "_Decays":
        log_decay = g.cumsum(-2)
        index = torch.arange(g.shape[-2], device=g.device)[:, None]
        distance = index - index.mT
        visible = distance >= 0
        if positions is not None:
            visible = visible & (distance <= positions)
        within = (log_decay - log_decay.mT).clamp_(_LOG_FLOOR, 0).exp_()
        within.mul_(visible.to(g.dtype))
        from_start = log_decay.clamp(min=_LOG_FLOOR).exp_()
        if positions is not None:
            from_start.mul_(positions > index)  # Only a document that began in an earlier chunk has a state.
        to_end = within[..., -1:, :].mT
        return cls(within, from_start, to_end)

    @property
    def whole_chunk(self) -> Tensor:
        """Returns the [..., 1, 1] decay from the state that enters the chunk to the state that leaves it."""
        return self.from_start[..., -1:, :]


def _by_chunk(x: Tensor) -> tuple[Tensor, ...]:
    """Returns a view of each chunk, with the one batch dimension that bmm takes."""
    return x.flatten(1, 2).unbind()


def _sum_heads(x: Tensor) -> Tensor:
    """Sums over the value heads that share a key head."""
    return x.sum(2, keepdim=True)


def _scan_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    qk: Tensor,
    inverse: Tensor,
    states: Tensor,
    decays: _Decays,
    d_out: Tensor,
) -> tuple[Tensor, Tensor]:
    """Goes back through the chunks, one at a time, and returns two gradients.

    They are that of the residual `beta * (V - from_start * K S)`, and that of the state which *leaves* each chunk.
    """
    within, from_start, to_end = decays
    d_residual = torch.empty_like(v)
    d_states = torch.empty_like(states)
    d_states[-1] = 0
    torch.matmul((q[1:] * from_start[1:]).mT, d_out[1:], out=d_states[:-1])

    read_keys = _by_chunk(k * (beta * from_start))
    write_keys = _by_chunk(k * to_end)
    d_written = _by_chunk((qk * within).mT @ d_out)
    inverses = _by_chunk(inverse)
    state_decays = _by_chunk(decays.whole_chunk)
    d_residuals = _by_chunk(d_residual)
    d_leaving = _by_chunk(d_states)
    for n in reversed(range(len(states))):
        d_written[n].baddbmm_(write_keys[n], d_leaving[n])
        torch.bmm(inverses[n].mT, d_written[n], out=d_residuals[n])
        if n > 0:
            d_leaving[n - 1].addcmul_(d_leaving[n], state_decays[n])
            d_leaving[n - 1].baddbmm_(read_keys[n].mT, d_residuals[n], alpha=-1)
    return d_residual, d_states


class _DeltaRule(torch.autograd.Function):
    """Takes and returns tensors that are already in chunks. `written` is the U of the formulas, and `states` is S."""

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
        decays = _Decays.of(g, positions)
        within, from_start, to_end = decays
        identity = torch.eye(q.shape[-2], dtype=q.dtype, device=q.device)
        mixing = ((k @ k.mT) * within).mul_(beta)  # A: the solver reads only what is below the diagonal
        inverse = torch.linalg.solve_triangular(mixing, identity, upper=False, unitriangular=True)
        written = torch.empty_like(v)
        states = v.new_empty(*v.shape[:3], k.shape[-1], v.shape[-1])
        states[0] = 0 if state is None else state.view_as(states[0])

        read_keys = _by_chunk(k * (beta * from_start))
        write_keys = _by_chunk(k * to_end)
        residuals = _by_chunk(v * beta)
        inverses = _by_chunk(inverse)
        state_decays = _by_chunk(decays.whole_chunk)
        writes = _by_chunk(written)
        entering = _by_chunk(states)
        # Only decoding needs the state that leaves the last chunk.
        leaving = entering[1:] if state is None else (*entering[1:], state.flatten(0, 1))
        for n in range(len(v)):
            residuals[n].baddbmm_(read_keys[n], entering[n], alpha=-1)
            torch.bmm(inverses[n], residuals[n], out=writes[n])
            if n < len(leaving):
                torch.mul(entering[n], state_decays[n], out=leaving[n])
                leaving[n].baddbmm_(write_keys[n].mT, writes[n])

        ctx.save_for_backward(q, k, v, g, beta, positions, inverse, written, states)
        output = ((q @ k.mT) * within) @ written
        return output.addcmul_(q @ states, from_start)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, positions, inverse, written, states = ctx.saved_tensors
        decays = _Decays.of(g, positions)
        within, from_start, to_end = decays
        d_out = d_out.contiguous()
        qk = q @ k.mT
        kk = k @ k.mT
        d_residual, d_states = _scan_backward(q, k, v, beta, qk, inverse, states, decays, d_out)

        # Through the GEMMs inside a chunk. `d_log_decay` is the gradient of g's cumulative sum.
        d_qk = (d_out @ written.mT).mul_(within)
        d_kk = (d_residual @ written.mT).mul_(within).tril_(-1)
        by_pair = d_kk * kk
        d_beta = row_dot(d_residual, v) - by_pair.sum(-1, keepdim=True)
        by_pair.mul_(-beta).addcmul_(d_qk, qk)  # now the gradient of log(within)
        by_pair.diagonal(dim1=-2, dim2=-1).zero_()
        d_log_decay = by_pair.sum(-1, keepdim=True) - by_pair.sum(-2, keepdim=True).mT
        d_qk = _sum_heads(d_qk)
        d_kk = _sum_heads(d_kk.mul_(-beta))
        d_q = d_qk @ k
        d_k = d_qk.mT @ q + (d_kk + d_kk.mT) @ k

        # Through the states, which q and k read and k writes.
        q_read = (d_out @ states.mT).mul_(from_start)
        k_read = (d_residual @ states.mT).mul_(from_start)
        k_write = (written @ d_states.mT).mul_(to_end)
        by_read = row_dot(k_read, k)
        by_write = row_dot(k_write, k)
        d_beta -= by_read
        d_log_decay += row_dot(q_read, q) - beta * by_read - by_write
        # The last token's decay is also in every `to_end`, and is the whole chunk's.
        by_all_writes = by_write.sum(-2, keepdim=True)
        by_kept_state = decays.whole_chunk * row_dot(states, d_states).sum(-2, keepdim=True)
        d_log_decay[..., -1:, :] += by_all_writes + by_kept_state
        d_q += _sum_heads(q_read)
        d_k += _sum_heads(k_write.addcmul_(k_read, beta, value=-1))

        d_v = d_residual.mul_(beta)
        d_g = d_log_decay.flip(-2).cumsum(-2).flip(-2)
        return d_q, d_k, d_v, d_g, d_beta, None, None
