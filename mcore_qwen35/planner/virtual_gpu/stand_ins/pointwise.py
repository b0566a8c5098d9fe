"""RMSNorm, rotary embeddings and SwiGLU. Like the kernels, they compute in fp32 and round once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, require, require_contiguous, torch_dtype
from mcore_qwen35.planner.virtual_gpu.stand_ins.fp8 import quantize


def _quantized(values: Tensor, quantizer: Any) -> Any:
    return values if quantizer is None else quantize(values, quantizer)


def _norm_scale(weight: Tensor, zero_centered_gamma: bool) -> Tensor:
    offset = 1 if zero_centered_gamma else 0
    return weight.float() + offset


def rmsnorm_fwd(
    input: Tensor,
    weight: Tensor,
    eps: float,
    ln_out: Tensor | None,
    quantizer: Any,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> list[Any]:
    refuse(ln_out=ln_out is not None)
    require_contiguous(input, weight)
    require(weight.shape == input.shape[-1:] and weight.dtype == input.dtype, "RMSNorm's weight doesn't fit its input")
    rsigma = (input.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    output = input.float() * rsigma * _norm_scale(weight, zero_centered_gamma)
    return [_quantized(output.to(torch_dtype(otype)), quantizer), None, rsigma.flatten()]


def rmsnorm_bwd(
    dz: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    require(dz.shape == x.shape, "RMSNorm's gradient has another shape than its input")
    d_output = dz.float().flatten(0, -2)
    rsigma = rsigma.reshape(-1, 1)
    normed = x.float().flatten(0, -2) * rsigma
    d_normed = d_output * _norm_scale(gamma, zero_centered_gamma)
    dx = (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * rsigma
    d_gamma = (d_output * normed).sum(0)
    return [dx.to(x.dtype).view(x.shape), d_gamma.to(gamma.dtype)]


def rmsnorm_bwd_add(
    dz: Tensor, x: Tensor, add: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> list[Tensor]:
    require(add.shape == x.shape, "The residual's gradient has another shape than RMSNorm's input")
    dx, d_gamma = rmsnorm_bwd(dz, x.float(), rsigma, gamma, sm_margin, zero_centered_gamma)
    return [(dx + add).to(x.dtype), d_gamma]


def _rope(transposed: bool) -> Callable[..., Tensor]:
    """The backward pass applies the transpose of the forward pass's rotation."""

    def rotate(
        input: Tensor,
        freqs: Tensor,
        start_positions: Tensor | None,
        qkv_format: Any,
        interleaved: bool,
        cu_seqlens: Tensor | None,
        cp_size: int,
        cp_rank: int,
    ) -> Tensor:
        refuse(start_positions=start_positions, interleaved=interleaved, cp_size=cp_size > 1)
        require(freqs.dim() == 4 and freqs.shape[1:3] == (1, 1), "Fused RoPE takes angles of [seq, 1, 1, dim]")
        require(freqs.dtype == torch.float32, "Fused RoPE takes angles in fp32")
        require_contiguous(freqs)
        if qkv_format.name == "NVTE_THD":
            require(input.dim() == 3 and cu_seqlens is not None, "Packed RoPE takes [tokens, heads, dim] and bounds")
            assert cu_seqlens is not None
            angles = torch.cat([freqs[:length, 0] for length in cu_seqlens.diff().tolist()])
        else:
            axis = {"NVTE_SBHD": 0, "NVTE_BSHD": 1}[qkv_format.name]
            require(input.dim() == 4 and input.shape[axis] <= len(freqs), "Fused RoPE has too few angles")
            angles = freqs[: input.shape[axis]].transpose(0, axis)
        rotary_dim = freqs.shape[-1]
        x = input[..., :rotary_dim].float()
        unrotated = input[..., rotary_dim:]
        if transposed:
            first, second = (x * angles.sin()).chunk(2, dim=-1)
            sine_term = torch.cat([second, -first], -1)
        else:
            first, second = x.chunk(2, dim=-1)
            sine_term = torch.cat([-second, first], -1) * angles.sin()
        rotated = (x * angles.cos() + sine_term).to(input.dtype)
        return torch.cat([rotated, unrotated], dim=-1).contiguous()

    return rotate


fused_rope_forward = _rope(transposed=False)
fused_rope_backward = _rope(transposed=True)


def swiglu(input: Tensor, quantizer: Any) -> Any:
    """The first half of the last dimension is the gate."""
    gate, up = input.float().chunk(2, dim=-1)
    return _quantized((F.silu(gate) * up).to(input.dtype), quantizer)


def dswiglu(grad: Tensor, fwd_input: Tensor, quantizer: Any) -> Any:
    gate, up = fwd_input.float().chunk(2, dim=-1)
    d_gate = torch.ops.aten.silu_backward(grad.float() * up, gate)
    d_up = grad.float() * F.silu(gate)
    d_input = torch.cat([d_gate, d_up], dim=-1).to(fwd_input.dtype)
    return _quantized(d_input, quantizer)
