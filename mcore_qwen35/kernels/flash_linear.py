"""flash-linear-attention's GPU kernels, behind the signatures of ours."""

from torch import Tensor

from mcore_qwen35.kernels.documents import Documents


def _bounds(documents: Documents | None) -> Tensor | None:
    return None if documents is None else documents.bounds


def _batch_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents | None = None) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, _ = chunk_gated_delta_rule(
        q=_batch_first(q),
        k=_batch_first(k),
        v=_batch_first(v),
        g=_batch_first(g),
        beta=_batch_first(beta),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=_bounds(documents),
    )
    return output.transpose(0, 1)


def causal_conv(x: Tensor, weight: Tensor, documents: Documents | None = None) -> Tensor:
    from fla.modules.convolution import causal_conv1d

    output, _ = causal_conv1d(x=_batch_first(x), weight=weight, activation="silu", cu_seqlens=_bounds(documents))
    return output.transpose(0, 1)


def gated_rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor) -> Tensor:
    from fla.modules.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x=x, g=gate, weight=weight, bias=None, activation="swish", eps=eps)
