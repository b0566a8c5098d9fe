"""Where one of our optimizer steps spends its time, on this machine's CPU cores."""

import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from benchmarks.sides import prepare
from benchmarks.training_speed import SHAPES
from harness.ranks import on_one_rank
from harness.scenarios import start_trainer

# By how the name of an operation, or of one that called it, begins.
PARTS = {
    "output projection and loss": ("_LinearCrossEntropy",),
    "experts": ("_GroupedLinear", "_ScaledSwiglu"),
    "other linear layers": ("LinearWithGradAccumulation", "RouterGatingLinear"),
    "attention": ("aten::_scaled_dot_product",),
    "delta rule": ("_DeltaRule",),
    "norms and convolution": ("_RmsNorm", "_CausalConv"),
}
REST, PRODUCTS = "the rest", "matrix products, in all parts"
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_scaled_dot_product")


def _part(event: Any) -> str:
    if event is None:
        return REST
    return next((part for part, names in PARTS.items() if event.name.startswith(names)), "") or _part(event.cpu_parent)


def shares(document: dict[str, Any]) -> dict[str, float]:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    trainer, data = start_trainer(document)
    for _ in range(2):
        trainer.step(data.train)
    with torch.profiler.profile() as profile, torch.profiler.record_function("steps"):
        for _ in range(3):
            trainer.step(data.train)
    spent = Counter[str]()
    for event in profile.events():
        spent[_part(event)] += event.self_cpu_time_total
        spent[PRODUCTS] += event.self_cpu_time_total * event.name.startswith(_PRODUCTS)
    return {part: time / (spent.total() - spent[PRODUCTS]) for part, time in spent.items()}


def main() -> None:
    found = []
    for config, seq, chat in SHAPES.values():
        with tempfile.TemporaryDirectory() as scratch:
            found.append(on_one_rank(shares, prepare(Path(scratch), config, seq, 2, 4, "float32", chat)))
    print(f"{'':32}" + "".join(f"{name:>7}" for name in SHAPES))
    for part in (*PARTS, REST, PRODUCTS):
        print(f"{part:32}" + "".join(f"{each.get(part, 0):7.0%}" for each in found))


if __name__ == "__main__":
    main()
