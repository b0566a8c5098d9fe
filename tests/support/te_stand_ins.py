"""Plain torch in place of the forward of Transformer Engine's leaf modules, none of whose kernels runs on a CPU.

The modules, their parameters and everything that calls them are the real ones. So this checks wiring, not kernels.
"""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F


def import_transformer_engine():
    from mcore_qwen35.runtime.device import quietly

    with quietly():
        import transformer_engine.pytorch  # noqa: F401


def _normed(x, weight, module):
    scale = weight.float() + module.zero_centered_gamma
    return (F.rms_norm(x.float(), x.shape[-1:], eps=module.eps) * scale).to(x.dtype)


def _linear(module, x, **_):
    from megatron.core import tensor_parallel as tp

    assert not module.use_bias
    group, split = module.tp_group, module.sequence_parallel
    if module.parallel_mode == "column" and module.tp_size > 1:
        x = (tp.gather_from_sequence_parallel_region if split else tp.copy_to_tensor_model_parallel_region)(
            x, group=group
        )
    x = F.linear(x, module.weight)
    if module.parallel_mode == "row" and module.tp_size > 1:
        x = (tp.reduce_scatter_to_sequence_parallel_region if split else tp.reduce_from_tensor_model_parallel_region)(
            x, group=group
        )
    return x


def _norm_linear(module, x, **_):
    assert module.normalization == "RMSNorm"
    return _linear(module, _normed(x, module.layer_norm_weight, module))


def _grouped_linear(module, x, splits, *args, **_):
    pieces = x.split(splits.tolist() if torch.is_tensor(splits) else splits)
    return torch.cat([F.linear(piece, getattr(module, f"weight{index}")) for index, piece in enumerate(pieces)])


def _attention(module, query, key, value, mask, attn_mask_type, qkv_format="sbhd", cu_seqlens_q=None, **_):
    assert attn_mask_type == ("padding_causal" if qkv_format == "thd" else "causal")
    assert query.shape[-2] == module.num_attention_heads // module.tp_size
    assert key.shape[-2] == module.num_gqa_groups_per_partition
    assert module.cp_group is None

    def attend(*tensors):
        output = F.scaled_dot_product_attention(
            *(x.permute(1, 2, 0, 3) for x in tensors), is_causal=True, enable_gqa=True
        )
        return output.permute(2, 0, 1, 3).flatten(2)

    if qkv_format != "thd":
        return attend(query, key, value)
    return torch.cat(
        [attend(*(x[a:b, None] for x in (query, key, value)))[:, 0] for a, b in pairwise(cu_seqlens_q.tolist())]
    )


def replace_kernels():
    import transformer_engine.pytorch as te
    from megatron.core import optimizer, utils
    from megatron.core.optimizer import clip_grads, distrib_optimizer

    from mcore_qwen35.runtime import packages
    from mcore_qwen35.runtime.no_gpu import pretend_to_transformer_engine

    pretend_to_transformer_engine()
    te.Linear.forward, te.LayerNormLinear.forward, te.GroupedLinear.forward = _linear, _norm_linear, _grouped_linear
    te.RMSNorm.forward = lambda module, x: _normed(x, module.weight, module)
    te.DotProductAttention.forward = _attention

    # Megatron's own fallbacks, in place of Transformer Engine's CUDA Adam and gradient norm.
    optimizer.USING_PYTORCH_OPTIMIZER, distrib_optimizer.HAVE_APEX_OR_TE = True, False
    clip_grads.multi_tensor_applier = utils.local_multi_tensor_applier
    clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = (
        utils.local_multi_tensor_l2_norm,
        utils.local_multi_tensor_scale,
    )
    clip_grads.multi_tensor_scale_tensor_impl = None
    sys.modules["megatron.core.optimizer.optimizer"].multi_tensor_scale_impl = utils.local_multi_tensor_scale

    choose = packages.choose_backend
    packages.choose_backend = lambda asked, device: asked if asked == "transformer_engine" else choose(asked, device)
