"""cuDNN's fused attention as an H100 has it, and the kernels of Transformer Engine's unfused attention."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
import transformer_engine_torch as tex
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.device_tensors import DEVICE
from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, require, require_contiguous

_MASKED = -10000.0


def get_fused_attn_backend(fused_attn_params: Any) -> tuple[Any, str]:
    """Applies only cuDNN's rules on dtypes and head sizes, since those are the ones that a run's config can break."""
    backends = tex.NVTE_Fused_Attn_Backend
    dtype_name = fused_attn_params.qkv_dtype.name
    refuse(fp8_attention="Float8" in dtype_name)
    if dtype_name not in ("kBFloat16", "kFloat16"):
        return backends.NVTE_No_Backend, "only 16-bit and 8-bit floats are supported"
    head_dims = (fused_attn_params.head_dim_qk, fused_attn_params.head_dim_v)
    if any(size % 8 or size > 256 for size in head_dims):
        return backends.NVTE_No_Backend, "head sizes must be multiples of 8, and at most 256"
    return backends.NVTE_F16_arbitrary_seqlen, ""


def _check_options(layout: Any, formats: tuple[Any, ...], bias: Any, softmax: Any, window: list[int]) -> None:
    refuse(
        qkv_layout=layout.name not in ("NVTE_SBHD_SBHD_SBHD", "NVTE_THD_THD_THD"),
        o_format=any(not layout.name.startswith(given.name) for given in formats),
        bias_type=bias.name != "NVTE_NO_BIAS",
        softmax_type=softmax.name != "NVTE_VANILLA_SOFTMAX",
        window_size=tuple(window) != (-1, 0),
    )


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Any, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """Takes [seq, batch, heads, dim], or packed [tokens, heads, dim]. Tokens past the last document give zeros."""
    causal_mask = "NVTE_PADDING_CAUSAL_MASK" if q.dim() == 3 else "NVTE_CAUSAL_MASK"
    refuse(attn_mask_type=mask.name != causal_mask)
    require(cu_seqlens.dtype == torch.int32, "Fused attention reads cu_seqlens as int32")
    require(cu_seqlens.diff().max() <= max_seqlen, "A sequence is longer than max_seqlen")

    def causal(*qkv: Tensor) -> Tensor:
        query, key, value = (x.float().permute(1, 2, 0, 3) for x in qkv)
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return output.permute(2, 0, 1, 3)

    if q.dim() == 4:
        return causal(q, k, v).to(q.dtype).contiguous()
    require(cu_seqlens[0] == 0 and cu_seqlens[-1] <= len(q), "cu_seqlens reaches outside the tokens")
    documents = []
    for start, end in pairwise(cu_seqlens.tolist()):
        batch_of_one = causal(q[start:end, None], k[start:end, None], v[start:end, None])
        documents.append(batch_of_one[:, 0])
    padding = len(q) - int(cu_seqlens[-1])
    return F.pad(torch.cat(documents), (0, 0, 0, 0, 0, padding)).to(q.dtype)


def _check_tensors(qkv: tuple[Tensor, ...], cu_seqlens: Tensor, *other_cu_seqlens: Tensor | None) -> None:
    require_contiguous(*qkv)
    dtypes = {x.dtype for x in qkv}
    require(dtypes in ({torch.bfloat16}, {torch.float16}), "Fused attention takes one 16-bit dtype")
    refuse(cu_seqlens_kv_or_padded=any(other is not None and not other.equal(cu_seqlens) for other in other_cu_seqlens))


def fused_attn_fwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    is_training: bool,
    attn_scale: float,
    p_dropout: float,
    set_zero: bool,
    qkv_layout: Any,
    o_format: Any,
    qkv_scale_inv_format: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    window_size: list[int],
    bottom_right_diagonal: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    fake_dtype: torch.dtype,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    page_table_k: Tensor | None,
    page_table_v: Tensor | None,
    s_quantizer: Any,
    o_quantizer: Any,
    Bias: Tensor | None,
    SoftmaxOffset: Tensor | None,
    rng_gen: Any,
    rng_elts_per_thread: int,
    return_max_logit: bool,
    cuda_graph: bool,
) -> list[Tensor]:
    """Returns the output, the softmax's statistics and the random state. Only the sizes of the last two are real."""
    _check_options(qkv_layout, (o_format,), bias_type, softmax_type, window_size)
    _check_tensors((Q, K, V), cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded)
    refuse(p_dropout=p_dropout, page_table_k=page_table_k, page_table_v=page_table_v, Bias=Bias)
    refuse(s_quantizer=s_quantizer, o_quantizer=o_quantizer, SoftmaxOffset=SoftmaxOffset)
    refuse(return_max_logit=return_max_logit)  # `cuda_graph` only rules out some old releases of cuDNN.
    output = _attend(Q, K, V, attn_scale, attn_mask_type, cu_seqlens_q, min(max_seqlen_q, max_seqlen_kv))
    softmax_stats = torch.full((*Q.shape[:-1], 1), torch.nan)
    rng_state = torch.zeros(2, dtype=torch.int64)
    return [output, softmax_stats, rng_state]


