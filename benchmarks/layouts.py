"""The planner's predictions beside what two pipeline ranks on this machine's CPU cores measure."""

import argparse
import json
import os
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.shapes import BENCHMARK
from harness.ranks import on_ranks
from harness.scenarios import CPU, make_run, merged, parallel, start_trainer
from harness.tensor_memory import live_tensor_bytes, peak_tensor_bytes
from harness.tiny import write_rows
from mcore_qwen35.console import global_rank
from mcore_qwen35.layout import Layout
from mcore_qwen35.planner.auto import costs_for_any_sizes
from mcore_qwen35.planner.costs.measurements import Measurements
from mcore_qwen35.planner.costs.workload import Rows
from mcore_qwen35.planner.planner import Planner
from mcore_qwen35.planner.prediction import UNCOUNTED, Prediction

MICROBATCHES = 4
SEQ = 128
STEPS = 3  # timed, of each layout in a turn
# The benchmark shape at half its width, so that every layout can be timed several times.
_MOE = BENCHMARK | {"hidden_size": 128, "num_attention_heads": 4, "linear_num_value_heads": 4, "num_experts": 16}
_MOE |= {"num_experts_per_tok": 5}
_DENSE = {key: value for key, value in _MOE.items() if "expert" not in key} | {"model_type": "qwen3_5_text"}
SHAPES = {
    "large-head": _MOE | {"num_hidden_layers": 4, "vocab_size": 8192},
    "small-head": _MOE | {"num_hidden_layers": 4, "vocab_size": 1024},
    "dense-tied": _DENSE
    | {"num_hidden_layers": 2, "full_attention_interval": 2, "intermediate_size": 384}
    | {"vocab_size": 16384, "tie_word_embeddings": True},
}


class Result(NamedTuple):
    predicted: Prediction
    by_rank: list[list[float]]  # each step's seconds, or one step's bytes


def _to_try(planner: Planner) -> list[Prediction]:
    """The planner's choice first. Then every layout of two stages, and the best and the even ones of four."""
    layers, both = planner.run.architecture.num_layers, ("last", "mtp")
    plain = [f"Et*{first}|t*{layers - first}mL" for first in range(layers + 1)]
    tried = [planner.search(planner.vps(), both), *(planner.predict(Layout.parse(text), "last") for text in plain)]
    tried += [planner.predict(Layout.parse(f"Et*{layers}m|L"), stage) for stage in both]
    tried += [
        *(planner.search([2], [stage]) for stage in both),
        planner.predict(Layout.even(layers, 2, True, 2), "last"),
    ]
    return list({(each.placement.layout, each.placement.stages): each for each in tried if each}.values())


def _take_a_core() -> None:
    """The planner takes each rank to have a device of its own. Left free, Linux often wakes one on the other's core."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[global_rank() % len(cores)]})


def _costs(document: dict[str, Any]) -> Measurements:
    from mcore_qwen35.planner.profiling.profile import profile

    _take_a_core()
    return profile(make_run(document), Rows(), CPU)


def _steps(document: dict[str, Any], memory: bool) -> list[float]:
    _take_a_core()
    others = live_tensor_bytes() if memory else 0
    trainer, data = start_trainer(document)
    step = partial(trainer.step, data.train)
    step()
    return [peak_tensor_bytes(step) - others] if memory else [step()["step_seconds"] for _ in range(STEPS)]


def _turns(document: dict[str, Any], turns: int, memory: bool) -> list[list[Result]]:
    """Each turn measures its own costs and then every layout, since a shared machine's speed drifts.

    Each layout has new processes: a gloo group that is left behind keeps a thread that polls.
    """
    run, placements, results = make_run(document), [], []
    for _ in range(turns):
        planner = Planner(run, costs_for_any_sizes(on_ranks(2, _costs, document)[0], None, Rows())(run))
        placements = placements or [predicted.placement for predicted in _to_try(planner)]
        results.append([])
        for placement in placements:
            layout, stage = placement.layout, placement.mtp_loss_stage
            chosen = merged(document, parallel(str(layout), 2), {"mtp": {"loss_stage": stage}})
            results[-1].append(Result(planner.predict(layout, stage), on_ranks(2, _steps, chosen, memory)))
    return results


def _name(predicted: Prediction) -> str:
    return f"{predicted.placement.layout!s:26}{predicted.placement.mtp_loss_stage:6}"


def _report_time(by_turn: list[list[Result]]) -> None:
    print(f"{'layout':26}{'loss':6}{'predicted s':>12}{'measured s':>11}{'range':>12}{'error':>8}")
    medians, errors = [], []
    for found in zip(*by_turn, strict=True):
        predicted = statistics.median(result.predicted.step_seconds for result in found)
        seconds = [value for result in found for value in result.by_rank[0]]
        medians.append(statistics.median(seconds))
        errors.append(predicted / medians[-1] - 1)
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(f"{_name(found[0].predicted)}{predicted:12.3f}{medians[-1]:11.3f}{spread:>12}{errors[-1]:+8.1%}")
    print(f"Errors run from {min(errors):+.1%} to {max(errors):+.1%}.")
    print(f"The choice, in the first row, is {medians[0] / min(medians) - 1:.1%} slower than the best.", flush=True)


def _report_memory(results: list[Result]) -> None:
    print(f"{'layout':26}{'loss':6}  each rank's measured MiB, and the prediction's error")
    errors = []
    for predicted, by_rank in results:
        sizes = [values[0] for values in by_rank]
        by_formulas = [rank.memory_bytes / (1 + UNCOUNTED) for rank in predicted.ranks]
        own = [planned / size - 1 for planned, size in zip(by_formulas, sizes, strict=True)]
        print(
            _name(predicted)
            + "".join(f"{size / 2**20:8.1f}{error:+7.1%}" for size, error in zip(sizes, own, strict=True))
        )
        errors += own
    print(f"Errors run from {min(errors):+.1%} to {max(errors):+.1%}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--turns", type=int, default=5, help="of measuring costs, and then steps; figures are medians")
    parser.add_argument("--memory", action="store_true", help="compare tensors' peak bytes, in place of time")
    arguments = parser.parse_args()
    for name in arguments.shape or SHAPES:
        config = SHAPES[name]
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder, generator = Path(scratch), random.Random(0)
            (folder / "config.json").write_text(json.dumps(config))
            rows = [{"input_ids": generator.choices(range(config["vocab_size"]), k=SEQ)} for _ in range(64)]
            document = {
                "model": {"path": str(folder), "init": "random", "dtype": "float32"},
                "parallel": {"pipeline_model_parallel_size": 2},
                "data": {"train": str(write_rows(folder / "rows.jsonl", rows)), "seq_length": SEQ, "packing": False},
                "train": {"global_batch_size": MICROBATCHES},
                "output": {"dir": scratch},
            }
            by_turn = _turns(document, 1 if arguments.memory else arguments.turns, arguments.memory)
        _report_memory(by_turn[0]) if arguments.memory else _report_time(by_turn)


if __name__ == "__main__":
    main()
