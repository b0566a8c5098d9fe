"""The planner's constants that are fitted to published steps, by `python -m benchmarks.published_steps`.

A device's `launch_microseconds` is fitted with them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    memory_share: float = 0.93  # of the memory's bandwidth, that kernels reach
    delta_rule_share: float = 0.056  # of the device's FLOP rate, that the delta rule's kernels reach
    dispatch_share: float = 0.47  # of the links' bandwidth, that the experts' all-to-all reaches
    fp8_expert_speedup: float = 0.43  # of the experts' small GEMMs, where each expert's tensors have one scale
    bare_launch_share: float = 0.72  # the host's time for a launch from a loop in C++, over one from Python
    overlap_hides: float = 0.76  # the share of the experts' all-to-all that their overlap hides
    overlap_host_factor: float = 1.68  # how much more of the host's time the overlap's nodes and events take


FITTED = Constants()
# Four in five of the published steps took this much of their prediction, when each was left out of the fit.
STEP_RANGE = (0.87, 1.31)
