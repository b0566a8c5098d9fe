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
from mcore_qwen35.layout import Layout
from mcore_qwen35.planning.auto import costs_for_any_sizes
from mcore_qwen35.planning.planner import Planner
from mcore_qwen35.planning.prediction import Prediction
from mcore_qwen35.planning.workload import Rows
from mcore_qwen35.runtime.console import note
from mcore_qwen35.runtime.launch import global_rank
from tests.support.ranks import on_ranks
from tests.support.scenarios import CPU, make_run, merged, parallel, start_trainer
from tests.support.tensor_memory import live_tensor_bytes, peak_tensor_bytes
from tests.support.tiny import write_rows

MICROBATCHES = 4
SEQ = 128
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
    values: list[float]  # each step's seconds, or one step's bytes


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


def _on_a_rank(document: dict[str, Any], rounds: int, memory: bool) -> list[Result]:
    """The layouts take turns, a step at a time, so that they meet the same drift in the machine's speed."""
    from megatron.core import parallel_state

    from mcore_qwen35.profiling.profile import profile

    # The planner takes each rank to have a device of its own. Left free, Linux often wakes one on the other's core.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[global_rank() % len(cores)]})
    run = make_run(document)
    planner = Planner(run, costs_for_any_sizes(profile(run, Rows(), CPU), None, Rows())(run))
    steps, results = [], []
    for predicted in _to_try(planner):
        parallel_state.destroy_model_parallel()
        others, placement = live_tensor_bytes() if memory else 0, predicted.placement
        choice = merged(parallel(str(placement.layout), 2), {"mtp": {"loss_stage": placement.mtp_loss_stage}})
        trainer, data = start_trainer(merged(document, choice))
        steps.append(partial(trainer.step, data.train))
        steps[-1]()
        results.append(Result(predicted, [peak_tensor_bytes(steps[-1]) - others] if memory else []))
    for _ in range(0 if memory else rounds):
        for step, (predicted, seconds) in zip(steps, results, strict=True):
            vp = predicted.schedule.vp
            parallel_state.set_virtual_pipeline_model_parallel_world_size(vp if vp > 1 else None)
            seconds.append(step()["step_seconds"])
    if not memory:
        parallel_state.destroy_model_parallel()
        then, now = planner.pricing.costs.parts, profile(run, Rows(), CPU).parts
        drift = sum(sum(cost[:2]) for cost in now.values()) / sum(sum(cost[:2]) for cost in then.values()) - 1
        note(f"Measured again afterwards, the same costs differ by {drift:+.1%}.")
    return results


def _name(predicted: Prediction) -> str:
    return f"{predicted.placement.layout!s:26}{predicted.placement.mtp_loss_stage:6}"


def _report_time(results: list[Result]) -> None:
    print(f"{'layout':26}{'loss':6}{'predicted s':>12}{'median s':>10}{'range':>12}{'error':>8}")
    medians = [statistics.median(seconds) for _, seconds in results]
    errors = [result.predicted.step_seconds / median - 1 for result, median in zip(results, medians, strict=True)]
    for (predicted, seconds), median, error in zip(results, medians, errors, strict=True):
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(f"{_name(predicted)}{predicted.step_seconds:12.3f}{median:10.3f}{spread:>12}{error:+8.1%}")
    print(f"Errors run from {min(errors):+.1%} to {max(errors):+.1%}.")
    print(f"The choice, in the first row, is {medians[0] / min(medians) - 1:.1%} slower than the best.", flush=True)


def _report_memory(by_rank: list[list[Result]]) -> None:
    print(f"{'layout':26}{'loss':6}  each rank's measured MiB, and the prediction's error")
    errors = []
    for found in zip(*by_rank, strict=True):
        sizes, predicted = [result.values[0] for result in found], found[0].predicted
        own = [rank.memory_bytes / size - 1 for rank, size in zip(predicted.ranks, sizes, strict=True)]
        print(
            _name(predicted)
            + "".join(f"{size / 2**20:8.1f}{error:+7.1%}" for size, error in zip(sizes, own, strict=True))
        )
        errors += own
    print(f"Errors run from {min(errors):+.1%} to {max(errors):+.1%}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each layout")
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
            by_rank = on_ranks(2, _on_a_rank, document, arguments.rounds, arguments.memory, timeout=1800)
        _report_memory(by_rank) if arguments.memory else _report_time(by_rank[0])


if __name__ == "__main__":
    main()
