"""Chooses among Transformer Engine's attention kernels, and refuses a silent fall-back to the unfused one."""

import os

import torch
from megatron.core.transformer import TransformerConfig

from mcore_qwen35.errors import UserError
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.model.attention import core_attention_config

_SWITCHES = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}
_UNFUSED = "unfused kernel, whose memory grows with the square of the sequence length"


def allow_attention_kernels(config: TransformerConfig) -> None:
    """No fused kernel takes fp32, so asking for that dtype is asking for the unfused one."""
    if (asked := config.attention_backend.name) in _SWITCHES:
        os.environ.update({switch: str(int(name == asked)) for name, switch in _SWITCHES.items()})
    else:
        os.environ[_SWITCHES["unfused"]] = str(int(config.params_dtype == torch.float32))


def find_attention_kernel(config: TransformerConfig, seq: int, batch: int, packed: bool, device: torch.device) -> str:
    """Runs one attention of these sizes, and returns which kernel that took. It can refuse before a model loads."""
    if config.transformer_impl == "local":
        return "torch's scaled_dot_product_attention"
    allow_attention_kernels(config)
    asked, is_fp32 = config.attention_backend.name, config.params_dtype == torch.float32
    if asked == "unfused" or (is_fp32 and asked not in _SWITCHES):
        return f"Transformer Engine's {_UNFUSED}" + " (no fused one takes float32)" * (asked != "unfused")
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    try:
        _attend_once(config, seq, batch, packed, device)
    except ValueError as error:
        if "attention backend" not in str(error):
            raise
        dtype = str(config.params_dtype).removeprefix("torch.")
        kind = asked if asked in _SWITCHES else "fused or flash"
        raise UserError(
            f"Transformer Engine has no {kind} attention kernel for {dtype} heads of size "
            f"{config.kv_channels} on the {torch.cuda.get_device_name(device)} (NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 prints "
            "why). Install flash-attn or a later cuDNN, or set model.backend: torch. "
            f"megatron.attention_backend: unfused asks for its {_UNFUSED}."
        ) from None
    if _attention_backends["use_flash_attention"]:
        return f"flash-attn {_attention_backends['flash_attention_backend']}"
    return "cuDNN's fused kernel"


def _attend_once(config: TransformerConfig, seq: int, batch: int, packed: bool, device: torch.device) -> None:
    from transformer_engine.pytorch import DotProductAttention

    seen, tp = core_attention_config(config), config.tensor_model_parallel_size
    heads, kv_heads = seen.num_attention_heads // tp, seen.num_query_groups // tp
    attention = DotProductAttention(
        heads,
        config.kv_channels,
        num_gqa_groups=kv_heads,
        attention_dropout=config.attention_dropout,
        qkv_format="thd" if packed else "sbhd",
        attn_mask_type="padding_causal" if packed else "causal",
    )
    tokens = (seq * batch,) if packed else (seq, batch)
    query, key, value = (
        torch.zeros(*tokens, count, config.kv_channels, dtype=config.params_dtype, device=device)
        for count in (heads, kv_heads, kv_heads)
    )
    bounds = Documents.of([seq] * batch, device).bounds
    attention(query, key, value, cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=seq, max_seqlen_kv=seq)
