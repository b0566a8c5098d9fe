"""Kills a run 50 times, restarts it in another layout each time, and compares it with an unbroken run."""

import argparse
import tempfile
from pathlib import Path

from harness.chaos import survive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trainable", default="all", choices=("all", "lora", "mtp"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kills, errors = survive(Path(folder), options.rounds, options.seed, options.trainable)
    print(f"Killed in {dict(kills)}")
    for name, (losses, weights) in errors.items():
        print(f"Largest relative error beside {name}: {losses:.1e} in a loss, {weights:.1e} in an exported tensor")
    raise SystemExit(any(errors["same layouts"]))


if __name__ == "__main__":
    main()
