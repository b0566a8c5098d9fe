"""Decides that a step is a spike, and so is not applied. All ranks see the same figures, and decide alike."""

import statistics
from collections.abc import Mapping

from mcore_qwen35.trainer.config.schema import TrainSection

WINDOW = 32  # the recent steps that a median is taken over
FEWEST = 8  # With fewer recent steps, none is a spike.


class SpikeGuard:
    """Skipped steps count among the recent ones, so a lasting change of level is let through after half a window."""

    def __init__(self, section: TrainSection, grad_norm_limit: float) -> None:
        self._section = section
        self._grad_norm_limit = grad_norm_limit
        self.recent: dict[str, list[float]] = {}  # Checkpoints hold it, so that a resumed run skips the same steps.

    def reason_to_skip(self, figures: Mapping[str, float | None]) -> str | None:
        """`figures` are the step's `grad_norm` and losses."""
        reasons = []
        for name, value in figures.items():
            key = "max_grad_norm_spike" if name == "grad_norm" else "max_loss_spike"
            factor = getattr(self._section, key)
            if not value or not factor:
                continue
            recent = self.recent.get(name, [])
            if len(recent) >= FEWEST:
                median = statistics.median(recent)
                if value > factor * median:
                    reasons.append(
                        f"{name} is {value:.4g}, above train.{key} ({factor:g}) times its median, {median:.4g}"
                    )
            self.recent[name] = [*recent, value][-WINDOW:]
        norm = figures["grad_norm"] or 0
        if norm > self._grad_norm_limit:
            reasons.append(f"grad_norm is {norm:.4g}, above optimizer.grad_norm_skip_threshold")
        return reasons[0] if reasons else None
