"""The acceptance length of a DFlash drafter that is trained from nothing, beside the same model's MTP head's."""

import argparse
import json
from pathlib import Path

from benchmarks.small_target import TEMPERATURE, small_target
from harness.commands import command, into
from harness.scenarios import merged, parallel

DRAFTER = {
    "train": {"trainable": "dflash", "train_iters": 600},
    "dflash": {"block_size": 4, "num_hidden_layers": 2, "num_anchors": 24, "loss": "kl"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/drafters"), help="runs in it are resumed")
    folder = parser.parse_args().folder.resolve()
    target = small_target(folder)
    run = merged(target, DRAFTER, into(folder / "dflash", export=True))
    command("train", run, timeout=3600).succeeded()
    print(f"{'':16}{'greedy':>8}{'by position':>18}{f'at {TEMPERATURE}':>10}{'by position':>18}")
    for name, drafter, layout in (
        ("MTP", "mtp", None),
        ("DFlash", "dflash", None),
        ("DFlash, PP4", "dflash", "Et|tt|tm|L"),
    ):
        cells = []
        for temperature in (0, TEMPERATURE):
            document = merged(run, parallel(layout), {"generate": {"drafter": drafter, "temperature": temperature}})
            result = command("generate", document, arguments=["--json"], ranks=4 if layout else 1, timeout=3600)
            summary = json.loads(result.succeeded().out)
            rates = " ".join(f"{rate:.2f}" for rate in summary["rate_per_position"])
            cells.append(f"{summary['acceptance_length']:8.3f}{rates:>18}")
        print(f"{name:16}{'  '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
