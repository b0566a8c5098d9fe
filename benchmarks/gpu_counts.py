"""Counts a decoder rank and the MTP-only rank of the 397B on the hollow GPU, beside Megatron's own GPTModel.

Run it with the Python of `scripts/environment te-0.21.0`.
"""

import argparse

from harness.jobs_397b import both_sides, jobs

COUNTS = ("launches", "host_waits", "bytes_moved", "flops")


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
