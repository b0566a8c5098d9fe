"""Predicts each published step with constants that are fitted on the other runs only, and then fits them on all."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
from scipy.optimize import least_squares

from harness.published_runs import PAIRS, RUNS, Published
from mcore_qwen35.planner.costs.constants import Constants
from mcore_qwen35.trainer.config.cluster_section import DEVICES, Device

# Where each fit starts, and what it is drawn towards. None of them is taken from a fit.
_PRIORS = {
    "memory_share": 0.8,
    "delta_rule_share": 0.05,
    "dispatch_share": 0.8,
    "fp8_expert_speedup": 1.5,
    "bare_launch_share": 0.25,
    "overlap_hides": 0.5,
    "overlap_host_factor": 1.5,
    "launch_microseconds": 20,
    "grace_launch_microseconds": 40,
}
_MOST = [1 if name.endswith(("_share", "_hides")) else np.inf for name in _PRIORS]
_PULL = 0.05  # Doubling a constant costs as much as an error of 3.5% in one run.
_PAIR_WEIGHT = 2
_TYPICAL_ERROR = 0.1  # Errors far above it count less, so that one odd run doesn't move the fit.


def _settings(logarithms: np.ndarray) -> tuple[Constants, dict[str, Device]]:
    values = dict(zip(_PRIORS, np.exp(logarithms).tolist(), strict=True))
    on_grace = values.pop("grace_launch_microseconds")
    on_x86 = values.pop("launch_microseconds")
    devices = {
        name: device.model_copy(update={"launch_microseconds": on_grace if name == "gb200" else on_x86})
        for name, device in DEVICES.items()
    }
    return Constants(**values), devices


def fit(runs: Sequence[Published]) -> tuple[Constants, dict[str, Device]]:
    start = np.log(list(_PRIORS.values()))
    pairs = [pair for pair in PAIRS.values() if set(pair) <= set(runs)]

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        settings = _settings(logarithms)
        errors = {run: np.log(run.predicted(*settings) / run.measured) for run in runs}
        # Two runs that differ in one setting also say what that setting is worth, whatever else is wrong with both.
        of_pairs = [errors[with_it] - errors[without] for without, with_it in pairs]
        return np.concatenate([list(errors.values()), _PAIR_WEIGHT * np.array(of_pairs), _PULL * (logarithms - start)])

    bounds = (-np.inf, np.log(_MOST))
    found = least_squares(residuals, start, bounds=bounds, loss="cauchy", f_scale=_TYPICAL_ERROR, ftol=1e-3)
    return _settings(found.x)


def main() -> None:
    print("| Run | Source | Measured | Predicted | Error |\n" + "|---" * 5 + "|")
    ratios = []
    for run in RUNS:
        predicted = run.predicted(*fit([other for other in RUNS if other is not run]))
        ratios.append(predicted / run.measured)
        print(
            f"| {run} | {run.source} | {run.measured:.3g} s | {predicted:.3g} s | {ratios[-1] - 1:+.0%} |", flush=True
        )
    errors = np.abs(np.array(ratios) - 1)
    low, high = np.quantile(1 / np.array(ratios), [0.1, 0.9])
    print(f"\nThe median error is {np.median(errors):.1%}, and the worst {errors.max():.0%}.")
    print(f"Four in five steps took {low:.2f} to {high:.2f} of their prediction.\n")
    for name, pair in PAIRS.items():
        settings = fit([run for run in RUNS if run not in pair])
        without, with_it = pair
        measured = with_it.measured / without.measured - 1
        predicted = with_it.predicted(*settings) / without.predicted(*settings) - 1
        print(f"{name}, fitted on neither run: the step changed by {measured:+.0%}; predicted, {predicted:+.0%}.")
    constants, devices = fit(RUNS)
    print("\nFitted on all:", {name: round(value, 3) for name, value in asdict(constants).items()})
    print("launch_microseconds:", {name: round(device.launch_microseconds, 1) for name, device in devices.items()})


if __name__ == "__main__":
    main()
