"""Counts decoder ranks of the 397B and the 35B, and the MTP-only rank, on the hollow GPU, beside Megatron's GPTModel.

Run it with the Python of `scripts/environment te-0.21.0`.
"""

import argparse

from harness.jobs_397b import decoder_ranks, jobs, rehearse_ours
from harness.stock_rehearsal import rehearse_stock

COUNTS = ("launches", "host_waits", "bytes_moved", "flops")
MICROBATCHES = 64


def main() -> None:
    ranks = decoder_ranks(MICROBATCHES) | {"397B, `mL`": jobs(MICROBATCHES)["mL"]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ranks, action="append", help="count this rank, and not all of them")
    parser.add_argument("--by-line", choices=COUNTS, action="append", default=[], help="list its largest lines too")
    options = parser.parse_args()
    print(f"Counted over a step of {MICROBATCHES} micro-batches, and given for one.")
    print("| Rank | Model | Launches | Host waits | GB moved | TFLOP | Peak, GiB |\n" + "|---" * 7 + "|")
    for name in options.only or ranks:
        document, rank = ranks[name]
        sides = {"Ours": rehearse_ours(document, [rank])[0], "`GPTModel`": rehearse_stock(document, rank)}
        if name == "397B":
            sides["`GPTModel`, without its GDN fusions"] = rehearse_stock(document, rank, is_fused=False)
        for side, found in sides.items():
            launches, waits, moved, flops = (found[count] / MICROBATCHES for count in COUNTS)
            print(
                f"| {name} | {side} | {launches:,.0f} | {waits:.2f} | {moved / 1e9:.1f} | {flops / 1e12:.1f} "
                f"| {found['peak_bytes'] / 2**30:.1f} |",
                flush=True,
            )
            for count in options.by_line:
                for line, number in found["by_line"][count].items():
                    print(f"    {count} {number / MICROBATCHES:18,.1f}  {line}", flush=True)


if __name__ == "__main__":
    main()
