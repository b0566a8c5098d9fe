"""A batch's sums as the losses and rates that are logged."""

from collections.abc import Sequence

import numpy as np

from mcore_qwen35.model.drafters.protocol import Drafter
from mcore_qwen35.pipeline.acceptance import SUMS
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.forward_backward import Totals

Metrics = dict[str, float | int | None]


def loss_metrics(run: Run, totals: Totals) -> Metrics:
    lm_loss, *steps = (totals.losses / totals.targets.clip(min=1)).tolist()
    losses: Metrics = {"lm_loss": lm_loss, "mtp_loss": None}
    if drafter := run.drafter:
        shares = drafter.shares(totals.targets[1:].tolist())
        losses[f"{drafter.name}_loss"] = sum(share * loss for share, loss in zip(shares, steps, strict=True))
        losses |= _by_step(drafter, "loss", steps) if len(steps) > 1 and not run.standalone else {}
    return losses


def acceptance_metrics(run: Run, totals: Totals, with_agreement: bool = False) -> Metrics:
    """A rate is None where no chain was measured that far."""
    if not (drafter := run.drafter):
        return {}
    sums: dict[str, np.ndarray] = dict(zip(SUMS, totals.acceptance, strict=True))
    metrics: Metrics = {}
    for name in ("acceptance", "greedy_draft_acceptance"):
        rates = [
            float(total / count) if count else None for total, count in zip(sums[name], sums["chains"], strict=True)
        ]
        metrics |= _by_step(drafter, name, rates)
        metrics[f"{drafter.name}_{name}_length"] = None if rates[0] is None else 1 + sum(filter(None, rates))
    agreement = (sums["agreement"] / totals.targets[1:].clip(min=1)).tolist()
    return metrics | (_by_step(drafter, "agreement", agreement) if with_agreement else {})


def _by_step(drafter: Drafter, name: str, values: Sequence[float | None]) -> Metrics:
    return {f"{drafter.name}_{drafter.step_name}{step}_{name}": value for step, value in enumerate(values, start=1)}
