"""mcore-bridge's GDN kernels in plain torch. Triton's interpreter would take too long for so many layouts."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from mcore_qwen35.planner.virtual_gpu.device_tensors import inside_the_device, is_on_device, put_on_device


def _documents(length, cu_seqlens):
    return [slice(*ends) for ends in pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist())]


class _OneLaunch(torch.autograd.Function):
    """Runs a function and its gradient inside the virtual GPU, which would otherwise check each token's operators."""

    @staticmethod
    def forward(ctx, function, *tensors):
        with inside_the_device(), torch.enable_grad():
            assert all(map(is_on_device, tensors))
            ctx.leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            ctx.output = function(*ctx.leaves)
            put_on_device([output := ctx.output.detach().clone()])
        return output

    @staticmethod
    def backward(ctx, grad):
        with inside_the_device():
            put_on_device(gradients := torch.autograd.grad(ctx.output, ctx.leaves, grad))
        return None, *gradients


def _causal_conv(x, weight, bias, activation, cu_seqlens):
    pieces = (F.pad(x[:, part].mT, (weight.shape[1] - 1, 0)) for part in _documents(x.shape[1], cu_seqlens))
    return F.silu(
        torch.cat([F.conv1d(piece, weight[:, None], bias, groups=len(weight)) for piece in pieces], -1)
    ).mT, None


def _delta_rule(q, k, v, g, beta, cu_seqlens, **_):
    from mcore_qwen35.kernels.reference import delta_rule

    # The reference normalises queries and keys itself, so `l2norm` below is the identity.
    def by_document(*tensors):
        pieces = [delta_rule(*(x[:, part].transpose(0, 1).float() for x in tensors)) for part in documents]
        return torch.cat(pieces).transpose(0, 1).to(v.dtype)

    documents = _documents(q.shape[1], cu_seqlens)
    return _OneLaunch.apply(by_document, q, k, v, g, beta), None


def stand_in_for_gdn_kernels():
    from mcore_bridge.model.modules import gated_delta_net

    gated_delta_net.causal_conv1d, gated_delta_net.chunk_gated_delta_rule = _causal_conv, _delta_rule
    gated_delta_net.l2norm = lambda x: x
    from megatron.core.ssm.gated_delta_net import gdn

    gdn.chunk_gated_delta_rule = _delta_rule
