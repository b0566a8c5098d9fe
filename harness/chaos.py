"""Kills a run's ranks at random moments, restarts it in another layout each time, and compares it with an unbroken one.

Layouts round differently. So it is also compared with a run that changes layout at the same iterations, and is never
killed, which it must equal to the bit.
"""

import os
import random
import signal
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from harness import tiny
from harness.commands import command, into, read_metrics, read_safetensors, started_command
from harness.compare import relative_error
from harness.scenarios import parallel
from mcore_qwen35.weights.sources.checkpoints import newest_checkpoint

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
    from mcore_qwen35.trainer.checkpoint import saving
    from mcore_qwen35.trainer.step.trainer import Trainer
    from mcore_qwen35.weights.export import checkpoint as export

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


def survive(
    folder: Path, rounds: int, seed: int, trainable: str
) -> tuple[Counter[str], dict[str, tuple[float, float]]]:
    """Returns the kills by phase, and beside each other run the largest relative errors of a loss and of a weight."""
    generator, last, kills = random.Random(seed), 2 * rounds + 1, Counter[str]()
    layouts: dict[int, dict[str, Any]] = {}  # by the last iteration that was kept of each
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
        layout = generator.choice(LAYOUTS)
        documents = run, layout, {"train": own | {"train_iters": 2 * number + 2}}
        prepare = partial(die_in, phase, call, victim, delay)
        with started_command("train", *documents, into(folder / "broken", export=True), prepare=prepare) as (_, result):
            assert (ended := result()).status == -signal.SIGKILL, ended.err
        kills[phase] += 1
        if kept := newest_checkpoint(folder / "broken"):
            layouts.setdefault(kept.manifest.iteration, layout)
    layouts[last] = generator.choice(LAYOUTS)
    for name, stretches in (("broken", {last: layouts[last]}), ("same layouts", layouts), ("one rank", {last: {}})):
        for end, layout in stretches.items():
            length = {"train": {"train_iters": end}}
            command("train", run, layout, length, into(folder / name, export=end == last), timeout=3600).succeeded()
    assert [row["iteration"] for row in read_metrics(folder / "broken")] == list(range(1, last + 1))
    return kills, {name: _errors(folder / "broken", folder / name) for name in ("same layouts", "one rank")}


def _errors(folder: Path, other: Path) -> tuple[float, float]:
    rows = zip(read_metrics(folder), read_metrics(other), strict=True)
    weights, expected = read_safetensors(folder / "hf"), read_safetensors(other / "hf")
    losses = (
        abs(ours[name] - theirs[name]) / (theirs[name] or 1)
        for ours, theirs in rows
        for name in ("lm_loss", "mtp_loss")
    )
    return max(losses), max(relative_error(weights[name], expected[name]) for name in expected)
