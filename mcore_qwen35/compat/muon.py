"""Which parameters Megatron's Muon leaves to Adam."""

from collections.abc import Sequence


def leave_to_adam(patterns: Sequence[str]) -> None:
    """`get_megatron_optimizer` refuses an override that names another optimizer, unless it is one of Muon's own."""
    from megatron.core.optimizer import ParamKey, emerging_optimizers

    overrides = emerging_optimizers._EMERGING_OPTIMIZERS["muon"].default_param_overrides
    overrides[ParamKey(name=tuple(patterns))] = {"optimizer": "adam"}
