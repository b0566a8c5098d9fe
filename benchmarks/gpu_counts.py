"""Counts a decoder rank and the MTP-only rank of the 397B on the hollow GPU, beside Megatron's own GPTModel.

Run it with the Python of `scripts/environment te-0.21.0`.
"""

import argparse
from typing import Any

import yaml

from benchmarks.rehearsals import CONFIGS, rehearse_ours
from benchmarks.stock_rehearsal import rehearse_stock
from harness.scenarios import merged

COUNTS = ("launches", "host_waits", "bytes_moved", "flops")
# Megatron overlaps no packed sequences with MTP, and our head would be spared the tokens that have no loss.
_UNPACKED = {"data": {"packing": False}}
_NO_OVERLAP = {"megatron": {"overlap_moe_expert_parallel_comm": False, "delay_wgrad_compute": False}}


def jobs(microbatches: int = 64) -> dict[str, tuple[dict[str, Any], int]]:
    """Returns each job and its pipeline rank. Only a layout that isn't interleaved gives `mL` a rank to itself."""
    fast, plain = (yaml.safe_load((CONFIGS / f"397b-pp8{name}.yaml").read_text()) for name in ("-interleaved", ""))
    fast = merged(fast, _UNPACKED, {"train": {"global_batch_size": 16 * microbatches}})
    layout = {"pipeline_model_parallel_layout": plain["parallel"]["pipeline_model_parallel_layout"]}
    return {"decoder": (fast, 6), "mL": (merged(fast, _NO_OVERLAP, {"parallel": layout}), 7)}


def both_sides(document: dict[str, Any], pipeline_rank: int) -> tuple[dict[str, Any], dict[str, Any]]:
    return rehearse_ours(document, [pipeline_rank])[0], rehearse_stock(document, pipeline_rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by-line", choices=COUNTS, action="append", default=[], help="list its largest lines too")
    options, microbatches = parser.parse_args(), 64
    print(f"Counted over a step of {microbatches} micro-batches, and given for one.")
    print("| Rank | Model | Launches | Host waits | GB moved | TFLOP | Peak, GiB |\n" + "|---" * 7 + "|")
    for name, job in jobs(microbatches).items():
        for side, found in zip(("Ours", "`GPTModel`"), both_sides(*job), strict=True):
            launches, waits, moved, flops = (found[count] / microbatches for count in COUNTS)
            print(
                f"| {name} | {side} | {launches:,.0f} | {waits:.1f} | {moved / 1e9:.1f} | {flops / 1e12:.1f} "
                f"| {found['peak_bytes'] / 2**30:.1f} |",
                flush=True,
            )
            for count in options.by_line:
                for line, number in found["by_line"][count].items():
                    print(f"    {count} {number / microbatches:18,.1f}  {line}")


if __name__ == "__main__":
    main()
