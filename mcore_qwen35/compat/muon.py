"""Which parameters Megatron's Muon leaves to Adam."""

from collections.abc import Sequence


def leave_to_adam(patterns: Sequence[str]) -> None:
    """Has Adam, and not Muon, update the parameters whose names match these patterns.

    They are added to Muon's defaults, since `get_megatron_optimizer` refuses any other override that names another
    optimizer.
    """
    from megatron.core.optimizer import ParamKey, emerging_optimizers

    overrides = emerging_optimizers._EMERGING_OPTIMIZERS["muon"].default_param_overrides
    overrides[ParamKey(name=tuple(patterns))] = {"optimizer": "adam"}
