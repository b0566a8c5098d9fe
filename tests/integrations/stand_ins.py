"""What mcore-bridge needs on a CPU beyond tests.support: GDN kernels in plain torch, and "cuda" as a device name."""

import functools
from itertools import pairwise

import torch
import torch.nn.functional as F
import torch.utils._device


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


def _to_this_device(move):
    def renamed(value):
        names_gpu = isinstance(value, str) and value.startswith("cuda")
        return torch.cuda.current_device() if names_gpu else value

    @functools.wraps(move)
    def to(self, *args, **kwargs):
        return move(self, *map(renamed, args), **{name: renamed(value) for name, value in kwargs.items()})

    return to


def _with_normed_input(forward):
    """LoRA asks a fused norm and linear layer for the norm's output too."""

    def both(module, x, **options):
        output = forward(module, x, **options)
        if not module.return_layernorm_output:
            return output
        scale = module.layer_norm_weight + module.zero_centered_gamma
        return output, F.rms_norm(x, x.shape[-1:], scale, module.eps)

    return both


def stand_in_for_gpu():
    import transformer_engine.pytorch as te
    from mcore_bridge.model.modules import gated_delta_net
    from megatron.core.ssm.gated_delta_net import common, gdn

    te.LayerNormLinear.forward = _with_normed_input(te.LayerNormLinear.forward)
    common.HAVE_FLA, gdn.chunk_gated_delta_rule = True, _delta_rule
    # TorchScript can't compile the wrapped tensor factories, and ms-swift's dependencies ask it to on import.
    torch.jit._state.disable()
    gated_delta_net.causal_conv1d, gated_delta_net.chunk_gated_delta_rule = _causal_conv, _delta_rule
    gated_delta_net.l2norm = lambda x: x
    torch.Tensor.to, torch.nn.Module.to = _to_this_device(torch.Tensor.to), _to_this_device(torch.nn.Module.to)
    # `with torch.device("meta")` knows a factory by identity, so it must learn those behind our wrappers.
    factories = torch.utils._device._device_constructors()
    factories.update([getattr(factory, "unpatched", factory) for factory in factories])
