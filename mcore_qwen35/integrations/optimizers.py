"""Refuses the settings of a host's Megatron optimizer that would train this model wrongly."""

from mcore_qwen35.errors import UserError

_ELEMENTWISE = ("adam", "sgd")


def check_host_optimizer(kind: str, is_precision_aware: bool, has_bf16_gradients: bool) -> None:
    if kind not in _ELEMENTWISE:
        raise UserError(
            f"The optimizer {kind!r} is not supported in this host, which would take some of the model's parameters "
            "for matrices and miss others. Use adam. `mcore-qwen35 train` has Muon."
        )
    if is_precision_aware and has_bf16_gradients:
        raise UserError(
            "The precision-aware optimizer needs gradients that are reduced in fp32. Its kernel for the gradient norm "
            "takes one dtype, and some of GDN's parameters are fp32."
        )
