"""Each kernel's mathematics, written as plainly as possible. Shapes are those of the kernels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.gdn_heads import GdnHeads, RuleInputs


def _l2_normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents | None = None) -> Tensor:
    q = _l2_normalised(q)
    k = _l2_normalised(k)
    heads_per_key = v.shape[2] // k.shape[2]
    q = q.repeat_interleave(heads_per_key, dim=2)
    k = k.repeat_interleave(heads_per_key, dim=2)
    state = v.new_zeros(*k.shape[1:], v.shape[-1])
    outputs = []
    for t in range(len(v)):
        if documents is not None and documents.positions[t] == 0:
            state = torch.zeros_like(state)
        state = state * g[t].exp()[..., None, None]
        error = v[t] - torch.einsum("bhk,bhkv->bhv", k[t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[t], beta[t][..., None] * error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[t], state) * q.shape[-1] ** -0.5)
    return torch.stack(outputs)


def causal_conv(x: Tensor, weight: Tensor, documents: Documents | None = None) -> Tensor:
    channels, width = weight.shape
    lengths = list(documents.lengths) if documents else len(x)
    outputs = []
    for document in x.permute(1, 2, 0).split(lengths, dim=-1):
        padded = F.pad(document, (width - 1, 0))
        outputs.append(F.conv1d(padded, weight[:, None], groups=channels))
    return F.silu(torch.cat(outputs, -1)).permute(2, 0, 1)


def gdn_inputs(
    projected: Tensor, weight: Tensor, a_log: Tensor, dt_bias: Tensor, heads: GdnHeads, positions: Tensor | None
) -> tuple[RuleInputs, Tensor]:
    """Returns the delta rule's inputs, with q and k normalised, and the output's gate.

    Args:
        projected: [lead + seq, batch, sum of `heads.sections`]. Its first `lead` tokens are only for the convolution.
        weight: [channels, 1, taps].
        positions: [seq], each token's position in its document. None is for one document, with no lead.
    """
    if positions is None:
        positions = torch.arange(len(projected), device=projected.device)
    lead = len(projected) - len(positions)
    convolved_widths = heads.sections[:3]
    qkv = projected[..., : sum(convolved_widths)]
    convolved = torch.zeros_like(qkv[lead:])
    for back, tap in enumerate(weight[:, 0].T.flip(0)):
        is_in_document = (positions >= back)[:, None, None]
        convolved = convolved + qkv.roll(back, 0)[lead:] * tap * is_in_document
    q, k, v = F.silu(convolved).split(convolved_widths, dim=-1)
    *_, gate, beta, alpha = projected[lead:].split(heads.sections, dim=-1)
    inputs = RuleInputs(
        q=_l2_normalised(q.unflatten(-1, (-1, heads.key_dim))),
        k=_l2_normalised(k.unflatten(-1, (-1, heads.key_dim))),
        v=v.unflatten(-1, (-1, heads.value_dim)),
        log_decay=-a_log.exp() * F.softplus(alpha + dt_bias),
        beta=beta.sigmoid(),
    )
    return inputs, gate


def attention_inputs(
    projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, angles: Tensor, amplitude: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the queries, gates, keys and values. The gates keep the axis of the KV heads.

    Args:
        projected: [seq, batch, KV heads, heads, dim]. A KV head has its queries, their gates, its key and its value.
        angles: [seq, 1 or batch, 1, rotary dim], with two equal halves.
        amplitude: YaRN's factor on the rotated channels.
    """

    def normed_and_rotated(x: Tensor, weight: Tensor) -> Tensor:
        rotary, plain = rms_norm(x.flatten(2, 3), 1 + weight, eps).tensor_split([angles.shape[-1]], dim=-1)
        first, second = rotary.chunk(2, dim=-1)
        rotated = rotary * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()
        return torch.cat([amplitude * rotated, plain], dim=-1)

    per_kv_head = projected.shape[3] // 2 - 1
    query, gate, key, value = projected.split([per_kv_head, per_kv_head, 1, 1], dim=3)
    return normed_and_rotated(query, q_weight), gate, normed_and_rotated(key, k_weight), value.flatten(2, 3)


def shared_gate(expert_output: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    return expert_output * (hidden @ weight.T).sigmoid()


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
    return normed if gate is None else normed * F.silu(gate)


def grouped_linear(x: Tensor, counts: Sequence[int], weights: Tensor) -> Tensor:
    return torch.cat([tokens @ weight.T for tokens, weight in zip(x.split(list(counts)), weights, strict=True)])


def scaled_swiglu(projected: Tensor, scales: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return F.silu(gate) * up * scales[:, None]


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    losses = F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    return (losses * scales).sum(), losses


def log_probs_and_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, temperatures: Tensor) -> Tensor:
    distribution = torch.distributions.Categorical(logits=hidden @ weight.T / temperatures[:, None])
    return torch.stack([distribution.log_prob(labels), distribution.entropy()])


def linear_kl(hidden: Tensor, weight: Tensor, teacher: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    log_q = (hidden @ weight.T).log_softmax(-1)
    log_p = (teacher @ weight.T).detach().log_softmax(-1)
    losses = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    return (losses * scales).sum(), losses


def linear_total_variation(
    hidden: Tensor, weight: Tensor, teacher: Tensor, scales: Tensor, present: Tensor
) -> tuple[Tensor, Tensor]:
    q = (hidden @ weight.T).softmax(-1)
    p = (teacher @ weight.T).detach().softmax(-1)
    distances = (q - p).abs().sum(-1).view_as(present) / 2
    accepted = (1 - distances).where(present, 1)
    rejected_by_now = 1 - accepted.cumprod(-1)
    losses = (rejected_by_now * present).flatten()
    return (losses * scales).sum(), losses


def draft_attention(
    query: Tensor, chain: Sequence[tuple[Tensor, Tensor]], documents: Documents | None = None
) -> Tensor:
    """A row sees its document's rows of the first step up to its own, and its own row of each later step."""
    row = torch.arange(len(query), device=query.device)
    start = row - documents.positions if documents else torch.zeros_like(row)
    is_earlier = (start[:, None] <= row) & (row <= row[:, None])
    is_own = row == row[:, None]
    is_seen = torch.cat([is_earlier] + [is_own for _ in chain[1:]], dim=1)
    heads_for_each = query.shape[2] // chain[0][0].shape[2]
    keys = torch.cat([key for key, _ in chain]).repeat_interleave(heads_for_each, dim=2)
    values = torch.cat([value for _, value in chain]).repeat_interleave(heads_for_each, dim=2)
    scores = torch.einsum("tbhd,sbhd->bhts", query, keys) * query.shape[-1] ** -0.5
    weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1)
    return torch.einsum("bhts,sbhd->tbhd", weights, values)
