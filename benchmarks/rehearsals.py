"""Rehearses every rank of each file in configs/, and sets the planner's memory beside the result."""

import argparse
import json
import sys
import time
from pathlib import Path

import yaml

from harness.jobs_397b import CONFIGS
from harness.processes import run_process
from harness.scenarios import make_run
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.planner import Planner


def _fullest_rank(path: Path) -> int:
    run = make_run(yaml.safe_load(path.read_text()))
    prediction = Planner(run, costs_for_any_sizes(None, None, Rows())(run)).as_written
    planned = [rank.memory_bytes for rank in prediction.ranks]
    return planned.index(max(planned))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path, default=sorted(CONFIGS.glob("*.yaml")), help="default: all")
    parser.add_argument("--fullest", action="store_true", help="rehearse only the rank that `plan` finds fullest")
    options = parser.parse_args()
    print("| Config | Backend | Ranks | Fullest, GiB | `plan`'s errors | Seconds | Largest process, GB |")
    print("|---" * 7 + "|")
    failures = 0
    for path in options.configs:
        started = time.monotonic()
        try:
            chosen = ["--pipeline-ranks", _fullest_rank(path)] if options.fullest else []
            output, resident = run_process("-m", "mcore_qwen35", "check", path, "--rehearse", "--json", *chosen)
        except RuntimeError as error:
            print(f"{path.stem} failed: {error}", flush=True)
            failures += 1
            continue
        report = json.loads(output)
        ranks = [rank for rank in report["ranks"] if "peak_bytes" in rank]
        errors = [rank["planned_bytes"] / rank["peak_bytes"] - 1 for rank in ranks]
        print(
            f"| `{path.stem}` | {report['backend']} | {len(ranks)} "
            f"| {max(rank['peak_bytes'] for rank in ranks) / 2**30:.1f} | {min(errors):+.1%} to {max(errors):+.1%} "
            f"| {time.monotonic() - started:.0f} | {resident / 1e9:.1f} |",
            flush=True,
        )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