def fused_attn_bwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    attn_scale: float,
    p_dropout: float,
    set_zero: bool,
    qkv_layout: Any,
    o_format: Any,
    do_format: Any,
    dqkv_layout: Any,
    qkv_scale_inv_format: Any,
    do_scale_inv_format: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    window_size: list[int],
    bottom_right_diagonal: bool,
    deterministic: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    output: Tensor,
    dO: Tensor,
    fake_dtype: torch.dtype,
    Aux_CTX_Tensors: list[Tensor],
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    s_quantizer: Any,
    dp_quantizer: Any,
    dqkv_quantizer: Any,
    cuda_graph: bool,
) -> list[Tensor | None]:
    _check_options(qkv_layout, (o_format, do_format), bias_type, softmax_type, window_size)
    _check_tensors((Q, K, V, output, dO), cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded)
    refuse(p_dropout=p_dropout, dqkv_layout=dqkv_layout != qkv_layout)
    refuse(s_quantizer=s_quantizer, dp_quantizer=dp_quantizer, dqkv_quantizer=dqkv_quantizer)
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (Q, K, V))
        recomputed = _attend(q, k, v, attn_scale, attn_mask_type, cu_seqlens_q, min(max_seqlen_q, max_seqlen_kv))
        gradients = torch.autograd.grad(recomputed, (q, k, v), dO.view_as(recomputed))
    # The real kernel reads the saved output, so whoever has changed it since gets wrong gradients.
    if DEVICE.has_values:
        torch.testing.assert_close(output.view_as(recomputed), recomputed, equal_nan=True)
    return [*(gradient.contiguous() for gradient in gradients), None, None]


def convert_thd_to_bshd(tensor: Tensor, cu_seqlens: Tensor, b: int, max_seq_len: int) -> Tensor:
    require_contiguous(tensor)
    padded = tensor.new_zeros(b, max_seq_len, *tensor.shape[1:])
    for row, (start, end) in zip(padded, pairwise(cu_seqlens.tolist()), strict=True):
        row[: end - start] = tensor[start:end]
    return padded


def convert_bshd_to_thd(tensor: Tensor, cu_seqlens: Tensor, t: int) -> Tensor:
    require_contiguous(tensor)
    packed = tensor.new_zeros(t, *tensor.shape[2:])
    for row, (start, end) in zip(tensor, pairwise(cu_seqlens.tolist()), strict=True):
        packed[start:end] = row[: end - start]
    return packed


def scaled_masked_softmax_forward(input: Tensor, mask: Tensor, scale_factor: float) -> Tensor:
    """A row that is masked throughout gives zeros."""
    require(input.itemsize == 2 and input.shape[-1] % 8 == 0, "The fused softmax takes 16-bit rows of multiples of 8")
    scores = (input.float() * scale_factor).masked_fill(mask.bool(), _MASKED)
    sees_any_key = scores.amax(-1, keepdim=True) != _MASKED
    return (scores.softmax(-1) * sees_any_key).to(input.dtype)


def scaled_masked_softmax_backward(output_grad: Tensor, softmax_results: Tensor, scale_factor: float) -> Tensor:
    weighted = output_grad.float() * softmax_results.float()
    d_scores = weighted - softmax_results * weighted.sum(-1, keepdim=True)
    return (scale_factor * d_scores).to(output_grad.dtype)
