"""Chooses a fused attention kernel, and refuses a silent fall-back to Transformer Engine's unfused one."""

import os

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from mcore_qwen35.errors import SettingError
from mcore_qwen35.kernels.attention import has_flash_kernel
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.model.attention import core_attention_config, uses_te_attention
from mcore_qwen35.model.kernel_check.transformer_engine import NoAttentionKernelError, causal_attention

_SWITCHES = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}
_UNFUSED = "unfused kernel, whose memory grows with the square of the sequence length"


def allow_attention_kernels(config: TransformerConfig) -> None:
    """Sets the environment variables by which Transformer Engine chooses among its attention kernels."""
    asked = config.attention_backend.name
    if asked in _SWITCHES:
        for name, switch in _SWITCHES.items():
            os.environ[switch] = "1" if name == asked else "0"
    else:
        # No fused kernel takes fp32, so asking for that dtype is asking for the unfused one.
        os.environ[_SWITCHES["unfused"]] = "1" if config.params_dtype == torch.float32 else "0"


def choose_attention_kernel(config: TransformerConfig, seq: int, batch: int, packed: bool, device: torch.device) -> str:
    """Runs one attention of these sizes, and returns which kernel the job will take. Call it before building a model.

    Where Transformer Engine has no fused kernel and torch has one, it sets `config.attention_backend` to `local`. That
    is so on a Blackwell with an older cuDNN and no flash-attn.
    """
    asks_for_fp8 = config.fp8_dot_product_attention or config.fp8_multi_head_attention
    if not uses_te_attention(config):
        if asks_for_fp8:
            raise SettingError(
                "{megatron}attention_backend: local has no FP8 attention. Remove one of the two settings."
            )
        return "torch's own kernels"
    allow_attention_kernels(config)
    asked = config.attention_backend.name
    if asked == "unfused":
        return f"Transformer Engine's {_UNFUSED}"
    if asked == "auto" and config.params_dtype == torch.float32:
        return f"Transformer Engine's {_UNFUSED} (no fused one takes float32)"
    kernel = _fused_kernel_of_te(config, seq, batch, packed, device)
    if kernel:
        return kernel
    if asked == "auto" and not asks_for_fp8 and has_flash_kernel(config.params_dtype, config.kv_channels, device):
        config.attention_backend = AttnBackend.local
        return "torch's flash kernel, since Transformer Engine has no fused one here (a later cuDNN may be faster)"
    raise SettingError(
        "Transformer Engine has no {kind} attention kernel for {dtype} heads of size {head_dim} on the {gpu} "
        "(NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 prints why). Install flash-attn or a later cuDNN, or set "
        "{megatron}attention_backend: local for torch's kernels. "
        "{megatron}attention_backend: unfused asks for Transformer Engine's {unfused}.",
        kind="fused or flash" if asked == "auto" else asked,
        dtype=str(config.params_dtype).removeprefix("torch."),
        head_dim=config.kv_channels,
        gpu=torch.cuda.get_device_name(device),
        unfused=_UNFUSED,
    )


def _fused_kernel_of_te(
    config: TransformerConfig, seq: int, batch: int, packed: bool, device: torch.device
) -> str | None:
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    core = core_attention_config(config)
    tp = config.tensor_model_parallel_size
    tokens = (seq * batch, 1) if packed else (seq, batch)

    def zeros(heads: int) -> torch.Tensor:
        return torch.zeros(*tokens, heads // tp, config.kv_channels, dtype=config.params_dtype, device=device)

    query = zeros(core.num_attention_heads)
    key = zeros(core.num_query_groups)
    value = zeros(core.num_query_groups)
    documents = Documents.of([seq] * batch, device) if packed else None
    try:
        causal_attention(query, key, value, documents, config.attention_dropout)
    except NoAttentionKernelError:
        return None
    if _attention_backends["use_flash_attention"]:
        return f"flash-attn {_attention_backends['flash_attention_backend']}"
    return "cuDNN's fused kernel"
