"""The acceptance length of a small model's MTP head, after each way of tuning it."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.small_target import TEMPERATURE, decoded, small_target
from tests.support.commands import command, into
from tests.support.scenarios import merged


def roll_as_megatron_does() -> None:
    """Each depth attends causally to the rows of its own depth. Its shifted positions then make no difference."""
    from mcore_qwen35.model.attention import GatedAttention

    forward = GatedAttention.forward

    def without_the_chain(*arguments: Any, attention_bias: Any = None, **others: Any) -> Any:
        return forward(*arguments, **others)

    GatedAttention.forward = without_the_chain


TUNINGS = {
    "before": None,
    "one-step": ({"num_steps": 1}, None),
    "three-steps-rolled": ({"num_steps": 3}, roll_as_megatron_does),
    "three-steps": ({"num_steps": 3}, None),
    "three-steps-kl": ({"num_steps": 3, "loss": "kl"}, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/drafters"), help="runs in it are resumed")
    folder = parser.parse_args().folder.resolve()
    target = small_target(folder)
    print(f"{'':20}{'greedy':>8}{'by position':>18}{f'at {TEMPERATURE}':>10}{'by position':>18}")
    for name, tuning in TUNINGS.items():
        run, cells = merged(target, into(folder / name)), []
        if tuning:
            options = {"mtp": tuning[0] | {"loss_scaling_factor": 1}, "train": {"trainable": "mtp"}}
            command("train", run, options, prepare=tuning[1], timeout=3600).succeeded()
        for temperature in (0, TEMPERATURE):
            summary = decoded(run, {"generate": {"temperature": temperature}})
            rates = " ".join(f"{rate:.2f}" for rate in summary["rate_per_position"])
            cells.append(f"{summary['acceptance_length']:8.2f}{rates:>18}")
        print(f"{name:20}{'  '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
