"""mcore-bridge's GDN kernels in plain torch. Triton's interpreter would take too long for so many layouts."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def _documents(length, cu_seqlens):
    return [slice(*ends) for ends in pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist())]


def _causal_conv(x, weight, bias, activation, cu_seqlens):
    pieces = (F.pad(x[:, part].mT, (weight.shape[1] - 1, 0)) for part in _documents(x.shape[1], cu_seqlens))
    return F.silu(
        torch.cat([F.conv1d(piece, weight[:, None], bias, groups=len(weight)) for piece in pieces], -1)
    ).mT, None


def _delta_rule(q, k, v, g, beta, cu_seqlens, **_):
    from mcore_qwen35.kernels.reference import delta_rule

    # The reference normalises queries and keys itself, so `l2norm` below is the identity.
    pieces = (
        delta_rule(*(x[:, part].transpose(0, 1).float() for x in (q, k, v, g, beta)))
        for part in _documents(q.shape[1], cu_seqlens)
    )
    return torch.cat(list(pieces)).transpose(0, 1).to(v.dtype), None


def stand_in_for_gdn_kernels():
    from mcore_bridge.model.modules import gated_delta_net

    gated_delta_net.causal_conv1d, gated_delta_net.chunk_gated_delta_rule = _causal_conv, _delta_rule
    gated_delta_net.l2norm = lambda x: x
    from megatron.core.ssm.gated_delta_net import gdn

    gdn.chunk_gated_delta_rule = _delta_rule
