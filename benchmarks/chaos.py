"""Kills a run's ranks at random moments, restarts it in another layout each time, and compares it with an unbroken one.

`python -m benchmarks.chaos` runs 50 rounds. The tests run a few.
"""

import argparse
import os
import random
import signal
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from tests.support import tiny
from tests.support.commands import command, into, read_metrics, read_safetensors, started_command
from tests.support.compare import relative_error
from tests.support.scenarios import merged, parallel

LAYOUTS = (
    parallel("Etttt|mL"),
    parallel("Ett|tt|m|L"),
    parallel("Ett|tt|m|L", 2),
    parallel(tp=2, ep=2),
    parallel(world=2),
    parallel("E|ttttm|L"),
)
PHASES = ("step", "save", "export")


def die_in(phase: str, call: int, victim: int, delay: float) -> None:
    """The rank dies a while after it has entered the phase for the `call`-th time, and at the latest as it leaves."""
    from mcore_qwen35.training.checkpoint import export, saving
    from mcore_qwen35.training.trainer import Trainer

    places = {"step": (Trainer, "step"), "save": (saving.Saver, "_write"), "export": (export, "write_model")}
    (owner, name), calls, die = places[phase], [], partial(os.kill, os.getpid(), signal.SIGKILL)
    function = getattr(owner, name)

    def doomed(*arguments: Any, **named: Any) -> Any:
        calls.append(None)
        if len(calls) < call or int(os.environ["RANK"]) != victim % int(os.environ["WORLD_SIZE"]):
            return function(*arguments, **named)
        threading.Timer(delay, die).start()
        function(*arguments, **named)
        return die()

    setattr(owner, name, doomed)


def survive(folder: Path, rounds: int, seed: int, trainable: str) -> tuple[Counter[str], float, float]:
    """Returns the kills by phase, and the largest relative errors of the losses and of the exported weights."""
    generator, last, kills = random.Random(seed), 2 * rounds + 1, Counter[str]()
    run = {
        "model": {"path": str(tiny.write_model(folder / "model", tied=True)), "dtype": "float32"},
        "data": {"train": str(tiny.write_rows(folder / "rows.jsonl", tiny.ragged_rows(60))), "seq_length": tiny.SEQ},
        "train": {"train_iters": last, "global_batch_size": 2, "trainable": trainable, "save_interval": 1},
        "optimizer": {"lr": 1e-4, "adam_eps": 1e-3},
    }
    for number in range(rounds):
        phase, delay = PHASES[number % len(PHASES)], generator.expovariate(20)
        own = {"keep_checkpoints": 1, "async_save": generator.random() < 0.5}
        # Only the first rank exports, once the run has reached its length.
        call, victim = (1, 0) if phase == "export" else (generator.randint(1, 2), generator.randrange(12))
        documents = run, generator.choice(LAYOUTS), {"train": own | {"train_iters": 2 * number + 2}}
        prepare = partial(die_in, phase, call, victim, delay)
        with started_command("train", *documents, into(folder / "broken", export=True), prepare=prepare) as (_, result):
            assert (ended := result()).status == -signal.SIGKILL, ended.err
        kills[phase] += 1
    outcomes = []
    for name, layout in (("broken", generator.choice(LAYOUTS)), ("unbroken", {})):
        command("train", merged(run, layout), into(folder / name, export=True), timeout=3600).succeeded()
        outcomes.append((read_metrics(folder / name), read_safetensors(folder / name / "hf")))
    (rows, weights), (expected_rows, expected) = outcomes
    assert [row["iteration"] for row in rows] == list(range(1, last + 1))
    pairs = (
        (row[name], other[name])
        for row, other in zip(rows, expected_rows, strict=True)
        for name in ("lm_loss", "mtp_loss")
    )
    loss_error = max(abs(ours - theirs) / (theirs or 1) for ours, theirs in pairs)
    return kills, loss_error, max(relative_error(weights[name], expected[name]) for name in expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trainable", default="all", choices=("all", "lora", "mtp"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kills, losses, weights = survive(Path(folder), options.rounds, options.seed, options.trainable)
    print(
        f"Killed in {dict(kills)}. Largest relative error: {losses:.1e} in a loss, {weights:.1e} in an exported tensor."
    )
    raise SystemExit(max(losses, weights) > 1e-4)


if __name__ == "__main__":
    main()
